"""A model under a layout: what one device holds, and whom it talks to. The formulas for memory and speed read this."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from shardwise.config import Config
from shardwise.config.schema.hardware import Hardware
from shardwise.config.schema.learning import Method
from shardwise.planner.device import Device, DeviceGroup, device_rates, group_across_nodes
from shardwise.spec.architecture import Architecture, Layer, Projection
from shardwise.spec.layout import Layout
from shardwise.spec.tables import CHECKPOINT_TENSORS, FP32_BYTES, NF4_BLOCK
from shardwise.spec.timetable import Timetable, layers_per_stage
from shardwise.spec.tuning import FsdpTuning, zero_tuning

_NF4_BYTES = 0.5 + FP32_BYTES / NF4_BLOCK  # four bits, and a share of the block's scale


@dataclass(frozen=True)
class Stage:
    """The part of the model that one pipeline stage holds."""

    index: int
    layers: int
    first: bool
    last: bool


@dataclass(frozen=True)
class Placement:
    """Counts are of one device, after the tensor split and before sharding."""

    layout: Layout
    model: Architecture
    method: Method
    hardware: Hardware
    options: dict[str, Any]  # the engine's own, that the user has set
    kind: int = 0  # the kind of layer that the counts of one layer are for: by default, the largest

    @classmethod
    def of(cls, config: Config, model: Architecture, layout: Layout) -> Self:
        return cls(layout, model, config.method, config.hardware, config.options)

    @cached_property
    def device(self) -> Device:
        return device_rates(self.hardware, self.layout.devices, not self.layout.precision.is_16_bit)

    @cached_property
    def zero(self) -> dict[str, Any]:
        return zero_tuning(self.layout, self.model, self.options)

    @cached_property
    def fsdp(self) -> FsdpTuning:
        return FsdpTuning.of(self.layout, self.options)

    @cached_property
    def on_cpu(self) -> bool:
        return self.hardware.is_cpu

    @property
    def has_fused_kernels(self) -> bool:
        """For adapters, and for adding to the head's gradient."""
        return not self.on_cpu

    @property
    def has_fused_norms(self) -> bool:
        return self.has_fused_kernels and "fused_norm" not in self.model.obstacles

    @property
    def has_flash_attention(self) -> bool:
        return self.layout.precision.is_16_bit and not self.on_cpu

    @property
    def has_efficient_attention(self) -> bool:
        """On cards too old for FlashAttention. It serves the same layers, and keeps the same tensors."""
        return self.has_flash_attention and self.hardware.bf16 is False

    @cached_property
    def has_cascade_attention(self) -> bool:
        """A CPU's kernel, which copies no shared keys. Where only some layers have a window, none is counted on."""
        model = self.model
        is_plain = not (self.layer.has_cap_or_sinks or model.dropout or any(kind.window for kind in model.kinds))
        return self.on_cpu and model.packing != "single" and is_plain

    @property
    def has_eager_attention(self) -> bool:
        """The stock model's, which writes out all scores."""
        return self.model.packing == "single" and self.model.stock_attention == "eager"

    @cached_property
    def adapters(self) -> bool:
        return self.method.adapters

    @cached_property
    def casts_trained_weights(self) -> bool:
        """They are fp32, and each product makes a 16-bit copy."""
        return self.layout.has_plain_parameters and self.layout.precision.is_mixed

    @cached_property
    def autocast(self) -> bool:
        """All weights are fp32, and each product casts its operands."""
        return self.casts_trained_weights and not self.adapters

    # Bytes of one number.

    @cached_property
    def compute_bytes(self) -> int:
        return self.layout.precision.compute_bytes

    @cached_property
    def master_bytes(self) -> int:
        return self.layout.precision.master_bytes

    @cached_property
    def residual_bytes(self) -> int:
        """In the residual stream, between the products."""
        return FP32_BYTES if self.autocast else self.compute_bytes

    # Numbers for each token.

    @cached_property
    def residual_width(self) -> float:
        """Between the blocks, tensor parallelism splits the hidden states by token."""
        return self.model.hidden / self.layout.tensor

    @cached_property
    def mlp_width(self) -> float:
        routed = self.layer.expert_width * self.layer.active_experts
        return self.layer.intermediate / self._split_of("mlp") + routed / self.layout.tensor

    @cached_property
    def attention_split(self) -> int:
        return self._split_of("attention")

    def _split_of(self, block: str) -> int:
        """Where a block's projections are gathered, every rank has all that lies between them."""
        return 1 if any(each.is_gathered for each in self.projections(block, ending=True)) else self.layout.tensor

    # One layer.

    @cached_property
    def layer(self) -> Layer:
        return self.model.layer_shares[self.kind][0]

    @cached_property
    def kinds(self) -> list["Placement"]:
        return [self if kind == self.kind else replace(self, kind=kind) for kind in range(len(self.model.layer_shares))]

    def mean(self, count: Callable[["Placement"], float]) -> float:
        """Over the model's layers."""
        return sum(share * count(kind) for kind, (_, share) in zip(self.kinds, self.model.layer_shares, strict=True))

    @cached_property
    def adapted(self) -> list[Projection]:
        return self.layer.adapted(self.method)

    @cached_property
    def kept_products(self) -> list[Projection]:
        """Under selective checkpointing. The compiler sees that the backward pass has no use for the MLP's last."""
        kept = self.layer.kept_projections(self.layout.tensor)
        return [each for each in kept if not (self.layout.compiled and each in self.projections("mlp", ending=True))]

    def projections(self, block: str, *, ending: bool) -> list[Projection]:
        """The one that ends a block, or those that share its input."""
        return [each for each in self.layer.projections if (each.block, each.ends_block) == (block, ending)]

    @cached_property
    def layer_active_weights(self) -> float:
        return self.layer.active_weights / self.layout.tensor

    @cached_property
    def largest_layer_parameter(self) -> float:
        return self.layer.largest_parameter / (1 if self.layer.experts else self.layout.tensor)  # experts are not split

    @cached_property
    def layer_trained(self) -> float:
        """Its trained parameters."""
        if self.adapters:
            return self.layer.adapter_parameters(self.method) / self.layout.tensor
        return self._layer_parameters

    @cached_property
    def layer_frozen_bytes(self) -> float:
        if not self.adapters:
            return 0
        quantised = self.layer.quantised_weights if self.method.spec.quantised else 0
        return (self._layer_parameters - quantised) * self.compute_bytes + quantised * _NF4_BYTES

    @cached_property
    def layer_bytes(self) -> float:
        """When it is gathered."""
        return self.layer_frozen_bytes + self.layer_trained * self.compute_bytes

    @property
    def _layer_parameters(self) -> float:
        return self.layer.parameters - self.layer.split_weights * (1 - 1 / self.layout.tensor)

    @cached_property
    def mean_layer_trained(self) -> float:
        return self.mean(lambda kind: kind.layer_trained)

    @cached_property
    def mean_layer_frozen_bytes(self) -> float:
        return self.mean(lambda kind: kind.layer_frozen_bytes)

    # One stage.

    @cached_property
    def head_parameters(self) -> float:
        """A device's share of the head, and equally of the embedding."""
        return self.model.embedding_parameters / self.layout.tensor

    @cached_property
    def head_trained(self) -> float:
        return self.head_parameters if self.model.trains_head(self.method) else 0

    def outside_layers(self, stage: Stage) -> float:
        """The parameters of the embedding and the head, where the stage has them, and the others in no layer."""
        tables = 1 if self.model.tied else 2
        others = self.model.outside_parameters - tables * self.model.embedding_parameters
        return min(tables, stage.first + stage.last) * self.head_parameters + others

    def trained_outside_layers(self, stage: Stage) -> float:
        if not self.adapters:
            return self.outside_layers(stage)
        paths, trained = self.model.paths, self.model.trained_tables(self.method)
        held = {paths.embedding_weight} if stage.first else set()
        held |= {self.model.ties.get(paths.head_weight, paths.head_weight)} if stage.last else set()
        return len(held & trained.keys()) * self.head_parameters

    def trained(self, stage: Stage) -> float:
        return stage.layers * self.mean_layer_trained + self.trained_outside_layers(stage)

    def frozen_bytes(self, stage: Stage) -> float:
        outside = self.outside_layers(stage) - self.trained_outside_layers(stage)
        return stage.layers * self.mean_layer_frozen_bytes + outside * self.compute_bytes

    def gathered_bytes(self, stage: Stage) -> float:
        """Its weights, when they are all gathered."""
        return self.frozen_bytes(stage) + self.trained(stage) * self.compute_bytes

    @cached_property
    def stages(self) -> list[Stage]:
        """Those that can be the largest or the slowest: the first, the fullest and the last."""
        sizes = layers_per_stage(self.model, self.layout.pipeline)
        indices = sorted({0, sizes.index(max(sizes)), len(sizes) - 1})
        return [Stage(index, sizes[index], index == 0, index == len(sizes) - 1) for index in indices]

    @cached_property
    def chunks_per_stage(self) -> int:
        return max(stage.layers for stage in self.stages) if self.layout.is_interleaved else 1

    def timetable(self, micro_batches: int) -> Timetable:
        stages = self.layout.pipeline
        return Timetable(self.layout.schedule, stages, stages * self.chunks_per_stage, micro_batches)

    @property
    def checkpoint_bytes(self) -> int:
        """Of the whole run."""
        return CHECKPOINT_TENSORS * self.master_bytes * self.model.trainable_parameters(self.method)

    # The devices that this one talks to.

    @cached_property
    def tensor_group(self) -> DeviceGroup:
        return self._group(self.layout.tensor, self.layout.stride("tensor"))

    @cached_property
    def context_group(self) -> DeviceGroup:
        return self._group(self.layout.context, self.layout.stride("context"))

    @cached_property
    def pipeline_group(self) -> DeviceGroup:
        return self._group(self.layout.pipeline, self.layout.stride("pipeline"))

    @cached_property
    def shard_group(self) -> DeviceGroup:
        """The devices among which state is sharded, including those of the context axis."""
        layout = self.layout
        stride = layout.stride("shard_group" if layout.shard_group else "data")
        return self._group(layout.shards, stride // layout.context)

    @cached_property
    def copy_group(self) -> DeviceGroup:
        """Devices that hold the same shard."""
        one_copy = self.layout.tensor * self.layout.pipeline * self.layout.shards
        return self._group(self.layout.world_size // one_copy, one_copy)

    @cached_property
    def communicators(self) -> int:
        """NCCL's, as `engines/mesh/meshes.py` makes them: one of all devices, and one for each smaller group."""
        layout = self.layout
        if layout.world_size == 1:
            return 1 if layout.strategy.is_deepspeed or layout.uses_fsdp else 0
        groups = self.tensor_group, self.pipeline_group, self.shard_group, self.copy_group
        smaller = [group for group in groups if 1 < group.size < layout.world_size]
        return 1 + len(smaller) + (1 if layout.context > 1 else 0)

    def _group(self, size: int, stride: int) -> DeviceGroup:
        if self.layout.nodes == 1:
            return DeviceGroup(size, self.device.link)
        return group_across_nodes(self.device, self.layout.devices, size, stride)
