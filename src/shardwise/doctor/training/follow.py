"""The command's side of the check: findings come as the cases end."""

import logging
import time
from collections.abc import Iterator

from shardwise.config import Config
from shardwise.doctor.finding import Finding
from shardwise.doctor.measure import CONNECTION_ADVICE
from shardwise.doctor.training import table
from shardwise.doctor.training.cases import Case, cases
from shardwise.doctor.training.launch import check_config, start_driver, write_folder
from shardwise.doctor.training.outcomes import Activity, CheckFolder, Machines, NoStart, Outcome, Record
from shardwise.errors import Interrupted
from shardwise.launchers.ending import read_output
from shardwise.launchers.local import caught_signals
from shardwise.launchers.once import Started

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def check_training(asked: Config, is_local: bool) -> Iterator[Finding]:
    config, started = check_config(asked, is_local), time.monotonic()
    folder, everything = write_folder(config), cases(config)
    log.info("Training a tiny model in up to %d ways. The files are in %s.", len(everything), folder.path)
    rows: list[Finding] = []
    trained: list[tuple[Case, Outcome]] = []
    with caught_signals() as signals:
        driver = start_driver(folder, is_local)
        follower = _Follower(folder, driver, signals)
        try:
            if machines := follower.wait_for(Machines):
                yield from table.of_machines(machines.ranks, config.hardware.is_cpu)
            is_whole = True
            for case in everything:
                outcome = follower.wait_for(Outcome, case)
                is_whole &= outcome is not None
                outcome = outcome or Outcome(not_run=follower.excuse(case))
                if outcome.differences:
                    trained.append((case, outcome))
                rows.append(table.of_case(case, outcome, folder.of(case)))
                yield rows[-1]
            follower.wait_for_end()
        finally:
            if not follower.ending:
                driver.stop()
    if trained:
        compiles = config.compute.compile is True and any(case.config.compute.compile for case in everything)
        yield table.of_fast_paths(trained, not config.hardware.is_cpu, compiles)
    summary = table.summary(rows, time.monotonic() - started, folder.path)
    if not is_whole and not signals:
        yield follower.failure()
    yield summary if is_whole or summary.is_problem else summary._replace(status="warning")
    if signals:
        raise Interrupted("Stopped before the check had ended.", signals[0])


class _Follower:
    def __init__(self, folder: CheckFolder, driver: Started, signals: list[int]) -> None:
        self._folder, self._driver, self._signals = folder, driver, signals
        self.ending: str | None = None

    def wait_for(self, kind: type[Record], case: Case | None = None) -> Record | None:
        """None if it will never come."""
        while not (record := self._folder.read(kind, case)) and not self.ending and not self._signals:
            self._pause()
        return record

    def wait_for_end(self) -> None:
        while not self.ending and not self._signals:
            self._pause()

    def excuse(self, case: Case) -> str:
        """Why a case has no outcome."""
        if self._folder.read(NoStart):
            return "the ranks did not start"
        progress = self._folder.read(Activity)
        when = f" in {progress.activity}" if progress and progress.case == case.name else " first"
        return ("interrupted" if self._signals else str(self.ending)) + when

    def failure(self) -> Finding:
        """Of a check that ended by itself, with cases left."""
        if no_start := self._folder.read(NoStart):
            fix = f"{CONNECTION_ADVICE} The log is {no_start.log}"
            return Finding("failed", "ranks", f"no case could begin; {no_start.cause}", fix)
        cause = ": ".join(filter(None, [self.ending, read_output(self._driver.log).cause]))
        fix = ("Raise cluster.time. " if "TIMEOUT" in cause else "") + f"The log is {self._driver.log}"
        return Finding("failed", "ranks", cause, fix)

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS)
        self.ending = self._driver.ending()
