"""The seconds of a step: arithmetic at a sustained rate, traffic to memory, and the transfers that nothing hides."""

import math
from dataclasses import dataclass

from shardwise.planner.activations import hidden_state_bytes
from shardwise.planner.device import HOST_BYTES_PER_S
from shardwise.planner.flops import ATTENTION_FLOPS, BOTH_PASSES, PRODUCT_FLOPS, Work, product_passes
from shardwise.planner.network import PASSES, exchange_seconds, network_seconds, weight_gathers
from shardwise.planner.placement import Placement, Stage
from shardwise.planner.workload import Load
from shardwise.spec.tables import LOSS_CHUNK_LABELS

# Fitted to the published runs in docs/planner.md. benchmarks/planner_fit.py fits them again.
ATTENTION_SHARE = 0.6  # flash attention's rate, as a share of a matrix product's
COMPILED_TRAFFIC = 0.2  # what is left of the elementwise traffic and of the kernels once torch.compile has fused them
OVERLAP = 0.6  # the share of a transfer that arithmetic hides, while there is arithmetic to hide behind

# Assumed.
EFFICIENT_ATTENTION_SHARE = 0.3  # on older cards; FlashAttention-2 is about twice as fast as that kernel (Dao, 2023)
KERNEL_SECONDS = 10e-6  # for Python to launch one
_HOOK_KERNELS = {"ddp": 0, "mesh": 25, "deepspeed": 60}  # an engine's hooks on a layer, as so many launches
_EAGER_RELAUNCH = 3  # a recomputation's time on the host, in forward passes: each saved tensor meets Python twice

_BOTH_PASSES_OF_ATTENTION = 3.5  # FlashAttention's backward pass repeats the scores (Dao, 2023)

# Counted from the stock layer's operators: kernels, and how often a tensor is read or written, or in how many bytes.
_FORWARD_KERNELS, _ADAPTER_KERNELS, _TILE_KERNELS = 45, 6, 6
_SCORE_BYTES = 40
_BLOCKS = 2  # in a layer
_READ_AND_WRITTEN = 2
_ADDITION_TOUCHES = 3  # two terms and their sum
_STOCK_NORM_FP32_BYTES, _STOCK_NORM_TOUCHES = 26, 5  # it works in fp32, one operation at a time
_ROTARY_TOUCHES, _GATING_TOUCHES, _ROUTING_TOUCHES = 10, 5, 3
_STOCK_ADAPTER_INPUT_BYTES, _STOCK_ADAPTER_OUTPUT_BYTES = 6, 16
_LOGIT_BYTES, _COMPILED_LOGIT_BYTES = 40, 14
_ADAMW_TOUCHES, _FUSED_ADAMW_TOUCHES = 22, 10  # with clipping
_DEEPSPEED_STEP_TOUCHES = 4  # it copies gradients in and weights out
_REFINEMENTS = 2  # of the tokens that would hide a transfer


@dataclass(frozen=True)
class Seconds:
    """Of one step, on the slowest device. The parts add up."""

    arithmetic: float  # what the step needs, with its elementwise work
    recomputation: float
    network: float  # gathering weights and reducing gradients, where arithmetic does not hide it
    exchange: float  # of activations, under tensor, context and pipeline parallelism
    bubble: float
    offload: float
    optimizer: float
    scoring: float  # forward passes that the objective needs beside the step's own

    @property
    def total(self) -> float:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Speed:
    seconds: Seconds
    hiding_tokens: int | None  # when transfers outlast the arithmetic: the tokens a device from which they would not
    reference: float  # seconds, once in a run


def predict_speed(placement: Placement, load: Load) -> Speed:
    return max(
        (_stage_speed(placement, stage, load) for stage in placement.stages), key=lambda speed: speed.seconds.total
    )


