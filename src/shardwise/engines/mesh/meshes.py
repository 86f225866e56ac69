"""Which ranks work together along each axis."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise.engines.ranks import COLLECTIVE_TIMEOUT, Ranks
from shardwise.spec.layout import Layout


class Meshes:
    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        device_type, outermost_first = ranks.device.type, reversed(layout.rank_grid().values())
        # As [pipeline, replica, context, tensor].
        grid = torch.arange(layout.world_size).view(*outermost_first).transpose(0, 1).flatten(1, 2)

        # The same ranks twice: as they share out the work, and as they share out the weights.
        stage, self.replica, _, _ = (grid == ranks.rank).nonzero()[0].tolist()
        alone = _group_of_one()
        self.pipeline = DeviceMesh.from_group(_group(grid, 0) or alone, device_type)
        self.context = DeviceMesh.from_group(_group(grid, 2, may_be_world=False) or alone, device_type)
        grid = grid.reshape(layout.pipeline, -1, layout.shards, layout.tensor)
        groups = [_group(grid, dim) or alone for dim in (1, 2, 3)]
        self.weights = DeviceMesh.from_group(
            groups, device_type, grid[stage].contiguous(), mesh_dim_names=("replicate", "shard", "tensor")
        )

    @property
    def fsdp(self) -> DeviceMesh:
        return self.weights["replicate", "shard"] if self.weights["replicate"].size() > 1 else self.weights["shard"]


def _group(grid: Tensor, dim: int, may_be_world: bool = True) -> Any:
    """This rank's along a dimension, if it has company there.

    A mesh would make its own, with a shorter timeout and NCCL's memory for each. Operations in one group wait for each
    other, so attention's must not share FSDP's.
    """
    if grid.shape[dim] == 1:
        return None
    groups = grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist()
    if len(groups) == 1 and may_be_world:
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(groups, COLLECTIVE_TIMEOUT)[0]


def _group_of_one() -> Any:
    """Nothing is sent in it. Made by all ranks together, each rank's would cost a split of NCCL's communicator."""
    backend = "gloo" if "nccl" in dist.get_backend() else None
    return dist.new_group([dist.get_rank()], COLLECTIVE_TIMEOUT, backend, use_local_synchronization=True)
