"""A hang explains itself: a thread on each rank notices it, names the rank that is behind, and ends the job."""

import faulthandler
import logging
import os
import shutil
import signal
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn, Self

from shardwise.errors import UserError
from shardwise.rundir.report import write_report
from shardwise.worker import rollcall
from shardwise.worker.job import Job
from shardwise.worker.loop import Observer
from shardwise.worker.private import collectives_begun
from shardwise.worker.rollcall import Answer, RollCall
from shardwise.worker.trainer import StepResult

log = logging.getLogger(__name__)

HANG_EXIT_CODE = 71

STEP_MULTIPLE = 10  # of the slowest recent step
LONG_SECONDS = 50 * 60  # for the first step, an evaluation or a save; collectives time out after an hour
_RECORD_SECONDS = 60


class _Member(NamedTuple):
    host: str
    node: str | None
    pid: int


class Watchdog(Observer):
    """A rank that has stalled for a while keeps saying where it is. At the limit it reads what the others say."""

    def __init__(self, job: Job) -> None:
        self._job, self._least_seconds = job, 60 * (job.config.monitor.hang_minutes or 0)
        own = _Member(socket.gethostname(), os.environ.get("GROUP_RANK"), os.getpid())
        self._members: list[_Member] = job.ranks.gather(own)
        launch = job.ranks.gather(uuid.uuid4().hex[:8])[0]
        self._roll = RollCall(job.folder.logs / f".stalled-{launch}", job.ranks.rank, job.ranks.size)
        self._tick = min(0.25, self._least_seconds / 20)
        self._recent: deque[float] = deque(maxlen=50)
        self._limit, self._steps, self._marks, self._collectives = self._least_seconds, 0, 0, collectives_begun()
        self._activity, self._is_long = "the start", True
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        if self._least_seconds:
            # A rank that cannot answer still prints its stacks on this signal, and then dies of it.
            faulthandler.register(signal.SIGUSR2, chain=True)
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._stopped.set()
        if self._job.ranks.is_main and not error:
            for roll in self._job.folder.logs.glob(".stalled-*"):  # also those of earlier launches
                shutil.rmtree(roll, ignore_errors=True)

    def before_step(self, step: int) -> None:
        self._activity, self._is_long, self._collectives = f"step {step}", not self._steps, collectives_begun()
        self.mark()

    def after_step(self, result: StepResult) -> None:
        if result.skipped:
            return
        if self._steps:  # the first also compiles and warms up
            self._recent.append(result.seconds)
        self._steps += 1
        self._limit = max(self._least_seconds, STEP_MULTIPLE * max(self._recent, default=result.seconds))
        self._activity, self._is_long = f"the end of step {result.step}", False
        self.mark()

    @contextmanager
    def allowing(self, activity: str) -> Iterator[None]:
        """For work that may take much longer than a step."""
        before = self._activity, self._is_long
        self._activity, self._is_long = activity, True
        self.mark()
        yield
        self._activity, self._is_long = before
        self.mark()

    def mark(self) -> None:
        self._marks += 1

    def _watch(self) -> None:
        while not self._stopped.is_set():
            try:
                self._watch_until_next_mark()
            except OSError:  # the file system's hiccup
                time.sleep(self._tick)

    def _watch_until_next_mark(self) -> None:
        """Time is counted in ticks, so that a job that was suspended as a whole does not wake to a hang."""
        marks, limit, stalled, written = self._marks, self._limit, 0.0, 0
        next_answer, next_call, written_at = limit / 4, limit / 2, 0.0
        while not self._stopped.wait(self._tick) and self._marks == marks:
            stalled += self._tick
            if stalled > limit / 2 and self._roll.silent() is not None:
                self._end_this_node()
            if stalled >= next_answer:
                self._roll.answer(self._answer())
                next_answer += limit / 8
            if stalled >= next_call:
                next_call += limit / 2
                if (now_written := self._checkpoint_bytes()) != written:
                    written, written_at = now_written, stalled
                answers = self._roll.answers()  # the first call only learns which are old
                is_too_long = stalled - written_at > max(limit, LONG_SECONDS)
                if stalled >= limit and self._is_hung(answers, is_too_long) and self._marks == marks:
                    self._give_up(answers, stalled)
        if stalled >= limit / 4 and not self._stopped.is_set():  # or a rank that is still busy would miss this one
            self._roll.answer(self._answer())

    def _is_hung(self, answers: Mapping[int, Answer], is_too_long: bool) -> bool:
        if is_too_long or len(answers) < len(self._members):
            return True
        return not any(answers[rank].is_long for rank in rollcall.furthest_behind(answers))

    def _answer(self) -> Answer:
        has_stages = self._job.config.parallel.pipeline > 1  # which begin different numbers of collectives
        return Answer(
            beat=time.monotonic_ns(),
            marks=self._marks,
            collectives=0 if has_stages else collectives_begun() - self._collectives,
            activity=self._activity,
            is_long=self._is_long,
            stack=rollcall.main_stack(),
        )

    def _checkpoint_bytes(self) -> int:
        """A save whose files still grow is not hanging."""
        return sum(path.stat().st_size for path in self._job.folder.checkpoints.glob(".partial-*/*"))

    def _give_up(self, answers: Mapping[int, Answer], stalled: float) -> NoReturn:
        """The first rank that answers keeps the record. Any rank's end ends the others, so they wait for it."""
        rank = self._job.ranks.rank
        if rank == min(answers, default=rank):
            with suppress(OSError, UserError):
                self._record(answers, stalled)
            with suppress(OSError):
                self._roll.close([rank for rank in range(len(self._members)) if rank not in answers])
        else:
            deadline = time.monotonic() + _RECORD_SECONDS
            while self._roll.silent() is None and time.monotonic() < deadline:
                time.sleep(self._tick)
        self._end_this_node()

    def _record(self, answers: Mapping[int, Answer], stalled: float) -> None:
        job = self._job
        verdict = rollcall.blame(answers, [member.host for member in self._members])
        message = (
            f"The job hung in {self._activity}, with no progress for {stalled:.0f} s. {verdict} "
            "The log has the stacks. The same command continues from the last checkpoint."
        )
        log.error(message)
        print(rollcall.stacks(answers), flush=True)
        if job.lock.is_ours():
            job.folder.record_end("failed", "hang", message)
            write_report(job.folder)

    def _end_this_node(self) -> NoReturn:
        """The launcher would wait an hour for a stuck rank to save, so its siblings end it."""
        own = self._members[self._job.ranks.rank]
        siblings = {rank: each.pid for rank, each in enumerate(self._members) if each.node == own.node and each != own}
        silent = self._roll.silent() or []
        if self._job.ranks.rank < min(siblings.keys() - silent, default=len(self._members)):  # one of us asks
            for rank in siblings.keys() & silent:
                print(f"Stack of rank {rank}, which did not answer:", flush=True)
                _send(siblings[rank], signal.SIGUSR2, signal.SIGCONT)
                time.sleep(0.05)
        time.sleep(0.5)  # less than the lifeline leaves us, once one of them has died
        for pid in siblings.values():
            _send(pid, signal.SIGKILL)
        os._exit(HANG_EXIT_CODE)


def _send(pid: int, *signals: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        for number in signals:
            os.kill(pid, number)