def _stage_speed(placement: Placement, stage: Stage, load: Load) -> Speed:
    layout, micro_batches = placement.layout, load.micro_batches
    work = load.busiest * (1 / micro_batches / layout.context)
    accumulation = _accumulation_seconds(placement, stage, micro_batches)

    def passes(work: Work) -> tuple[float, float]:
        """For one micro-batch: what it needs, and its recomputation."""
        needed, repeated = _layer_seconds(placement, work)
        head = _head_seconds(placement, work) if stage.last else 0
        again = _repeated_logits(placement, work) * head / BOTH_PASSES if load.late_weights else 0
        return stage.layers * needed + head + accumulation, stage.layers * repeated + again

    needed, repeated = passes(work)
    computing = needed + repeated
    per_micro_batch, per_step = network_seconds(placement, stage)
    if layout.is_interleaved and not layout.reduces_once:
        per_step *= layout.pipeline  # all stages wait for each one's in turn
    with_last = per_micro_batch + per_step

    def unhidden(transfer: float) -> float:
        return transfer - _overlap(placement) * min(transfer, computing)

    exchange = micro_batches * exchange_seconds(placement, stage, work)
    idle = placement.timetable(math.ceil(micro_batches)).idle_share
    bubble = (micro_batches * computing + exchange) * idle / (1 - idle)
    if layout.is_interleaved and not stage.last:  # the stages keep in step, so all wait for a long last chunk
        has_no_layer = placement.stages[-1].layers < placement.chunks_per_stage
        spared = sum(_layer_seconds(placement, work)) if has_no_layer else 0
        bubble += micro_batches * max(0, _head_seconds(placement, work) - spared)

    forward = micro_batches * (needed - accumulation) / product_passes(not placement.adapters) + exchange / PASSES
    gathers = per_micro_batch / BOTH_PASSES if weight_gathers(placement) else 0
    forward = forward / (1 - idle) + micro_batches * gathers
    offload = _offload_seconds(placement, stage, micro_batches)
    forward += offload / BOTH_PASSES if layout.offload in ("cpu", "nvme") else 0
    seconds = Seconds(
        scoring=load.scoring_passes * forward,
        arithmetic=micro_batches * needed,
        recomputation=micro_batches * repeated,
        network=(micro_batches - 1) * unhidden(per_micro_batch) + unhidden(with_last),
        exchange=exchange,
        bubble=bubble,
        offload=offload + micro_batches * _saved_input_seconds(placement, stage, work),
        optimizer=_optimizer_seconds(placement, stage),
    )
    reference = load.reference_passes * forward
    if with_last <= computing:
        return Speed(seconds, None, reference)
    growth = with_last / computing
    for _ in range(_REFINEMENTS):  # part of the computing does not grow with the tokens
        growth *= with_last / sum(passes(work * growth))
    return Speed(seconds, round(work.rows * growth), reference)


def _overlap(placement: Placement) -> float:
    layout = placement.layout
    # On CPU the same cores do both, and by default ZeRO below stage 3 waits for each reduction.
    waits = layout.strategy.is_deepspeed and not placement.zero.get("overlap_comm", layout.strategy.stage == 3)
    is_serial = placement.on_cpu or waits
    # Nor is there anything to hide behind outside the passes, or in a chunk of one layer.
    return 0 if is_serial or layout.reduces_once or layout.is_interleaved else OVERLAP


def _layer_seconds(placement: Placement, work: Work) -> tuple[float, float]:
    """Forward and backward through an average layer, and its recomputation."""
    needed, repeated = zip(*(_kind_seconds(kind, work) for kind in placement.kinds), strict=True)
    return placement.mean(lambda kind: needed[kind.kind]), placement.mean(lambda kind: repeated[kind.kind])


