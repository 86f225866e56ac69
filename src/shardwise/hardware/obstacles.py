"""Why GPUs would go unused or would not work, in words that name the cause and the fix."""

import os
import re
from dataclasses import dataclass

from shardwise.config import Config
from shardwise.hardware import cards, installed, machine, survey
from shardwise.hardware.sheets import chip_of
from shardwise.hardware.survey import Gpu

_MAKERS = {"cuda": "NVIDIA", "hip": "AMD"}
_LISTED = "pytorch.org lists the builds"
_OLDEST_IN_CUDA_13 = 75


@dataclass(frozen=True)
class Obstacle:
    cause: str
    fix: str
    is_fault: bool  # otherwise it may be what the user wants, and a run goes on

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}."


def obstacle_for(config: Config, *, quick: bool = False) -> Obstacle | None:
    """For a config with its `auto` values. `quick` does not start torch for a GPU that is elsewhere."""
    if config.hardware.is_cpu:
        return None
    if config.hardware.name != "auto":
        return _for_sheet(config.hardware.name, quick)
    if found := no_usable_gpu():
        way_on = "To train on the CPU instead, set hardware=cpu"
        if not found.is_fault:
            way_on = "Until then hardware=auto means the CPU; hardware=cpu says that you want that"
        return Obstacle(found.cause, f"{found.fix}. {way_on}", found.is_fault)
    return unused_gpus() if config.cluster.devices == "auto" else None


def no_usable_gpu() -> Obstacle | None:
    """None where a GPU can be used, where there is none, and where all are hidden on purpose."""
    build, found, present = installed.torch_build(), survey.survey(), cards.cards()
    if machine.gpus():
        return None
    if variable := cards.hiding_variable(build.backend):
        value = os.environ[variable].strip()
        if value in ("", "-1") or not present:
            return None
        if value == "NoDevFiles":  # SLURM's word
            return Obstacle("This job was given no GPU", "Ask the scheduler for GPUs", is_fault=False)
        return Obstacle(f"{variable}={value} hides every GPU", "Unset it, or list numbers, such as 0,1", is_fault=True)
    if visible := machine.visible_gpus():
        lacking = _no_kernels(f"GPU 0 ({visible[0].name})", visible[0].architecture)
        others = f"Set {_choosing_the_best(visible)}. Or: " if any(gpu.has_kernels for gpu in visible) else ""
        return Obstacle(lacking.cause, others + lacking.fix, is_fault=True)
    own = [card for card in present if card.backend == build.backend]
    if found.error:
        should_work = any(not card.has_driver or cards.is_within_reach(card.backend) for card in own)
        return Obstacle(*_failure(found.error), is_fault=should_work)
    if own:
        return Obstacle(
            f"This machine has an {_MAKERS[own[0].backend]} GPU, but this process has no access to one",
            "Install its driver, ask the scheduler for GPUs, or start the container with them",
            is_fault=False,
        )
    if present:
        maker, kind = _MAKERS[present[0].backend], "CUDA" if present[0].backend == "cuda" else "ROCm"
        fix = f"Install a {kind} build; {_LISTED}"
        return Obstacle(f"This machine has an {maker} GPU, but {build}", fix, is_fault=False)
    return None


def unused_gpus() -> Obstacle | None:
    """Those that are visible, and that `cluster.devices=auto` leaves out."""
    visible, used = machine.visible_gpus(), machine.gpus()
    if not used or len(used) >= len(visible):
        return None
    left = ", ".join(f"GPU {index} ({gpu.name})" for index, gpu in enumerate(visible) if index >= len(used))
    if visible[0].is_slice or visible[len(used)].is_slice:
        why = "NCCL cannot join a MIG slice with another device"
    else:
        why = f"the devices of a run have to be alike, and GPU {len(used)} is not like GPU 0 ({used[0].name})"
        why = why if visible[len(used)].has_kernels else f"torch has no kernels for GPU {len(used)}"
    return Obstacle(f"Not using {left}: {why}", f"{_choosing_the_best(visible)} chooses the best", is_fault=False)


def _choosing_the_best(visible: list[Gpu]) -> str:
    best = max(visible, key=lambda gpu: (gpu.has_kernels, gpu.memory_gib))
    variable = cards.choosing_variable(installed.torch_build().backend)
    names = os.environ[variable].split(",") if variable in os.environ else map(str, range(len(visible)))
    chosen = [name for name, gpu in zip(names, visible, strict=False) if gpu is best or machine.are_alike(best, gpu)]
    return f"{variable}={','.join(chosen)}"


def _failure(error: str) -> tuple[str, str]:
    build = installed.torch_build()
    if old := re.search(r"too old \(found version (\d+)", error):
        driver = f"{int(old[1]) // 1000}.{int(old[1]) % 1000 // 10}"
        older = "the cu126 build of torch" if driver.startswith("12.") else "a build of torch for that CUDA"
        cause = f"The NVIDIA driver is too old: it runs CUDA {driver}, and {build}"
        return cause, f"Update the driver, or install {older}; {_LISTED}"
    variable = cards.choosing_variable(build.backend)
    tool = "rocminfo" if build.hip else "nvidia-smi"
    chosen = f", and that {variable}={os.environ[variable]} names a GPU" if variable in os.environ else ""
    return f"{build}, but cannot use a GPU: {error.rstrip('.')}", f"Check the driver with `{tool}`{chosen}"


def _for_sheet(name: str, quick: bool) -> Obstacle | None:
    build, architecture = installed.torch_build(), chip_of(name)
    if not (build.backend and architecture):
        return None
    is_dropped = _is_older_than_cuda_13(architecture) and int((build.cuda or "0").split(".")[0]) >= 13
    if is_dropped or not (quick or installed.has_kernels(architecture, survey.compiled_architectures())):
        return _no_kernels(f"hardware={name}", architecture)
    return None


def _no_kernels(what: str, architecture: str) -> Obstacle:
    if _is_older_than_cuda_13(architecture):
        fix = "Install the cu126 build of torch, the last with kernels for GPUs before Turing"
    else:
        fix = f"Install a {'CUDA' if architecture.startswith('sm_') else 'ROCm'} build of torch that has them"
    cause = f"{installed.torch_build()}, and has no kernels for {what}, which is {architecture}"
    return Obstacle(cause, f"{fix}; {_LISTED}", is_fault=True)


def _is_older_than_cuda_13(architecture: str) -> bool:
    return architecture.startswith("sm_") and int(architecture.removeprefix("sm_")) < _OLDEST_IN_CUDA_13
