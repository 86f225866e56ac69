"""Starts a sweep's unfinished trials, here or as job arrays."""

import dataclasses
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shardwise.commands.inputs import input_paths
from shardwise.commands.pipeline import Pipeline, PreparedRun, unrunnable
from shardwise.commands.preflight import check_this_machine
from shardwise.commands.submit import ask_slurm, options_for, record_job, slurm_name, write_for_slurm
from shardwise.commands.write import record_finished, write_run
from shardwise.config import Config
from shardwise.config.sweep import Sweep, Trial
from shardwise.errors import UnrunnableError, UserError
from shardwise.launchers.slurm.allocation import allocation_command, use_allocation
from shardwise.launchers.slurm.batch_scripts import write_array
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.partitions import on_cluster
from shardwise.launchers.slurm.queue import check_can_do_without_slurm, jobs_of, release_ended_job
from shardwise.launchers.slurm.sbatch import held_job
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.sweep.bracket import Bracket
from shardwise.sweep.index import SweepIndex, TrialEntry, is_sweep, read_index
from shardwise.sweep.moved import find_sweep
from shardwise.sweep.next_rung import cancel_next_rung, next_rung_options, submit_next_rung
from shardwise.sweep.results import SweepStatus, rank_trials, report_the_end, sweep_status
from shardwise.sweep.scheduler import run_trials
from shardwise.sweep.trials import TrialPipeline, share_skeletons, warn_about_disk

log = logging.getLogger(__name__)

_ARRAY_THROTTLE = 8
_MOST_TASKS = 1000  # SLURM's default MaxArraySize


def sweep(
    spec: Sweep, *, submit: bool = False, dry_run: bool = False, fresh: bool = False, unattended: bool = False
) -> SweepStatus:
    """Returns when the trials have ended; with `submit`, when they are queued.

    `unattended` is for the job between two rungs, which gives no trial a second try.
    """
    spec = find_sweep(spec)
    folder, lock = RunFolder(spec.dir), RunLock(spec.dir)
    if folder.exists():
        raise UserError(f"run.dir={spec.dir} holds a single run. Choose another folder for the sweep.")
    if not is_sweep(spec.dir):
        folder.check_usable()
    elif fresh:
        folder.check_movable(path for config in _with_distinct_inputs(spec.trials) for path in input_paths(config))
    lock.check_free()
    index = read_index(spec.dir) if is_sweep(spec.dir) else SweepIndex()
    earlier = [RunFolder(spec.dir / name) for name in index.trials]
    in_queue = _in_queue(earlier)
    if in_queue and fresh:
        raise UserError(f"{len(in_queue)} trials of {spec.dir} are still with SLURM. Run `shardwise stop` on it first.")
    first_release = not fresh and any(map(_is_of_first_release, earlier))
    pipeline = TrialPipeline(dry_run=dry_run, fresh=fresh, first_release=first_release)
    entries, prepared = _prepare(spec, pipeline, in_queue, submit)
    moved_from = next(filter(None, map(RunFolder.earlier_places, earlier)), [])
    prepared = [dataclasses.replace(run, moved_from=run.moved_from or moved_from) for run in prepared]
    bracket = Bracket(spec, prepared, in_queue) if spec.halving else None
    runs = bracket.next_runs(fresh=fresh, unattended=unattended) if bracket else [r for r in prepared if not r.finished]
    arrays = _accepted(_arrays(runs), entries, dry_run) if submit else []
    runs = [run for run in runs if not entries[run.folder.path.name].skipped]
    if bracket and submit and runs:
        ask_slurm(runs[0].config, next_rung_options(runs[0].config), dry_run, extra=[])
    _announce(spec, entries, len(runs), len(in_queue & entries.keys()), sum(run.finished for run in prepared))

    if fresh and dry_run and any(run.has_begun() for run in earlier):
        log.info("This leaves %s as it is. Without --dry-run it moves aside, and those trials start again.", spec.dir)
        return rank_trials(spec.dir)
    if not dry_run:
        cancel_next_rung(spec.dir)
    if fresh and is_sweep(spec.dir):
        folder.move_aside()
        index = SweepIndex()
    folder.create()
    scripts, job_ids = [], []
    with lock.held():
        SweepIndex(trials=index.trials | entries).write(spec.dir)
        folder.stop_file.unlink(missing_ok=True)
        warn_about_disk(runs)
        for run in prepared:
            if run.finished and not dry_run:
                record_finished(run)
        if bracket and not dry_run:
            bracket.record_cuts()
        starters = _write_trials(runs, submit, dry_run)
        for number, array in enumerate(arrays, 1):
            scripts.append(_write_array(spec, number, array, starters))
            job_ids += [] if dry_run else [_submit_array(scripts[-1], array)]
        if bracket and submit and dry_run:
            log.info("These scripts train to one rung. Without --dry-run, a small job then submits the next.")
        elif bracket and submit and (waited_for := job_ids + bracket.queued_jobs()):
            placed = [Trial(trial.overrides, _for_cluster(trial.config)) for trial in spec.trials]
            submit_next_rung(dataclasses.replace(spec, trials=placed), waited_for)
        elif not submit and not dry_run:
            _run_here(spec, runs, bracket)
    status = sweep_status(spec.dir)
    if not (dry_run or job_ids or in_queue):
        report_the_end(status)
    return status.model_copy(update={"scripts": scripts, "job_ids": job_ids})


