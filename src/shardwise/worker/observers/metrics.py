"""Writes `metrics.jsonl`, and a line of progress to the log."""

import logging
import resource
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise.engines.ranks import Ranks
from shardwise.model.matmul import fastest_product
from shardwise.model.precision import compute_dtype
from shardwise.plan.flops import peak_flops, step_flops
from shardwise.plan.shape import ModelShape
from shardwise.rundir.metrics import Line, append_metrics, seconds_left
from shardwise.worker.job import Job
from shardwise.worker.loop import Observer
from shardwise.worker.trainer import StepResult

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 2


class Metrics(Observer):
    def __init__(self, job: Job, shape: ModelShape, total_steps: int) -> None:
        self._job, self._shape, self._total_steps = job, shape, total_steps
        self._peak_flops = peak_flops(job.config) or measured_peak(job.ranks.device, compute_dtype(job.config))
        self._recent: deque[Line] = deque(maxlen=200)
        self._logged_at = float("-inf")
        self.between_steps: dict[str, float] = defaultdict(float)  # seconds since the last line, by field

    def after_step(self, result: StepResult) -> None:
        if result.skipped:
            self.write({"step": result.step, "skipped": True})
            log.info("Step %d is skipped, by run.skip_steps.", result.step)
            return
        job = self._job
        ready = result.seconds - result.waited_seconds if result.ready_seconds is None else result.ready_seconds
        own = (_peak_bytes(job.ranks.device), result.data_seconds, ready, result.waited_seconds)
        peaks, data, readies, waits = _of_all_ranks(own, job.ranks)
        between, self.between_steps = self.between_steps, defaultdict(float)
        if not job.ranks.is_main:
            return
        flops = step_flops(self._shape, job.config, result.groups)
        line = {
            "step": result.step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "tokens": result.tokens,
            "computed_tokens": result.computed_tokens,
            "label_tokens": result.label_tokens,
            "seconds": round(result.seconds, 6),
            "tokens_per_s": round(result.tokens / result.seconds, 2),
            "mfu": flops / (result.seconds * job.ranks.size * self._peak_flops),
            "peak_memory_gib": round(max(peaks) / 2**30, 4),
            "data_seconds": round(statistics.fmean(data), 6),
            "wait_seconds": round(mean_wait(readies, waits), 6),
            "save_seconds": round(between["save_seconds"], 6),
            "eval_seconds": round(between["eval_seconds"], 6),
            "slowest_rank": readies.index(max(readies)),
        }
        self.write(line)
        self._recent.append(line)
        if time.monotonic() - self._logged_at > _LOG_EVERY_SECONDS or result.step == self._total_steps:
            self._logged_at = time.monotonic()
            left = timedelta(seconds=round(seconds_left(list(self._recent), self._total_steps) or 0))
            progress = f"step {result.step}/{self._total_steps}"
            log.info("%s  loss %.4f  %.0f tokens/s  %s left", progress, result.loss, line["tokens_per_s"], left)

    def write(self, line: Line) -> None:
        if self._job.ranks.is_main:
            self._job.lock.verify()
            append_metrics(self._job.folder.metrics_file, line)

    def measured(self) -> dict[str, float]:
        """This launch's figures, to set beside the plan's."""
        if not self._recent:
            return {}
        return {
            "peak_memory_gib": self._recent[-1]["peak_memory_gib"],
            "tokens_per_s_per_device": statistics.median(s["tokens_per_s"] for s in self._recent)
            / self._job.ranks.size,
            "mfu": statistics.median(line["mfu"] for line in self._recent),
            **self.between_steps,  # after the last step
        }


def mean_wait(readies: Sequence[float], waits: Sequence[float]) -> float:
    """A rank's lead over the slowest is lost in the next collective, wherever the engine has it.

    That may be the sum of the loss, whose time is known, so the larger of the two counts and not both.
    """
    last = max(readies)
    return statistics.fmean(max(last - ready, wait) for ready, wait in zip(readies, waits, strict=True))


def _of_all_ranks(values: Sequence[float], ranks: Ranks) -> list[list[float]]:
    """For each value, every rank's."""
    table = torch.zeros(len(values), ranks.size, dtype=torch.float64)
    table[:, ranks.rank] = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(table, group=ranks.host_group)
    return table.tolist()


def measured_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s, for a device that has no data sheet.

    A CPU's is one thread's rate on its own clock, times the threads. By the wall clock, a machine that was busy at the
    start would show an MFU above 100% later.
    """
    if device.type == "cuda":
        return matmul_rate(device, dtype)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return threads * matmul_rate(device, dtype, time.thread_time)
    finally:
        torch.set_num_threads(threads)


def matmul_rate(device: torch.device, dtype: torch.dtype, clock: Callable[[], float] = time.perf_counter) -> float:
    size = 4096 if device.type == "cuda" else 768
    matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), list[float]()
    while len(seconds) < 5 or sum(seconds) < 0.15:  # the first few pay for page faults and cold caches
        started = clock()
        fastest_product(device, dtype)(matrix, matrix)[0, 0].item()
        seconds.append(clock() - started)
    return 2 * size**3 / min(seconds)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
