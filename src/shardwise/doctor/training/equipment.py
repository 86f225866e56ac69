"""What a rank has to work with."""

import platform
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec

import torch

from shardwise.config import Config
from shardwise.doctor.software import missing_for_compiling
from shardwise.doctor.training.outcomes import Machine
from shardwise.engines.zero.nvme import check_nvme
from shardwise.errors import UserError
from shardwise.planner.limits import layout_of
from shardwise.run.lock import node_name
from shardwise.run.state import installed_versions
from shardwise.spec.tables import PRECISIONS, STRATEGIES
from shardwise.stored.describe import model_architecture
from shardwise.units import GIB


def describe(device: torch.device) -> Machine:
    versions = {"Python": platform.python_version(), **installed_versions()}
    for name in ("bitsandbytes", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if device.type != "cuda":
        kind = f"CPU process ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    else:
        gpu = torch.cuda.get_device_properties(device)
        kind = f"{gpu.name} ({gpu.total_memory / GIB:.0f} GiB, capability {gpu.major}.{gpu.minor})"
        versions |= {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": str(torch.version.cuda)}
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return Machine(
        host=node_name(),
        device=kind,
        software=", ".join(f"{name} {version}" for name, version in versions.items()),
    )


def lack(config: Config, device: torch.device) -> str | None:
    """What this node lacks for those settings."""
    on_gpu = device.type == "cuda"
    if STRATEGIES[config.strategy.name].is_deepspeed and not find_spec("deepspeed"):
        return "DeepSpeed is not installed"
    if (package := config.method.spec.package) and not find_spec(package):
        return f"{package} is not installed"
    needs_bf16 = PRECISIONS[config.compute.precision].compute == "bfloat16"
    if needs_bf16 and on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "the GPU has no bf16"
    if config.compute.compile is True and (missing := missing_for_compiling(on_gpu)):
        return missing
    if config.offload.name == "nvme":
        try:
            model = model_architecture(config.model)
            check_nvme(config, layout_of(config, model), model)
        except UserError as error:
            return str(error)
    return None
