"""Settings that are each valid but cannot work together. A rule passes while a value it needs is still `auto`."""

from collections.abc import Callable

from shardwise.config.schema import Config
from shardwise.config.schema.types import MOST_COUNT
from shardwise.errors import UserError

MOST_DEVICES = 2**20

_FSDP = ("fsdp_full_shard", "fsdp_shard_grad_op", "fsdp_no_shard", "fsdp_hybrid_shard")
_FSDP_OF_STAGE = ("fsdp_no_shard", "fsdp_shard_grad_op", "fsdp_shard_grad_op", "fsdp_full_shard")

# The strategies that can do each offload, the usual choice first.
OFFLOAD_STRATEGIES = {
    "cpu_optimizer": ("zero2", "zero1", "zero3"),
    "cpu": ("zero3", *_FSDP),
    "nvme": ("zero3",),
}


def _sizes(config: Config) -> str | None:
    nodes, devices = config.cluster.nodes, config.cluster.devices
    if nodes * (1 if devices == "auto" else devices) > MOST_DEVICES:
        return (
            f"cluster.nodes x cluster.devices is more than {MOST_DEVICES:,}, the most that is planned for. Use fewer."
        )
    if config.data.max_length > MOST_COUNT:
        return f"data.max_length is more than {MOST_COUNT:.0e}. Set the longest example that you want, in tokens."
    return None


def _offload(config: Config) -> str | None:
    strategy, offload = config.strategy.name, config.offload.name
    if offload == "none" or strategy in ("auto", *OFFLOAD_STRATEGIES[offload]):
        return None
    fixes = [f"strategy={OFFLOAD_STRATEGIES[offload][0]} offload={offload}"]
    fixes += [f"strategy={strategy} offload={other}" for other, able in OFFLOAD_STRATEGIES.items() if strategy in able]
    return f"strategy={strategy} cannot do offload={offload}. Use {', or '.join(fixes)}."


def _swap_folder(config: Config) -> str | None:
    if config.offload.name == "nvme" and config.offload.path is None:
        return "offload=nvme needs offload.path=FOLDER, on a fast disk of each node."
    return None


def _shard_group(config: Config) -> str | None:
    group = config.parallel.shard_group
    if group is None or config.strategy.name == "auto":
        return None
    if config.strategy.name != "fsdp_hybrid_shard":
        return f"parallel.shard_group needs strategy=fsdp_hybrid_shard, not {config.strategy.name}."
    if config.cluster.devices != "auto" and config.replicas % group:
        valid = ", ".join(str(size) for size in range(1, config.replicas + 1) if config.replicas % size == 0)
        return f"parallel.shard_group={group} does not divide the {config.replicas} replicas. Choose from {valid}."
    return None


def _precision(config: Config) -> str | None:
    if (
        config.compute.precision == "pure_bf16"
        and config.strategy.engine == "deepspeed"
        and config.offload.name != "none"
    ):
        return (
            f"strategy={config.strategy.name} offloads in fp32, so it cannot do compute.precision=pure_bf16. "
            "Use compute.precision=bf16, or strategy=fsdp_full_shard offload=cpu."
        )
    return None


def _model_parallel(config: Config) -> str | None:
    parallel = config.parallel
    degrees = {"tensor": parallel.tensor, "context": parallel.context, "pipeline": parallel.pipeline}
    used = " ".join(f"parallel.{axis}={degree}" for axis, degree in degrees.items() if degree > 1)
    if not used:
        return None
    if config.strategy.name not in ("auto", *_FSDP):
        return (
            f"strategy={config.strategy.name} cannot do {used}. Use strategy={_FSDP_OF_STAGE[config.strategy.stage]}."
        )
    if config.offload.name != "none" and (parallel.tensor > 1 or parallel.pipeline > 1 or config.offload.name != "cpu"):
        return f"offload={config.offload.name} cannot be combined with {used}. Use offload=none."
    if config.model.balancing_loss and parallel.pipeline > 1:
        return "model.balancing_loss needs all layers on one stage. Use parallel.pipeline=1, or model.balancing_loss=0."
    return None


def _quantised(config: Config) -> str | None:
    if config.method.name != "qlora":
        return None
    if config.strategy.engine == "deepspeed":
        return f"strategy={config.strategy.name} cannot do method=qlora. Use strategy=ddp or strategy=fsdp_full_shard."
    if config.parallel.devices_per_replica > 1 or config.offload.name != "none":
        return "method=qlora works with neither offload nor tensor, context or pipeline parallelism. Use method=lora."
    return None


def _held_out_data(config: Config) -> str | None:
    data = config.data
    if data.eval_path and data.eval_fraction:
        return "data.eval_path and data.eval_fraction both name held-out data. Keep one."
    if config.eval.every_steps and not (data.eval_path or data.eval_fraction):
        return "eval.every_steps needs held-out data. Set data.eval_path=FILE or data.eval_fraction=0.05."
    return None


_RULES: tuple[Callable[[Config], str | None], ...] = (
    _sizes,
    _offload,
    _swap_folder,
    _precision,
    _model_parallel,
    _quantised,
    _shard_group,
    _held_out_data,
)


def conflict(config: Config) -> str | None:
    """Why this config cannot run, with the nearest one that can."""
    return next((problem for rule in _RULES if (problem := rule(config))), None)


def check_rules(config: Config) -> None:
    if problem := conflict(config):
        raise UserError(problem)
