"""What the training loop asks of an engine."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.data.packing import MicroBatch
from shardwise.engines.loss_scale import FIRST_SCALE, scales_to_try
from shardwise.engines.ranks import Ranks
from shardwise.engines.region import Region
from shardwise.errors import RunError
from shardwise.model.batch import Batch
from shardwise.model.blueprint import Blueprint
from shardwise.model.packed import PackedModel
from shardwise.model.weights import Weights
from shardwise.spec.tables import BEYOND_FP16

log = logging.getLogger(__name__)

MOMENTS = ("exp_avg", "exp_avg_sq")
STATE_KINDS = ("weights", *MOMENTS)


class Engine(ABC):
    """Every method but `regions` and `read` is called by all ranks together."""

    model: PackedModel

    def __init__(self, blueprint: Blueprint, ranks: Ranks) -> None:
        self.blueprint, self.config, self.layout, self.ranks = blueprint, blueprint.config, blueprint.layout, ranks
        self.replica = ranks.rank  # whose micro-batches this rank works on
        self.dropout_stream = ranks.rank  # ranks with the same number must draw the same dropout masks
        self.waited_seconds = 0.0  # for the other ranks, after this one's last micro-batch of the latest step
        self.loss_scale = FIRST_SCALE if self.layout.precision.is_scaled else None  # of the latest update
        self._updates = 0

    def train_step(
        self,
        batches: Sequence[MicroBatch],
        divisor: float,
        lr: float,
        meanwhile: Callable[[], None] = lambda: None,
        check_objective: Callable[[NDArray[np.float64]], None] = lambda _: None,
    ) -> tuple[NDArray[np.float64], float]:
        """Learns from all replicas' weighted losses over `divisor`. Returns `sequence_losses`, and the unclipped norm.

        `meanwhile` is called when the passes are queued, and the host would only wait for the device.
        A step that overflows fp16 is repeated at half the loss scale. All ranks see one norm, and so repeat together.
        Before that, `check_objective` gets the losses, and raises if the gradients' fault is its own.
        """
        self.model.train()
        is_scaled, gpus = self.loss_scale is not None, [self.ranks.device] * (self.ranks.device.type == "cuda")
        for attempt, scale in enumerate(scales_to_try(self.loss_scale, self._updates) if self.loss_scale else [1.0]):
            if attempt and self.ranks.is_main:
                log.info("The gradients overflowed fp16, so the step is repeated at a loss scale of %d.", scale)
            with torch.random.fork_rng(gpus, enabled=is_scaled):  # each attempt draws the same dropout masks
                losses = self.accumulate(batches, scale / divisor)
            if not attempt:
                meanwhile()
            total = self._total(losses, batches)
            if not math.isfinite(loss := total.sum()):
                raise self._not_finite(f"The loss is {loss}")
            if math.isfinite(norm := self.update(lr, scale)):
                self.loss_scale, self._updates = scale if is_scaled else None, self._updates + 1
                return total, norm
            check_objective(total)
        raise self._not_finite(f"The gradient norm is {norm}")

    @torch.no_grad()
    def sequence_losses(self, batches: Sequence[MicroBatch]) -> NDArray[np.float64]:
        """The summed cross-entropy of each of the step's sequences, whichever replica has it."""
        self.model.eval()
        total = self._total(self.losses(batches), batches)
        if self.loss_scale and self.ranks.is_main and not np.isfinite(total).all():
            _warn_of_fp16()
        return total

    def restore_loss_scale(self, saved: float | None, updates: int) -> None:
        """The checkpoint may be of another precision."""
        self.loss_scale, self._updates = (saved or FIRST_SCALE) if self.loss_scale else None, updates

    @abstractmethod
    def accumulate(self, batches: Sequence[MicroBatch], scale: float) -> list[Tensor]:
        """Leaves the gradient of `scale` times the loss summed over replicas; returns each `Batch.losses`."""

    @abstractmethod
    def update(self, lr: float, loss_scale: float = 1.0) -> float:
        """Unscales, clips, steps, clears the gradients, and returns their norm. If it is not finite, it only clears."""

    def losses(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        return [self.model(Batch(batch, self.ranks.device)) for batch in batches]

    def alone(self) -> AbstractContextManager:
        """In it, a layer's `forward` sends nothing to other ranks. Its results are then good only for comparing."""
        return nullcontext()

    @abstractmethod
    def regions(self) -> dict[str, Region]:
        """What this rank holds of each trained parameter, and so of its Adam state. Empty parts are left out."""

    @abstractmethod
    def read(self, name: str, kind: str) -> Tensor:
        """This rank's region of one of `STATE_KINDS`. It is valid until the next call on the engine."""

    @abstractmethod
    def restore_optimizer(self, moments: Mapping[str, Mapping[str, Tensor]], step: int) -> None:
        """`Region.read` takes this rank's part of a tensor from `moments[kind]`."""

    def adamw(self, parameters: Sequence[tuple[Tensor, int]]) -> torch.optim.AdamW:
        """Takes each tensor with the number of dimensions of the whole parameter: only matrices decay."""
        optim, is_fused = self.config.optim, "fused_optimizer" in self.model.fast_paths
        groups: list[dict[str, Any]] = [
            {"params": [tensor for tensor, dims in parameters if dims > 1], "weight_decay": optim.weight_decay},
            {"params": [tensor for tensor, dims in parameters if dims <= 1], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]] or groups
        return torch.optim.AdamW(groups, optim.lr, (optim.betas[0], optim.betas[1]), optim.eps, fused=is_fused or None)

    def _not_finite(self, what: str) -> "NotFiniteError":
        return NotFiniteError(f"{BEYOND_FP16} {what}" if self.loss_scale else what)

    def _total(self, losses: list[Tensor], batches: Sequence[MicroBatch]) -> NDArray[np.float64]:
        total = sum(losses, torch.zeros(batches[0].step_sequences, dtype=torch.float64, device=self.ranks.device))
        if total.is_cuda:
            torch.cuda.synchronize()  # reading the total would wait for this anyway
        started = time.perf_counter()
        value = self.ranks.sum(total).cpu() / self.layout.tensor
        self.waited_seconds = time.perf_counter() - started
        return value.numpy()


class NotFiniteError(RunError):
    """Raised on every rank at once, before the step has changed the weights or Adam's state."""


@cache
def _warn_of_fp16() -> None:
    log.warning("A sequence's loss is not finite. %s", BEYOND_FP16)


def create_engine(blueprint: Blueprint, ranks: Ranks, weights: Weights, deepspeed_json: Path) -> Engine:
    """The one branch on the strategy. Each import costs seconds, and DeepSpeed changes the process that imports it."""
    if blueprint.layout.strategy.is_deepspeed:
        from shardwise.engines.zero.engine import ZeroEngine

        return ZeroEngine(blueprint, ranks, weights, deepspeed_json)
    if blueprint.layout.strategy.is_mesh:
        from shardwise.engines.mesh.engine import MeshEngine

        return MeshEngine(blueprint, ranks, weights)
    from shardwise.engines.ddp import DdpEngine

    return DdpEngine(blueprint, ranks, weights)
