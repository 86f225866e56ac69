"""A thread on each rank that reports where the rank is while it makes no progress. `launchers/hangs.py` decides."""

import faulthandler
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from shardwise.private import collectives_begun
from shardwise.run.launch_notes import REPORTS_PER_LIMIT, Hosts, Stall
from shardwise.spec.layout import Layout
from shardwise.worker.connect import Worker
from shardwise.worker.loop import Observer
from shardwise.worker.trainer import StepResult

STEP_MULTIPLE = 10  # of the slowest recent step, that counts as a hang


class Watchdog(Observer):
    def __init__(self, worker: Worker, layout: Layout) -> None:
        self._worker, self._least_seconds = worker, 60 * (worker.config.monitor.hang_minutes or 0)
        self._has_stages = layout.pipeline > 1  # which begin different numbers of collectives
        hosts = worker.ranks.gather(socket.gethostname())
        if worker.ranks.is_main:
            worker.notes.write(Hosts(by_rank=hosts))
        self._recent: deque[float] = deque(maxlen=50)
        self._limit, self._steps, self._marks, self._collectives = self._least_seconds, 0, 0, collectives_begun()
        self._activity, self._is_long = "the start", True
        self._stopped, self._thread = threading.Event(), threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self._least_seconds:
            # A rank that cannot report still prints its stacks on this signal, and then dies of it.
            faulthandler.register(signal.SIGUSR2, chain=True)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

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
        """Time is counted in ticks, so that a job that was suspended as a whole does not wake to a hang."""
        period = self._least_seconds / REPORTS_PER_LIMIT
        tick = min(0.25, period / 2)
        while not self._stopped.is_set():
            marks, limit, stalled, next_report = self._marks, self._limit, 0.0, self._limit / 4
            while not self._stopped.wait(tick) and self._marks == marks:
                stalled += tick
                if stalled >= next_report:
                    self._report(stalled, limit)
                    next_report += period
            if stalled >= limit / 4:  # it goes on, and must not be missed while another rank is still busy
                self._report(0, limit)

    def _report(self, seconds: float, limit: float) -> None:
        rank, main_thread = self._worker.ranks.rank, threading.main_thread().ident or 0
        stall = Stall(
            rank=rank,
            beat=time.monotonic_ns(),
            seconds=seconds,
            limit=limit,
            marks=self._marks,
            collectives=0 if self._has_stages else collectives_begun() - self._collectives,
            activity=self._activity,
            is_long=self._is_long,
            stack="".join(traceback.format_stack(sys._current_frames()[main_thread])),
        )
        self._worker.notes.write(stall, str(rank))