def _kind_seconds(placement: Placement, work: Work) -> tuple[float, float]:
    layer, layout, device = placement.layer, placement.layout, placement.device
    weight_bytes = placement.layer_bytes
    if placement.method.spec.quantised:
        weight_bytes += _READ_AND_WRITTEN * placement.compute_bytes * layer.quantised_weights / layout.tensor
    weight_bytes *= 1 + (layout.mlp_tiles - 1) * _mlp_share(placement)  # each tile reads the MLP's again
    products = PRODUCT_FLOPS * placement.layer_active_weights * work.rows / device.matmul + weight_bytes / device.memory
    rate = (EFFICIENT_ATTENTION_SHARE if placement.has_efficient_attention else ATTENTION_SHARE) * device.matmul
    attention = ATTENTION_FLOPS * layer.query_width / placement.attention_split * work.pairs / rate
    elementwise = _elementwise_bytes(placement) * work.rows / device.memory
    if placement.adapters:
        adapters = layer.active_adapter_weights(placement.method) / layout.tensor
        elementwise += PRODUCT_FLOPS * adapters * work.rows / device.matmul
    # What a mixer keeps it has also written and read. Written-out scores pass through memory too.
    elementwise += _READ_AND_WRITTEN * layer.mixer_bytes.get(placement.compute_bytes, 0) * work.keys / device.memory
    if layer.has_cap_or_sinks or placement.has_eager_attention:
        attention += _SCORE_BYTES * layer.heads / placement.attention_split * work.pairs / device.memory
    needed = (
        product_passes(not placement.adapters) * products
        + _BOTH_PASSES_OF_ATTENTION * attention
        + BOTH_PASSES * elementwise
    )

    kernels = (_FORWARD_KERNELS + _ADAPTER_KERNELS * len(placement.adapted)) * (
        COMPILED_TRAFFIC if layout.compiled else 1
    )
    kernels += (layout.mlp_tiles - 1) * (
        _TILE_KERNELS + _ADAPTER_KERNELS * len(placement.adapted) * _mlp_share(placement)
    )
    launching = KERNEL_SECONDS * (kernels + _HOOK_KERNELS[layout.strategy.engine] * math.sqrt(layout.tensor))
    repeated = relaunching = 0.0
    if layout.recomputes:
        repeated = (
            products * _repeated_share(placement) + elementwise + (attention if layout.checkpointing == "full" else 0)
        )
        if layout.mlp_tiles > 1 and layer.norms > _BLOCKS:  # a norm after the MLP needs all tiles' results first
            repeated += products * _mlp_share(placement)
        relaunching = launching * (1 if layout.compiled else _EAGER_RELAUNCH)
    launching *= BOTH_PASSES
    if placement.on_cpu:  # a GPU works while Python launches
        return needed + launching, repeated + relaunching
    needed, whole = max(needed, launching), max(needed + repeated, launching + relaunching)
    return needed, whole - needed


def _mlp_share(placement: Placement) -> float:
    """Of a layer's products."""
    others = sum(each.weights for each in placement.layer.projections if each.block != "mlp")
    return 1 - others / max(1, placement.layer.active_weights)


def _repeated_share(placement: Placement) -> float:
    """Of a layer's products. The backward pass does not need the last; after an adapter, only the compiler sees it."""
    spared = {
        each
        for each in placement.projections("mlp", ending=True)
        if placement.layout.compiled or each not in placement.adapted
    }
    if placement.layout.checkpointing == "selective":
        spared.update(placement.kept_products)
    return 1 - sum(each.weights for each in spared) / max(1, placement.layer.active_weights)


def _elementwise_bytes(placement: Placement) -> float:
    """Read and written for one token outside the products: a third of both passes through one layer."""
    layer, compute, residual = placement.layer, placement.compute_bytes, placement.residual_bytes
    is_fused = placement.has_fused_norms and not placement.layout.compiled
    norm = _READ_AND_WRITTEN * residual if is_fused else _STOCK_NORM_FP32_BYTES + _STOCK_NORM_TOUCHES * compute
    if placement.has_fused_kernels and not placement.layout.compiled:
        adapter_input = adapter_output = _READ_AND_WRITTEN * compute
    else:
        adapter_input, adapter_output = _STOCK_ADAPTER_INPUT_BYTES, _STOCK_ADAPTER_OUTPUT_BYTES
    routing = _ROUTING_TOUCHES * compute * layer.active_experts if layer.experts else 0
    between_blocks = placement.residual_width * (layer.norms * norm + _BLOCKS * _ADDITION_TOUCHES * residual + routing)
    heads = (layer.query_width + layer.key_width) * (_ROTARY_TOUCHES * residual + (norm if layer.qk_norm else 0))
    adapters = sum(adapter_input * each.inputs + adapter_output * each.outputs for each in placement.adapted)
    total = (
        between_blocks + (heads + adapters) / placement.layout.tensor + _GATING_TOUCHES * compute * placement.mlp_width
    )
    return total * (COMPILED_TRAFFIC if placement.layout.compiled else 1)


