"""Starts a program on this machine, or in the allocation that this process is in, and follows it."""

import os
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import psutil

from shardwise.launchers.ending import conclude, disk_shortage, launch_facts
from shardwise.launchers.program import Program
from shardwise.launchers.slurm.allocation import allocation_command
from shardwise.run.launch_notes import LaunchNotes
from shardwise.run.lifecycle import Policy, Verdict
from shardwise.run.lock import TOKEN_VARIABLE
from shardwise.run.log import MARK, MESSAGES_VARIABLE, Messages
from shardwise.run.record import Record


class ProcessTree:
    """A command and all that it starts, with their output in `log`."""

    def __init__(self, command: Sequence[str], log: Path, env: Mapping[str, str], *, own_session: bool = True) -> None:
        """In a session of its own, Ctrl-C reaches only this process, which then asks for a clean stop."""
        self._descendants, self._next_search = set[psutil.Process](), 0.0
        with log.open("ab") as output:
            self.root = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **env},
                start_new_session=own_session,
            )

    def is_running(self) -> bool:
        """Ranks outlive a killed launcher for as long as it takes them to save."""
        if self.root.poll() is not None:
            return any(map(_is_alive, self._descendants))
        if time.monotonic() > self._next_search:  # it reads all of /proc
            self._next_search = time.monotonic() + 1
            self._find_children()
        return True

    def end(self, grace_seconds: float = 0) -> None:
        """torchrun and srun end their ranks when asked. Whatever is left after the grace is killed."""
        self._find_children()
        if grace_seconds:
            self.root.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.root.wait(grace_seconds)
            self._find_children()
        processes = set(self._descendants)
        for process in self._descendants:
            with suppress(psutil.Error):
                processes.update(process.children(recursive=True))
        self.root.kill()
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        self.root.wait()
        psutil.wait_procs([process for process in processes if _is_alive(process)], timeout=1)

    def _find_children(self) -> None:
        """While they can be found: ranks have sessions of their own."""
        if self.root.poll() is None:
            with suppress(psutil.Error):
                self._descendants.update(psutil.Process(self.root.pid).children())


class LocalLaunch:
    """One launch of a run, by the holder of its lock."""

    def __init__(self, program: Program, record: Record, env: Mapping[str, str] | None = None) -> None:
        self._program, self._record, folder = program, record, record.folder
        self.log = folder.logs / f"{datetime.now():%Y%m%d-%H%M%S}.log"
        notes = LaunchNotes.of(folder.path, uuid.uuid4().hex[:8]).open(len(folder.state().launches), self.log)
        self.log_offset = notes.start().log_offset
        record.starting(job_id=None)
        self.messages = Messages(notes.path / "messages.jsonl")
        own = {TOKEN_VARIABLE: record.lock.token, MESSAGES_VARIABLE: str(self.messages.path), **notes.environment}
        command = allocation_command(program.config, folder) or ["bash", str(folder.launch / "run.sh")]
        self.processes = ProcessTree(command, self.log, {**(env or {}), **own})

    def end(self) -> None:
        """Kills whatever is left."""
        self.processes.end()
        self._program.clean_up()

    def conclude(self, *, was_killed_on_purpose: bool = False) -> Verdict:
        folder = self._record.folder
        facts = launch_facts(
            folder.path,
            self.log,
            was_killed_on_purpose=was_killed_on_purpose,
            launcher_status=self.processes.root.returncode,
            disk_shortage=disk_shortage(folder),
        )
        verdict = conclude(self._record, facts, Policy(steps_down=True), self._program)
        last_line = f"Failed: {verdict.message}" if verdict.message else folder.outcome()
        with suppress(OSError), self.log.open("a", errors="backslashreplace") as file:  # the disk may be full
            print(MARK, *last_line.splitlines(), file=file)
        return verdict


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C, SIGTERM and a closed terminal's SIGHUP instead of dying of them."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT or not caught:  # only a second Ctrl-C means "at once"; schedulers repeat SIGTERM
            caught.append(number)

    numbers = stop_signals()
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in numbers if on_main_thread}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def stop_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
