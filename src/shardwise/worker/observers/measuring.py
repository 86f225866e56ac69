"""Writes `metrics.jsonl`, and a line of progress to the log."""

import logging
import resource
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shardwise.data.packing import Values
from shardwise.model.matmul import measured_peak
from shardwise.planner.flops import needed_flops, peak_flops
from shardwise.run.lifecycle import Reason
from shardwise.run.log import PROGRESS
from shardwise.run.metrics import Line, append_metrics, seconds_left
from shardwise.spec.tables import REWARDS
from shardwise.units import GIB, format_clock
from shardwise.worker.connect import Worker
from shardwise.worker.loop import Observer
from shardwise.worker.trainer import StepResult, Trainer
from shardwise.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 2


class Measuring(Observer):
    def __init__(self, worker: Worker, trainer: Trainer) -> None:
        self._worker, self._blueprint, self._total_steps = worker, trainer.engine.blueprint, trainer.steps.total
        if worker.ranks.is_main:
            stated = peak_flops(worker.config.hardware, self._blueprint.layout.precision)
            self._peak_flops = stated or measured_peak(worker.ranks.device, self._blueprint.compute_dtype)
        self._recent: deque[Line] = deque(maxlen=200)
        self._logged_at = float("-inf")
        self.between_steps: dict[str, float] = defaultdict(float)  # seconds since the last line, by field

    def after_step(self, result: StepResult) -> None:
        if result.skipped:
            self.write({"step": result.step, "skipped": True})
            log.info("Step %d is skipped, by run.skip_steps.", result.step)
            return
        worker = self._worker
        ready = result.seconds - result.waited_seconds if result.ready_seconds is None else result.ready_seconds
        own = (_peak_bytes(worker.ranks.device), result.data_seconds, ready, result.waited_seconds)
        peaks, data, readies, waits = worker.ranks.peers.each(*own).T
        between, self.between_steps = self.between_steps, defaultdict(float)
        if not worker.ranks.is_main:
            return
        flops = needed_flops(self._blueprint.architecture, worker.config.method, result.work)
        line = {
            "step": result.step,
            "loss": result.loss,
            **result.measures,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            **({} if result.loss_scale is None else {"loss_scale": result.loss_scale}),
            "tokens": result.tokens,
            "computed_tokens": result.computed_tokens,
            "label_tokens": result.label_tokens,
            "seconds": round(result.seconds, 6),
            "tokens_per_s": round(result.tokens / result.seconds, 2),
            "mfu": flops / (result.seconds * worker.ranks.size * self._peak_flops),
            "peak_memory_gib": round(float(peaks.max()) / GIB, 4),
            "data_seconds": round(float(data.mean()), 6),
            "wait_seconds": round(mean_wait(readies, waits), 6),
            "save_seconds": round(between["save_seconds"], 6),
            "eval_seconds": round(between["eval_seconds"], 6),
            **{key: round(between[key], 6) for key in ["reference_seconds"] if key in between},
            "slowest_rank": int(readies.argmax()),
        }
        self.write(line)
        self._recent.append(line)
        if time.monotonic() - self._logged_at > _LOG_EVERY_SECONDS or result.step == self._total_steps:
            self._logged_at = time.monotonic()
            left = format_clock(seconds_left(list(self._recent), self._total_steps) or 0)
            progress = f"step {result.step}/{self._total_steps}"
            accuracy = f"accuracy {line[REWARDS[0]]:.0%}  " if REWARDS[0] in line else ""
            figures = f"loss {result.loss:.4f}  {accuracy}{line['tokens_per_s']:.0f} tokens/s"
            log.info("%s  %s  %s left", progress, figures, left, extra=PROGRESS)

    def write(self, line: Line) -> None:
        if self._worker.ranks.is_main:
            self._worker.lock.verify()
            append_metrics(self._worker.folder.metrics_file, line)

    def measured(self) -> dict[str, float]:
        """This launch's figures, to set beside the plan's."""
        if not self._recent:
            return {}
        return {
            "peak_memory_gib": self._recent[-1]["peak_memory_gib"],
            "tokens_per_s_per_device": statistics.median(s["tokens_per_s"] for s in self._recent)
            / self._worker.ranks.size,
            "mfu": statistics.median(line["mfu"] for line in self._recent),
            **self.between_steps,  # after the last step
        }


class Timed(Observer):
    """Around an observer that may take long: its time is booked under `field`, and not mistaken for a hang."""

    def __init__(self, inner: Observer, activity: str, field: str, measuring: Measuring, watchdog: Watchdog) -> None:
        self._inner, self._activity, self._field = inner, activity, field
        self._measuring, self._watchdog = measuring, watchdog

    @property
    def ending(self) -> Reason | None:
        return self._inner.ending

    def at_start(self, step: int) -> None:
        with self._booked():
            self._inner.at_start(step)

    def after_step(self, result: StepResult) -> None:
        with self._booked():
            self._inner.after_step(result)

    def at_end(self, step: int) -> None:
        with self._booked():
            self._inner.at_end(step)

    @contextmanager
    def _booked(self) -> Iterator[None]:
        started = time.perf_counter()
        with self._watchdog.allowing(self._activity):
            yield
        self._measuring.between_steps[self._field] += time.perf_counter() - started


def mean_wait(readies: Values, waits: Values) -> float:
    """A rank's lead over the slowest is lost in the next collective, wherever the engine has it.

    That may be the sum of the loss, whose time is known, so the larger of the two counts and not both.
    """
    return float(np.maximum(np.max(readies) - readies, waits).mean())


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
