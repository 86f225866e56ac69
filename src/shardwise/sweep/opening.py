"""How every sweep begins, of training or of a script: what its folder holds, and what is left to run."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shardwise.errors import UserError
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.queue import check_can_do_without_slurm, jobs_of, release_ended_job
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.sweep.index import SweepIndex, TrialEntry, read_index

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opening:
    folder: RunFolder
    fresh: bool
    index: SweepIndex  # as earlier commands have left it
    earlier: list[RunFolder]  # their trials
    in_queue: set[str]  # the names of those that are with SLURM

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
        if (in_queue := _in_queue(earlier)) and fresh:
            raise UserError(f"{len(in_queue)} trials of {path} are still with SLURM. Run `shardwise stop` on it first.")
        return cls(folder, fresh, index, earlier, in_queue)

    def announce(self, entries: dict[str, TrialEntry], to_run: int, finished: int) -> None:
        skipped = [entry.skipped for entry in entries.values() if entry.skipped]
        if len(skipped) == len(entries):
            raise UserError("No trial can run:\n  " + "\n  ".join(dict.fromkeys(skipped)))
        counts = {"finished": finished, "with SLURM": len(self.in_queue & entries.keys()), "skipped": len(skipped)}
        counts["at a rung"] = len(entries) - to_run - sum(counts.values())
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
            yield


def _in_queue(runs: list[RunFolder]) -> set[str]:
    try:
        jobs = jobs_of(runs)
        return {run.path.name for run in runs if release_ended_job(run, jobs)}
    except SlurmError as silence:
        for run in runs:
            check_can_do_without_slurm(run, silence)
        return set()
