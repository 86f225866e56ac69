"""One launch: continue from the newest checkpoint, train, and finish or stop."""

import gc
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.format import list_checkpoints
from shardwise.checkpoint.huggingface import write_export
from shardwise.checkpoint.reader import newest_whole_checkpoint
from shardwise.checkpoint.writer import CheckpointWriter
from shardwise.config import Config
from shardwise.data.prepared import keep_with_run, require_data
from shardwise.data.steps import Steps
from shardwise.errors import UserError
from shardwise.evaluation.task import forget_steps_after
from shardwise.files import remove_drafts, unused_name
from shardwise.planner.resolve import plan_for
from shardwise.run.folder import RunFolder
from shardwise.run.identity import check_same_inputs, check_same_settings, file_fingerprints, skipped_steps
from shardwise.run.lifecycle import Exit, Reason
from shardwise.run.lock import slurm_attempt
from shardwise.run.metrics import rewind_metrics
from shardwise.run.state import Launch, RunState, installed_versions
from shardwise.spec.layout import Layout
from shardwise.worker import loop
from shardwise.worker.connect import Worker
from shardwise.worker.loading import layout_in_use, load_trainer
from shardwise.worker.observers.evaluation import Answering, Evaluation
from shardwise.worker.observers.exporting import Exporter
from shardwise.worker.observers.measuring import Measuring, Timed
from shardwise.worker.observers.profiling import Profiling
from shardwise.worker.observers.reference import Reference
from shardwise.worker.observers.saving import Saving
from shardwise.worker.results import score_the_result, task_of, write_samples
from shardwise.worker.stopping import StopCheck, StopSignal
from shardwise.worker.trackers import trackers_following
from shardwise.worker.trainer import Trainer
from shardwise.worker.watchdog import Watchdog

log = logging.getLogger(__name__)


def train(worker: Worker, signal: StopSignal) -> Reason | None:
    """On every rank. Returns why the launch ended, or None if the run was finished already."""
    ranks, folder = worker.ranks, worker.folder
    state = ranks.from_main(folder.state() if ranks.is_main else None)
    check_same_settings(state, worker.config)
    if ranks.rank % int(worker.config.cluster.devices) == 0:  # a node's ranks see the same files
        check_same_inputs(state, worker.config, file_fingerprints(worker.config), state.total_steps)
    prepared = require_data(folder, state)
    total = Steps.of(prepared.tokens.train, worker.config.train).total
    if ranks.from_main(ranks.is_main and folder.is_finished(total, worker.config.eval)):
        log.info("This run is finished already.")
        return None

    checkpoint = newest_whole_checkpoint(folder.checkpoints, ranks)
    done = checkpoint.step if checkpoint else 0
    config = worker.config.replace({"run.skip_steps": skipped_steps(state, worker.config, done)})
    worker = replace(worker, config=config)
    if ranks.is_main:
        _begin(worker, state, done, total)
        keep_with_run(prepared, folder)
    if done >= total and not (prepared.tokens.eval or config.checkpoint.export_every_epochs):
        return Reason.FINISHED
    start = config.model.name + (f" with the adapter in {config.model.adapter}" if config.model.adapter else "")
    log.info(f"Continuing from the checkpoint of step {done}." if done else f"Starting from {start}.")

    with trackers_following(worker):
        base = _base_model(config, state)
        trainer = load_trainer(config, ranks, folder, base, prepared.tokens, checkpoint)
        if ranks.is_main:
            _record_what_runs(worker, trainer)
        measuring = Measuring(worker, trainer)
        with Watchdog(worker, trainer.engine.layout) as watchdog:
            stop, writer = (
                StopCheck(worker, signal, done, state.rung),
                CheckpointWriter(trainer.engine, folder, worker.lock),
            )
            exporter = Exporter(worker, trainer, writer, base)
            observers = [watchdog, Profiling(worker, watchdog, done, total), measuring]

            def between_rounds() -> None:
                watchdog.mark()
                stop.raise_if_interrupted()

            if config.objective.spec.has_reference:
                reference = Reference(trainer, folder, state.fingerprints, between_rounds)
                observers.append(Timed(reference, "the reference", "reference_seconds", measuring, watchdog))
            observers += [
                Timed(each, "a save", "save_seconds", measuring, watchdog)
                for each in (Saving(worker, trainer, writer, done), exporter)
            ]
            if trainer.data.eval:
                answering = (
                    Answering(worker, task_of(worker, base), between_rounds) if config.eval.selects_by_answers else None
                )
                evaluation = Evaluation(worker, trainer, measuring, exporter, watchdog.mark, answering, state.rung)
                observers.append(Timed(evaluation, "an evaluation", "eval_seconds", measuring, watchdog))
            reason = loop.train(trainer, done, observers, stop)
    if ranks.is_main:
        worker.record.update_launch(measured=measuring.measured())
    return reason


