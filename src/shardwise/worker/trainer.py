"""One step, and one evaluation: from the examples' numbers to the engine."""

import math
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from shardwise.config.schema.learning import Optim
from shardwise.data.packing import Group, MicroBatch, computed_tokens, label_count, micro_batch, micro_batches, pack
from shardwise.data.steps import Steps
from shardwise.data.store import Example, TokenData, TokenStore
from shardwise.engines.base import Engine, NotFiniteError
from shardwise.objectives import Objective

_EVAL_EXAMPLES_PER_REPLICA = 64
_MOST_NAMED_ROWS = 64


@dataclass(frozen=True)
class _Packed:
    examples: list[Example]
    groups: list[Group]  # of every replica
    batches: list[MicroBatch]  # of this one


@dataclass(frozen=True)
class StepResult:
    step: int
    skipped: bool = False  # by `run.skip_steps`; nothing was computed
    loss: float = 0.0
    grad_norm: float = 0.0
    lr: float = 0.0
    groups: Sequence[Group] = ()  # of all replicas
    tokens: int = 0
    computed_tokens: int = 0
    label_tokens: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    ready_seconds: float | None = None  # until this rank's last forward pass had ended
    waited_seconds: float = 0.0  # in the sum of the loss over ranks


class Trainer:
    def __init__(self, engine: Engine, objective: Objective, data: TokenData) -> None:
        self.config, self.engine, self.objective, self.data = engine.config, engine, objective, data
        self.steps = Steps(len(data.train), self.config.train)
        self._share = engine.layout.share_prefixes
        self._forward = _ForwardTimer(engine.model, engine.ranks.device)
        self._packed_ahead: dict[int, _Packed] = {}
        self._data_seconds = 0.0  # for which the device had nothing to do

    def step(self, step: int) -> StepResult:
        if step in (self.config.run.skip_steps or ()):
            return StepResult(step, skipped=True)
        started = time.perf_counter()
        self._forward.start()
        packed = self._packed_ahead.get(step) or self._packed(step)
        self._data_seconds = time.perf_counter() - started
        weighing = self.objective.weigh(packed.examples, lambda: self.engine.sequence_losses(packed.batches))
        batches, divisor = [batch.weighted(weighing.weights) for batch in packed.batches], weighing.divisor or 1

        # Seeded by the step, so that a checkpoint needs no generator state.
        torch.manual_seed(zlib.crc32(f"{self.config.train.seed}/{step}/{self.engine.dropout_stream}".encode()))
        lr = learning_rate(self.config.optim, step, self.steps.total)
        try:
            summed, grad_norm = self.engine.train_step(batches, divisor, lr, lambda: self._pack_ahead(step))
        except NotFiniteError as error:
            raise NotFiniteError(f"{error} at step {step}. {self._way_past(step)}") from None
        if self.engine.ranks.device.type == "cuda":
            torch.cuda.synchronize()  # or the optimizer's time would be booked to the next step
        return StepResult(
            step=step,
            loss=(summed if weighing.summed_loss is None else weighing.summed_loss) / divisor,
            grad_norm=grad_norm,
            lr=lr,
            groups=packed.groups,
            tokens=sum(len(sequence.tokens) for group in packed.groups for sequence in group),
            computed_tokens=sum(computed_tokens(group, self._share) for group in packed.groups),
            label_tokens=sum(map(label_count, packed.groups)),
            seconds=time.perf_counter() - started,
            data_seconds=self._data_seconds,
            ready_seconds=self._forward.seconds() if self.engine.layout.pipeline == 1 else None,
            waited_seconds=self.engine.waited_seconds,
        )

    def evaluate(self, store: TokenStore) -> float:
        summed, divisor = self.summed_loss(store, range(len(store)), lambda: None)
        return summed / (divisor or 1)

    def summed_loss(
        self, store: TokenStore, examples: Sequence[int], on_progress: Callable[[], None]
    ) -> tuple[float, float]:
        """With what it is to be divided by."""
        summed, divisor, size = 0.0, 0.0, _EVAL_EXAMPLES_PER_REPLICA * self.engine.layout.replicas
        for start in range(0, len(examples), size):
            packed = self._micro_batches(store, examples[start : start + size])
            losses = self.engine.sequence_losses(packed.batches)
            weighing = self.objective.weigh(packed.examples, losses.copy)
            summed += float(weighing.weights @ losses) if weighing.summed_loss is None else weighing.summed_loss
            divisor += weighing.divisor
            on_progress()
        return summed, divisor

    def first_micro_batch(self, step: int) -> MicroBatch:
        """The largest of that step, which is never an idle replica's."""
        groups = self._packed(step).groups
        return micro_batch(max(groups, key=lambda group: computed_tokens(group, self._share)), self._share)

    def _pack_ahead(self, step: int) -> None:
        """Not in a thread, which would hold Python's lock just when the kernels have to be launched."""
        if step < self.steps.total:
            started = time.perf_counter()
            self._packed_ahead = {step + 1: self._packed(step + 1)}
            is_hidden = self.engine.ranks.device.type == "cuda" and not torch.cuda.current_stream().query()
            self._data_seconds += 0 if is_hidden else time.perf_counter() - started

    def _packed(self, step: int) -> _Packed:
        return self._micro_batches(self.data.train, self.steps.examples(step))

    def _way_past(self, step: int) -> str:
        places = dict.fromkeys(
            self.data.train.origin(index) or f"example {index + 1}" for index in sorted(self.steps.examples(step))
        )
        rows = "; ".join(list(places)[:_MOST_NAMED_ROWS])
        more = f"; and {len(places) - _MOST_NAMED_ROWS:,} more" if len(places) > _MOST_NAMED_ROWS else ""
        skipped = ",".join(map(str, sorted([*(self.config.run.skip_steps or ()), step])))
        setting = f"'run.skip_steps=[{skipped}]'" if "," in skipped else f"run.skip_steps={skipped}"  # not a sweep
        return (
            f"It changed nothing, and the steps before it are saved. Its rows: {rows}{more}. "
            f"To go on past it, repeat the command with {setting} added. "
            "If the next step fails too, look for broken weights, or start again with a lower optim.lr."
        )

    def _micro_batches(self, store: TokenStore, numbers: Iterable[int]) -> _Packed:
        layout, examples = self.engine.layout, [store[number] for number in numbers]
        sequences = [sequence for example in examples for sequence in example]
        by_replica = pack(sequences, layout.replicas, layout.micro_tokens, self._share)
        own = micro_batches(by_replica[self.engine.replica], self._share, sequences)
        return _Packed(examples, [group for groups in by_replica for group in groups], own)


class _ForwardTimer:
    """When this rank's last forward pass ended. On a GPU it records events, which make the host wait for nothing."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._times = [0.0, 0.0]
        model.register_forward_hook(lambda *_: self._note(1))

    def start(self) -> None:
        self._note(0)
        self._note(1)

    def seconds(self) -> float:
        """Since `start`. The device must have caught up."""
        return self._events[0].elapsed_time(self._events[1]) / 1000 if self._events else self._times[1] - self._times[0]

    def _note(self, which: int) -> None:
        self._times[which] = time.perf_counter()
        if self._events:
            self._events[which].record()


def learning_rate(optim: Optim, step: int, total_steps: int) -> float:
    """Steps count from 1. The decay would reach 0 one step after the last, so no step is wasted."""
    warmup = math.ceil(round(optim.warmup_ratio * total_steps, 6)) if optim.warmup_steps is None else optim.warmup_steps
    if step <= warmup:
        return optim.lr * step / warmup
    progress = (step - warmup - 1) / (total_steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optim.lr * factors[optim.schedule]


def updates_until(step: int, skipped: Collection[int] | None) -> int:
    """Adam's own count of steps."""
    return step - sum(each <= step for each in skipped or ())
