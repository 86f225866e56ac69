"""How every sweep begins, of training or of a script: what its folder holds, and what is left to run."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from shardwise.errors import UserError
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.queue import (
    check_can_do_without_slurm,
    jobs_of,
    last_job_id,
    live_jobs,
    recorded_jobs,
    release_ended_job,
)
from shardwise.launchers.slurm.sbatch import finish_submissions
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.sweep.index import SweepIndex, TrialEntry, read_index
from shardwise.sweep.next_rung import next_rung_job
from shardwise.sweep.waiting import Waiting, forget_waiting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opening:
    folder: RunFolder
    fresh: bool
    index: SweepIndex  # as earlier commands have left it
    earlier: list[RunFolder]  # their trials
    in_queue: set[str]  # the names of those that are with SLURM, or that its jobs will submit
    job_ids: list[str]  # that have them

    @classmethod
    def of(cls, path: Path, inputs: Iterable[Path], *, fresh: bool, of_script: bool = False) -> Self:
        """Refuses a folder that cannot be used, and writes nothing."""
        folder = RunFolder(path)
        if folder.exists():
            raise UserError(f"run.dir={path} holds a single run. Choose another folder for the sweep.")
        if not folder.is_sweep():
            folder.check_usable()
        elif fresh:
            folder.check_movable(inputs)
        RunLock(path).check_free()
        index = read_index(path) if folder.is_sweep() else SweepIndex()
        earlier = [RunFolder(path / name) for name in index.trials]
        if not fresh and (run := next(filter(RunFolder.exists, earlier), None)) and bool(run.script()) != of_script:
            other = "`shardwise sweep`" if of_script else "your own script"
            raise UserError(f"run.dir={path} holds a sweep of {other}. Choose another folder.")
        finish_submissions(folder.launch, lambda: [next_rung_job(path), *map(last_job_id, earlier)])
        in_queue, job_ids = _in_queue(path, earlier)
        if in_queue and fresh:
            raise UserError(f"{len(in_queue)} trials of {path} are still with SLURM. Run `shardwise stop` on it first.")
        return cls(folder, fresh, index, earlier, in_queue, job_ids)

    def announce(self, entries: dict[str, TrialEntry], to_run: int, finished: int) -> None:
        skipped = [entry.skipped for entry in entries.values() if entry.skipped]
        if len(skipped) == len(entries):
            raise UserError("No trial can run:\n  " + "\n  ".join(dict.fromkeys(skipped)))
        counts = {"finished": finished, "with SLURM": len(self.in_queue & entries.keys()), "skipped": len(skipped)}
        counts["stopped by halving"] = len(entries) - to_run - sum(counts.values())
        others = "".join(f", {count} {what}" for what, count in counts.items() if count)
        log.info("%d trials in %s: %d to run%s.", len(entries), self.folder.path, to_run, others)
        for reason in dict.fromkeys(skipped):
            log.warning("Skipping %d: %s", skipped.count(reason), reason)

    def say_that_it_stays(self) -> None:
        """For --fresh with --dry-run."""
        path = self.folder.path
        log.info("This leaves %s as it is. Without --dry-run it moves aside, and those trials start again.", path)

    @contextmanager
    def held(self, entries: dict[str, TrialEntry]) -> Iterator[None]:
        """Adds the entries to the sweep's folder, and holds its lock."""
        if self.fresh and self.folder.is_sweep():
            self.folder.move_aside()
        self.folder.create()
        with RunLock(self.folder.path).held():
            SweepIndex(trials=({} if self.fresh else self.index.trials) | entries).write(self.folder.path)
            self.folder.stop_file.unlink(missing_ok=True)
            if not self.in_queue:  # no job is left to submit them, so they are this command's
                forget_waiting(self.folder.path)
            yield


def _in_queue(sweep: Path, runs: list[RunFolder]) -> tuple[set[str], list[str]]:
    for run in runs:
        finish_submissions(run.launch, partial(recorded_jobs, run))
    try:
        waiting = Waiting.read(sweep).names  # first, since a trial may pass from there to the queue meanwhile
        feeding = live_jobs(runs) if waiting else {}
        jobs = jobs_of(runs)
        queued = {run: job for run in runs if (job := release_ended_job(run, jobs))}
        names = {run.path.name for run in queued} | (waiting if feeding or queued else set())
        return names, [job.id for job in (feeding | queued).values()]
    except SlurmError as silence:
        for run in runs:
            check_can_do_without_slurm(run, silence)
        return set(), []
