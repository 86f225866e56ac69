"""What a rank holds in the host's RAM when DeepSpeed swaps its state to disk."""

import math
from collections.abc import Iterable, Iterator

from shardwise.planner.placement import Placement
from shardwise.spec.options import ZERO
from shardwise.spec.tuning import least_swapped_bytes

_STATE_SWAP_BUFFERS = 4  # for the optimizer, by default; it holds as many sub-groups again outside them
_STATE_TENSORS = 4  # of a sub-group: master weights, their gradients and Adam's two moments


def swapping_bytes(placement: Placement) -> float:
    return _buffer_bytes(placement) + _unswapped_bytes(placement)


def _buffer_bytes(placement: Placement) -> float:
    """Those through which weights and the optimizer's state pass."""
    model, zero, asked, shards = placement.model, placement.zero, placement.options, placement.layout.shards
    piece, shard = model.largest_parameter / shards, model.parameters / shards
    weights = zero["offload_param.buffer_count"] * asked.get(f"{ZERO}.offload_param.buffer_size", piece)
    weights += min(zero["offload_param.max_in_cpu"], shard)
    sub_group = max(piece, min(asked.get(f"{ZERO}.sub_group_size", 0), shard))
    sub_groups = zero.get("offload_optimizer.buffer_count", _STATE_SWAP_BUFFERS) + _STATE_SWAP_BUFFERS
    return weights * placement.compute_bytes + sub_groups * sub_group * placement.master_bytes


def _unswapped_bytes(placement: Placement) -> float:
    """A weight or a sub-group that is smaller than a block of the disk never goes there."""
    model, method, least = placement.model, placement.method, least_swapped_bytes(placement.options)

    def pieces(shapes: Iterable[tuple[int, ...]]) -> list[int]:
        return [math.ceil(math.prod(shape) / placement.layout.shards) for shape in shapes]

    def kept(sizes: Iterable[int], number_bytes: int) -> int:
        return sum(size * number_bytes for size in sizes if size * number_bytes < least)

    weights = model.parameter_shapes | model.adapter_shapes(method)
    trained = model.adapter_shapes(method) | model.trained_tables(method) if placement.adapters else weights
    sub_groups = _sub_groups(pieces(trained.values()), placement.zero["sub_group_size"])
    state = _STATE_TENSORS * kept(sub_groups, placement.master_bytes)
    return kept(pieces(weights.values()), placement.compute_bytes) + state


def _sub_groups(pieces: list[int], size: int) -> Iterator[int]:
    """Each takes whole pieces until it has `size` elements."""
    group = 0
    for piece in pieces:
        group += piece
        if group >= size:
            yield group
            group = 0
    yield group
