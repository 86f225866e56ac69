"""What a model allows: its parallel degrees, compiling and shared prefixes; and the `Layout` that follows."""

import math
from collections.abc import Callable
from typing import cast

from shardwise.config import Config
from shardwise.errors import UnrunnableError, UserError
from shardwise.spec.architecture import Architecture, Feature
from shardwise.spec.layout import Layout
from shardwise.spec.options import ZERO
from shardwise.spec.tables import PRECISIONS, STRATEGIES, ObjectiveSpec, StrategySpec
from shardwise.spec.tuning import largest_piece, least_swapped_bytes

# What keeps a layer from being one graph: when it applies, and why.
COMPILE_OBSTACLES: dict[str, tuple[Callable[[Layout, Architecture], object], str]] = {
    "strategy=zero3": (lambda layout, _: not layout.strategy.compiles, "it gathers weights all through a layer"),
    "an MLP in tiles": (lambda layout, _: layout.mlp_tiles > 1, "the compiler is free to compute all tiles at once"),
    "a model with experts": (lambda _, model: model.has_experts, "the shapes in a layer depend on the routing"),
    "recurrent or convolution layers": (lambda _, model: model.has_mixers, "each sequence goes through them alone"),
    "attention with a cap or sinks": (lambda _, model: model.has_cap_or_sinks, "it goes block by block"),
    "one sequence at a time": (lambda _, model: model.packing == "single", "stock masks differ from one to the next"),
    "layers that share more than hidden states": (
        lambda _, model: "compile" in model.obstacles,
        "a layer is compiled alone",
    ),
    "attention dropout": (lambda _, model: model.dropout, "it needs the plain kernel, which cannot repeat its masks"),
}


def layout_of(config: Config, model: Architecture) -> Layout:
    """Of a config that says how to compute, such as a run's config.yaml. The planner and the workers both go by it."""
    schedule = config.parallel.schedule
    settled = {
        **{f"parallel.{axis}": degree for axis, degree in config.parallel.degrees.items()},
        "parallel.schedule": "1f1b" if schedule == "auto" else schedule,
        "compute.share_prefixes": shares_prefixes(config, model),
        "compute.offload_activations": config.compute.offload_activations is True,
        "compute.mlp_tiles": config.compute.asked_tiles,
        "compute.compile": compiles(config, STRATEGIES[config.strategy.name], model),
        "compute.fused_loss": config.compute.fused_loss and model.has_plain_head,
        **({"compute.micro_tokens": 1} if model.packing == "single" else {}),  # a sequence over the budget goes alone
    }
    return Layout.from_settings(config.settings() | settled)


def compile_obstacle(layout: Layout, model: Architecture) -> str | None:
    return next((name for name, (applies, _) in COMPILE_OBSTACLES.items() if applies(layout, model)), None)


def compiles(config: Config, strategy: StrategySpec, model: Architecture) -> bool:
    """`auto` counts as a long run. In fp32 the products take nearly all the time, and on a CPU too."""
    gains = not config.hardware.is_cpu and PRECISIONS[config.compute.precision].is_16_bit
    wanted = gains if config.compute.compile == "auto" else config.compute.compile
    return wanted and not compile_obstacle(Layout(strategy, mlp_tiles=config.compute.asked_tiles), model)


def layout_dependence(config: Config, model: Architecture) -> list[str]:
    """What this run uses of the few things that make the result depend on how a step is laid out."""
    used = {
        "dropout": (model.dropout and config.objective.spec.is_supervised)
        or (config.method.adapters and config.method.dropout),
        "an expert-balancing loss": config.model.balancing_loss,
    }
    return [name for name, is_used in used.items() if is_used]


def shares_prefixes(config: Config, model: Architecture) -> bool:
    """Only where that cannot change the result."""
    return config.compute.share_prefixes and model.packing == "shared" and not layout_dependence(config, model)


def keeps_examples_together(objective: ObjectiveSpec, is_packed: bool) -> bool:
    """In one micro-batch, one pass shows how to weigh an example's sequences. Apart, they take a pass more."""
    return is_packed and not objective.is_supervised


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def tensor_degrees(model: Architecture) -> list[int]:
    if "tensor" in model.obstacles:
        return [1]
    heads = [count for kind in model.kinds for count in (kind.heads, kind.kv_heads)]
    widths = [getattr(each, each.split) for kind in model.kinds for each in kind.projections if each.split]
    return divisors(math.gcd(*heads, *widths))


