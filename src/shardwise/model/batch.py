"""A micro-batch on the device."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.data.packing import MicroBatch


class Batch:
    """Not a dataclass: the engines' hooks would copy one at every layer."""

    def __init__(self, packed: MicroBatch, device: torch.device) -> None:
        def put(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        self.tokens = put(packed.tokens)[None]
        self.positions, self.first_row = put(packed.positions)[None], packed.first_row
        self.label_rows = put(packed.label_rows)
        self.labels, self.label_weights = put(packed.labels), put(packed.label_weights)
        self.label_sequences, self.step_sequences = put(packed.label_sequences), packed.step_sequences
        self.key_rows = None if packed.key_rows is None else put(packed.key_rows)

        query_bounds, key_bounds = np.insert(packed.query_ends, 0, 0), np.insert(packed.key_ends, 0, 0)
        self.query_bounds, self.key_bounds = put(query_bounds), put(key_bounds)
        self.query_lengths = [int(end - start) for start, end in pairwise(query_bounds)]
        self.key_lengths = [int(end - start) for start, end in pairwise(key_bounds)]
        # All rows, the longest query and the longest key, as a shape: the compiler takes an int for a constant.
        self.sizes = torch.empty(sum(self.query_lengths), max(self.query_lengths), max(self.key_lengths), 0)
        self._late_weights = packed.late_weights
        self.losses = torch.empty(0)  # `by_sequence`, once the head has run

    def by_sequence(self, label_losses: Tensor) -> Tensor:
        """A sum for each of the step's sequences."""
        sums = label_losses.new_zeros(self.step_sequences, dtype=torch.float64)
        return sums.index_add_(0, self.label_sequences, label_losses.double())

    @property
    def weights(self) -> Tensor | Callable[[Tensor], Tensor]:
        """Of the labels, for the head."""
        return self._weights_from if self._late_weights else self.label_weights

    def _weights_from(self, label_losses: Tensor) -> Tensor:
        assert self._late_weights
        weights = torch.from_numpy(self._late_weights(self.by_sequence(label_losses).cpu().numpy()))
        return self.label_weights * weights.to(self.label_weights)[self.label_sequences]


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`index_select`, for rows that may repeat."""
    return tensor.index_select(0, rows) if tensor.dtype == torch.float32 else _TakeRows.apply(tensor, rows)


class _TakeRows(torch.autograd.Function):
    """Sums a row's gradients in fp32. CUDA would round after each, and a shared prompt may have hundreds."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.count = tensor.shape[0]
        return tensor.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = grad.new_zeros(ctx.count, *grad.shape[1:], dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], grad.float()).to(grad.dtype), None


def own_part(weight: Tensor) -> Tensor:
    """What this rank multiplies by, where tensor parallelism has split a weight."""
    return weight.to_local() if isinstance(weight, DTensor) else weight
