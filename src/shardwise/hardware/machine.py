"""What this machine has: GPUs, memory and cores."""

import os
from functools import cache
from itertools import takewhile
from pathlib import Path

import psutil

from shardwise.hardware import installed, survey
from shardwise.hardware.survey import Gpu
from shardwise.units import GIB

_CGROUPS = Path("/sys/fs/cgroup")
_LEAST_MEMORY_SHARE = 0.4  # of another's, for a GPU to be worth holding that one back: 40 GB beside 80, not 8 beside 24
_LEAST_INTEGRATED_GIB = 4


def gpus() -> list[Gpu]:
    """The usable GPUs. Rank n takes GPU n, so they end before the first that is unlike GPU 0."""
    return [gpu for gpu in _alike(visible_gpus()) if gpu.has_kernels]


def gpus_for(devices: int | str) -> list[Gpu]:
    """Those to plan for: also unlike ones, if `cluster.devices` asks for more, and also without kernels."""
    visible = visible_gpus()
    alike = gpus() or _alike(visible)
    is_more = isinstance(devices, int) and len(alike) < devices <= len(visible)
    named = visible[: int(devices)] if is_more else []
    return named if named and not any(gpu.is_slice for gpu in named) else alike


def visible_gpus() -> list[Gpu]:
    """All that torch lists; none if that is only a laptop's integrated graphics."""
    found = list(survey.survey().gpus)
    computes = (not gpu.integrated or (gpu.has_kernels and gpu.memory_gib > _LEAST_INTEGRATED_GIB) for gpu in found)
    return found if any(computes) else []


def are_alike(one: Gpu, other: Gpu) -> bool:
    """Whether they go well in one run. NCCL cannot join a MIG slice with anything."""
    smaller, larger = sorted((one.memory_gib, other.memory_gib))
    same = (one.bf16, one.has_kernels, one.integrated) == (other.bf16, other.has_kernels, other.integrated)
    return same and smaller >= _LEAST_MEMORY_SHARE * larger and not (one.is_slice or other.is_slice)


def torch_backend() -> str | None:
    """`cuda` or `hip`; None when the installed torch is a CPU build."""
    return installed.torch_build().backend


@cache
def host_gib() -> float:
    """This machine's RAM, or less where a container or a job is limited."""
    limits = [psutil.virtual_memory().total]
    own = Path("/proc/self/cgroup")
    for line in own.read_text().splitlines() if own.exists() else []:
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        for folder in (group, *group.parents):
            for path in (_CGROUPS / folder / "memory.max", _CGROUPS / "memory" / folder / "memory.limit_in_bytes"):
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits) / GIB


def free_host_bytes(ranks_on_node: int) -> float:
    """What is left beside that many processes like this one. The system's own figure does not know a job's limit."""
    unused = host_gib() * GIB - ranks_on_node * psutil.Process().memory_info().rss
    return max(0, min(unused, psutil.virtual_memory().available))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _alike(found: list[Gpu]) -> list[Gpu]:
    return [*found[:1], *takewhile(lambda gpu: are_alike(found[0], gpu), found[1:])]
