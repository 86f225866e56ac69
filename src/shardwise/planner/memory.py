"""A device's memory. Different things are alive in each phase of a step, and the peak is the fullest phase."""

import math
from dataclasses import dataclass, replace

from shardwise.planner import activations
from shardwise.planner.buffers import engine_buffers
from shardwise.planner.placement import Placement, Stage
from shardwise.planner.swapping import swapping_bytes
from shardwise.planner.workload import Load
from shardwise.spec.layout import HOST_BLOCK_BYTES
from shardwise.spec.tables import FP32_BYTES, LOSS_CHUNK_LABELS
from shardwise.units import GIB

# What torch does not count. These are assumed; docs/planner.md compares the totals with published runs.
CUDA_CONTEXT = 0.9 * GIB
NCCL_BUFFERS = 1.0 * GIB  # with several devices
NCCL_COMMUNICATOR = 0.5 * GIB
FRAGMENTATION = 0.1  # of what is allocated and freed within a step
PROCESS = {"cpu": 0.5 * GIB, "gpu": 3 * GIB}  # host memory of a worker's libraries

_UNFUSED_LOSS_TENSORS = 3  # in fp32: the log-probabilities, their gradient and the logits' gradient


@dataclass(frozen=True)
class MemoryParts:
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    logits: float = 0
    buffers: float = 0

    @property
    def total(self) -> float:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    phases: dict[str, MemoryParts]
    peak_phase: str
    peak: float  # of tensors, as torch counts it
    total: float  # with the context and the allocator's slack
    host: float  # of a node
    nvme: float  # of a node

    @property
    def largest(self) -> MemoryParts:
        """Each part at its own largest. They add up to more than the peak."""
        return MemoryParts(*map(max, zip(*(vars(parts).values() for parts in self.phases.values()), strict=True)))


def predict_memory(placement: Placement, load: Load) -> Memory:
    return max((_Step(placement, stage, load).memory() for stage in placement.stages), key=lambda memory: memory.total)


