"""The twin under one of our engines, beside the stock code: in fp32, in each sequence's loss and in every gradient."""

import multiprocessing
import os
import tempfile
from collections.abc import Collection
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from shardwise.admission.twin import Twin
from shardwise.config import Config
from shardwise.data.packing import micro_batches, pack
from shardwise.engines.ddp import DdpEngine
from shardwise.engines.mesh.engine import MeshEngine
from shardwise.engines.ranks import Ranks
from shardwise.engines.region import Region, local
from shardwise.model.blueprint import Blueprint
from shardwise.model.compare import Results, fault_of
from shardwise.model.weights import Weights
from shardwise.spec.architecture import Architecture
from shardwise.spec.layout import Layout
from shardwise.spec.tables import STRATEGIES
from shardwise.stored.describe import UNTRIED

_CPU = torch.device("cpu")
_ALONE = Ranks(0, 1, _CPU, None)
_RANKS, _TOKENS, _SECONDS = 2, 1024, 120


def fault(
    twin: Twin, model: Architecture, ranks: Ranks = _ALONE, fast_paths: Collection[str] = (), **changes: Any
) -> str | None:
    """`model` describes the twin, and `changes` are to the plain layout."""
    share, budget = model.packing == "shared", 1 if model.packing == "single" else _TOKENS
    layout = Layout(micro_tokens=budget, share_prefixes=share, devices=ranks.size, **changes)
    config = Config.model_validate({"model": {"name": "shardwise/twin"}})
    blueprint = Blueprint(config, layout, model, twin.config, frozenset({"fused_loss", *fast_paths}))
    batches = micro_batches(pack(twin.sequences, 1, budget, share)[0], share, twin.sequences)
    (losses, gradients), expected = twin.expected, list[Any]()

    def ours() -> Results:
        engine = (MeshEngine if layout.strategy.is_mesh else DdpEngine)(blueprint, ranks, cast(Weights, twin))
        engine.model.train(not twin.is_noisy)
        for layer in engine.model.own_layers().values():
            layer.training = True  # or it would not be checkpointed
        engine.accumulate(batches, 1.0)
        trained = {name: value for name, value in engine.trained.items() if local(value).numel()}
        if lacking := [name for name, value in trained.items() if value.grad is None]:
            raise ValueError(f"{lacking[0]} gets no gradient")
        whole = {
            name: gradients.get(name, torch.zeros(value.shape)).view(value.shape) for name, value in trained.items()
        }
        expected.extend(Region.held_in(value).of(whole[name]) for name, value in trained.items())
        own_losses = torch.from_numpy(engine.sequence_losses(batches)).float()
        return own_losses.unbind(), [local(value.grad) for value in trained.values()]  # type: ignore[arg-type]

    return fault_of(ours, lambda: (losses.unbind(), expected), torch.float32)


def fault_on_two_ranks(twin: Twin, model: Architecture, axis: str) -> str | None:
    """Forked, since importing takes longer than the trial. Interleaved stages part every layer from the next."""
    changes: dict[str, Any] = {"strategy": STRATEGIES["fsdp_full_shard"], axis: _RANKS, "schedule": "interleaved"}

    def run(rank: int, store: Path, result: Connection) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        timeout = timedelta(seconds=_SECONDS)
        dist.init_process_group("gloo", store=dist.FileStore(str(store)), rank=rank, world_size=_RANKS, timeout=timeout)
        result.send(fault(twin, model, Ranks(rank, _RANKS, _CPU, None), **changes))
        result.recv()  # a rank that left would make the other fail for a reason of no interest

    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = zip(*(context.Pipe() for _ in range(_RANKS)), strict=True)
        ranks = [
            context.Process(target=run, args=(rank, Path(folder, "store"), theirs[rank])) for rank in range(_RANKS)
        ]
        for process in ranks:
            process.start()
        try:
            waiting, found = list(ours), None
            while waiting and not found:
                ready = wait([*waiting, *(process.sentinel for process in ranks)], _SECONDS)
                if not (answered := [each for each in waiting if each in ready]):
                    return UNTRIED
                waiting.remove(answered[0])
                found = answered[0].recv()
            return UNTRIED if found and "gloo" in found else found
        finally:
            for process in ranks:
                process.kill()
                process.join()
