"""The `#SBATCH` lines of a job."""

import hashlib
import logging
import math
import re
import shlex
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from shardwise.config import Config
from shardwise.launchers.slurm.partitions import cpus_for_jobs, gpu_type, partition_nodes, usable_nodes
from shardwise.launchers.slurm.profile import count_of
from shardwise.spec.layout import Prediction
from shardwise.spec.slurm_options import option_value, parse_options

log = logging.getLogger(__name__)

Options = Mapping[str, str | int | bool | None]

_CPUS_PER_DEVICE = 8
_LEAST_GIB_PER_DEVICE = {"gpu": 32, "cpu": 4}
_MEMORY_MARGIN, _LAUNCHER_GIB = 1.25, 2
_SAVE_GIB_S_PER_NODE, _MOST_SAVE_GIB_S = 0.5, 4  # assumed, of a shared file system that others use too
_LEAD_STEP, _MOST_LEAD = 300, 65535  # seconds; the second is SLURM's bound

# An option in `cluster.sbatch` takes the place of ours, also under these names.
_SAME_OPTION = {
    "mem": r"mem(-per-[cg]pu)?",
    "cpus-per-task": r"cpus-per-(task|gpu)",
    "requeue": r"(no-)?requeue",
}
# What a CPU job does not take over from `cluster.sbatch`: the GPU job's size and timing; in a partition of its own,
# also the choice of nodes.
_OF_THE_GPU_JOB = (
    r"gpu.*|gres.*|tres.*|.*-per-.*|nodes|nodelist|ntasks|mem.*|mincpus|exclusive|switches|network|segment"
    r"|signal|hold|begin|time.*|(no-)?requeue|mail-.*|job-name|output|error"
)
_OF_THE_GPU_PARTITION = "partition|qos|constraint|prefer|reservation"


