"""The `#SBATCH` lines of a job."""

import hashlib
import math
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from shardwise.config import Config
from shardwise.launchers.slurm.partitions import gpu_type, partition_nodes, usable_nodes

Options = Mapping[str, str | int | bool | None]

_CPUS_PER_DEVICE = 8
_LEAST_GIB_PER_DEVICE = {"gpu": 32, "cpu": 4}
_MEMORY_MARGIN, _LAUNCHER_GIB = 1.25, 2
_TOKENISE = {"cpus": 8, "mib": 30 * 1024}

# An option in `cluster.sbatch` takes the place of ours, also under these names.
_SAME_OPTION = {
    "mem": r"--mem(-per-[cg]pu)?",
    "gpus-per-node": r"--gpus(-per-\w+)?|-G|--gres(?=[= ]\S*gpu)",
    "gres": r"--gpus(-per-\w+)?|-G|--gres",
    "requeue": r"--(no-)?requeue",
}


def training_options(config: Config, host_gib: float = 0) -> Options:
    """For a config whose target is resolved. `host_gib` is what the plan predicts for one node."""
    cluster = config.cluster
    gpus = ":".join(filter(None, [gpu_type(config), str(cluster.devices)]))
    request = {"gpus-per-node": {"gpus-per-node": gpus}, "gres": {"gres": f"gpu:{gpus}"}, "none": {}}
    return {
        **_accounting(config),
        "nodes": cluster.nodes,
        "ntasks-per-node": 1,
        **({} if config.hardware.is_cpu else request[cluster.gpu_option]),
        "cpus-per-task": _cpus(config),
        "mem": _memory(config, host_gib),
    }


def requeue_options(config: Config) -> Options:
    return {"signal": f"B:USR1@{config.cluster.lead_seconds}", "requeue": True}


def tokenise_options(config: Config) -> Options:
    partition = config.cluster.cpu_partition or config.cluster.partition
    nodes = partition_nodes(partition)
    cpus = min(_TOKENISE["cpus"], max((node.cpus for node in nodes), default=_TOKENISE["cpus"]))
    mib = min(_TOKENISE["mib"], max((node.memory_mib for node in nodes), default=_TOKENISE["mib"]))
    elsewhere = {"partition": partition, "qos": None} if config.cluster.cpu_partition else {}
    memory = None if config.cluster.memory_per_device_gib == 0 else f"{mib}M"
    return {**_accounting(config), **elsewhere, "ntasks": 1, "cpus-per-task": cpus, "mem": memory}


def directives(folder: Path, options: Options, extra: list[str], log_name: str = "slurm-%j.log") -> list[str]:
    """The job's name and log, `options`, then the user's own."""
    everything = {"job-name": job_name(folder), **options, "output": _output(folder, log_name), "open-mode": "append"}
    ours = [
        f"--{name}" if value is True else f"--{name}={_quoted(str(value))}"
        for name, value in everything.items()
        if value is not None and not has_option(extra, _SAME_OPTION.get(name, f"--{name}"))
    ]
    return ours + extra


def has_option(lines: list[str], pattern: str) -> bool:
    return any(re.search(rf"(?<!\S)(?:{pattern})(?![\w-])", line) for line in lines)


def job_name(folder: Path) -> str:
    """Job ids come round again, so the name has to tell this folder's job from another's."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', folder.name)[:40]}.{hashlib.sha256(bytes(folder)).hexdigest()[:4]}"


def _accounting(config: Config) -> Options:
    cluster = config.cluster
    return {"partition": cluster.partition, "account": cluster.account, "qos": cluster.qos, "time": cluster.time}


def _cpus(config: Config) -> int:
    devices = int(config.cluster.devices)
    if config.cluster.cpus_per_device:
        return devices * config.cluster.cpus_per_device
    shares = [node.cpus // max(devices, 0 if config.hardware.is_cpu else node.gpus) for node in usable_nodes(config)]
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
