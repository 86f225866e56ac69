"""One step, and one evaluation: from the examples' numbers to the engine."""

import logging
import math
import time
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial

import numpy as np
import torch
from torch import nn

from shardwise.config.schema.learning import Optim
from shardwise.data import packing
from shardwise.data.dataset import Dataset
from shardwise.data.packing import Group, MicroBatch, Values, computed_tokens, micro_batches
from shardwise.data.peers import ALONE
from shardwise.data.share import Packer, Read, Share
from shardwise.data.steps import Steps
from shardwise.data.store import TokenData
from shardwise.engines.base import Engine, NotFiniteError
from shardwise.errors import RunError
from shardwise.model.compare import TOLERANCES
from shardwise.objectives import create_objective
from shardwise.objectives.base import Measure, Step, Weighing, measure
from shardwise.planner.flops import Work, group_work
from shardwise.planner.limits import keeps_examples_together

log = logging.getLogger(__name__)

_EVAL_EXAMPLES_PER_REPLICA = 64
_MOST_NAMED_ROWS = 64


@dataclass(frozen=True)
class StepResult:
    step: int
    skipped: bool = False  # by `run.skip_steps`; nothing was computed
    loss: float = 0.0
    measures: Mapping[str, float] = field(default_factory=dict)  # the objective's others
    grad_norm: float = 0.0
    lr: float = 0.0
    loss_scale: float | None = None
    groups: Sequence[Group] = ()  # that this rank has packed
    work: Work = field(default_factory=Work)  # of all replicas
    label_tokens: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    ready_seconds: float | None = None  # until this rank's last forward pass had ended
    waited_seconds: float = 0.0  # in the sum of the loss over ranks

    @property
    def tokens(self) -> int:
        return round(self.work.keys)

    @property
    def computed_tokens(self) -> int:
        return round(self.work.rows)