def context_degrees(model: Architecture, tensor: int) -> list[int]:
    return [1] if "context" in model.obstacles else divisors(math.gcd(*(kind.heads for kind in model.kinds)) // tensor)


def most_stages(model: Architecture) -> int:
    return 1 if "pipeline" in model.obstacles else model.depth


def checkpointing_modes(model: Architecture) -> tuple[str, ...]:
    """Leanest first."""
    return tuple(mode for mode in ("full", "selective", "none") if mode not in model.obstacles)


def saver_obstacle(config: Config, model: Architecture, name: str) -> str | None:
    """Why `compute.offload_activations` or `compute.mlp_tiles` cannot be used, and what to do."""
    if reason := model.obstacles.get(cast(Feature, name)):
        return f"this {model.model_type} model: {reason}. Leave it unset."
    if (mode := config.compute.gradient_checkpointing) not in ("auto", "full"):
        return f"compute.gradient_checkpointing={mode}: it needs layers that keep only their input. Set that to full."
    if name == "offload_activations" and config.parallel.schedule == "interleaved":
        return "parallel.schedule=interleaved: that pipeline itself holds every layer's input. Set that to 1f1b."
    return None


def check_savers(config: Config, model: Architecture) -> None:
    compute = config.compute
    asked = Layout(offload_activations=compute.offload_activations is True, mlp_tiles=compute.asked_tiles)
    for name, value in asked.savers.items():
        if obstacle := saver_obstacle(config, model, name):
            raise UserError(f"compute.{name}={value} does not work with {obstacle}")


def check_micro_tokens(config: Config, model: Architecture) -> None:
    """A run's own config.yaml has 1 for such a model."""
    if model.packing == "single" and (asked := config.compute.micro_tokens) not in ("auto", 1):
        raise UserError(
            f"compute.micro_tokens={asked} does not work with this {model.model_type} model: "
            "it runs one sequence at a time. Set compute.micro_tokens=auto."
        )


def check_swap_options(config: Config, model: Architecture) -> None:
    """DeepSpeed would fail after loading the model."""
    if config.offload.name != "nvme":
        return
    if asked := config.options.get(key := f"{ZERO}.stage3_max_reuse_distance"):
        raise UnrunnableError(
            f"{key}={asked} does not work with offload=nvme: each weight that stays gathered keeps a swap buffer, "
            "until none is left. Set 0, or null."
        )
    key, piece = f"{ZERO}.offload_param.buffer_size", largest_piece(model, config.world_size)
    if (asked := config.options.get(key, piece)) < piece:
        raise UnrunnableError(
            f"{key}={asked} cannot hold a rank's part of the largest weight. Set at least {piece}, or null."
        )
    key = f"{ZERO}.stage3_param_persistence_threshold"
    least_piece = least_swapped_bytes(config.options) // PRECISIONS[config.compute.precision].compute_bytes
    most = (least_piece - 1) * config.world_size
    if (asked := config.options.get(key, 0)) > most:
        raise UnrunnableError(
            f"{key}={asked} covers weights that go to disk, which DeepSpeed cannot also keep gathered. "
            f"Set at most {most}, or null."
        )


def check_degrees(config: Config, model: Architecture) -> None:
    tensor, context, pipeline = config.parallel.degrees.values()
    layer, devices_per_replica = max(model.kinds, key=lambda kind: kind.heads), config.parallel.devices_per_replica
    asked = {axis: f"parallel.{axis}={degree}" for axis, degree in config.parallel.degrees.items() if degree > 1}
    mode = config.compute.gradient_checkpointing
    asked[mode] = f"compute.gradient_checkpointing={mode}"
    for feature, reason in model.obstacles.items():
        if feature in asked and not (feature == "pipeline" and model.depth == 1):
            raise UserError(
                f"{asked[feature]} does not work with this {model.model_type} model: {reason}. "
                "Leave it unset: DDP, ZeRO and FSDP work with every model."
            )
    if tensor not in (valid := tensor_degrees(model)):
        raise UserError(
            f"parallel.tensor={tensor} does not divide the model's {layer.heads} heads, "
            f"{layer.kv_heads} key-value heads and MLP width of {layer.intermediate or layer.expert_width}. "
            f"Choose from {_listed(valid)}."
        )
    if context not in (valid := context_degrees(model, tensor)):
        raise UserError(
            f"parallel.context={context} does not divide the {layer.heads // tensor} heads "
            f"that a device has at parallel.tensor={tensor}. Choose from {_listed(valid)}."
        )
    if pipeline > model.depth:
        raise UserError(
            f"parallel.pipeline={pipeline} is more than the model's {model.depth} layers. "
            f"Choose from 1 to {model.depth}."
        )
    if config.world_size % devices_per_replica:
        raise UserError(
            f"parallel.tensor x parallel.context x parallel.pipeline = {devices_per_replica} does not divide "
            f"the {config.world_size} devices. Make it one of {_listed(divisors(config.world_size))}, "
            "or change cluster.devices or cluster.nodes."
        )


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
