"""What `shardwise doctor` measures on every rank: a matrix product, and the collectives that training uses."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shardwise.compat import all_gather_single, reduce_scatter_single
from shardwise.config import Config
from shardwise.doctor.measurements import Collective, Measured
from shardwise.engines.ranks import Ranks
from shardwise.errors import RunError
from shardwise.model.matmul import matmul_rate
from shardwise.run.lock import node_name
from shardwise.spec.tables import PRECISIONS
from shardwise.units import GIB

_LARGE_BYTES = {"cuda": 256 * 2**20, "cpu": 4 * 2**20}
_REPEATS = 7


def measure(config: Config, ranks: Ranks) -> Measured:
    """On all ranks together."""
    nodes, per_node = config.cluster.nodes, int(config.cluster.devices)
    by_node = [list(range(node * per_node, (node + 1) * per_node)) for node in range(nodes)]
    total = torch.tensor(ranks.rank + 1, device=ranks.device)
    dist.all_reduce(total)
    if total.item() != ranks.size * (ranks.size + 1) // 2:
        raise RunError(f"An all-reduce gave a wrong sum on rank {ranks.rank}. Suspect the device or the network.")

    dtype = getattr(torch, PRECISIONS[config.compute.precision].compute)
    measured = Measured(
        host=node_name(),
        node=ranks.rank // per_node,
        matmul_tflops=max(matmul_rate(ranks.device, dtype) for _ in range(4)) / 1e12,
    )
    if ranks.device.type == "cuda":
        measured.memory_gib = torch.cuda.get_device_properties(ranks.device).total_memory / GIB
    if per_node > 1:
        measured.within = _collectives(_own_group(by_node), ranks)
    if nodes > 1:  # every device with its like on the other nodes, all at once, which fills a node's network
        measured.between = _collectives(_own_group([list(alike) for alike in zip(*by_node, strict=True)]), ranks)
    if nodes > 2:  # a ring runs at its slowest node's pace, so only pairs can tell which that is
        measured.neighbours_gb_s = _with_neighbours(by_node, ranks)
    return measured


def _own_group(groups: list[list[int]]) -> Any:
    """None for a rank that is in none."""
    return dist.new_subgroups_by_enumeration(groups)[0]


def _with_neighbours(by_node: list[list[int]], ranks: Ranks) -> list[float]:
    nodes, rates = len(by_node), []
    rounds = (range(0, nodes - 1, 2), range(1, nodes - 1, 2), [nodes - 1])
    for firsts in rounds:
        pairs = [
            list(pair) for first in firsts for pair in zip(by_node[first], by_node[(first + 1) % nodes], strict=True)
        ]
        if (group := _own_group(pairs)) is not None:
            rates.append(_collective("all-reduce", group, ranks).gb_s)
        ranks.maximum(0)
    return rates


def _collectives(group: Any, ranks: Ranks) -> dict[str, Collective]:
    ranks.maximum(0)
    return {name: _collective(name, group, ranks) for name in ("all-reduce", "all-gather", "reduce-scatter")}


def _collective(name: str, group: Any, ranks: Ranks) -> Collective:
    """The bandwidth is what nccl-tests calls bus bandwidth: the bytes that each device sends, a second."""
    size = dist.get_world_size(group)

    def seconds(share: int) -> float:
        whole, part = torch.zeros(share * size, device=ranks.device), torch.zeros(share, device=ranks.device)
        calls: dict[str, Callable[[], object]] = {
            "all-reduce": lambda: dist.all_reduce(whole, group=group),
            "all-gather": lambda: all_gather_single(whole, part, group=group),
            "reduce-scatter": lambda: reduce_scatter_single(part, whole, group=group),
        }
        return statistics.median([_timed(calls[name], ranks.device) for _ in range(2 + _REPEATS)][2:])

    share = _LARGE_BYTES[ranks.device.type] // 4 // size
    sent = 4 * share * (size - 1) * (2 if name == "all-reduce" else 1)
    return Collective(latency_us=1e6 * seconds(1), gb_s=sent / seconds(share) / 1e9)


def _timed(call: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started
