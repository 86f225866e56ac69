"""The values that an engine is tuned with: Shardwise's own, and a user's over them. The planner reads the same."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from shardwise.spec.architecture import Architecture
from shardwise.spec.layout import Layout
from shardwise.spec.options import AIO, FSDP, ZERO
from shardwise.spec.tables import ZERO_BUCKET, ZERO_SMALL_PARAMETER, ZERO_SUB_GROUP, ZERO_SWAP_BUFFERS

# DeepSpeed rounds each swapped tensor up to a whole number of disk blocks.
_SWAP_ALIGNMENT = 1024 * 1024
_LEAST_SWAPPED_BYTES = 2**20


def zero_tuning(layout: Layout, model: Architecture, options: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name under `zero_optimization`. `options` are by config key."""
    bucket = default_bucket(model)
    values = {"reduce_bucket_size": bucket}
    if layout.strategy.stage == 3:
        values |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 2 * model.largest_parameter,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": min(ZERO_SMALL_PARAMETER, bucket // 64),  # norms stay whole
            "sub_group_size": ZERO_SUB_GROUP,
        }
    if layout.offload == "nvme":
        blocks = math.ceil(largest_piece(model, layout.world_size) / _SWAP_ALIGNMENT)
        values |= {
            "offload_param.buffer_size": blocks * _SWAP_ALIGNMENT,
            "offload_param.buffer_count": ZERO_SWAP_BUFFERS,
            "offload_param.max_in_cpu": 0,
            # Reading one parameter's state swaps in its whole sub-group, so each large matrix gets its own.
            "sub_group_size": _SWAP_ALIGNMENT,
        }
    return values | _under(ZERO, options)


def default_bucket(model: Architecture) -> int:
    """The elements in DeepSpeed's buckets, which a small model does not need at their full size."""
    return min(ZERO_BUCKET, model.largest_parameter)


def largest_piece(model: Architecture, ranks: int) -> int:
    """A rank's elements of one parameter, under ZeRO-3."""
    return math.ceil(model.largest_parameter / ranks)


def least_swapped_bytes(options: Mapping[str, Any]) -> int:
    """DeepSpeed keeps a smaller tensor in RAM."""
    return max(_LEAST_SWAPPED_BYTES, options.get(f"{AIO}.block_size", 0))


@dataclass(frozen=True)
class FsdpTuning:
    """Its fields are the options of `strategy.fsdp`."""

    reshard_after_forward: bool
    reshard_after_backward: bool = True
    modules_to_forward_prefetch: int = 0  # with none named, FSDP itself gathers the next
    modules_to_backward_prefetch: int = 0
    pin_memory: bool = True

    @classmethod
    def of(cls, layout: Layout, options: Mapping[str, Any]) -> Self:
        return cls(**{"reshard_after_forward": layout.strategy.stage == 3, **_under(FSDP, options)})


def _under(section: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{section}."): value for key, value in options.items() if key.startswith(section)}
