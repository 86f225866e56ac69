"""The twin's check again, on the real weights, device and engine: packing must not change a sequence's loss."""

import json
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from shardwise import private
from shardwise.data import packing
from shardwise.data.packing import Group, micro_batches
from shardwise.data.store import TokenSequence, TokenStore
from shardwise.engines.base import Engine
from shardwise.errors import RunError
from shardwise.files import digest
from shardwise.model.attention import ATTENTION
from shardwise.model.compare import TOLERANCES
from shardwise.model.packed import PackedModel
from shardwise.model.stock import use_attention
from shardwise.run.state import installed_versions
from shardwise.stored.cache import cached

log = logging.getLogger(__name__)

_TOKENS = 96


def check_packing(engine: Engine, store: TokenStore, base: Path | None = None) -> None:
    """If it fails, the run goes on one sequence at a time. Every rank sees the same losses, and so decides alike.

    `base` is the model's folder, if the engine holds nothing else. Then one process on a CPU, where the check takes as
    long as a small step, remembers that it has passed.
    """
    model, layout = engine.model, engine.layout
    if not model.is_packed:
        return
    tokens = store[0][0].tokens[: min(_TOKENS, max(2, layout.micro_tokens // 2))]
    needs_our_attention = layout.tensor * layout.context > 1

    def measured() -> str:
        return json.dumps(_packing_error(engine, tokens, needs_our_attention))

    def passes(error: str) -> bool:
        return json.loads(error) < TOLERANCES[model.compute_dtype]

    if base and engine.ranks.size == 1 and engine.ranks.device.type == "cpu":
        found = cached(_circumstances(engine, base, tokens), measured, passes)
    else:
        found = measured()
    if passes(found):
        return
    problem = f"On the real weights, packing changes a sequence's loss by {json.loads(found):.2g} of itself"
    if needs_our_attention:
        raise RunError(f"{problem}. Set parallel.tensor=1 parallel.context=1, so that sequences can run one at a time.")
    if engine.ranks.is_main:
        log.warning("%s. Sequences run one at a time instead, with stock attention, which is slower.", problem)
    _set_packed(model, False)
    engine.layout = replace(layout, micro_tokens=1, share_prefixes=False, compiled=False)


def _packing_error(engine: Engine, tokens: np.ndarray, needs_our_attention: bool) -> float:
    """0 if the losses are not finite even alone, which is no fault of packing."""
    other_end = np.concatenate([tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :][::-1]])
    pair = [TokenSequence(row, row) for row in (tokens, other_end)]

    def losses(groups: list[Group]) -> np.ndarray:
        return engine.sequence_losses(micro_batches(groups, engine.layout.share_prefixes, pair))

    with nullcontext() if needs_our_attention else _stock_attention(engine.model):
        alone = losses([pair[:1], pair[1:]])
    error = np.abs(losses([pair]) - alone).max() / max(alone.max(), engine.layout.replicas)
    return float(error) if np.isfinite(alone).all() else 0.0


def _circumstances(engine: Engine, base: Path, tokens: np.ndarray) -> list[object]:
    """All that the check's result depends on, beside the code that builds the model, which `cached` covers."""
    stamps = {str(file): [file.stat().st_size, file.stat().st_mtime_ns] for file in base.iterdir() if file.is_file()}
    settings = [repr(each) for each in (engine.config.model, engine.config.method, engine.layout)]
    machine = [platform.node(), torch.backends.cpu.get_cpu_capability(), os.environ.get("SHARDWISE_ONEDNN")]
    code = [digest(Path(file) for file in (__file__, packing.__file__, private.__file__)), installed_versions()]
    return ["packing", stamps, settings, sorted(engine.model.fast_paths), tokens.tolist(), machine, code]


@contextmanager
def _stock_attention(model: PackedModel) -> Iterator[None]:
    _set_packed(model, False)
    yield
    _set_packed(model, True)


def _set_packed(model: PackedModel, is_packed: bool) -> None:
    model.is_packed = is_packed
    use_attention(model.config, ATTENTION if is_packed else model.architecture.stock_attention)
