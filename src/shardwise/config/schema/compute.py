"""How it is computed. None of this changes what is learned."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shardwise.config.schema.options import AioOptions, DeepSpeedOptions, FsdpOptions
from shardwise.config.schema.types import MOST_COUNT, LocalPath, OffloadName, PrecisionName, Section, StrategyName
from shardwise.spec.layout import AXES
from shardwise.spec.tables import STRATEGIES, StrategySpec

MOST_TILES = 64  # the tiles' gradients are summed in the dtype that they are computed in


class Strategy(Section):
    name: StrategyName = Field("auto", description="DDP, a DeepSpeed ZeRO stage or an FSDP sharding mode.")
    deepspeed: DeepSpeedOptions = Field(
        {}, description="DeepSpeed's [own options](strategies.md#the-engines-own-options), by their path in its JSON."
    )
    fsdp: FsdpOptions = Field({}, description="FSDP's own options, such as `strategy.fsdp.reshard_after_forward`.")

    @property
    def spec(self) -> StrategySpec | None:
        """None while it is `auto`."""
        return STRATEGIES.get(self.name)


Degree = Literal["auto"] | Annotated[int, Field(ge=1)]


class Parallel(Section):
    tensor: Degree = Field("auto", description="Tensor parallelism: devices that split each matrix.")
    context: Degree = Field("auto", description="Context parallelism: devices that split a micro-batch's tokens.")
    pipeline: Degree = Field("auto", description="Pipeline parallelism: stages that split the layers.")
    schedule: Literal["auto", "layerwise", "gpipe", "1f1b", "interleaved"] = Field(
        "auto", description="The pipeline's schedule. `auto` takes the faster of `1f1b` and `interleaved`."
    )
    shard_group: int | None = Field(
        None, ge=1, description="Devices that share one copy under hybrid sharding. Default: one node."
    )

    @property
    def degrees(self) -> dict[str, int]:
        """By axis. One that is still `auto` counts as 1."""
        return {axis: 1 if getattr(self, axis) == "auto" else getattr(self, axis) for axis in AXES}

    @property
    def devices_per_replica(self) -> int:
        return math.prod(self.degrees.values())


class Offload(Section):
    name: OffloadName = Field("none", description="What is offloaded from the device, to the CPU's memory or to NVMe.")
    path: LocalPath | None = Field(None, description="A folder on a fast local disk, for `offload=nvme`.")
    aio: AioOptions = Field(
        {}, description="How DeepSpeed reads and writes that disk, such as `offload.aio.queue_depth`."
    )


def _checkpointing_switch(value: Any) -> Any:
    return {"true": "full", "false": "none"}.get(str(value).lower(), value)


class Compute(Section):
    precision: PrecisionName = Field(
        "auto",
        description="`bf16` and [`fp16`](gpus.md#fp16) are mixed precision, with fp32 master weights, gradients and "
        "Adam state; `pure_bf16` has none of those.",
    )
    micro_tokens: Literal["auto"] | Annotated[int, Field(gt=0, le=MOST_COUNT)] = Field(
        "auto",
        description="The micro-batch size in tokens, per data-parallel replica; a shared prefix counts once. "
        "A smaller one takes less memory and more gradient accumulation, and gives the same result.",
    )
    gradient_checkpointing: Annotated[
        Literal["auto", "none", "selective", "full"], BeforeValidator(_checkpointing_switch)
    ] = Field(
        "auto",
        description="Gradient (activation) checkpointing recomputes activations in the backward pass, to save memory. "
        "`true` and `false` work too.",
    )
    offload_activations: Literal["auto"] | bool = Field(
        "auto",
        description="Keep the layers' saved inputs in host memory, for [long contexts](long-contexts.md): `true`, "
        "`false`, or `auto`, which does when the run would not fit otherwise.",
    )
    mlp_tiles: Literal["auto"] | Annotated[int, Field(ge=1, le=MOST_TILES)] = Field(
        "auto",
        description="Parts of a micro-batch's tokens that the MLP computes one after another. `auto` is 1, unless "
        "the run needs more to fit.",
    )
    compile: Literal["auto"] | bool = Field(
        "auto",
        description="Run the layers and the loss through `torch.compile`: `true`, `false`, or `auto`, which does on a "
        "GPU when the run is long enough to repay it.",
    )
    fused_loss: bool = Field(True, description="Compute the loss in chunks, never holding all logits.")
    fused_optimizer: bool = Field(True, description="Use AdamW's fused kernel.")
    share_prefixes: bool = Field(True, description="Compute a prefix that examples share only once.")

    @property
    def asked_tiles(self) -> int:
        """`auto` counts as 1."""
        return 1 if self.mlp_tiles == "auto" else self.mlp_tiles
