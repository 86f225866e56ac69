"""The seconds that devices take to send each other weights, gradients and activations, before any are hidden."""

from shardwise.planner.flops import Work
from shardwise.planner.placement import Placement, Stage

PASSES = 2  # forward and backward, each of which makes the same exchanges
_GATHER_AND_SCATTER = 2


def weight_gathers(placement: Placement) -> int:
    """How often a micro-batch gathers each weight: in both passes, in the forward pass, or never."""
    layout = placement.layout
    if layout.uses_fsdp:
        return PASSES if placement.fsdp.reshard_after_forward else 1
    return PASSES if layout.strategy.is_deepspeed and layout.strategy.stage == 3 else 0


def network_seconds(placement: Placement, stage: Stage) -> tuple[float, float]:
    """For weights and gradients: with each micro-batch, and once a step. They go layer by layer."""
    layout, shards, copies, layers = placement.layout, placement.shard_group, placement.copy_group, stage.layers
    gradients = placement.trained(stage) * placement.master_bytes / layers
    weights = placement.trained(stage) * placement.compute_bytes / layers
    if layout.strategy.is_mesh or layout.strategy.stage == 3:
        gather = shards.all_gather(placement.gathered_bytes(stage) / layers)
        in_passes = layers * (weight_gathers(placement) * gather + shards.reduce_scatter(gradients))
        at_end = layers * copies.all_reduce(gradients / shards.size) + _partial_gradient_seconds(placement, stage)
        if layout.reduces_once:
            return 0.0, in_passes + at_end
        root = shards.all_gather(placement.outside_layers(stage) * placement.compute_bytes)  # gathered with every chunk
        return in_passes + (placement.chunks_per_stage - 1) * root, at_end
    if not layout.strategy.stage:
        return 0.0, layers * copies.all_reduce(gradients)
    # ZeRO-1 and 2 all-reduce whole buckets, of which each device keeps its part.
    reduce, update = layers * shards.all_reduce(gradients), layers * shards.all_gather(weights)
    return (reduce, update) if layout.strategy.stage == 2 else (0.0, reduce + update)


def _partial_gradient_seconds(placement: Placement, stage: Stage) -> float:
    """The tensor group sums the gradients of what it does not split. Only the experts' are large."""
    in_layer = placement.mean(lambda kind: kind.layer.experts * kind.layer.expert_weights)
    experts = 0 if placement.adapters else stage.layers * in_layer
    return placement.tensor_group.all_reduce(experts * placement.master_bytes / placement.layout.shards)


def exchange_seconds(placement: Placement, stage: Stage, work: Work) -> float:
    """For one micro-batch. The next operation needs the result, so nothing hides it."""
    layer, layout = placement.layer, placement.layout
    if layout.devices_per_replica == 1:
        return 0.0
    hidden = work.rows * layer.hidden * placement.compute_bytes
    queries_and_output, keys_and_values = 2 * layer.query_width, 2 * layer.key_width
    heads = work.rows * (queries_and_output + keys_and_values) * placement.compute_bytes / layout.tensor
    passes = PASSES + 1 if layout.recomputes else PASSES
    split_blocks = len({each.block for each in layer.projections if each.split})  # experts are not split
    # A split block gathers and scatters once in each pass. Recomputation stops before the MLP's scatter.
    collectives = _GATHER_AND_SCATTER * split_blocks * passes - (1 if layout.recomputes and not layer.experts else 0)
    in_layer = collectives * placement.tensor_group.all_gather(hidden) + passes * placement.context_group.all_to_all(
        heads
    )
    columns = sum(each.outputs for each in layer.projections if each.is_gathered and each.split == "outputs")
    in_layer += (
        passes * placement.tensor_group.all_gather(work.rows * columns * placement.compute_bytes) if columns else 0
    )
    there_and_back = PASSES * placement.pipeline_group.send(hidden / layout.tensor)
    return stage.layers * in_layer + placement.chunks_per_stage * there_and_back
