"""What the operating system shows of GPUs: enough to know whether torch is worth asking, and when to ask again."""

import os
import re
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

from shardwise.units import GIB

ROOT = Path("/")

# The environment variables that decide which GPUs a process sees, or through which libraries.
_DEVICE_VARIABLE = re.compile(r"(CUDA|NVIDIA|HIP|ROCR|HSA)_\w+|GPU_DEVICE_ORDINAL|LD_LIBRARY_PATH|LD_PRELOAD")
_BACKENDS = {"0x10de": "cuda", "0x1002": "hip"}  # by PCI vendor
_DISPLAY, _ACCELERATOR = "0x03", "0x12"  # PCI classes
_MOST_INTEGRATED_BYTES = 4 * GIB  # that a laptop's firmware sets aside for AMD's integrated graphics

_DEVICE_FILES = {
    # After the usual ones, Jetson's. WSL has one file for every maker, so there NVIDIA's library stands for it.
    "cuda": (
        "dev/nvidia[0-9]*",
        "dev/nvgpu",
        "dev/nvhost-gpu",
        "usr/lib/wsl/lib/libcuda.so*",
        "usr/lib/wsl/drivers/*/libcuda.so*",
    ),
    "hip": ("dev/kfd", "dev/dxg"),
}
_PARTITION_FILES = ("dev/nvidia-caps/*", "dev/dri/renderD*", "proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*")
_STATE_FILES = (
    "proc/sys/kernel/random/boot_id",
    "proc/driver/nvidia/version",
    "sys/module/amdgpu/version",
    "sys/class/kfd/kfd/topology/generation_id",
)


@dataclass(frozen=True)
class Card:
    backend: str
    has_driver: bool


def cards() -> list[Card]:
    """Those of NVIDIA and AMD, even where this process may not use them. Integrated graphics are left out."""
    found = []
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        if (backend := _BACKENDS.get(_read(device / "vendor"))) is None:
            continue
        kind = _read(device / "class")[:4]
        is_large = int(_read(device / "mem_info_vram_total") or 0) > _MOST_INTEGRATED_BYTES
        if kind == _ACCELERATOR or (kind == _DISPLAY and (backend == "cuda" or is_large)):
            found.append(Card(backend, (device / "driver").exists()))
    return found or ([Card("cuda", True)] if is_within_reach("cuda") else [])


def is_within_reach(backend: str) -> bool:
    """A job's cgroup shows here too: it denies the files of the GPUs that the job was not given."""
    return bool(_open_to_us(_DEVICE_FILES[backend]))


def may_have_gpus(backend: str) -> bool:
    """False only where torch can surely use none."""
    if hiding_variable(backend):
        return False
    return is_within_reach(backend) or (backend == "cuda" and _is_before_first_use())


def choosing_variable(backend: str | None) -> str:
    return "HIP_VISIBLE_DEVICES" if backend == "hip" and "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def hiding_variable(backend: str | None) -> str | None:
    """The one with which the user or the scheduler has hidden every GPU: it is empty, `-1`, `NoDevFiles` or such."""
    names = [choosing_variable(backend)] + (["ROCR_VISIBLE_DEVICES"] if backend == "hip" else [])
    return next((name for name in names if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get(name, "0"))), None)


def circumstances() -> list[str]:
    """All but torch itself that can change which GPUs it sees."""
    libraries = ROOT / "etc/ld.so.cache"  # a driver's libraries can be replaced without a boot
    return [
        socket.gethostname(),
        *(_read(ROOT / name) for name in _STATE_FILES),
        str(libraries.exists() and libraries.stat().st_mtime_ns),
        re.sub(r"/user\.slice/.*", "", _read(ROOT / "proc/self/cgroup")),  # each terminal has its own, with no limits
        os.environ.get("SLURM_JOB_ID", ""),
        *sorted(f"{name}={value}" for name, value in os.environ.items() if _DEVICE_VARIABLE.fullmatch(name)),
        *_open_to_us((*_DEVICE_FILES["cuda"], *_DEVICE_FILES["hip"], *_PARTITION_FILES)),
    ]


def _is_before_first_use() -> bool:
    """NVIDIA's driver makes its device files when it is first used."""
    is_installed = shutil.which("nvidia-smi") or shutil.which("nvidia-modprobe")
    return bool(is_installed) and not any(ROOT.glob("dev/nvidia[0-9]*")) and "cuda" in [c.backend for c in cards()]


def _open_to_us(patterns: tuple[str, ...]) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in ROOT.glob(pattern) if os.access(path, os.R_OK))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
