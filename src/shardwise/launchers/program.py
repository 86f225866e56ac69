"""What a launcher starts: training, an evaluation, one of the doctor's checks, or a user's script."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.config import Config
from shardwise.engines.zero.settings import swap_folder
from shardwise.run.state import UserScript


@dataclass
class Program:
    """A module that runs on every rank. This plain one saves nothing, and needs nothing of Accelerate but its ranks."""

    config: Config  # says where it runs; its hardware and devices are settled
    folder: Path  # has its launch/ and logs/, and every node sees it
    module: str  # its argument is that folder, wherever it has been moved
    script: UserScript | None = None  # that the module runs; it gets nothing that only suits our own workers

    def deepspeed_settings(self) -> dict[str, Any] | None:
        """The contents of `launch/deepspeed.json`, if the program needs one."""
        return None

    def accelerate_settings(self) -> dict[str, Any]:
        """What `launch/accelerate.yaml` says of the engine. MULTI_GPU selects torchrun, with or without GPUs."""
        if not self.deepspeed_settings():
            return {"distributed_type": "MULTI_GPU"}
        deepspeed = {"deepspeed_config_file": "deepspeed.json", "deepspeed_multinode_launcher": "standard"}
        return {"distributed_type": "DEEPSPEED", "deepspeed_config": deepspeed}

    def accelerate_options(self) -> list[str]:
        """For `accelerate launch`, beyond that file."""
        return []

    def step_down(self, error: str) -> bool:
        """Rewrites the launch files to need less memory. Returns whether there was a way."""
        return False

    def clean_up(self) -> None:
        """Removes what the program left on the machine that started it, once its processes are gone."""


def remove_swap_folder(config: Config) -> None:
    if swap := swap_folder(config):
        shutil.rmtree(swap, ignore_errors=True)
