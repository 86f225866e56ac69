"""Recurrent and convolution layers know nothing of packing, so each sequence goes through them alone.

A shared prefix is computed again for each sequence there, and still only once in the attention layers and MLPs.
"""

from collections.abc import Iterator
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
