"""`python -m shardwise.doctor.training.driver FOLDER` launches the ranks until every case has an outcome.

It runs beside rank 0, and so inside the job: a hang or a crash costs a new launch, and no new wait in the queue.
"""

import shutil
import signal
import sys
import time
from itertools import count
from pathlib import Path

from shardwise.doctor.measure import cause_of_failure
from shardwise.doctor.training import breakdown
from shardwise.doctor.training.cases import Case, cases, remove_swap_files
from shardwise.doctor.training.outcomes import SLOW_START_SECONDS, Activity, CheckFolder, NoStart, Outcome
from shardwise.launchers.local import ProcessTree
from shardwise.run.launch_notes import LaunchNotes

MOST_BROKEN_IN_A_ROW = 3  # of one engine; each costs a launch

_POLL_SECONDS = 0.5
_STACK_SECONDS = 3  # for the ranks to print their stacks
_END_SECONDS = 20


def _follow(folder: CheckFolder, log: Path) -> tuple[Activity, bool]:
    """Starts the ranks once. Returns their last activity, and whether they hung in it.

    Time is counted in polls, so a suspended job does not wake to a hang.
    """
    progress, stalled = Activity(case=None, activity="starting", seconds=SLOW_START_SECONDS), 0.0
    folder.write(progress)
    notes = LaunchNotes.of(folder.path, log.stem).open()
    processes = ProcessTree(["bash", str(folder.start_script)], log, notes.environment, own_session=False)
    try:
        while stalled < progress.seconds + _STACK_SECONDS:
            time.sleep(_POLL_SECONDS)
            has_ended = not processes.is_running() or processes.root.poll() is not None
            latest = folder.read(Activity) or progress
            stalled, progress = (stalled + _POLL_SECONDS if latest == progress else 0), latest
            if has_ended:
                return progress, False
        return progress, True
    finally:
        processes.end(_END_SECONDS)


def drive(folder: CheckFolder) -> None:
    everything = cases(folder.config())
    for number in count(1):
        if all(folder.read(Outcome, case) for case in everything):
            return
        log = folder.path / "logs" / f"launch-{number}.log"
        try:
            progress, hung = _follow(folder, log)
        finally:
            remove_swap_files(everything)
        if progress.case is None:
            if not all(folder.read(Outcome, case) for case in everything):
                stalled = f"no progress for {progress.seconds:.0f} s"
                cause = stalled if hung else cause_of_failure(folder.path, log)
                folder.write(NoStart(cause=f"while {progress.activity}: {cause}", log=str(log)))
            return
        # Rank 0 may not have announced the case in which another rank failed.
        if case := next((case for case in everything if not folder.read(Outcome, case)), None):
            shutil.copy(log, folder.of(case) / "launcher.log")
            folder.write(Outcome(broke=_what_broke(folder, case, progress, hung, log)), case)
            _give_up_engine(folder, [each for each in everything if _engine(each) == _engine(case)])


def _what_broke(folder: CheckFolder, case: Case, progress: Activity, hung: bool, log: Path) -> str:
    paths = [folder.rank_log(case, rank) for rank in range(case.config.world_size)]
    logs = [path.read_text(errors="replace") if path.exists() else "" for path in paths]
    activity = progress.activity if progress.case == case.name else "preparing"
    if hung:
        return f"hung for {progress.seconds:.0f} s in {activity}: {breakdown.hang(logs)}"
    cause = breakdown.crash(logs, LaunchNotes.latest(folder.path).exits()) or cause_of_failure(folder.path, log)
    return f"crashed in {activity}: {cause}"


def _give_up_engine(folder: CheckFolder, of_engine: list[Case]) -> None:
    """An engine that is broken as a whole would otherwise take a launch for each of its cases."""
    outcomes = [folder.read(Outcome, case) for case in of_engine]
    latest = [outcome for outcome in outcomes if outcome and not outcome.not_run][-MOST_BROKEN_IN_A_ROW:]
    if sum(bool(outcome.broke) for outcome in latest) == MOST_BROKEN_IN_A_ROW:
        reason = f"{MOST_BROKEN_IN_A_ROW} cases of its engine in a row hung or crashed; try its strategy= alone"
        for case, outcome in zip(of_engine, outcomes, strict=True):
            if not outcome:
                folder.write(Outcome(not_run=reason), case)


def _engine(case: Case) -> str:
    return case.strategy.engine


def _exit_once(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleaning up short
    sys.exit(128 + number)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _exit_once)
    drive(CheckFolder(Path(sys.argv[-1])))
