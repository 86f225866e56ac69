"""Which layouts are tried. They follow from the schema and its rules, so a new strategy or offload joins by itself."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, get_args

from shardwise.config import Config
from shardwise.config.rules import conflict
from shardwise.config.schema import schema_fields
from shardwise.doctor.training import sample
from shardwise.engines.zero.settings import swap_folder
from shardwise.errors import UserError
from shardwise.planner.limits import check_degrees, divisors
from shardwise.spec.layout import AXES
from shardwise.spec.tables import STRATEGIES, StrategySpec
from shardwise.stored.describe import architecture_from

_AXES = tuple(f"parallel.{axis}" for axis in AXES)

_PLAIN = {
    "method.name": "full",
    "offload.name": "none",
    "compute.precision": "fp32",
    "compute.gradient_checkpointing": "none",
    "compute.compile": False,
    "parallel.schedule": "1f1b",
}
_MESH = "fsdp_full_shard"
_ONE_OF_EACH_ENGINE = ("ddp", _MESH, "zero3")
_ENGINES = ("ddp", "mesh", "deepspeed")


@dataclass(frozen=True)
class Case:
    name: str
    config: Config
    resumes: bool = False  # from a checkpoint, halfway

    @property
    def slug(self) -> str:
        return self.name.replace(" ", "-")

    @property
    def strategy(self) -> StrategySpec:
        return STRATEGIES[self.config.strategy.name]

    @property
    def model(self) -> str:
        return Path(self.config.model.name).name


def cases(check: Config) -> list[Case]:
    """In the order to run them. `check` is the folder's config; a strategy in it leaves out the others."""
    found = [_case(check, strategy, changes) for strategy, changes in _layouts(check)]
    found += [_case(check, strategy, {}, resumes=True) for strategy in _ONE_OF_EACH_ENGINE]
    found = [case for case in found if check.strategy.name in ("auto", case.config.strategy.name)]
    # DeepSpeed changes the process that imports it, and ZeRO-3 leaves torch's `linear` replaced.
    found.sort(key=lambda case: (_ENGINES.index(case.strategy.engine), case.strategy.name == "zero3"))
    return [case for case in found if not conflict(_with_room(case.config))]


def obstacle(case: Case, check: Config) -> str | None:
    """Why the number of devices, or the settings, do not allow a case. Only the nodes know what software they have."""
    config = case.config
    if config.world_size % (needed := config.parallel.devices_per_replica):
        return f"needs {needed} devices" if needed > config.world_size else f"needs a multiple of {needed} devices"
    try:
        check_degrees(config, architecture_from(sample.architectures(config.world_size)[case.model], case.model))
    except UserError:
        return f"the tiny model cannot be split that way over {config.world_size} devices; try an even number"
    if config.offload.name == "nvme" and not config.offload.path:
        return "needs offload.path=FOLDER"
    if config.offload.name == "nvme" and config.world_size > sample.MOST_NVME_DEVICES:
        return f"the model is too small to be swapped on more than {sample.MOST_NVME_DEVICES} devices"
    if config.compute.compile is True and check.compute.compile is not True:
        return "needs compute.compile=true"
    return None


def remove_swap_files(finished: Iterable[Case]) -> None:
    """On this node."""
    for swap in filter(None, (swap_folder(case.config) for case in finished)):
        shutil.rmtree(swap, ignore_errors=True)


def choices(key: str) -> list[str]:
    return [value for value in get_args(dict(schema_fields())[key].annotation) if value != "auto"]


def _layouts(check: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    """Some break a rule, and are dropped later."""
    for strategy in choices("strategy.name"):
        for offload in choices("offload.name"):
            yield strategy, {"offload.name": offload}

    degree = _degree(check)
    for count in range(1, len(_AXES) + 1):
        for axes in combinations(_AXES, count):
            yield _MESH, dict.fromkeys(axes, degree)
    for schedule in choices("parallel.schedule"):  # in this mode a pipeline reduces once a step
        yield "fsdp_shard_grad_op", {"parallel.pipeline": degree, "parallel.schedule": schedule}

    in_fp16 = check.compute.precision == "fp16"  # as on a GPU without bf16
    mixed = {"compute.precision": "fp16" if in_fp16 else "bf16"}
    for strategy in _ONE_OF_EACH_ENGINE:
        yield strategy, {"method.name": "lora", "compute.gradient_checkpointing": "selective"}
        yield strategy, {"method.name": "qlora"}
        yield strategy, mixed | {"compute.gradient_checkpointing": "full"}
        if not in_fp16:
            yield strategy, {"compute.precision": "fp16"}
    yield "ddp", mixed | {"method.name": "qlora"}
    yield "zero2", mixed | {"method.name": "lora"}
    yield _MESH, {"compute.precision": "pure_bf16"}
    lean = {"compute.gradient_checkpointing": "full", "compute.offload_activations": True, "compute.mlp_tiles": 3}
    yield _MESH, mixed | lean
    for axis in _AXES:
        yield _MESH, mixed | {axis: degree}

    compiled = {"compute.precision": check.compute.precision, "compute.compile": True}  # the device's default
    yield "ddp", compiled | {"method.name": "lora"}
    yield _MESH, compiled | {"compute.gradient_checkpointing": "full"}
    yield "zero2", compiled  # ZeRO-3 is never compiled


def _degree(check: Config) -> int:
    """The least that divides the devices."""
    return min(divisors(check.world_size)[1:], default=2)


def _case(check: Config, strategy: str, changes: dict[str, Any], resumes: bool = False) -> Case:
    if STRATEGIES[strategy].is_hybrid:  # so that it both shards and replicates, where the devices allow that
        group = check.cluster.devices if check.cluster.nodes > 1 else min(_degree(check), check.world_size)
        changes = changes | {"parallel.shard_group": group}
    shown = [_shown(key, value) for key, value in changes.items() if value != _PLAIN.get(key) or "schedule" in key]
    case = Case(f"{strategy} saved and resumed" if resumes else " ".join([strategy, *shown]), check)
    folder = Path(str(check.run.dir))
    places = {
        "model.name": str(folder / "models" / ("wide" if changes.get("offload.name") == "nvme" else "tiny")),
        "run.dir": str(folder / "cases" / case.slug / "run"),
    }
    return Case(case.name, check.replace(_PLAIN | changes | places | {"strategy.name": strategy}), resumes)


def _shown(key: str, value: Any) -> str:
    return f"{key.removesuffix('.name')}={str(value).lower()}"


def _with_room(config: Config) -> Config:
    """Leaves to the rules only what no machine could do; `obstacle` names the rest."""
    return config.replace({"offload.path": config.offload.path or "/"})
