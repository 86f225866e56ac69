"""Settings that are each valid but cannot work together. A rule passes while a value it needs is still `auto`."""

from collections.abc import Callable
from operator import attrgetter

from shardwise.config.idle_options import idle_option
from shardwise.config.schema import Config
from shardwise.config.schema.types import MOST_COUNT
from shardwise.errors import UnrunnableError
from shardwise.spec.tables import OFFLOAD_STRATEGIES, STRATEGIES, TABLES

MOST_DEVICES = 2**20
NEEDS_HELD_OUT_DATA = "needs held-out data. Set data.eval_path=FILE or data.eval_fraction=0.05."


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
    if group is None or not config.strategy.spec:
        return None
    if not config.strategy.spec.is_hybrid:
        return f"parallel.shard_group needs strategy=fsdp_hybrid_shard, not {config.strategy.name}."
    if config.cluster.devices != "auto" and config.replicas % group:
        valid = ", ".join(str(size) for size in range(1, config.replicas + 1) if config.replicas % size == 0)
        return f"parallel.shard_group={group} does not divide the {config.replicas} replicas. Choose from {valid}."
    return None


def _precision(config: Config) -> str | None:
    if config.compute.precision == "pure_bf16" and _is_deepspeed(config) and config.offload.name != "none":
        return (
            f"strategy={config.strategy.name} offloads in fp32, so it cannot do compute.precision=pure_bf16. "
            "Use compute.precision=bf16, or strategy=fsdp_full_shard offload=cpu."
        )
    return None


def _model_parallel(config: Config) -> str | None:
    split = {axis: degree for axis, degree in config.parallel.degrees.items() if degree > 1}
    if not split:
        return None
    used, strategy = " ".join(f"parallel.{axis}={degree}" for axis, degree in split.items()), config.strategy.spec
    if strategy and not strategy.is_mesh:
        able = [row for row in STRATEGIES.values() if row.is_mesh and row.stage >= strategy.stage]
        return f"strategy={strategy.name} cannot do {used}. Use strategy={min(able, key=attrgetter('stage')).name}."
    if config.offload.name != "none" and (split.keys() != {"context"} or config.offload.name != "cpu"):
        return f"offload={config.offload.name} cannot be combined with {used}. Use offload=none."
    if config.model.balancing_loss and "pipeline" in split:
        return "model.balancing_loss needs all layers on one stage. Use parallel.pipeline=1, or model.balancing_loss=0."
    if config.method.adapters and set(config.method.targets) <= set(TABLES) and "pipeline" in split:
        return (
            "With only embed_tokens or lm_head in method.targets, a pipeline stage may have nothing to train. "
            "Use parallel.pipeline=1."
        )
    return None


def _quantised(config: Config) -> str | None:
    if not config.method.spec.quantised:
        return None
    if _is_deepspeed(config):
        return f"strategy={config.strategy.name} cannot do method=qlora. Use strategy=ddp or strategy=fsdp_full_shard."
    if config.parallel.devices_per_replica > 1 or config.offload.name != "none":
        return "method=qlora works with neither offload nor tensor, context or pipeline parallelism. Use method=lora."
    return None


def _held_out_data(config: Config) -> str | None:
    data = config.data
    if data.eval_path and data.eval_fraction:
        return "data.eval_path and data.eval_fraction both name held-out data. Keep one."
    asked = config.eval.model_dump(exclude_defaults=True, exclude={"prompts"})
    if not data.holds_out and (key := next((key for key, value in asked.items() if value), None)):
        return f"eval.{key} {NEEDS_HELD_OUT_DATA}"
    return config.eval.problem(has_rewards=not config.objective.spec.is_supervised)


def _objective(config: Config) -> str | None:
    spec, named, columns = config.objective.spec, f"objective={config.objective.name}", config.data.columns
    if spec.is_supervised and (columns.chosen or columns.rejected):
        return (
            "data.columns.chosen and data.columns.rejected name a pair, and objective=sft learns single replies. "
            "Set objective=dpo, or name the better reply as data.columns.response."
        )
    if spec.rows == "pairs" and (columns.response or columns.text):
        return (
            f"{named} learns from pairs. Name them as data.columns.chosen and data.columns.rejected, "
            "and leave out data.columns.response and data.columns.text."
        )
    if spec.rows in ("pairs", "verdicts") and config.data.train_on == "all":
        return f"{named} compares replies, so data.train_on=all does not apply. Leave it out."
    if not spec.is_supervised and config.method.adapters and config.method.dropout:
        return f"{named} compares log-probabilities, which dropout would blur. Set method.dropout=0."
    if spec.has_mismatches and config.train.batch_size == 1:
        return f"{named} gives each prompt another reply of its step, so it needs a train.batch_size of 2 or more."
    return config.objective.problem()


def _schedule(config: Config) -> str | None:
    optim = config.optim
    if optim.min_lr_ratio and optim.schedule == "constant":
        return "optim.min_lr_ratio has no effect on optim.schedule=constant. Choose cosine, linear or wsd."
    if "decay_ratio" in optim.model_dump(exclude_defaults=True) and optim.schedule != "wsd":
        return f"optim.decay_ratio has no effect on optim.schedule={optim.schedule}. It is for wsd."
    return None


def _is_deepspeed(config: Config) -> bool:
    return config.strategy.spec is not None and config.strategy.spec.is_deepspeed


_RULES: tuple[Callable[[Config], str | None], ...] = (
    _sizes,
    _offload,
    _swap_folder,
    _precision,
    _model_parallel,
    _quantised,
    _shard_group,
    idle_option,
    _held_out_data,
    _objective,
    _schedule,
)


def conflict(config: Config) -> str | None:
    """Why this config cannot run, with the nearest one that can."""
    return next((problem for rule in _RULES if (problem := rule(config))), None)


def check_rules(config: Config) -> None:
    if problem := conflict(config):
        raise UnrunnableError(problem)
