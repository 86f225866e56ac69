"""A prediction in words: what was chosen, what limits it, and what to change."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from shardwise.config import Config
from shardwise.config.idle_options import heeding_strategies
from shardwise.config.rules import conflict
from shardwise.planner.candidate import Candidate
from shardwise.planner.limits import divisors, keeps_examples_together, layout_dependence, shares_prefixes
from shardwise.planner.search import any_fits
from shardwise.planner.workload import Workload
from shardwise.spec.architecture import Architecture
from shardwise.spec.options import SECTIONS
from shardwise.spec.tables import METHODS
from shardwise.units import GIB, format_estimate

_MOST_DEVICES, _MOST_DOUBLINGS = 16384, 11  # that a remedy suggests, the second of the nodes
_SHORTEST = 128  # data.max_length, likewise
_NOTICEABLE = 0.1  # of a step
_BUSY_ENOUGH = 0.75


def typed(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def devices(candidate: Candidate) -> str:
    count = candidate.layout.world_size
    if candidate.placement.on_cpu:
        return "1 CPU process" if count == 1 else f"{count} CPU processes"
    return f"{count:,} x {candidate.placement.hardware.name}"


def memory_needed(candidate: Candidate) -> str:
    memory, device = candidate.memory, candidate.placement.device
    on_host = device.host_capacity and memory.host > device.host_capacity and memory.total <= device.capacity
    if device.host_capacity and (on_host or candidate.placement.on_cpu):
        return f"{memory.host / GIB:,.1f} GiB of a node's {device.host_capacity / GIB:,.1f} GiB of RAM"
    return f"{memory.total / GIB:,.1f} GiB of a device's {device.capacity / GIB:,.1f} GiB"


def summary(candidate: Candidate, steps: int | None) -> str:
    how = ", compiled" if candidate.layout.compiled else ""
    line = f"Plan: {' '.join(typed(candidate.layout.overrides()))} on {devices(candidate)}{how}."
    line += f" Predicted: {memory_needed(candidate)}"
    if candidate.placement.on_cpu:  # nothing tells how fast a CPU is
        return f"{line}."
    line += f", {candidate.tokens_per_s_per_device:,.0f} tokens/s a device"
    return f"{line}, {format_estimate(candidate.run_seconds(steps))}." if steps else f"{line}."


def packing(config: Config, model: Architecture) -> str:
    """How sequences go through the model, and why."""
    checked, reason = "A small copy of the model gave the same result that way.", model.packing_reason
    if model.packing == "single":
        return f"Sequences run one at a time, with stock {model.stock_attention} attention: {reason}."
    if model.packing == "packed":
        return f"Sequences are packed, without sharing prefixes: {reason}."
    if shares_prefixes(config, model):
        return f"Sequences are packed, and shared prefixes are computed once. {checked}"
    cause = " and ".join(layout_dependence(config, model)) or "compute.share_prefixes=false"
    return f"Sequences are packed. {checked} The run uses {cause}, so prefixes are not shared."


def objective(config: Config, model: Architecture) -> list[str]:
    """What it costs beside supervised fine-tuning."""
    spec = config.objective.spec
    if spec.is_supervised:
        return []
    together = keeps_examples_together(spec, model.packing != "single")
    said = {
        "An example's sequences stay in one micro-batch, even past compute.micro_tokens.": together,
        "Each step takes one more forward pass, since an example's sequences cannot run together.": not together,
        "Each step also scores its prompts with other replies, forward only.": spec.has_mismatches,
        "The reference is scored once, before step 1, and the time includes that.": spec.has_reference,
        "The model's dropout is turned off.": model.dropout,
    }
    return [" ".join(sentence for sentence, applies in said.items() if applies)]


def caveats(model: Architecture) -> list[str]:
    """What is left out of a model, and where the predictions for it have nothing to go by."""
    found = [f"Only the text part is loaded and counted, and not {', '.join(model.towers)}."] if model.towers else []
    if frozen := sorted(model.frozen):
        found.append(f"{len(frozen)} tensors get no gradient from text and stay as they are, such as {frozen[0]}.")
    uncalibrated = {
        "recurrent or convolution layers": model.has_mixers,
        "attention with a cap or sinks": model.has_cap_or_sinks,
        "latent attention": any(kind.has_latent_attention for kind in model.kinds),
        "one sequence at a time": model.packing == "single",
    }
    if names := [name for name, applies in uncalibrated.items() if applies]:
        found.append(f"Predictions are not calibrated against any GPU run for {' or '.join(names)}.")
    if model.has_experts:
        found.append("Predictions for experts have been compared with only one published GPU run.")
    return found


def limit(config: Config, candidate: Candidate) -> str:
    """One sentence on what most holds a layout back."""
    if not candidate.fits:
        parts = vars(candidate.memory.phases[candidate.memory.peak_phase])
        largest = max(parts, key=parts.__getitem__)
        return f"It is limited by memory: it needs {memory_needed(candidate)}, and the largest part is {largest}."
    seconds = candidate.speed.seconds
    shares = {name: value / seconds.total for name, value in vars(seconds).items() if name != "arithmetic"}
    shares["idle"] = 1 - candidate.busy_share
    name = max(shares, key=shares.__getitem__)
    if shares[name] < _NOTICEABLE:
        return f"It is limited by arithmetic, which is {seconds.arithmetic / seconds.total:.0%} of a step."
    share, placement, hiding = f"{shares[name]:.0%} of a step", candidate.placement, candidate.speed.hiding_tokens
    crosses = placement.shard_group.crosses_nodes or placement.copy_group.crosses_nodes
    tokens = (
        f"about {hiding:,} tokens a device at once would hide it"
        if hiding
        else "twice the tokens a device would halve that"
    )
    causes = {
        "idle": f"the batch: devices are idle for {share}, so raise train.batch_size or use fewer of them",
        "recomputation": _recomputation(config, candidate, share),
        "network": f"the network {'between nodes' if crosses else 'inside the node'}: it waits for {share}; {tokens}",
        "exchange": f"the exchange of activations between devices, which takes {share}",
        "bubble": f"the pipeline's bubble, which is {share}; more micro-batches in a step would shrink it",
        "offload": f"offloading: moving the state takes {share}; a larger compute.micro_tokens would lessen that"
        if candidate.layout.offloads
        else f"offloading: it waits for the layers' inputs for {share}; more devices would spare that",
        "scoring": f"the objective's own forward passes, which take {share}",
        "optimizer": f"the optimizer, which takes {share}; a larger train.batch_size would lessen that",
    }
    return f"It is limited by {causes[name]}."


def _recomputation(config: Config, candidate: Candidate, share: str) -> str:
    if not candidate.layout.recomputes:
        return f"the logits that the objective computes twice, which take {share}"
    if (asked := config.compute.gradient_checkpointing) == "auto":
        return f"memory: gradient checkpointing takes {share}"
    return f"compute.gradient_checkpointing={asked}, which takes {share}; auto uses it only where memory is short"


def warnings(config: Config, candidates: list[Candidate]) -> list[str]:
    hardware, world_size, found = candidates[0].placement.hardware, candidates[0].layout.world_size, []
    # Splitting each example over idle devices fills them, at a cost that a larger batch would spare.
    fitting = [candidate for candidate in candidates if candidate.fits] or candidates[:1]
    plainest = min(fitting, key=lambda candidate: candidate.layout.devices_per_replica)
    if plainest.busy_share < _BUSY_ENOUGH:
        unless = "" if plainest is candidates[0] else " unless each example is split among them"
        found.append(
            f"train.batch_size={config.train.batch_size} is too small to fill {world_size:,} devices: they are "
            f"busy {plainest.busy_share:.0%} of the time{unless}. Raise it, or use fewer devices."
        )
    if config.strategy.name == "auto" and config.options:
        found.append(
            f"strategy=auto chose among {', '.join(heeding_strategies(config))} only, "
            f"since no other takes these {' and '.join(_without_options(config))} options."
        )
    if not hardware.is_cpu and not hardware.peak_tflops:
        found.append(
            f"hardware={hardware.name} has no peak_tflops, so its speed is a guess. "
            "docs/planner.md shows how to write a sheet."
        )
    return found


def remedies(config: Config, workload: Workload) -> list[str]:
    """Changes that each make the run fit, as one would type them. `config` has its target, and its `auto`s still."""
    opened = _opened(config)
    for attempt in [{}, opened] if opened else [{}]:
        ladders = [[opened] if opened and not attempt else [], *_ladders(config.replace(attempt), workload)]
        found = [
            next((attempt | step for step in steps if _fits(config, workload, attempt | step)), None)
            for steps in ladders
        ]
        if any(found):
            return [_as_typed(changes) for changes in found if changes]
    return []


def no_fit(config: Config, leanest: Candidate, fixes: list[str]) -> str:
    problem = (
        f"{config.model.name} does not fit on {devices(leanest)}. At its leanest, with "
        f"{' '.join(typed(leanest.layout.overrides()))}, it needs {memory_needed(leanest)}."
    )
    if not fixes:
        return f"{problem} No single change is enough: choose a smaller model, or larger hardware."
    return f"{problem} Each of these would fit:" + "".join(f"\n  {fix}" for fix in fixes)


def _opened(config: Config) -> dict[str, Any]:
    """What the user fixed, handed back to `auto`."""
    settings = config.settings()
    sizes = ("micro_tokens", "gradient_checkpointing", "offload_activations", "mlp_tiles")
    keys = ("strategy.name", *(f"compute.{name}" for name in sizes))
    opened: dict[str, Any] = {key: "auto" for key in keys if settings[key] != "auto"}
    opened |= _without_options(config)
    return opened | {key: True for key in ("compute.fused_loss", "compute.fused_optimizer") if not settings[key]}


def _without_options(config: Config) -> dict[str, Any]:
    return {section: None for section in SECTIONS if any(key.startswith(section) for key in config.options)}


def _ladders(config: Config, workload: Workload) -> Iterator[list[dict[str, Any]]]:
    """Each kind of change, mildest step first."""
    nodes, per_node = config.cluster.nodes, int(config.cluster.devices)
    if config.options and _opened(config) != _without_options(config):
        yield [_without_options(config)]
    if not config.hardware.is_cpu:
        full_node = max(per_node, config.hardware.devices_per_node or 1)
        more: list[dict[str, Any]] = [{"cluster.devices": size} for size in divisors(full_node) if size > per_node]
        filled = more[-1] if more else {}
        counts = (nodes * 2**power for power in range(1, _MOST_DOUBLINGS + 1))
        yield more + [filled | {"cluster.nodes": count} for count in counts if count * full_node <= _MOST_DEVICES]
        if config.offload.name != "nvme":
            nvme = {"offload.name": "nvme", "offload.path": config.offload.path or "FOLDER"}
            yield [{"offload.name": "cpu_optimizer"}, {"offload.name": "cpu"}, nvme]
    methods = list(METHODS)
    yield [{"method.name": name} for name in methods[methods.index(config.method.name) + 1 :]]
    lengths = (2**power for power in range(workload.longest.bit_length(), 0, -1))
    yield [{"data.max_length": length} for length in lengths if _SHORTEST <= length < workload.longest]


def _fits(config: Config, workload: Workload, changes: dict[str, Any]) -> bool:
    changed = config.replace(changes).with_trained_tables()
    workload = dataclasses.replace(workload, share=shares_prefixes(changed, workload.model))  # adapters may drop out
    if "data.max_length" in changes:  # the data would be cut anew, so assume the worst of it
        workload = Workload.of(changed, workload.model, None)
    return not conflict(changed) and any_fits(changed, workload)


def _as_typed(changes: dict[str, Any]) -> str:
    words = {"True": "true", "None": "null"}
    return " ".join(typed({key.removesuffix(".name"): words.get(str(value), value) for key, value in changes.items()}))
