"""What each engine holds beside the training state: gathered weights, and gradients on their way to being reduced."""

import math
from dataclasses import dataclass

from shardwise.planner.placement import Placement, Stage
from shardwise.spec.tables import ZERO_SMALL_PARAMETER
from shardwise.spec.tuning import default_bucket

_ALL_REDUCE_BUCKET = 500_000_000  # elements; DeepSpeed's default, where it reduces once a step
_FLOAT64_BYTES = 8


@dataclass(frozen=True)
class Buffers:
    """Bytes at each point of a step. The backward pass runs from the top layer to the bottom one."""

    loss: float
    top_layer: float
    next_layer: float
    bottom_layer: float
    embedding: float
    optimizer: float
    first_gradient: float  # more, while a layer's activations are at their widest
    layer_gradients: float  # more, once they are gone
    keeps_gradients: bool  # between steps
    unreduced: float = 0  # parameters whose gradient is still a buffer at `embedding`
    reduction: float = 0  # where one follows the last backward pass


def engine_buffers(placement: Placement, stage: Stage) -> Buffers:
    layout = placement.layout
    if layout.has_plain_parameters:
        return _replicated(placement, stage)
    if layout.uses_fsdp:
        return _fsdp_reducing_once(placement, stage) if layout.reduces_once else _fsdp(placement, stage)
    if layout.strategy.is_mesh:
        return _unsharded_mesh(placement, stage)
    if layout.strategy.stage == 1 and layout.precision.is_mixed and not layout.offloads:
        return _zero_1_in_bf16(placement, stage)  # in fp16 it needs a little less
    return _zero_3(placement, stage) if layout.strategy.stage == 3 else _zero_1_or_2(placement, stage)


def _replicated(placement: Placement, stage: Stage) -> Buffers:
    is_ddp, tied = not placement.layout.strategy.is_deepspeed, _tied_gradient(placement)
    embedding = placement.head_trained * placement.master_bytes + 2 * tied  # the tied one, and the sum of both
    before_cast = placement.compute_bytes if placement.autocast else 0
    return Buffers(
        loss=0,
        top_layer=tied,
        next_layer=tied,
        bottom_layer=tied,
        embedding=embedding if is_ddp else max(embedding, _flattened_gradients(placement, stage)),
        optimizer=_unfused_copy(placement, stage),
        first_gradient=0,
        layer_gradients=_largest_gradient(placement) * (placement.master_bytes + before_cast),
        keeps_gradients=is_ddp and placement.layout.world_size > 1,  # in its buckets
        unreduced=placement.head_trained if is_ddp else 0,
    )


def _unsharded_mesh(placement: Placement, stage: Stage) -> Buffers:
    """In bf16 the model's weights stand beside the masters, and each gradient is added to its master's at once."""
    compute = placement.compute_bytes
    held = placement.trained(stage) * compute if placement.layout.precision.is_mixed else 0
    backward = held + (_tied_gradient(placement) if stage.first and stage.last else 0)
    return Buffers(
        loss=held,
        top_layer=backward,
        next_layer=backward,
        bottom_layer=backward,
        embedding=backward + _embedding_gradient(placement, stage),
        optimizer=held + _unfused_copy(placement, stage),
        first_gradient=_largest_gradient(placement) * compute,
        layer_gradients=_largest_gradient(placement) * compute,
        keeps_gradients=False,
    )


