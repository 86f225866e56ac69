"""Starts and ends the process that feeds the trackers. It needs no torch."""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.config import Config
from shardwise.config.schema.run import Monitor
from shardwise.errors import UserError
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.run.log import MESSAGES_VARIABLE, Messages
from shardwise.run.metrics import Line, last_lines
from shardwise.worker.trackers import follower
from shardwise.worker.trackers.bookmark import Bookmark, bookmark_file, server_of

if TYPE_CHECKING:
    from shardwise.worker.connect import Worker

log = logging.getLogger(__name__)

# With these, Accelerate would take the follower for one of the ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_", "PMI_", "OMPI_", "MV2_")
_START_SECONDS = 60
_SECONDS_AFTER_A_CRASH = 30  # the failure must be told soon


@contextmanager
def trackers_following(worker: "Worker") -> Iterator[None]:
    """The trackers show the launch as failed if the block raises, and as stopped if steps are left after it."""
    process = None
    if worker.ranks.is_main and worker.config.monitor.trackers:
        try:
            process = _start(worker.folder, worker.config.monitor, os.environ)
        except (UserError, OSError) as error:
            log.warning("Training goes on without trackers. %s", error)
    if process is None:
        yield
        return
    try:
        yield
        step, total = (_last_line(worker.folder) or {"step": 0})["step"], worker.folder.state().total_steps
        is_finished = worker.folder.is_last_step(step, total, worker.config.eval)
    except BaseException:
        _end(process, "failed", _SECONDS_AFTER_A_CRASH)
        raise
    _end(process, "finished" if is_finished else "stopped", _START_SECONDS + follower.DRAIN_SECONDS)
    if process.returncode:
        log.warning("The trackers' process ended with status %d. metrics.jsonl has every step.", process.returncode)


def send_missing_steps(folder: RunFolder, config: Config) -> None:
    """Brings the trackers that `config` names up to date with a finished run. A tracker's failure is only a warning."""
    env = {**os.environ, **config.cluster.env}
    try:
        last = _last_line(folder)
        if not (behind := [name for name in config.monitor.trackers if last and _is_behind(folder, name, last, env)]):
            return
        with RunLock(folder.path).held(), tempfile.NamedTemporaryFile() as said:
            log.info("Sending what is missing to %s.", " and ".join(behind))
            monitor = config.monitor.model_copy(update={"trackers": behind})
            process = _start(folder, monitor, env | {MESSAGES_VARIABLE: said.name}, stdout=subprocess.DEVNULL)
            _end(process, follower.CATCH_UP, None)
            for message in Messages(Path(said.name)).new():
                log.log(message.level, message.text)
    except (UserError, OSError, ValueError) as error:
        log.warning("The trackers were not brought up to date. %s", error)


def _is_behind(folder: RunFolder, tracker: str, last: Line, env: Mapping[str, str]) -> bool:
    if not (bookmark := Bookmark.read(bookmark_file(folder, tracker))):
        return True
    # No address is no change: `cluster.setup` may set it on the nodes alone.
    has_moved = bookmark.server is not None and server_of(tracker, env) not in ("", bookmark.server)
    return bookmark.lacks(last) or bookmark.outcome not in (None, "finished") or has_moved


def _last_line(folder: RunFolder) -> Line | None:
    return next(iter(last_lines(folder.metrics_file, 1)), None)


def _start(folder: RunFolder, monitor: Monitor, env: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    monitor.check_installed()
    own = {name: value for name, value in env.items() if not name.startswith(_RANK_VARIABLES)}
    command = [sys.executable, "-m", follower.__name__, str(folder.path), monitor.project, *monitor.trackers]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=own | {"CUDA_VISIBLE_DEVICES": ""}, **options)


def _end(process: subprocess.Popen[bytes], last_word: str, seconds: float | None) -> None:
    try:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(last_word.encode(), timeout=seconds)
    finally:
        process.kill()
        process.wait()