def _repeated_logits(placement: Placement, work: Work) -> float:
    """The share that a trained head computes twice, where the labels' weights come late: all but the last chunk."""
    is_chunked = placement.head_trained and placement.layout.fused_loss
    return 1 - 1 / max(1, math.ceil(work.labels / LOSS_CHUNK_LABELS)) if is_chunked else 0


def _head_seconds(placement: Placement, work: Work) -> float:
    flops = product_passes(placement.head_trained > 0) * PRODUCT_FLOPS * placement.head_parameters * work.labels
    logits = placement.model.vocab / placement.layout.tensor * work.labels
    traffic = logits * (_COMPILED_LOGIT_BYTES if placement.layout.compiled else _LOGIT_BYTES)
    traffic += BOTH_PASSES * placement.head_parameters * placement.compute_bytes
    return flops / placement.device.matmul + traffic / placement.device.memory


def _accumulation_seconds(placement: Placement, stage: Stage, micro_batches: float) -> float:
    """Each micro-batch's gradients are added to the step's. Sharded engines also copy into and out of buffers."""
    layout, trained = placement.layout, placement.trained(stage)
    compute, master = placement.compute_bytes, placement.master_bytes
    traffic = _ADDITION_TOUCHES * master * trained / (layout.shards if layout.strategy.stage >= 2 else 1)
    if placement.autocast or layout.strategy.is_deepspeed or layout.uses_fsdp:
        traffic += _READ_AND_WRITTEN * (compute + master) * trained
    traffic += _READ_AND_WRITTEN * weight_gathers(placement) * placement.gathered_bytes(stage)
    if layout.reduces_once:  # the copies are made once a step, and the sum is of whole gradients
        traffic = traffic / micro_batches + (compute + _READ_AND_WRITTEN * master) * trained
    if layout.tensor > 1 and not placement.adapters:  # a weight that is split by rows gets its gradient transposed
        row_wise = placement.mean(
            lambda kind: sum(each.weights for each in kind.layer.projections if each.split == "inputs")
        )
        traffic += _READ_AND_WRITTEN * compute * stage.layers * row_wise / layout.tensor
    return traffic / placement.device.memory


def _offload_seconds(placement: Placement, stage: Stage, micro_batches: float) -> float:
    layout, device = placement.layout, placement.device
    if not layout.offloads:
        return 0.0
    trained, state = placement.trained(stage) / layout.shards, layout.state_bytes
    if layout.offload == "cpu_optimizer":
        fetched = trained * state.weights
    else:
        weights = placement.frozen_bytes(stage) / layout.shards + trained * state.weights
        fetched = micro_batches * weight_gathers(placement) * weights
    seconds = (fetched + micro_batches * trained * state.gradients) / device.pcie
    if layout.strategy.is_mesh or layout.strategy.stage == 3:  # the host adds up the micro-batches' gradients
        added = _ADDITION_TOUCHES * (micro_batches - 1) * trained * state.gradients
        seconds += added * layout.devices / HOST_BYTES_PER_S
    if layout.offload == "nvme":
        swapped = fetched + trained * (state.weights + _READ_AND_WRITTEN * (state.gradients + state.optimizer))
        seconds += swapped * layout.devices / device.nvme
    return seconds


def _saved_input_seconds(placement: Placement, stage: Stage, work: Work) -> float:
    """For one micro-batch. Each goes out beside a layer's forward pass, and comes back beside a backward pass."""
    if not placement.layout.offload_activations:
        return 0.0
    copy = work.rows * hidden_state_bytes(placement) / placement.device.pcie
    needed, repeated = _layer_seconds(placement, work)
    forward, overlap = needed / BOTH_PASSES, 0 if placement.on_cpu else OVERLAP
    return stage.layers * sum(copy - overlap * min(copy, beside) for beside in (forward, needed + repeated - forward))


def _optimizer_seconds(placement: Placement, stage: Stage) -> float:
    layout = placement.layout
    touches = _FUSED_ADAMW_TOUCHES if layout.fused_optimizer else _ADAMW_TOUCHES
    touches += _DEEPSPEED_STEP_TOUCHES if layout.strategy.is_deepspeed else 0
    rate = HOST_BYTES_PER_S / layout.devices if layout.offloads and not placement.on_cpu else placement.device.memory
    return touches * placement.master_bytes * placement.trained(stage) / layout.shards / rate
