"""Records the steps of `monitor.profile` with `torch.profiler`, on every rank."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

from shardwise.report.profile import Operator, RankProfile, trace_file
from shardwise.worker.connect import Worker
from shardwise.worker.loop import Observer
from shardwise.worker.trainer import StepResult
from shardwise.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

Span = tuple[float, float]

_STEP = "shardwise step "
_TOP_OPERATORS = 10


class Profiling(Observer):
    def __init__(self, worker: Worker, watchdog: Watchdog, done: int, total_steps: int) -> None:
        self._worker, self._watchdog, self._window = worker, watchdog, worker.config.monitor.profiled_steps
        self._on_gpu = worker.ranks.device.type == "cuda"
        self._profiler: profile | None = None
        self._first_step, self._label = 0, ExitStack()
        if self._window and (self._window[0] > total_steps or self._window[-1] <= done):
            steps = worker.config.monitor.profile
            log.warning("monitor.profile=%s records nothing: steps %d to %d remain.", steps, done + 1, total_steps)

    def before_step(self, step: int) -> None:
        if step in self._window:
            if not self._profiler:
                self._profiler = profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self._on_gpu)
                self._first_step = step
                with self._watchdog.allowing("starting the profiler"):
                    self._profiler.start()
                    self._worker.ranks.maximum(0)  # or a late start would look like a slow collective
            self._label.enter_context(record_function(f"{_STEP}{step}"))

    def after_step(self, result: StepResult) -> None:
        self._label.close()
        if result.step + 1 not in self._window:
            self.at_end(result.step)

    def at_end(self, step: int) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            with self._watchdog.allowing("writing the profile"):
                try:
                    profiler.stop()
                    self._write(profiler, step)
                except (OSError, RuntimeError) as error:
                    log.warning("The profile was not written, and training goes on: %s", error)

    def _write(self, profiler: profile, last_step: int) -> None:
        folder, rank = self._worker.folder, self._worker.ranks.rank
        trace = trace_file(folder, rank)
        trace.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(trace))

        steps, collectives, operators = [], [], dict[str, Operator]()
        for event in profiler.events():
            span, on_device = (event.time_range.start, event.time_range.end), event.device_type != DeviceType.CPU
            if event.name.startswith(_STEP):
                steps += [] if on_device else [span]
            elif event.name.startswith("nccl" if on_device else "gloo:"):
                collectives.append(span)
            elif not on_device and not event.is_user_annotation:
                operator = operators.setdefault(event.name, Operator(name=event.name, calls=0, seconds=0))
                operator.calls += 1
                operator.seconds += (event.self_device_time_total if self._on_gpu else event.self_cpu_time_total) / 1e6
        RankProfile(
            launch=len(folder.state().launches),
            rank=rank,
            steps=(self._first_step, last_step),
            seconds=sum(end - start for start, end in steps) / 1e6,
            collective_seconds=covered(steps, collectives) / 1e6,
            operators=sorted(operators.values(), key=lambda operator: -operator.seconds)[:_TOP_OPERATORS],
        ).write(folder)
        log.info("Wrote the traces of steps %d to %d to %s.", self._first_step, last_step, trace.parent)


def covered(windows: Sequence[Span], spans: Iterable[Span]) -> float:
    """How much of the windows lies under at least one span."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += sum(max(0, min(end, close) - max(start, reached, begin)) for begin, close in windows)
        reached = max(reached, end)
    return total
