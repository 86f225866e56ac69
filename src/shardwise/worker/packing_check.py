"""The twin's check again, on the real weights, device and engine: packing must not change a sequence's loss."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from shardwise.data.packing import Group, micro_batches
from shardwise.data.store import TokenSequence, TokenStore
from shardwise.engines.base import Engine
from shardwise.errors import RunError
from shardwise.model.attention import ATTENTION
from shardwise.model.compare import TOLERANCES
from shardwise.model.packed import PackedModel
from shardwise.model.stock import use_attention

log = logging.getLogger(__name__)

_TOKENS = 96


def check_packing(engine: Engine, store: TokenStore) -> None:
    """If it fails, the run goes on one sequence at a time. Every rank sees the same losses, and so decides alike."""
    model, layout = engine.model, engine.layout
    if not model.is_packed:
        return
    tokens = store[0][0].tokens[: min(_TOKENS, max(2, layout.micro_tokens // 2))]
    other_end = np.concatenate([tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :][::-1]])
    pair = [TokenSequence(row, row) for row in (tokens, other_end)]

    def losses(groups: list[Group]) -> np.ndarray:
        return engine.sequence_losses(micro_batches(groups, layout.share_prefixes, pair))

    needs_our_attention = layout.tensor * layout.context > 1
    with nullcontext() if needs_our_attention else _stock_attention(model):
        alone = losses([pair[:1], pair[1:]])
    error = np.abs(losses([pair]) - alone).max() / max(alone.max(), layout.replicas)
    if not np.isfinite(alone).all() or error < TOLERANCES[model.compute_dtype]:
        return
    problem = f"On the real weights, packing changes a sequence's loss by {error:.2g} of itself"
    if needs_our_attention:
        raise RunError(f"{problem}. Set parallel.tensor=1 parallel.context=1, so that sequences can run one at a time.")
    if engine.ranks.is_main:
        log.warning("%s. Sequences run one at a time instead, with stock attention, which is slower.", problem)
    _set_packed(model, False)
    engine.layout = replace(layout, micro_tokens=1, share_prefixes=False, compiled=False)


@contextmanager
def _stock_attention(model: PackedModel) -> Iterator[None]:
    _set_packed(model, False)
    yield
    _set_packed(model, True)


def _set_packed(model: PackedModel, is_packed: bool) -> None:
    model.is_packed = is_packed
    use_attention(model.config, ATTENTION if is_packed else model.architecture.stock_attention)
