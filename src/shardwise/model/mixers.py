"""Recurrent and convolution layers know nothing of packing, so each sequence goes through them alone.

A shared prefix is computed again for each sequence there, and still only once in the attention layers and MLPs.
Rotary embeddings whose frequencies depend on the sequence's length get each alone too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.model.batch import Batch, take_rows

# Not an argument, since layers need not pass theirs on to a mixer.
current_batch: ContextVar[Batch] = ContextVar("batch")


@contextmanager
def mixing(batch: Batch) -> Iterator[None]:
    token = current_batch.set(batch)
    try:
        yield
    finally:
        current_batch.reset(token)


def keep_sequences_apart(mixer: nn.Module) -> None:
    """Inside the module's call, so that an engine's hooks on it run once on every rank."""
    mixer.forward = partial(_each_sequence, mixer)


def rotate_by_own_length(rotary: nn.Module) -> None:
    rotary.forward = partial(_rotations, rotary)


def _rotations(rotary: nn.Module, hidden: Tensor, position_ids: Tensor, *args: Any, **options: Any) -> Any:
    def of(length: int) -> Any:
        positions = torch.arange(length, device=position_ids.device).expand(*position_ids.shape[:-1], -1)
        return type(rotary).forward(rotary, hidden, positions, *args, **options)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        """This rank's rows. Under context parallelism they may end in padding."""
        whole, rows = torch.cat(list(parts), dim=1), torch.arange(position_ids.shape[-1], device=position_ids.device)
        return whole[:, (rows + batch.first_row).clamp(max=whole.shape[1] - 1)]

    batch, outputs = current_batch.get(), []
    for length in batch.key_lengths:
        of(1)  # dynamic RoPE would keep the frequencies of a longer sequence before
        outputs.append(of(length))
    return tuple(map(joined, zip(*outputs, strict=True))) if isinstance(outputs[0], tuple) else joined(outputs)


def _each_sequence(mixer: nn.Module, *args: Any, **options: Any) -> Any:
    batch, forward = current_batch.get(), partial(type(mixer).forward, mixer)
    options = {name: value for name, value in options.items() if name not in ("batch", "kernel")}
    if len(batch.key_lengths) == 1:
        return forward(*args, **options)
    by_sequence = zip(_split(args, batch), _split(tuple(options.values()), batch), strict=True)
    outputs = [forward(*own, **dict(zip(options, values, strict=True))) for own, values in by_sequence]
    hidden = [output[0] if isinstance(output, tuple) else output for output in outputs]
    joined = torch.cat([each[:, -new:] for each, new in zip(hidden, batch.query_lengths, strict=True)], dim=1)
    return (joined, *[None] * len(outputs[0][1:])) if isinstance(outputs[0], tuple) else joined


def _split(value: Any, batch: Batch) -> list[Any]:
    """An argument, as each sequence gets it."""
    if isinstance(value, tuple) and value:
        return list(zip(*(_split(part, batch) for part in value), strict=True))
    if not isinstance(value, Tensor) or value.shape[:2] != batch.tokens.shape:
        return [value] * len(batch.key_lengths)
    rows = value if batch.key_rows is None else take_rows(value.squeeze(0), batch.key_rows)[None]
    return list(rows.split(batch.key_lengths, dim=1))
