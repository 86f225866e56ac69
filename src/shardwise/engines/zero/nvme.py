"""Whether this node can offload to disk. DeepSpeed itself would abort in C++, after loading the model."""

import os
import shutil
import subprocess
from dataclasses import astuple
from pathlib import Path

from shardwise.config import Config
from shardwise.engines.zero.settings import swap_folder
from shardwise.errors import UserError
from shardwise.spec.architecture import Architecture
from shardwise.spec.layout import Layout
from shardwise.units import format_bytes


def check_nvme(config: Config, layout: Layout, model: Architecture) -> None:
    if config.offload.name != "nvme":
        return
    _check_swap_folder(config, layout, model)
    if missing := missing_for_nvme():
        raise UserError(f"offload=nvme needs {missing}. Install it, or use offload=cpu.")


def missing_for_nvme() -> str | None:
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if not compiler:
        return "a C++ compiler (Debian: g++)"
    flags = os.environ.get("CFLAGS", "").split()
    probe = subprocess.run([compiler, *flags, "-E", "-xc++", "-"], input=b"#include <libaio.h>", capture_output=True)
    return "libaio's headers (Debian: libaio-dev; conda: libaio)" if probe.returncode else None


def _check_swap_folder(config: Config, layout: Layout, model: Architecture) -> None:
    path = Path(config.offload.path or "")
    if not path.is_dir():
        raise UserError(f"offload.path={path} is not a folder. Create it on a fast local disk.")
    if not os.access(path, os.W_OK):
        raise UserError(f"offload.path={path} cannot be written. Choose a folder of your own.")
    trained = model.trainable_parameters(config.method) * sum(astuple(layout.state_bytes))
    frozen = model.parameters * layout.precision.compute_bytes if config.method.adapters else 0
    needed = (trained + frozen) // layout.nodes
    left_by_a_kill = sum(file.stat().st_size for file in (swap_folder(config) or path).rglob("*.swp"))
    if (free := shutil.disk_usage(path).free + left_by_a_kill) < needed:
        raise UserError(
            f"offload.path={path} has {format_bytes(free)} free, and the swap files need {format_bytes(needed)}. "
            "Choose a larger disk."
        )
