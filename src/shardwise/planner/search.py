"""The layouts that a config leaves open, each with its best micro-batch size and checkpointing, best first."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter

from shardwise.config import Config
from shardwise.config.rules import conflict
from shardwise.errors import UserError
from shardwise.hardware import installed
from shardwise.planner.candidate import Candidate
from shardwise.planner.limits import (
    checkpointing_modes,
    compiles,
    context_degrees,
    layout_of,
    most_stages,
    saver_obstacle,
    tensor_degrees,
)
from shardwise.planner.placement import Placement
from shardwise.planner.workload import Workload
from shardwise.spec.architecture import Architecture
from shardwise.spec.layout import AXES, Layout
from shardwise.spec.tables import STRATEGIES, StrategySpec

_WORTH_MORE_MEMORY = 1.02  # a larger micro-batch has to be this much faster

# Smaller gains are within the error of the predicted speeds, which docs/planner.md gives.
_WORTH_SHARDING = 1.1  # another strategy has to be this much faster than a ddp that has room
_WORTH_MORE_PARTS = 1.3  # and tensor, context or pipeline parallelism than the fastest layout without

_LEAST_TOKENS, _MOST_TOKENS = 512, 65536
_MOST_FURTHER = 6  # of those with a further axis, that a plan lists
_NODES_IN_A_SHARD_GROUP = (1, 4, 16, 64)
_DEGREES = (1, 2, 4, 8, 16)
_TILES = 8  # an MLP then needs less than attention does, so more would gain nothing
_WORTH_SAVERS = 0.95  # of the memory without them, where the run does not fit either way

_BestOf = Callable[[Layout], Candidate | None]


def search(config: Config, workload: Workload, below: float = math.inf) -> list[Candidate]:
    """The choice, then those that fit with room, by speed; then the others, by memory. None peaks above `below`."""
    if config.strategy.name == "auto" and not _may_use_deepspeed(config) and installed.needs_deepspeed(config):
        raise UserError(installed.missing_deepspeed(config))
    found = _search(config, workload, partial(_best_settings, config, workload, below))
    if found and found[0].fits:
        return found
    return _search(config, workload, partial(_best_with_savers, config, workload, below))


def _search(config: Config, workload: Workload, best_of: _BestOf) -> list[Candidate]:
    plain, further = _layouts(config, workload.model)
    found = sorted(filter(None, map(best_of, plain)), key=_order)
    can_gain = not config.hardware.is_cpu and config.world_size > 1
    if not found or not found[0].fits or (can_gain and not found[0].has_room):
        found += _best_further(config, workload, further, best_of, to_beat=math.inf)
    elif can_gain:
        best, to_beat = found[0], found[0].seconds / _WORTH_MORE_PARTS
        if best.speed.seconds.arithmetic * best.busy_share < to_beat:  # no layout saves arithmetic
            rivals = _best_further(config, workload, further, best_of, to_beat)
            found += [candidate for candidate in rivals if candidate.fits and candidate.seconds < to_beat]
    return _plainest_first(sorted(found, key=_order))


def _plainest_first(found: list[Candidate]) -> list[Candidate]:
    """`ddp` goes before those that are not clearly faster."""
    for index, candidate in enumerate(found):
        is_near = candidate.seconds <= found[0].seconds * _WORTH_SHARDING
        if candidate.layout.strategy.name == "ddp" and candidate.has_room and is_near:
            return [candidate, *found[:index], *found[index + 1 :]]
    return found


def _order(candidate: Candidate) -> tuple[float, ...]:
    if not candidate.fits:
        return 2, candidate.fullness
    return (0, candidate.seconds) if candidate.has_room else (1, round(candidate.fullness, 2), candidate.seconds)


def _best_further(
    config: Config, workload: Workload, layouts: Iterable[Layout], best_of: _BestOf, to_beat: float
) -> list[Candidate]:
    """There are hundreds, so they are tried in the order of their best case, until that is no longer good enough."""

    def best_case(layout: Layout) -> float:
        unlimited = Candidate.of(config, workload, replace(layout, micro_tokens=_MOST_TOKENS * layout.context))
        return unlimited.seconds - unlimited.speed.seconds.bubble

    found = []
    for seconds, layout in sorted(((best_case(layout), layout) for layout in layouts), key=itemgetter(0)):
        if seconds > to_beat:
            break
        if candidate := best_of(layout):
            found.append(candidate)
            to_beat = min(to_beat, candidate.seconds) if candidate.has_room else to_beat
    return sorted(found, key=_order)[:_MOST_FURTHER]


def any_fits(config: Config, workload: Workload) -> bool:
    def leanest(layout: Layout) -> Candidate:
        budget = next(_budgets(config, workload, layout))
        checkpointing = _checkpointing(config, workload.model, layout)[0]
        return Candidate.of(config, workload, replace(layout, micro_tokens=budget, checkpointing=checkpointing))

    plain, further = _layouts(config, workload.model, only_lean=True)
    if plain and not plain[0].offloads and not plain[0].split_axes:  # spares trying hundreds
        whole = Placement.of(config, workload.model, plain[0])
        (stage,) = whole.stages
        if (whole.checkpoint_bytes + whole.frozen_bytes(stage)) / config.world_size > whole.device.capacity:
            return False
    return any(
        leanest(each).fits
        for layout in itertools.chain(plain, further)
        for each in (layout, *_with_savers(config, workload.model, layout))
    )


def _layouts(config: Config, model: Architecture, only_lean: bool = False) -> tuple[list[Layout], Iterable[Layout]]:
    """The plain layouts, and those that are worth their complexity only where they win.

    Their micro-batch size and checkpointing are for `_best_size` to choose. `only_lean` tries each mesh just under the
    strategy that shards the most.
    """
    unsized = {"strategy.name": "ddp", "compute.micro_tokens": 1, "compute.gradient_checkpointing": "none"}
    start = layout_of(config.replace(unsized), model)
    if config.strategy.spec:
        return _under(config, model, start, config.strategy.spec), []

    strategies = [strategy for strategy in STRATEGIES.values() if strategy.is_for_auto]
    if not _may_use_deepspeed(config):
        strategies = [strategy for strategy in strategies if not strategy.is_deepspeed]
    if start.shard_group:
        strategies = [strategy for strategy in strategies if strategy.is_hybrid]
    plain = layouts = [layout for strategy in strategies for layout in _under(config, model, start, strategy)]
    if start.world_size == 1 or config.hardware.is_cpu:  # sharding is for memory alone here
        plain = [layout for layout in layouts if layout.strategy.name == "ddp"] or layouts
    for_meshes = [strategy for strategy in strategies if strategy.is_mesh]
    if only_lean:
        for_meshes = sorted(for_meshes, key=lambda strategy: (-strategy.stage, strategy.is_hybrid))[:1]
    split = (
        layout
        for mesh in _open_meshes(config, model, start)
        for strategy in for_meshes
        for layout in _under(config, model, mesh, strategy)
    )
    return plain, itertools.chain((layout for layout in layouts if layout not in plain), split)


def _may_use_deepspeed(config: Config) -> bool:
    """A container may have it, but `auto` counts on that only where it has no other way."""
    hoped_for = installed.workers_may_differ(config) and installed.needs_deepspeed(config)
    return hoped_for or installed.has_deepspeed()


def _under(config: Config, model: Architecture, mesh: Layout, strategy: StrategySpec) -> list[Layout]:
    """A mesh under one strategy. Where `auto` is trying that out, what breaks a rule is left out."""
    layouts = [replace(mesh, strategy=strategy, compiled=compiles(config, strategy, model))]
    if strategy.is_hybrid and mesh.shard_group is None:
        layouts = [replace(layouts[0], shard_group=size) for size in _shard_groups(config, mesh)]
    return [layout for layout in layouts if config.strategy.spec or not conflict(config.with_layout(layout))]


def _shard_groups(config: Config, mesh: Layout) -> list[int]:
    node = max(1, mesh.devices // (mesh.tensor * mesh.context))
    if config.strategy.spec:
        return [next(size for size in range(node, 0, -1) if mesh.replicas % size == 0)]
    # A group of all the replicas is plain FSDP, except that it goes inside a pipeline.
    most = mesh.replicas if mesh.pipeline > 1 else mesh.replicas - 1
    sizes = [node] if mesh.split_axes else [node * count for count in _NODES_IN_A_SHARD_GROUP]
    return [size for size in sizes if 1 < size <= most]


def _open_meshes(config: Config, model: Architecture, start: Layout) -> Iterator[Layout]:
    """A user who splits along one axis has chosen the mesh. One who types a degree of 1 has closed that axis."""
    if start.split_axes:
        return
    options = [_DEGREES if getattr(config.parallel, axis) == "auto" else (1,) for axis in AXES]
    for tensor, context, pipeline in itertools.product(*options):
        devices = tensor * context * pipeline
        if (
            devices > 1
            and start.world_size % devices == 0
            and start.devices % tensor == 0
            and tensor in tensor_degrees(model)
            and context in context_degrees(model, tensor)
            and pipeline <= most_stages(model)
        ):
            yield replace(start, tensor=tensor, context=context, pipeline=pipeline)


def _with_savers(config: Config, model: Architecture, layout: Layout) -> list[Layout]:
    """With offloaded activations, with tiles, and with both, as far as those are left to `auto` and work."""

    def is_open(name: str) -> bool:
        return getattr(config.compute, name) == "auto" and not saver_obstacle(config, model, name)

    layouts = [layout]
    if is_open("offload_activations") and not config.hardware.is_cpu:  # a CPU's memory is the host's
        layouts.append(replace(layout, offload_activations=True))
    if is_open("mlp_tiles"):
        layouts += [replace(each, mlp_tiles=_TILES, compiled=False) for each in layouts]
    return layouts[1:]


def _best_with_savers(config: Config, workload: Workload, below: float, layout: Layout) -> Candidate | None:
    """As few of them as give it room; failing that, those that make it fit or clearly leaner."""
    best = _best_settings(config, workload, below, layout)
    for saving in _with_savers(config, workload.model, layout):
        if best and best.has_room:
            break
        if found := _best_settings(config, workload, below, saving):
            is_leaner = not best or found.fullness < best.fullness * (1 if found.fits else _WORTH_SAVERS)
            best = found if is_leaner else best
    return best


def _best_settings(config: Config, workload: Workload, below: float, layout: Layout) -> Candidate | None:
    layouts = [layout]
    if config.parallel.schedule == "auto" and layout.pipeline > 1 and not layout.offload_activations:
        layouts.append(replace(layout, schedule="interleaved"))
    found = (_best_size(config, workload, scheduled, below) for scheduled in layouts)
    return min(filter(None, found), key=_order, default=None)


def _best_size(config: Config, workload: Workload, layout: Layout, below: float) -> Candidate | None:
    """The fastest micro-batch size and checkpointing that fit with room; failing that, the leanest."""
    best = leanest = None
    for budget in _budgets(config, workload, layout):
        tried = []
        for mode in _checkpointing(config, workload.model, layout):
            candidate = Candidate.of(config, workload, replace(layout, micro_tokens=budget, checkpointing=mode))
            if candidate.memory.peak < below:
                tried.append(candidate)
                if not candidate.has_room:
                    break
        leanest = leanest or next(iter(tried), None)
        if not (fitting := [candidate for candidate in tried if candidate.has_room]):
            break
        if best is None or fitting[-1].seconds * _WORTH_MORE_MEMORY < best.seconds:
            best = fitting[-1]
    return best or leanest


def _checkpointing(config: Config, model: Architecture, layout: Layout) -> tuple[str, ...]:
    """Leanest first."""
    asked = "full" if layout.savers else config.compute.gradient_checkpointing
    return checkpointing_modes(model) if asked == "auto" else (asked,)


def _budgets(config: Config, workload: Workload, layout: Layout) -> Iterator[int]:
    """Doubling, until one holds a replica's whole step."""
    if workload.model.packing == "single":
        yield layout.micro_tokens
        return
    if config.compute.micro_tokens != "auto":
        yield config.compute.micro_tokens
        return
    budget = min(_LEAST_TOKENS, workload.max_length) if workload.store else workload.max_length
    while True:
        yield budget
        if workload.load(layout.replicas, budget).most_micro_batches == 1 or 2 * budget > _MOST_TOKENS * layout.context:
            return
        budget *= 2