def _run_here(spec: Sweep, runs: list[PreparedRun], bracket: Bracket | None) -> None:
    try:
        while run_trials(runs, RunFolder(spec.dir), spec.parallel) and bracket:
            runs = bracket.next_runs(unattended=True)
            bracket.record_cuts()
            if not runs:
                return
            _write_trials(runs, submit=False, dry_run=False)
    except KeyboardInterrupt:
        sweep_status(spec.dir)  # for results.csv
        raise


def _in_queue(runs: list[RunFolder]) -> set[str]:
    try:
        jobs = jobs_of(runs)
        return {run.path.name for run in runs if release_ended_job(run, jobs)}
    except SlurmError as silence:
        for run in runs:
            check_can_do_without_slurm(run, silence)
        return set()


def _is_of_first_release(run: RunFolder) -> bool:
    """Then the other trials hold rows out as it does, or they could not be compared with it."""
    with suppress(UserError):
        return run.has_begun() and run.state().held_out_by == "tokens"
    return False


def _with_distinct_inputs(trials: Iterable[Trial]) -> Iterable[Config]:
    return {trial.config.tokens_key: trial.config for trial in trials}.values()


def _prepare(
    spec: Sweep, pipeline: Pipeline, in_queue: set[str], submit: bool
) -> tuple[dict[str, TrialEntry], list[PreparedRun]]:
    """An entry for every trial, and those that are neither skipped nor with SLURM."""
    entries, runs = {trial.name: TrialEntry(overrides=trial.overrides) for trial in spec.trials}, []
    dry_run = pipeline.dry_run
    for trial in spec.trials:  # before the first is tokenised
        pipeline.check_sources(trial.config)
    for trial in (trial for trial in spec.trials if trial.name not in in_queue):
        config = _for_cluster(trial.config) if submit else use_allocation(trial.config, dry_run)
        try:
            run = pipeline.prepare(config)
            if not (submit or dry_run or run.finished or allocation_command(run.config, run.folder)):
                with unrunnable():
                    check_this_machine(run.resolved, run.inputs.architecture, on_any_gpus=True)
            runs.append(dataclasses.replace(run, fresh=False))  # the sweep moves aside as a whole
        except UnrunnableError as reason:
            entries[trial.name].skipped = str(reason)
    return entries, runs


def _announce(spec: Sweep, entries: dict[str, TrialEntry], to_run: int, in_queue: int, finished: int) -> None:
    skipped = [entry.skipped for entry in entries.values() if entry.skipped]
    if len(skipped) == len(entries):
        raise UserError("No trial can run:\n  " + "\n  ".join(dict.fromkeys(skipped)))
    counts = {"finished": finished, "with SLURM": in_queue, "skipped": len(skipped)}
    counts["at a rung"] = len(entries) - to_run - sum(counts.values())
    others = "".join(f", {count} {what}" for what, count in counts.items() if count)
    log.info("%d trials in %s: %d to run%s.", len(entries), spec.dir, to_run, others)
    for reason in dict.fromkeys(skipped):
        log.warning("Skipping %d: %s", skipped.count(reason), reason)


def _for_cluster(config: Config) -> Config:
    """An open device count stays open, for the planner to choose the fewest; the node's count becomes its bound."""
    placed = on_cluster(config)
    if config.cluster.devices != "auto" or placed.cluster.devices == "auto":
        return placed
    return placed.replace({"cluster.devices": "auto", "hardware.devices_per_node": placed.cluster.devices})


def _write_trials(runs: list[PreparedRun], submit: bool, dry_run: bool) -> dict[RunFolder, Path]:
    """Returns each trial's batch script."""
    scripts = {}
    for run in runs:
        if submit:
            scripts[run.folder] = write_for_slurm(run)
        elif not run.preview:
            with write_run(run) as program:
                if not dry_run and run.folder.state().state == "failed":
                    program.record.waits_again()
    share_skeletons(runs)
    return scripts


def _arrays(runs: list[PreparedRun]) -> list[list[PreparedRun]]:
    """The tasks of an array all get the same resources."""
    by_resources: dict[str, list[PreparedRun]] = {}
    for run in runs:
        by_resources.setdefault(repr([options_for(run.resolved), run.config.cluster.sbatch]), []).append(run)
    return [
        same[start : start + _MOST_TASKS]
        for same in by_resources.values()
        for start in range(0, len(same), _MOST_TASKS)
    ]


def _accepted(
    arrays: list[list[PreparedRun]], entries: dict[str, TrialEntry], dry_run: bool
) -> list[list[PreparedRun]]:
    """The trials of an array that SLURM refuses are skipped."""
    accepted = []
    for array in arrays:
        try:
            ask_slurm(array[0].config, {**options_for(array[0].resolved), "array": f"0-{len(array) - 1}"}, dry_run)
            accepted.append(array)
        except SlurmError as refusal:
            for run in array:
                entries[run.folder.path.name].skipped = " ".join(str(refusal).splitlines())
    return accepted


def _write_array(spec: Sweep, number: int, runs: list[PreparedRun], scripts: dict[RunFolder, Path]) -> Path:
    tasks, options = [scripts[run.folder] for run in runs], options_for(runs[0].resolved)
    return write_array(runs[0].config, spec.dir, number, options, tasks, spec.parallel or _ARRAY_THROTTLE)


def _submit_array(script: Path, runs: list[PreparedRun]) -> str:
    with held_job(runs[0].config, script) as job_id:
        name = slurm_name(job_id)
        for task, run in enumerate(runs):
            record_job(run.folder, f"{job_id}_{task}", name)
    return job_id
