"""One job at a time holds a run folder.

A file lock would not do: on many cluster file systems it holds on one node only. So `lock.json` names the holder, which
proves that it lives by its process or, seen from another host, by touching the file. The holder checks its token before
each write, so a job that was given up for dead cannot write after its successor has started.
"""

import json
import logging
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import psutil
from filelock import SoftFileLock, Timeout

from shardwise.errors import RunError, UserError
from shardwise.files import is_elsewhere, write_atomically

log = logging.getLogger(__name__)

# A command passes its token to the workers that it starts.
TOKEN_VARIABLE = "SHARDWISE_LOCK"

HEARTBEAT_SECONDS = 10
STALE_SECONDS = 90
_MOST_SKEW_SECONDS = 900
_ORPHAN_WAIT_SECONDS = 120
_CACHED_SECONDS = 70  # NFS may take a minute to show a new file

_seen_dead: set[str] = set()  # tokens; one command asks several times


@dataclass
class Holder:
    token: str
    host: str
    processes: list[tuple[int, float]]  # id and start time; the one that took the lock comes first
    job_id: str | None = None
    restarts: str | None = None  # tells one attempt of a SLURM job from the next
    folder: str | None = None  # tells the run from a copy of it

    def describe(self) -> str:
        return f"SLURM job {self.job_id}" if self.job_id else f"process {self.processes[0][0]} on {self.host}"

    def living_processes(self) -> list[bool] | None:
        """None on another host, where they cannot be seen."""
        if self.host != socket.gethostname():
            return None
        return [is_running(pid, started) for pid, started in self.processes]


class RunLock:
    def __init__(self, folder: Path, token: str | None = None) -> None:
        self._path = folder / "lock.json"
        self.token = token or uuid.uuid4().hex

    def holder(self) -> Holder | None:
        """The living holder, if any."""
        if (holder := self._read()) is None or is_elsewhere(holder.folder, self._path.parent):
            return None
        living = holder.living_processes()
        return holder if (self._silent_seconds() < STALE_SECONDS if living is None else any(living)) else None

    def check_free(self) -> None:
        deadline, told = time.monotonic() + _ORPHAN_WAIT_SECONDS, False
        while holder := self._rival():
            living = holder.living_processes()
            if living is None or living[0] or time.monotonic() > deadline:
                raise self._in_use(holder)
            if not told:
                log.info("The last command on this run was killed. Waiting for its workers to save and stop.")
                told = True
            time.sleep(0.2)
        self._check_silent()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Takes the lock, or joins the command that holds it with the same token."""
        self.check_free()
        with self._one_at_a_time():
            if rival := self._rival():
                raise self._in_use(rival)
            holder = self.holder()
            joined = holder is not None and holder.token == self.token
            if not (holder and joined):
                holder = Holder(self.token, socket.gethostname(), [], *slurm_attempt(), str(self._path.parent))
            if holder.host == socket.gethostname():
                holder.processes.append((os.getpid(), start_time(os.getpid()) or 0.0))
            write_atomically(self._path, json.dumps(asdict(holder)))
        released = threading.Event()
        threading.Thread(target=self._beat, args=(released,), daemon=True).start()
        try:
            yield
        finally:
            released.set()
            if not joined and self.is_ours():
                self._path.unlink(missing_ok=True)

    def break_lock(self) -> None:
        """For a holder that is known, from the scheduler, to have ended."""
        self._path.unlink(missing_ok=True)

    def is_written(self) -> bool:
        """Whether there is a lock at all, living or not."""
        return self._read() is not None

    def is_ours(self) -> bool:
        holder = self._read()
        return holder is not None and holder.token == self.token

    def verify(self) -> None:
        if not self.is_ours():
            raise RunError(f"Another job has taken over {self._path.parent}, so this one ends without writing.")

    def await_sight(self) -> None:
        """For a rank on another node: a lock that has just been taken shows whether it has the folder, or a copy."""
        deadline = time.monotonic() + min(_CACHED_SECONDS, float(os.environ.get("SHARDWISE_CONNECT_SECONDS", "inf")))
        while not self.is_ours():
            if time.monotonic() > deadline:
                raise UserError(
                    f"{socket.gethostname()} does not see the run folder. Its {self._path.parent} is not the first "
                    "node's. Put run.dir on a file system that all nodes share."
                )
            time.sleep(0.5)

    def _rival(self) -> Holder | None:
        holder = self.holder()
        return holder if holder and holder.token != self.token and not _is_earlier_attempt(holder) else None

    def _in_use(self, holder: Holder) -> UserError:
        unseen = holder.living_processes() is None
        dead = f" If it has died, the folder is free after {STALE_SECONDS} s." if unseen else ""
        return UserError(
            f"{self._path.parent} is in use by {holder.describe()}. "
            f"Stop it with `shardwise stop`, or choose another run.dir.{dead}"
        )

    def _silent_seconds(self) -> float:
        """By the file system's clock, which is the one that NFS stamps the heartbeat with."""
        now = time.time()
        with suppress(OSError), tempfile.TemporaryFile(dir=self._path.parent) as probe:
            now = os.fstat(probe.fileno()).st_mtime
        return now - self._last_beat()

    def _check_silent(self) -> None:
        """Other file systems stamp it with the holder's clock, so a beat is waited for before a takeover."""
        holder = self._read()
        if not holder or holder.living_processes() is not None or _is_earlier_attempt(holder):
            return
        if holder.token not in _seen_dead and STALE_SECONDS <= self._silent_seconds() < _MOST_SKEW_SECONDS:
            log.info("Making sure that %s has ended.", holder.describe())
            before = self._last_beat()
            time.sleep(1.2 * HEARTBEAT_SECONDS)
            if self._last_beat() > before:
                raise self._in_use(holder)
            _seen_dead.add(holder.token)

    def _last_beat(self) -> float:
        try:
            return self._path.stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def _read(self) -> Holder | None:
        try:
            stored = json.loads(self._path.read_bytes())
            return Holder(**{field.name: stored[field.name] for field in fields(Holder) if field.name in stored})
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
            return None

    def _beat(self, released: threading.Event) -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # a file system's hiccup must not end the heartbeat
                if self.is_ours():
                    os.utime(self._path)

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        """Two jobs may find the lock free at the same instant. This guard is held for milliseconds."""
        guard = SoftFileLock(self._path.with_name(".lock-guard"))
        try:
            guard.acquire(timeout=5)
        except Timeout:
            Path(guard.lock_file).unlink(missing_ok=True)
            guard.acquire(timeout=5)
        try:
            yield
        finally:
            guard.release()


def slurm_attempt() -> tuple[str | None, str | None]:
    """This process's job and its restart count. An array's last task has the id of the whole array, so use `7_3`."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id and (task := os.environ.get("SLURM_ARRAY_TASK_ID")):
        job_id = f"{os.environ.get('SLURM_ARRAY_JOB_ID', job_id)}_{task}"
    return job_id, job_id and os.environ.get("SLURM_RESTART_COUNT", "0")


def node_name() -> str:
    """As SLURM knows this machine, which need not be by its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _is_earlier_attempt(holder: Holder) -> bool:
    """SLURM restarted this job, so it has given the holder up, whether or not that still runs on a lost node."""
    job_id, restarts = slurm_attempt()
    return bool(job_id) and holder.job_id == job_id and int(holder.restarts or 0) < int(restarts or 0)


def is_running(pid: int, started: float) -> bool:
    """The start time tells the process from a later one with the same id."""
    found = start_time(pid)
    return found is not None and abs(found - started) < 2


def start_time(pid: int) -> float | None:
    """Seconds since boot, so that a corrected clock does not change it."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None