class _Step:
    """One step on one device of a stage."""

    def __init__(self, placement: Placement, stage: Stage, load: Load) -> None:
        self.placement, self.stage, self.layout = placement, stage, (layout := placement.layout)
        self.rows, self.labels = load.largest.rows / layout.context, load.largest.labels / layout.context
        self.expansion, self.longest = load.largest.keys / load.largest.rows, load.longest
        self.accumulates = load.most_micro_batches > 1 or layout.is_interleaved
        timetable = placement.timetable(load.most_micro_batches)
        self.in_flight = timetable.in_flight(stage.index)
        self.trained = placement.trained(stage)

        sharded = layout.state_bytes.sharded(layout.strategy.stage, layout.shards)
        weight_shards = layout.shards if layout.strategy.stage == 3 or layout.strategy.is_mesh else 1
        self.state = MemoryParts(
            weights=(self.trained * layout.state_bytes.weights + placement.frozen_bytes(stage)) / weight_shards,
            gradients=self.trained * sharded.gradients,
            optimizer=self.trained * sharded.optimizer,
        )
        self.resident, self.on_host, self.on_disk = self._offloaded()
        if layout.offload_activations:
            blocks = math.ceil(self.rows * activations.hidden_state_bytes(placement) / HOST_BLOCK_BYTES)
            inputs = max(timetable.in_flight(each.index) * each.layers for each in placement.stages)
            self.on_host += inputs * blocks * HOST_BLOCK_BYTES  # of the fullest stage, which any node may hold

    def _offloaded(self) -> tuple[MemoryParts, float, float]:
        """The state that stays on the device, and the bytes that go to the host and to its disk."""
        placement, layout, state = self.placement, self.layout, self.state
        if not layout.offloads:
            return state, 0, 0
        if layout.offload == "nvme":
            return MemoryParts(), state.gradients + swapping_bytes(placement), state.total
        stays = MemoryParts(weights=state.weights) if layout.offload == "cpu_optimizer" else MemoryParts()
        staging = 0.0  # DeepSpeed's optimizer on the host reads its own copy of the gradients
        if layout.strategy.is_deepspeed:
            staging = self.trained / layout.shards * placement.master_bytes
            if layout.strategy.stage < 3:  # these stages add the gradients up on the device
                stays = replace(stays, gradients=state.gradients)
                on_its_way = 0 if placement.adapters else placement.model.largest_parameter
                staging += (self.trained / layout.shards + on_its_way) * placement.compute_bytes
        if placement.on_cpu:
            return replace(state, optimizer=state.optimizer + staging), 0, 0
        return stays, state.total - stays.total + staging, 0

    def memory(self) -> Memory:
        layout, phases = self.layout, self.phases()
        peak, peak_phase = max((parts.total, name) for name, parts in phases.items())
        total = peak + FRAGMENTATION * max(0, peak - self.resident.total)
        if self.placement.on_cpu:
            host = total = total + self.on_host + PROCESS["cpu"]
        else:
            total += CUDA_CONTEXT + (NCCL_BUFFERS if layout.world_size > 1 else 0)
            total += NCCL_COMMUNICATOR * self.placement.communicators
            host = self.on_host + PROCESS["gpu"]
        return Memory(phases, peak_phase, peak, total, layout.devices * host, layout.devices * self.on_disk)

    def phases(self) -> dict[str, MemoryParts]:
        """In the order in which they come, from the end of the forward pass."""
        placement, layout, stage, rows = self.placement, self.layout, self.stage, self.rows
        engine, is_gpipe = engine_buffers(placement, stage), layout.schedule == "gpipe" and layout.pipeline > 1

        def phase(done: float, alive: float, buffers: float, logits: float = 0) -> MemoryParts:
            """`done` counts the parameters whose gradient the backward pass has reached."""
            has_earlier = self.accumulates and not (logits and is_gpipe)  # there, all losses come first
            share = 1 if has_earlier or engine.keeps_gradients else min(1, done / max(self.trained, 1))
            state = self.resident
            return MemoryParts(state.weights, state.gradients * share, state.optimizer, alive, logits, buffers)

        # Activations. A layer's input is among what its first norm keeps, unless the norm had to cast it.
        hidden = rows * activations.hidden_state_bytes(placement)
        kept = rows * placement.mean(lambda kind: activations.kept_bytes(kind, self.expansion))
        kept += 0 if layout.recomputes else placement.mean(self._kept_score_bytes)
        uncast_input = (
            0 if placement.residual_bytes == FP32_BYTES or activations.keeps_norm_inputs(placement) else hidden
        )
        if layout.recomputes:
            open_layer = max(map(self._recomputed_bytes, placement.kinds)) + uncast_input
        else:
            open_layer = kept + max(map(self._backward_bytes, placement.kinds))
        layers = stage.layers / placement.chunks_per_stage
        final_norm = rows * placement.residual_width * activations.norm_bytes(placement) if stage.last else 0
        if layout.offload_activations:  # a pipeline itself holds what a stage has received, and its result
            # Autograd holds a compiled first layer's input too, where the embedding is frozen.
            received = hidden if not stage.first or (layout.compiled and placement.adapters) else 0
            waiting = self._waiting_bytes(received + hidden + final_norm, hidden) + received
            below_top = below_second = waiting + (hidden if layers > 1 else 0)  # the next input is on its way back
        else:
            waiting = self._waiting_bytes(layers * kept + hidden + (0 if layout.recomputes else uncast_input), hidden)
            below_top = waiting + (math.ceil(layers) - 1) * kept
            below_second = below_top - kept

        # Under autocast the products keep a bf16 copy of their weights, as they keep their inputs.
        layer_cast = placement.compute_bytes * placement.mean_layer_trained if placement.casts_trained_weights else 0
        if placement.layer.adapted_experts(placement.method):  # and experts a copy with their adapters added
            layer_cast += placement.compute_bytes * placement.mean(
                lambda kind: kind.layer.experts * kind.layer.expert_weights
            )
        kept_cast = 0 if layout.recomputes else layer_cast
        casts_below = (stage.layers - 1) * kept_cast
        top, bottom = engine.top_layer + casts_below + layer_cast, engine.bottom_layer + layer_cast

        norm_backward = gathered = logits = head_buffers = head = 0.0
        if stage.last:
            norm_backward = rows * activations.norm_backward_bytes(placement)
            gathered = rows * activations.gathered_bytes(placement)
            logits, head_buffers = self._loss_bytes()
            is_sharded = layout.uses_fsdp or (layout.strategy.is_deepspeed and layout.strategy.stage)
            head = 0 if placement.model.tied or is_sharded else placement.head_trained

        layer = placement.mean_layer_trained
        whole_pass = (waiting if layout.offload_activations else below_top) + kept + final_norm
        all_but_one = head + (stage.layers - 1) * layer
        at_loss = engine.loss + head_buffers + casts_below + kept_cast
        return {
            "loss": phase(0, whole_pass + hidden + gathered, at_loss, logits),
            "final norm": phase(head, whole_pass + norm_backward, top),
            "top layer": phase(head, below_top + open_layer, top + engine.first_gradient),
            "top layer's gradients": phase(head + layer, below_top + hidden, top + engine.layer_gradients),
            "second layer": phase(
                head + layer, below_second + open_layer, engine.next_layer + casts_below + engine.first_gradient
            ),
            "bottom layer": phase(all_but_one, waiting + open_layer, bottom + engine.first_gradient),
            "bottom layer's gradients": phase(all_but_one + layer, waiting + hidden, bottom + engine.layer_gradients),
            "embedding": phase(self.trained - engine.unreduced, waiting + hidden, engine.embedding),
            "reduction": phase(self.trained, 0, engine.reduction),
            "optimizer": phase(self.trained, 0, engine.optimizer),
        }

    def _recomputed_bytes(self, kind: Placement) -> float:
        whole_layer = self.rows * activations.layer_bytes(kind, self.expansion) + self._kept_score_bytes(kind)
        return whole_layer + self._backward_bytes(kind)

    def _backward_bytes(self, kind: Placement) -> float:
        """What a layer's backward pass adds: in the MLP, or once that is freed, in a norm or in attention."""
        mlp, is_tiled = self.rows * activations.mlp_bytes(kind), self.layout.mlp_tiles > 1
        in_mlp = self.rows * activations.backward_bytes(kind)
        if is_tiled and kind.layer.tiled_blocks:  # the weights' gradients wait for all tiles, and each adds to them
            in_mlp = self.rows * activations.tile_bytes(kind) + kind.layer_trained * kind.compute_bytes - mlp
        in_mlp += kind.layer.largest_parameter * kind.compute_bytes if kind.layer.adapted_experts(kind.method) else 0
        in_attention = activations.scored_rows(kind, self.longest) * activations.score_bytes(kind, self.longest)
        if is_tiled or kind.has_efficient_attention:  # otherwise the MLP needs more
            in_attention += self.rows * activations.attention_backward_bytes(kind, self.expansion)
        in_norm = self.rows * (activations.norm_backward_bytes(kind) + activations.hidden_state_bytes(kind))
        return max(in_mlp, in_attention - mlp, (in_norm if is_tiled else 0) - mlp)

    def _kept_score_bytes(self, kind: Placement) -> float:
        """Stock eager attention keeps its weights, and their copy in the dtype of the values."""
        squares = kind.layer.heads * self.longest**2 if kind.has_eager_attention else 0
        return squares * (FP32_BYTES + (kind.compute_bytes if self.layout.precision.is_16_bit else 0))

    def _waiting_bytes(self, chunk: float, hidden: float) -> float:
        """What is alive all through a chunk's backward pass: the other chunks in flight, and its own ends."""
        cosines_and_sines = 2 * self.rows * self.placement.layer.head_dim * self.placement.residual_bytes
        output_and_gradient = 2 * hidden if not self.stage.last or self.layout.is_interleaved else 0
        if self.stage.last and self.layout.schedule == "gpipe" and self.layout.fused_loss:
            chunk += self.placement.head_trained * self.placement.compute_bytes  # its gradient, from the forward pass
        return (self.in_flight - 1) * chunk + self.in_flight * cosines_and_sines + output_and_gradient

    def _loss_bytes(self) -> tuple[float, float]:
        """Logits with the labels' hidden states; and the head's cast and gradient."""
        placement, layout, compute = self.placement, self.layout, self.placement.compute_bytes
        vocab, is_16_bit = placement.head_parameters / placement.model.hidden, layout.precision.is_16_bit
        cast_bytes = compute if placement.head_trained and placement.casts_trained_weights else 0
        cast = cast_bytes * placement.head_parameters
        if not layout.fused_loss and layout.tensor == 1:
            return _UNFUSED_LOSS_TENSORS * FP32_BYTES * self.labels * vocab, cast

        chunks = math.ceil(self.labels / LOSS_CHUNK_LABELS) if layout.fused_loss else 1
        logits, gradient = self.labels / max(chunks, 1) * vocab, placement.head_trained * FP32_BYTES
        # Compiled, the softmax writes a second tensor. Eagerly, it works in place, on an fp32 copy if it needs one.
        beside_logits = compute if layout.compiled else FP32_BYTES if is_16_bit else 0
        in_softmax = logits * (compute + beside_logits), gradient if chunks > 1 else 0
        has_own_product = (chunks > 1 or is_16_bit) and not placement.has_fused_kernels
        in_product = logits * compute, gradient + (placement.head_trained * compute if has_own_product else 0)
        logits, gradient = max(in_softmax, in_product, key=sum)
        hidden = self.labels * placement.model.hidden * (placement.residual_bytes + compute + cast_bytes)
        return logits + hidden, cast + gradient
