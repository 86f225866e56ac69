"""Mistakes about the machine that can be found before any worker starts."""

import logging
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from shardwise.config import Config
from shardwise.engines.zero.nvme import check_nvme
from shardwise.errors import UserError
from shardwise.files import drafts_of, format_bytes
from shardwise.plan import machine
from shardwise.plan.layout import Layout
from shardwise.plan.shape import ATTENTION_PROJECTIONS, ModelShape
from shardwise.rundir.checkpoints import list_checkpoints
from shardwise.rundir.folder import RunFolder

log = logging.getLogger(__name__)


def check_method(config: Config, shape: ModelShape) -> None:
    config.monitor.check_installed()
    if config.method.name == "qlora" and not find_spec("bitsandbytes"):
        raise UserError("method=qlora needs bitsandbytes. Install it with `pip install bitsandbytes`.")
    if config.method.adapters and not shape.adapted(config.method):
        raise UserError(f"method.targets names no layer of this model. Choose from {', '.join(ATTENTION_PROJECTIONS)}.")
    if config.model.balancing_loss and not shape.experts:
        raise UserError(
            f"model.balancing_loss is for models with experts, and {config.model.name} has none. Remove it."
        )


def check_disk(config: Config, shape: ModelShape, folder: RunFolder, total_steps: int | None = None) -> None:
    """A new checkpoint is written before an old one goes, and the model after the last."""
    existing = _nearest_existing(folder.path)
    if not os.access(existing, os.W_OK):
        raise UserError(f"run.dir={folder.path} cannot be written: no permission in {existing}. Choose another folder.")
    one, free = Layout(config, shape).checkpoint_bytes, shutil.disk_usage(existing).free
    left_by_a_kill = [*folder.checkpoints.glob(".partial-*"), *drafts_of(folder.model)]
    free += sum(file.stat().st_size for draft in left_by_a_kill for file in draft.glob("*"))
    checkpoints = list_checkpoints(folder.checkpoints)
    kept, keep = len(checkpoints), config.checkpoint.keep
    least = one if kept >= keep else one + one // 3
    if checkpoints and checkpoints[0].step == total_steps:  # only the export is left
        least = one // 3
    if free < least:
        raise UserError(
            f"The disk is too full: the run needs at least {format_bytes(least)} in {folder.path} to save its result, "
            f"and {format_bytes(free)} is free. Make room, or set run.dir to a larger disk."
        )
    if free < (most := (keep + 1 - kept) * one):
        log.warning(
            "With checkpoint.keep=%d the run can need %s more in %s, and only %s is free.",
            *(keep, format_bytes(most), folder.path, format_bytes(free)),
        )


def check_this_machine(config: Config, shape: ModelShape) -> None:
    """For a run whose workers start here."""
    found = len(machine.gpus())
    if not config.hardware.is_cpu and found < int(config.cluster.devices):
        fix = f"Set cluster.devices={found}" if found else "Set hardware=cpu to train without one"
        raise UserError(
            f"cluster.devices={config.cluster.devices} with hardware={config.hardware.name}, but this machine has "
            f"{found} GPUs that torch can use. {fix}, or use `shardwise submit`."
        )
    check_nvme(config, shape)


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