def _fsdp(placement: Placement, stage: Stage) -> Buffers:
    layout, compute, layer = placement.layout, placement.compute_bytes, placement.layer_bytes
    root_weights = placement.outside_layers(stage) * compute
    root = root_weights + _head_gradient(placement, stage)
    gathering = layer if layout.shards > 1 else 0  # what a layer arrives in
    tuning, all_layers = placement.fsdp, stage.layers * placement.mean(lambda kind: kind.layer_bytes)
    if tuning.reshard_after_forward:  # the open layer, while the gathers of the next are under way
        forward, backward = (
            max(1, min(count, stage.layers - 1))
            for count in (tuning.modules_to_forward_prefetch, tuning.modules_to_backward_prefetch)
        )
        after_forward = (forward - 1) * gathering  # at most, since they are gone by the time of the loss
        at_top = at_next = layer + backward * gathering
    else:  # each layer stays gathered until its backward pass
        after_forward = at_top = all_layers
        at_next = at_top - layer
    kept = 0 if tuning.reshard_after_backward else all_layers  # for the next micro-batch
    # A layer's reduction has its own input, which lives until the next layer's begins or the chunk ends.
    reducing = 0 if layout.is_interleaved else placement.layer_trained * placement.master_bytes
    return Buffers(
        loss=root_weights + after_forward + gathering,
        top_layer=root + at_top,
        next_layer=root + max(at_next, kept) + reducing,
        bottom_layer=root + max(layer, kept) + reducing,
        embedding=placement.trained_outside_layers(stage) * (compute + placement.master_bytes)
        + (kept and kept + root_weights),
        optimizer=_unfused_copy(placement, stage),
        first_gradient=_largest_gradient(placement) * compute,
        layer_gradients=placement.layer_trained * compute,
        keeps_gradients=False,
        unreduced=placement.trained_outside_layers(stage),
    )


def _fsdp_reducing_once(placement: Placement, stage: Stage) -> Buffers:
    """The stage's weights stay gathered, and its whole gradient stands in for the shard until the step's end."""
    compute, master = placement.compute_bytes, placement.master_bytes
    weights = placement.gathered_bytes(stage)
    held = weights + placement.trained(stage) * master * (1 - 1 / placement.layout.shards)
    # A gradient in the computed type waits for the rest of its layer's, or else is added to the sum at once.
    waits = placement.layout.precision.is_mixed
    backward = held + (_head_gradient(placement, stage) if waits else 0)
    return Buffers(
        loss=held,
        top_layer=backward,
        next_layer=backward,
        bottom_layer=backward,
        embedding=backward + _embedding_gradient(placement, stage),
        optimizer=_unfused_copy(placement, stage),
        first_gradient=_largest_gradient(placement) * compute,
        layer_gradients=(placement.layer_trained if waits else _largest_gradient(placement)) * compute,
        keeps_gradients=True,
        reduction=held + max(placement.layer_trained, placement.trained_outside_layers(stage)) * master,
    )


def _zero_1_in_bf16(placement: Placement, stage: Stage) -> Buffers:
    """DeepSpeed's separate optimizer for this case keeps a whole bf16 gradient beside the fp32 one."""
    held = placement.trained(stage) * placement.compute_bytes
    return Buffers(
        loss=held,
        top_layer=held + _tied_gradient(placement),
        next_layer=held + _tied_gradient(placement),
        bottom_layer=held + _tied_gradient(placement),
        embedding=held + _flattened_gradients(placement, stage),
        optimizer=held + _unfused_copy(placement, stage),
        first_gradient=_largest_gradient(placement) * placement.compute_bytes,
        layer_gradients=0,
        keeps_gradients=True,
    )


def _zero_1_or_2(placement: Placement, stage: Stage) -> Buffers:
    layout, compute, master = placement.layout, placement.compute_bytes, placement.master_bytes
    bucket, overlaps = placement.zero["reduce_bucket_size"], placement.zero.get("overlap_comm", False)
    buckets = (2 if overlaps else 1) * bucket * compute  # one fills while the other is reduced
    is_mixed, shard = layout.precision.is_mixed, placement.trained(stage) / layout.shards
    largest = max(placement.head_trained, _largest_gradient(placement))
    held = largest * compute if layout.offloads else 0  # gradients pass through it on their way to the host
    # The gradients' shard is copied, to add to it or to flatten it.
    second_copy = 0 if is_mixed or layout.offloads else shard * master
    norm = 0 if layout.offloads else _FLOAT64_BYTES * min(shard, largest)
    top = later = held + _tied_gradient(placement)
    if layout.strategy.stage == 2 or overlaps:  # the bucket; and once that is full, its copy in the type that is sent
        top += buckets + second_copy
        filled = min(bucket, placement.trained(stage))
        later = top + (filled * master if is_mixed else 0)
        later += max(0, filled - default_bucket(placement.model)) * compute  # many gradients are also flattened
    return Buffers(
        loss=held,
        top_layer=top,
        next_layer=later,
        bottom_layer=later,
        embedding=held + second_copy + buckets + placement.head_trained * (compute + master),
        optimizer=held + max(second_copy, norm) + _unfused_copy(placement, stage),
        first_gradient=0,
        layer_gradients=_largest_gradient(placement) * compute,
        keeps_gradients=layout.strategy.stage == 2 and is_mixed,
    )


