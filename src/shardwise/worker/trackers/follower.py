"""Copies `metrics.jsonl` to the trackers: `python -m shardwise.worker.trackers.follower RUN PROJECT TRACKER...`.

It ends when its input closes, with a last word that says how the launch ended.

It is a process of its own, so a tracker that crashes or waits on a dead server cannot touch training, and Accelerate's
global state, which its trackers need, is not the engines'.
"""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from shardwise.config import Config
from shardwise.files import new_lines
from shardwise.run.folder import RunFolder
from shardwise.run.log import log_to_stdout
from shardwise.run.metrics import Line, parse_lines
from shardwise.worker.trackers.bookmark import Bookmark, bookmark_file, place_of, server_of

log = logging.getLogger("shardwise.follower")

CATCH_UP = "catch up"  # a last word, for a run that finished earlier
DRAIN_SECONDS = 90
_DRAIN_SECONDS_AFTER_A_CRASH = 12
_SENDING_SHARE = 2 / 3  # of those; the rest is for telling the outcome
_POLL_SECONDS = 1
_LINES_PER_BOOKMARK = 100

_MLFLOW_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_WANDB_EXIT_CODES = {"finished": 0, "stopped": 255, "failed": 1}  # 255 is its own code for an interrupted run

_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
# Without these, W&B also uploads the console, the code and a description of the machine, and probes for a cloud.
_WANDB_METRICS_ONLY = {
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info", "disable_git"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    "console": "off",
}


class Ending(threading.Event):
    """Set when the launch has ended, with how, and with the time that the trackers have left."""

    outcome = "running"
    seconds = _since = math.inf
    is_catching_up = False

    def begin(self, last_word: str) -> None:
        self.is_catching_up = last_word == CATCH_UP
        self.outcome = (
            "finished" if self.is_catching_up else last_word or "failed"
        )  # a rank that is killed says nothing
        self._since = time.monotonic()
        self.seconds = _DRAIN_SECONDS_AFTER_A_CRASH if self.outcome == "failed" else DRAIN_SECONDS
        self.set()

    def note_progress(self) -> None:
        if self.is_catching_up:  # no device waits
            self._since = time.monotonic()

    def has_time(self, share: float = 1) -> bool:
        return time.monotonic() < self._since + share * self.seconds


def follow(name: str, folder: RunFolder, config: Config, ending: Ending) -> None:
    path = bookmark_file(folder, name)
    path.parent.mkdir(exist_ok=True)
    earlier = Bookmark.read(path)
    if name == "mlflow":
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        os.environ.setdefault("MLFLOW_TRACKING_URI", (path.parent / "mlruns").as_uri())
        earlier = earlier if earlier and _is_in_mlflow(earlier.id) else None
    bookmark = earlier or Bookmark()
    tracker = _tracker(name, path.parent, config, None if name == "mlflow" and not earlier else bookmark.id)
    tracker.start()
    if name == "mlflow":  # it chooses the id itself
        bookmark.id = tracker.tracker.info.run_id
    bookmark.outcome, bookmark.server = "running", server_of(name, os.environ)
    bookmark.write(path)
    if not earlier and name != "tensorboard":  # which would show the settings as a second run
        tracker.store_init_configuration(config.model_dump(mode="json") if name == "wandb" else config.learned())
    is_whole = _send(tracker, _as_they_come(folder.metrics_file, ending), bookmark, path, ending)
    _finish(name, tracker, ending.outcome)
    bookmark.outcome = ending.outcome
    bookmark.write(path)
    if not is_whole:
        _warn_of_missing_steps(name)


def _send(tracker: Any, batches: Iterator[list[Line]], bookmark: Bookmark, path: Path, ending: Ending) -> bool:
    """Returns whether there was time for all."""
    for lines in batches:
        before = bookmark.sent
        for line in filter(bookmark.lacks, lines):
            if not ending.has_time(_SENDING_SHARE):
                return False
            apart = (
                "." if tracker.name == "mlflow" else "/"
            )  # its file store would need a file and a folder of one name
            values = {key.replace("/", apart): _as_number(value) for key, value in line.items() if key != "step"}
            tracker.log(values, step=line["step"])
            bookmark.sent = place_of(line)
            ending.note_progress()
        if bookmark.sent != before:
            bookmark.write(path)
    return True


def _as_number(value: Any) -> Any:
    return math.nan if value is None else int(value) if isinstance(value, bool) else value


def _is_in_mlflow(run_id: str) -> bool:
    """It is not, after MLFLOW_TRACKING_URI has changed or somebody has deleted it."""
    import mlflow

    try:
        return mlflow.get_run(run_id).info.lifecycle_stage == "active"
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # a server that is down has not lost the run
            raise
        return False


def _tracker(name: str, home: Path, config: Config, run_id: str | None) -> Any:
    from accelerate import tracking

    title, project = home.parent.name, config.monitor.project
    if name == "tensorboard":
        return tracking.TensorBoardTracker("tensorboard", home)
    if name == "wandb":
        settings = _WANDB_METRICS_ONLY
        return tracking.WandBTracker(project, id=run_id, resume="allow", name=title, dir=home, settings=settings)
    return tracking.MLflowTracker(project, run_id=run_id, run_name=title)


def _finish(name: str, tracker: Any, outcome: str) -> None:
    """Accelerate's `finish` always reports a success."""
    if name == "mlflow":
        import mlflow

        mlflow.end_run(_MLFLOW_STATUSES[outcome])
    elif name == "wandb":
        tracker.tracker.finish(exit_code=_WANDB_EXIT_CODES[outcome])
    else:
        tracker.finish()


def _as_they_come(path: Path, ended: threading.Event) -> Iterator[list[Line]]:
    position, is_last = 0, False
    while not is_last:
        is_last = ended.wait(_POLL_SECONDS)
        whole = new_lines(path, position)
        while texts := list(islice(whole, _LINES_PER_BOOKMARK)):
            position += sum(map(len, texts))
            yield list(parse_lines(texts))


def _warn_of_missing_steps(name: str) -> None:
    log.warning("The %s tracker has not taken the last steps. The same command sends them.", name)


def _follow_or_warn(name: str, folder: RunFolder, config: Config, ending: Ending) -> None:
    try:
        follow(name, folder, config, ending)
    except Exception as error:
        goes_on = "" if ending.is_catching_up else ", and training goes on without it"
        log.warning("The %s tracker failed%s: %.300s", name, goes_on, error)


def main(folder: RunFolder, project: str, trackers: list[str]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # these ask the workers to save, and their last steps count too
        signal.signal(number, signal.SIG_IGN)
    log_to_stdout(logging.WARNING)
    os.environ.update(_NO_TELEMETRY)
    config, ending = folder.config().replace({"monitor.project": project, "monitor.trackers": trackers}), Ending()

    from accelerate import PartialState

    PartialState(cpu=True)
    threads = {
        name: threading.Thread(target=_follow_or_warn, args=(name, folder, config, ending), daemon=True)
        for name in config.monitor.trackers
    }
    for thread in threads.values():
        thread.start()
    ending.begin(sys.stdin.read())
    for name, thread in threads.items():
        while thread.is_alive() and ending.has_time():
            thread.join(_POLL_SECONDS)
        if thread.is_alive():
            _warn_of_missing_steps(name)
    os._exit(0)  # a tracker's exit handler may wait for its server


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), sys.argv[2], sys.argv[3:])