def training_options(config: Config, host_gib: float = 0) -> Options:
    """For a config whose target is resolved. `host_gib` is what the plan predicts for one node."""
    cluster = config.cluster
    gpus = ":".join(filter(None, [gpu_type(config), str(cluster.devices)]))
    request = {"gpus-per-node": {"gpus-per-node": gpus}, "gres": {"gres": f"gpu:{gpus}"}, "none": {}}
    return {
        **_accounting(config),
        "nodes": cluster.nodes,
        "ntasks-per-node": tasks_per_node(config),
        **({} if config.hardware.is_cpu else request[cluster.gpu_option]),
        "cpus-per-task": max(1, _cpus(config) // tasks_per_node(config)),
        "mem": _memory(config, host_gib),
    }


def tasks_per_node(config: Config) -> int:
    """That the job asks for. One runs, with the resources of all; there are more only by the user's own options."""
    options, devices = config.cluster.sbatch, int(config.cluster.devices)
    return count_of(options, "ntasks-per-node") or math.ceil(devices / (count_of(options, "gpus-per-task") or devices))


def step_cpus(config: Config) -> str:
    """Of that one task, as shell text."""
    if per_gpu := count_of(config.cluster.sbatch, "cpus-per-gpu"):
        return str(per_gpu * int(config.cluster.devices))
    tasks = tasks_per_node(config)
    return '"${SLURM_CPUS_PER_TASK:-1}"' if tasks == 1 else f"$((${{SLURM_CPUS_PER_TASK:-1}} * {tasks}))"


def asked_of_a_node(directives: list[str]) -> tuple[int, int]:
    """CPUs and MiB; 0 where they do not say."""
    cpus = (count_of(directives, "cpus-per-task") or 0) * (count_of(directives, "ntasks-per-node") or 1)
    memory = re.fullmatch(r"(\d+)([MGT]?)B?", (option_value(directives, "mem") or "").upper())
    return cpus, int(memory[1]) * 1024 ** "MGT".index(memory[2] or "M") if memory else 0


def requeue_options(config: Config, prediction: Prediction | None) -> Options:
    return {"signal": f"B:USR1@{lead_seconds(config, prediction)}", "requeue": True}


def lead_seconds(config: Config, prediction: Prediction | None) -> int:
    """How long before the time limit the job is told to save. By default it leaves half of the job for training."""
    cluster, needed = config.cluster, _seconds_to_stop(config, prediction)
    if cluster.warn_seconds or needed <= cluster.lead_seconds:
        return cluster.lead_seconds
    most = min(_MOST_LEAD, cluster.seconds // 2 if cluster.seconds else _MOST_LEAD)
    # Rounded, so that trials which need about the same share one array.
    return max(cluster.lead_seconds, min(most, _LEAD_STEP * math.ceil(needed / _LEAD_STEP)))


def warn_of_a_short_lead(config: Config, prediction: Prediction) -> None:
    if (lead := lead_seconds(config, prediction)) < (needed := _seconds_to_stop(config, prediction)):
        log.warning(
            "A step and a checkpoint of %.0f GiB may take %d s, but the job is warned %d s before its time limit. "
            "It would then lose the steps since its last checkpoint. Raise cluster.%s.",
            *(prediction.checkpoint_gib, needed, lead, "warn_seconds" if config.cluster.warn_seconds else "time"),
        )


def _seconds_to_stop(config: Config, prediction: Prediction | None) -> int:
    """A step and a save, with half as much again to spare."""
    if not prediction:
        return 0
    gib_s = min(_MOST_SAVE_GIB_S, _SAVE_GIB_S_PER_NODE * config.cluster.nodes)
    return math.ceil(1.5 * (prediction.step_seconds["total"] + prediction.checkpoint_gib / gib_s))


def cpu_options(config: Config, cpus: int = 1, gib: int = 4, seconds: int | None = 1800) -> Options:
    """For a job without GPUs. It gets less where the nodes have less, or `cluster.time` is shorter."""
    cluster = config.cluster
    partition = cluster.cpu_partition or cluster.partition
    nodes = partition_nodes(option_value(cpu_extra(config), "partition") or partition, cluster.slurm_cluster)
    cpus = min(cpus, max((node.cpus for node in nodes), default=cpus))
    mib = min(gib * 1024, max((node.memory_mib for node in nodes), default=gib * 1024))
    limit = {"time": max(1, min(seconds, cluster.seconds or seconds) // 60)} if seconds else {}
    elsewhere = {"partition": partition, "qos": None} if cluster.cpu_partition else {}
    memory = None if cluster.memory_per_device_gib == 0 else f"{mib}M"
    return {**_accounting(config), **elsewhere, **limit, "ntasks": 1, "cpus-per-task": cpus, "mem": memory}


def tokenise_options(config: Config) -> Options:
    return cpu_options(config, cpus=8, gib=30, seconds=None)


def cpu_extra(config: Config) -> list[str]:
    """The user's own options for such a job: the site's rules in `cluster.sbatch`, then `cluster.cpu_sbatch`."""
    cluster = config.cluster
    left_out = [_OF_THE_GPU_JOB, *(re.escape(each.name) for each in parse_options(cluster.cpu_sbatch))]
    pattern = "|".join([*left_out, _OF_THE_GPU_PARTITION] if cluster.cpu_partition else left_out)
    kept = [each.text for each in parse_options(cluster.sbatch) if not re.fullmatch(pattern, each.name)]
    return kept + cluster.cpu_sbatch


def cpu_directives(config: Config, folder: Path, options: Options, log_name: str = "slurm-%j.log") -> list[str]:
    return directives(folder, options, cpu_extra(config), log_name)


def directives(folder: Path, options: Options, extra: list[str], log_name: str = "slurm-%j.log") -> list[str]:
    """The job's name and log, `options`, then the user's own."""
    everything = {"job-name": job_name(folder), **options, "output": _output(folder, log_name), "open-mode": "append"}
    ours = [
        f"--{name}" if value is True else f"--{name}={_quoted(str(value))}"
        for name, value in everything.items()
        if value is not None and not _is_replaced(name, extra)
    ]
    return ours + extra


def read_directives(script: Path) -> list[str]:
    head = takewhile(lambda line: line.startswith("#"), script.read_text().split("\n"))
    return [line.removeprefix("#SBATCH ") for line in head if line.startswith("#SBATCH ")]


def has_option(lines: list[str], names: str) -> bool:
    return option_value(lines, names) is not None


def _is_replaced(name: str, extra: list[str]) -> bool:
    if name not in ("gpus-per-node", "gres"):
        return has_option(extra, _SAME_OPTION.get(name, name))
    gres = option_value(extra, "gres")
    return has_option(extra, r"gpus(-per-\w+)?") or (gres is not None and (name == "gres" or "gpu" in gres))


def job_name(folder: Path) -> str:
    """Job ids come round again, so the name has to tell this folder's job from another's."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', folder.name)[:40]}.{hashlib.sha256(bytes(folder)).hexdigest()[:4]}"


def _accounting(config: Config) -> Options:
    cluster = config.cluster
    where = {"clusters": cluster.slurm_cluster, "partition": cluster.partition}
    return {**where, "account": cluster.account, "qos": cluster.qos, "time": cluster.time}


def _cpus(config: Config) -> int:
    devices = int(config.cluster.devices)
    if config.cluster.cpus_per_device:
        return devices * config.cluster.cpus_per_device
    kinds = {(node.cpus, node.gpus): node for node in usable_nodes(config)}.values()
    shares = [
        cpus_for_jobs(node, config.cluster.slurm_cluster) // max(devices, 0 if config.hardware.is_cpu else node.gpus)
        for node in kinds
    ]
    return devices * max(1, min([_CPUS_PER_DEVICE, *shares]))


def _memory(config: Config, host_gib: float) -> str | None:
    devices, each = int(config.cluster.devices), config.cluster.memory_per_device_gib
    if each is not None:
        return f"{devices * each}G" if each else None
    least = devices * _LEAST_GIB_PER_DEVICE["cpu" if config.hardware.is_cpu else "gpu"]
    # Doubling, so that trials which need about the same share one array.
    gib = least * 2 ** math.ceil(math.log2(max(1, (_MEMORY_MARGIN * host_gib + _LAUNCHER_GIB) / least)))
    on_node = [node.memory_mib // 1024 for node in usable_nodes(config)] or [int(config.hardware.host_gib or gib)]
    enough = [size for size in on_node if size >= host_gib] or [max(on_node)]
    gib = min(gib, int(0.95 * min(enough)))  # a node keeps some for itself
    return f"{gib}G" if gib else None


def _output(folder: Path, name: str) -> str:
    """A directive cannot hold a line break, nor SLURM's pattern a backslash. The script opens its log itself anyway."""
    logs = str(folder / "logs")
    return f"{logs.replace('%', '%%')}/{name}" if logs.isprintable() and "\\" not in logs else "/dev/null"


def _quoted(value: str) -> str:
    """sbatch has its own rules: a backslash escapes inside any quotes, and nothing is expanded."""
    return value if shlex.quote(value) == value else '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