class Trainer:
    def __init__(self, engine: Engine, data: TokenData) -> None:
        self.config, self.engine, self.data = engine.config, engine, data
        self.objective = create_objective(self.config.objective)
        self.train = Dataset.for_training(self.config, data.train)
        self.held_out = Dataset.held_out(self.config, data.eval) if data.eval else None
        self.steps = Steps.of(data.train, self.config.train)
        self._share = engine.layout.share_prefixes
        self._together = keeps_examples_together(self.config.objective.spec, engine.model.is_packed)
        self._forward = _ForwardTimer(engine.model, engine.ranks.device)
        self._peers = ALONE if engine.layout.replicas <= packing.FEW_REPLICAS else engine.ranks.peers
        self._packer = Packer(engine.layout, engine.replica, self._together, self._peers)
        self._packed_ahead: dict[int, tuple[list[int], Callable[[], Share]]] = {}
        self._data_seconds = 0.0  # for which the device had nothing to do

    def step(self, step: int) -> StepResult:
        if step in (self.config.run.skip_steps or ()):
            return StepResult(step, skipped=True)
        started = time.perf_counter()
        self._forward.start()
        indices, finish_packing = self._packed_ahead.get(step) or self._packed(step)
        packed = finish_packing()
        self._data_seconds = time.perf_counter() - started
        mismatched = indices if self.train.objective.has_mismatches else []
        mismatch_losses = self.losses(mismatched, lambda index: self.train[index].mismatches)
        examples = Step(self.train, indices, mismatch_losses, self._peers)
        weighing = self.objective(examples)
        if callable(weights := weighing.weights) and not self._together:
            own = np.concatenate([batch.label_sequences for batch in packed.batches])
            weights = weights(own, self.engine.sequence_losses(packed.batches))
        batches = [batch.weighted(weights) for batch in packed.batches]
        # Seeded by the step, so that a checkpoint needs no generator state.
        torch.manual_seed(zlib.crc32(f"{self.config.train.seed}/{step}/{self.engine.dropout_stream}".encode()))
        lr = learning_rate(self.config.optim, step, self.steps.total)
        try:
            losses, norm = self.engine.train_step(
                batches, examples.labels or 1, lr, partial(self._pack_ahead, step), partial(_check_objective, weighing)
            )
        except NotFiniteError as error:
            raise NotFiniteError(f"{error} at step {step}. {self._way_past(step)}") from None
        measures = {name: each.mean() for name, each in weighing.measures(losses).items()}
        if examples.reference and updates_until(step, self.config.run.skip_steps) == 1:
            self._check_reference(examples, losses, measures["loss"])
        if self.engine.ranks.device.type == "cuda":
            torch.cuda.synchronize()  # or the optimizer's time would be booked to the next step
        return StepResult(
            step=step,
            loss=measures.pop("loss"),
            measures=measures,
            grad_norm=norm,
            lr=lr,
            loss_scale=self.engine.loss_scale,
            groups=packed.groups,
            work=self._work(packed.groups),
            label_tokens=examples.labels,
            seconds=time.perf_counter() - started,
            data_seconds=self._data_seconds,
            ready_seconds=self._forward.seconds() if self.engine.layout.pipeline == 1 else None,
            waited_seconds=self.engine.waited_seconds,
        )

    def evaluate(
        self, on_progress: Callable[[], None] = lambda: None, *, untrained: bool = False
    ) -> dict[str, Measure]:
        """On the held-out data. An `untrained` model is its own reference, so that need not be computed again."""
        assert self.held_out
        if not untrained or (scored := self.held_out.reference) is None:
            scored = self.scored(self.held_out, range(len(self.held_out)), on_progress)
        return measure(self.objective, self.held_out, scored, self._peers)

    def scored(self, dataset: Dataset, indices: Sequence[int], on_progress: Callable[[], None]) -> Values:
        """The losses of all that those examples have scored."""
        parts, size = [], _EVAL_EXAMPLES_PER_REPLICA * self.engine.layout.replicas
        for start in range(0, len(indices), size):
            parts.append(self.losses(indices[start : start + size], lambda index: dataset[index].scored))
            on_progress()
        return np.concatenate(parts)

    def losses(self, indices: Sequence[int], read: Read) -> Values:
        """Of each sequence that `read` gives for those examples, with no gradient."""
        batches = self._packer.begin(indices, read)().batches if indices else []
        return self.engine.sequence_losses(batches) if batches else np.empty(0)

    def first_micro_batch(self, step: int) -> MicroBatch:
        """The largest that this rank packs of that step, and never an idle replica's."""
        indices, finish_packing = self._packed(step)
        largest = max(finish_packing().groups, key=lambda group: computed_tokens(group, self._share))
        group = largest or self.train[indices[0]].sequences[:1]
        return micro_batches([group], self._share, group)[0]

    def _pack_ahead(self, step: int) -> None:
        """Not in a thread, which would hold Python's lock just when the kernels have to be launched."""
        if step < self.steps.total:
            started = time.perf_counter()
            self._packed_ahead = {step + 1: self._packed(step + 1)}
            is_hidden = self.engine.ranks.device.type == "cuda" and not torch.cuda.current_stream().query()
            self._data_seconds += 0 if is_hidden else time.perf_counter() - started

    def _packed(self, step: int) -> tuple[list[int], Callable[[], Share]]:
        indices = self.steps.examples(step)
        return indices, self._packer.begin(indices, lambda index: self.train[index].sequences)

    def _work(self, groups: Sequence[Group]) -> Work:
        own = sum((group_work(self.engine.blueprint.architecture, group, self._share) for group in groups), Work())
        copies = 1 if self._peers is ALONE else self.engine.layout.world_size // self.engine.layout.replicas
        return Work(*(self._peers.sum(np.array(astuple(own), float)) / copies).tolist())

    def _check_reference(self, examples: Step, losses: Values, loss: float) -> None:
        """Before its first update the model is its reference. For DPO, that makes the loss ln 2."""
        assert examples.reference
        error = np.abs(losses - examples.reference[0]).sum() / (losses.sum() + examples.labels)
        if not error < TOLERANCES[self.engine.model.compute_dtype]:
            raise RunError(
                f"The first loss is {loss:.4f}: before any update, the model's log-probabilities differ from the "
                f"stored reference's by {error:.2g} of themselves. Either the model is noisy in training, or those "
                "are of other weights: then delete reference/ in the run's launch/ and in SHARDWISE_CACHE."
            )
        log.info("The first loss is %.4f, and the model agrees with its reference, as it must.", loss)

    def _way_past(self, step: int) -> str:
        places = dict.fromkeys(map(self.data.train.place, sorted(self.steps.examples(step))))
        rows = "; ".join(list(places)[:_MOST_NAMED_ROWS])
        more = f"; and {len(places) - _MOST_NAMED_ROWS:,} more" if len(places) > _MOST_NAMED_ROWS else ""
        skipped = ",".join(map(str, sorted([*(self.config.run.skip_steps or ()), step])))
        setting = f"'run.skip_steps=[{skipped}]'" if "," in skipped else f"run.skip_steps={skipped}"  # not a sweep
        return (
            f"It changed nothing, and the steps before it are saved. Its rows: {rows}{more}. "
            f"To go on past it, repeat the command with {setting} added. "
            "If the next step fails too, look for broken weights, or start again with a lower optim.lr."
        )


def _check_objective(weighing: Weighing, losses: Values) -> None:
    """Each rank tries all of the step's examples, so that all raise if one has failed. No loss scale would help."""
    if callable(weights := weighing.weights) and not np.isfinite(weights(np.arange(len(losses)), losses)).all():
        raise NotFiniteError("The objective fails, or its gradient is not finite,")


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
    """Steps count from 1. The decay would reach its end one step after the last, so no step is wasted."""
    warmup = math.ceil(round(optim.warmup_ratio * total_steps, 6)) if optim.warmup_steps is None else optim.warmup_steps
    if step <= warmup:
        return optim.lr * step / warmup
    decay = total_steps - warmup
    if optim.schedule == "wsd":
        decay = min(decay, math.ceil(round(optim.decay_ratio * total_steps, 6)))
    progress = 0 if optim.schedule == "constant" else max(0, step - 1 - (total_steps - decay)) / decay
    factor = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    return optim.lr * (optim.min_lr_ratio + (1 - optim.min_lr_ratio) * factor)


def updates_until(step: int, skipped: Collection[int] | None) -> int:
    """Adam's own count of steps."""
    return step - sum(each <= step for each in skipped or ())