def _zero_3(placement: Placement, stage: Stage) -> Buffers:
    layout, model, zero = placement.layout, placement.model, placement.zero
    compute, master = placement.compute_bytes, placement.master_bytes
    bucket, persistent = zero["reduce_bucket_size"], _persistent(placement)
    held = bucket * master + persistent * compute
    piece = max(min(bucket, model.parameters), placement.layer.largest_parameter)
    left = max(model.parameters - persistent, 2 * model.largest_parameter)
    beside_head, in_layers = (min(elements, left) for elements in _gathered_by_zero_3(placement))
    gathered = in_layers * compute
    gradient_bytes = compute + master  # with its copy for the reduction
    backward = held + gathered + (0 if placement.adapters else piece * gradient_bytes) + _tied_gradient(placement)
    sub_group = 0 if layout.offloads else min(zero["sub_group_size"], placement.trained(stage) / layout.shards)
    return Buffers(
        loss=held + (placement.head_parameters + beside_head) * compute,
        top_layer=held + gathered + _tied_gradient(placement),
        next_layer=backward,
        bottom_layer=backward,
        embedding=held + placement.head_parameters * compute + placement.head_trained * gradient_bytes,
        optimizer=held + sub_group * master * (1 if layout.fused_optimizer else 2),  # gradients, and square roots
        first_gradient=0,
        layer_gradients=0,
        keeps_gradients=True,
    )


def _gathered_by_zero_3(placement: Placement) -> tuple[float, float]:
    """Elements: beside the head at the loss, and in the backward pass."""
    zero, model, in_use = placement.zero, placement.model, placement.layer.largest_parameter
    prefetches = zero["stage3_prefetch_bucket_size"] and not zero.get("stage3_allgather_sequential")
    # Every module, also one without weights, fetches a further bucket. So whatever the bucket's size, the gathered
    # weights grow to their limit, which the last one to come passes.
    live = zero["stage3_max_live_parameters"] if prefetches else 0
    # The distance from a weight to its next use runs to the top of the model and back.
    reused = min(zero["stage3_max_reuse_distance"] / 2, model.parameters - placement.head_parameters)
    return max(live - placement.head_parameters, reused), max(live + in_use, reused)


def _persistent(placement: Placement) -> float:
    """Elements that ZeRO-3 keeps gathered, without the norms and their like, which come to next to nothing."""
    model, zero = placement.model, placement.zero
    if (threshold := zero["stage3_param_persistence_threshold"]) <= ZERO_SMALL_PARAMETER:
        return 0
    shapes = model.parameter_shapes | (model.adapter_shapes(placement.method) if placement.adapters else {})
    total = sum(size for size in map(math.prod, shapes.values()) if size <= threshold)
    return min(total, zero.get("stage3_model_persistence_threshold", total))


def _flattened_gradients(placement: Placement, stage: Stage) -> float:
    return min(_ALL_REDUCE_BUCKET, placement.trained(stage)) * placement.master_bytes


def _embedding_gradient(placement: Placement, stage: Stage) -> float:
    return placement.head_trained * placement.compute_bytes if stage.first else 0


def _head_gradient(placement: Placement, stage: Stage) -> float:
    return placement.head_trained * placement.compute_bytes if stage.last else 0


def _tied_gradient(placement: Placement) -> float:
    """A tied head's gradient waits for the embedding's."""
    return placement.head_trained * placement.residual_bytes if placement.model.tied else 0


def _largest_gradient(placement: Placement) -> float:
    """Elements, among a layer's."""
    return 0 if placement.adapters else placement.largest_layer_parameter


def _unfused_copy(placement: Placement, stage: Stage) -> float:
    """Multi-tensor AdamW takes the square roots of all the second moments at once. On CPU it goes tensor by tensor."""
    if placement.layout.fused_optimizer or placement.layout.offloads:
        return 0
    root_and_quotient = 2 * max(_largest_gradient(placement), placement.head_trained)
    return (
        (root_and_quotient if placement.on_cpu else placement.trained(stage))
        * placement.master_bytes
        / placement.layout.shards
    )