def finish(worker: Worker, reason: Reason | None, signal: StopSignal, disconnect: Callable[[], None]) -> None:
    """On every rank. The others leave before the export, which may be long, unless they have answers to generate."""
    config, folder, is_main = worker.config, worker.folder, worker.ranks.is_main
    scores = reason is Reason.FINISHED and config.eval.used_metric
    if not scores:
        disconnect()
    if is_main:
        _conclude(worker, reason)
    if scores:  # these and the samples come last, since they may need more memory than there is
        score_the_result(worker, _base_model(config, folder.state()), StopCheck(worker, signal))
        disconnect()
    if is_main and reason is Reason.FINISHED and config.eval.prompts:
        gc.collect()
        torch.cuda.empty_cache()
        write_samples(config, folder, _base_model(config, folder.state()))


def _conclude(worker: Worker, reason: Reason | None) -> None:
    config, folder = worker.config, worker.folder
    worker.lock.verify()
    if reason is Reason.FINISHED:
        _move_to_exports(folder, folder.model, "kept-model")  # somebody may have made one while the run trained
        base = _base_model(config, folder.state())
        write_export(config, list_checkpoints(folder.checkpoints)[0], folder.skeleton, folder.model, base)
    worker.notes.write_exits("rank-0", Exit(0, reason or Reason.FINISHED))


def _begin(worker: Worker, state: RunState, done: int, total: int) -> None:
    folder = worker.folder
    earlier = folder.export(state.step).name  # the run may be trained longer
    _move_to_exports(folder, folder.model, earlier)
    _move_to_exports(folder, folder.samples_file, f"{earlier}-{folder.samples_file.name}")
    for path in (folder.model, folder.path / "run.json", folder.config_file, folder.metrics_file):
        remove_drafts(path)  # that a kill has left; only the lock's holder writes these
    folder.best.tidy()
    forget_steps_after(folder, done)
    launch = Launch(
        from_step=done,
        layout=_as_overrides(worker.config),
        versions=installed_versions(),
        job_id=slurm_attempt()[0],
        predicted=state.predicted,
    )
    rewind_metrics(folder.metrics_file, done)  # first, or `status` would take an earlier launch's steps for this one's
    worker.record.launched(launch, total, worker.config.run.skip_steps or [])


def _record_what_runs(worker: Worker, trainer: Trainer) -> None:
    """The plan is made again if that is not what config.yaml asks for, as when a fast path has failed its check."""
    engine, layout = trainer.engine, layout_in_use(trainer.engine)
    fields: dict[str, Any] = {"fast_paths": sorted(engine.model.fast_paths)}
    if not layout.settings().items() <= worker.config.settings().items():
        plan = plan_for(worker.config, engine.blueprint.architecture, trainer.data, layout)
        log.log(logging.INFO if plan.prediction.fits else logging.WARNING, "Planned again. %s", plan.summary)
        fields |= {"layout": _as_overrides(plan.config), "predicted": asdict(plan.prediction)}
    worker.record.update_launch(**fields)


def _base_model(config: Config, state: RunState) -> Path:
    """The config knows where it is after a move."""
    recorded = state.inputs.get("weights")
    for path in map(Path, (recorded or "", config.model.name)):
        if path.is_absolute() and path.is_dir():
            return path
    raise UserError(
        f"This node cannot see the run's weights ({recorded or 'not downloaded by --dry-run'}). Repeat the command "
        "that made the run; on a cluster, HF_HOME must be on a shared file system."
    )


def _move_to_exports(folder: RunFolder, path: Path, name: str) -> None:
    if path.exists():
        (folder.path / "exports").mkdir(exist_ok=True)
        path.rename(unused_name(folder.path / "exports" / name))


def _as_overrides(config: Config) -> dict[str, object]:
    """The layout, and where it runs."""
    settings = config.settings()
    return {key.removesuffix(".name"): settings[key] for key in (*Layout().settings(), "offload.path", "hardware.name")}
