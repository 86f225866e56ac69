"""What fits, and how fast."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shardwise.commands.preflight import check_targets
from shardwise.config import Config, compose
from shardwise.config.recipes import Recipe, as_recipe
from shardwise.data.store import TokenData
from shardwise.hardware import installed, machine
from shardwise.hardware.obstacles import obstacle_for
from shardwise.hardware.target import with_target
from shardwise.launchers.slurm.partitions import on_cluster
from shardwise.planner import advice
from shardwise.planner.candidate import Candidate
from shardwise.planner.disk import Disk
from shardwise.planner.memory import MemoryParts
from shardwise.planner.resolve import rank
from shardwise.spec.architecture import Architecture
from shardwise.spec.layout import Layout, Prediction
from shardwise.stored.describe import model_architecture
from shardwise.units import GIB

_MICRO_BATCHES_PER_STAGE = 4


@dataclass(frozen=True)
class Option:
    """One way to lay the run out."""

    config: Config
    layout: Layout
    overrides: list[str]
    predicted: Prediction
    at_peak: MemoryParts  # in bytes

    @property
    def prediction(self) -> dict[str, Any]:
        """`predicted`, as `plan --json` has it."""
        return asdict(self.predicted)


@dataclass(frozen=True)
class Plan:
    parameters: int
    trainable_parameters: int
    devices: str
    device_bytes: float
    checkpoint_bytes: float
    steps: int | None
    candidates: list[Option]  # best first
    assumptions: list[str]
    warnings: list[str]
    limit: str
    remedies: list[str]  # when nothing fits
    command: str | None  # when something does
    disk: Disk

    def as_json(self) -> dict[str, Any]:
        said = (
            "parameters",
            "trainable_parameters",
            "steps",
            "assumptions",
            "warnings",
            "limit",
            "remedies",
            "command",
        )
        candidates = [{"overrides": option.overrides, **option.prediction} for option in self.candidates]
        return {name: getattr(self, name) for name in said} | {
            "disk_gib": self.disk.peak / GIB,
            "candidates": candidates,
        }


def plan(recipe: Recipe | str | None = None, overrides: Sequence[str] = ()) -> Plan:
    """Ranks the layouts that the settings leave open. Without `data.path` it reads only the model's `config.json`."""
    recipe = as_recipe(recipe)
    config = compose(recipe, overrides)
    if config.cluster.name != "local":
        config = on_cluster(config)
    tokens = _tokens(config)
    assumed = {} if tokens else _filling_batch(config)
    model = model_architecture(config.model)
    check_targets(config, model)
    ranking = rank(config.replace(assumed), tokens, model)
    best, workload = ranking.candidates[0], ranking.workload

    # Choosing there again would drop what else the lab's file sets.
    with_own_choices = {name.partition("=")[0] for name in recipe.search.own_choices()}

    def option(candidate: Candidate) -> Option:
        chosen = {"cluster.devices": ranking.config.cluster.devices} | assumed | candidate.layout.overrides()
        chosen = {f"{key}.name" if key in with_own_choices else key: value for key, value in chosen.items()}
        kept = [override for override in overrides if override.lstrip("+").partition("=")[0] not in chosen]
        at_peak = candidate.memory.phases[candidate.memory.peak_phase]
        layout, predicted = candidate.layout, candidate.prediction(workload.steps)
        return Option(ranking.config.with_layout(layout), layout, kept + advice.typed(chosen), predicted, at_peak)

    options = [option(candidate) for candidate in ranking.candidates]
    return Plan(
        parameters=workload.model.parameters,
        trainable_parameters=workload.model.trainable_parameters(config.method),
        devices=advice.devices(best),
        device_bytes=best.placement.device.capacity,
        checkpoint_bytes=best.placement.checkpoint_bytes,
        steps=workload.steps,
        candidates=options,
        assumptions=_assumptions(ranking.config, workload.model, assumed),
        warnings=_obstacles(config) + advice.warnings(ranking.config, ranking.candidates),
        limit=advice.limit(ranking.config, best),
        remedies=[] if best.fits else advice.remedies(ranking.config, workload),
        command=_command(recipe, options[0]) if best.fits else None,
        disk=Disk.of(ranking.config, best.placement.checkpoint_bytes, tokens.train if tokens else None),
    )


def _obstacles(config: Config) -> list[str]:
    """What `train` or `submit` would refuse or warn of. A plan may be meant for another machine."""
    return [str(found) for found in (obstacle_for(config, quick=True), installed.missing_deepspeed(config)) if found]


def _tokens(config: Config) -> TokenData | None:
    if not config.data.path:
        return None
    from shardwise.data.prepare import prepare  # it loads the tokenizer, and so torch

    return prepare(config).tokens


def _filling_batch(config: Config) -> dict[str, int]:
    """The default batch would leave a cluster idle. Whoever gives neither data nor a batch means a full one."""
    if "batch_size" in config.train.model_fields_set:
        return {}
    budget, stages = config.compute.micro_tokens, config.parallel.degrees["pipeline"]
    at_once = 1 if budget == "auto" else max(1, budget // config.data.max_length)
    one_each = max(1, with_target(config).replicas) * at_once * (_MICRO_BATCHES_PER_STAGE * stages if stages > 1 else 1)
    batch = one_each * math.ceil(config.train.batch_size / one_each)
    return {"train.batch_size": batch} if batch != config.train.batch_size else {}


def _assumptions(config: Config, model: Architecture, assumed: dict[str, int]) -> list[str]:
    found = [
        f"train.batch_size is not set, so {batch:,} is assumed, to fill the devices." for batch in assumed.values()
    ]
    if not config.data.path:
        each = "side of a pair" if config.objective.spec.rows in ("pairs", "any") else "example"
        found.append(f"Without data.path, every {each} is taken to have {config.data.max_length:,} labelled tokens.")
    found += [advice.packing(config, model), *advice.objective(config, model), *advice.caveats(model)]
    if config.hardware.is_cpu:
        found.append("No GPU is planned for, so speeds are rough. To plan for one, add hardware=h100_80gb or the like.")
    return found


def _command(recipe: Recipe, option: Option) -> str:
    config = option.config
    is_here = config.cluster.name == "local" and config.cluster.nodes == 1
    verb = "train" if is_here and (config.hardware.is_cpu or machine.visible_gpus()) else "submit"
    data = [] if config.data.path else ["data.path=YOUR_DATA"]
    return shlex.join(["shardwise", verb, *recipe.words, *option.overrides, *data])
