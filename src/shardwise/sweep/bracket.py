"""A halving sweep's trials: those that train next, and the record of those that were cut."""

import logging
from contextlib import suppress
from dataclasses import replace

from shardwise.commands.pipeline import PreparedRun
from shardwise.commands.status import run_status
from shardwise.config.sweep import Sweep
from shardwise.errors import UserError
from shardwise.run.folder import RunFolder
from shardwise.run.record import held_record
from shardwise.sweep.comparable import incomparable
from shardwise.sweep.halving import Progress, Standings, standings

log = logging.getLogger(__name__)


class Bracket:
    def __init__(self, spec: Sweep, runs: list[PreparedRun], in_queue: set[str]) -> None:
        """`runs` are all the trials that can run, but for those that SLURM has."""
        self._spec, self._runs = spec, {run.folder.path.name: run for run in runs}
        self._in_queue = [trial.name for trial in spec.trials if trial.name in in_queue]
        self._standings = Standings()
        trials = [(run.asked.learned(), run.inputs.fingerprints) for run in runs]
        if why := incomparable(trials, spec.trials[0].config.eval.selected):
            raise UserError(f"sweep.halving compares the trials' scores, and {why}")

    def next_runs(self, *, fresh: bool = False, unattended: bool = False) -> list[PreparedRun]:
        """Each with its rung. Unattended, a trial that failed is out, and one that was stopped stays so."""
        names = [trial.name for trial in self._spec.trials if trial.name in self._runs or trial.name in self._in_queue]
        progress = {name: self._progress(name, fresh) for name in names}
        failed = [name for name in self._runs if unattended and self._has_failed(name)]
        select = self._spec.trials[0].config.eval.selected
        self._standings = standings(progress, self._spec.halving or 2, select, failed)
        runs = [
            replace(self._runs[name], rung=rung) for name, rung in self._standings.waiting.items() if name in self._runs
        ]
        if unattended and (stopped := [run for run in runs if self._was_sent(run)]):
            log.info("%s was stopped on its way. The sweep's own command resumes it.", stopped[0].folder.path.name)
            runs = [run for run in runs if run not in stopped]
        if runs:
            rungs = {run.rung for run in runs}
            where = "their next rung" if len(rungs) > 1 else f"step {runs[0].rung}" if runs[0].rung else "the end"
            log.info("Halving: %d of %d trials train to %s.", len(runs), len(names), where)
        return runs

    def record_cuts(self) -> None:
        for name, run in self._runs.items():
            rung = self._standings.cut.get(name)
            with suppress(UserError):  # it has no folder yet, or somebody is continuing it by hand
                if run.folder.state().cut_at != rung:
                    with held_record(run.folder) as record:
                        record.cut(rung)

    def _folder(self, name: str) -> RunFolder:
        return RunFolder(self._spec.dir / name)

    def _progress(self, name: str, fresh: bool) -> Progress:
        folder, run = self._folder(name), self._runs.get(name)
        total = run.total_steps or 0 if run else folder.state().total_steps
        if fresh:
            return Progress(total)
        return Progress.of(folder, total, bool(run and folder.exists() and folder.is_finished(total, run.asked.eval)))

    def _has_failed(self, name: str) -> bool:
        folder = self._folder(name)
        return not folder.exists() or run_status(folder).state == "failed"

    @staticmethod
    def _was_sent(run: PreparedRun) -> bool:
        return run.folder.state().rung == run.rung
