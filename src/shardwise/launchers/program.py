"""What a launcher starts: training, an evaluation, or one of the doctor's checks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.config import Config


@dataclass
class Program:
    """A module that runs on every rank. This plain one saves nothing, and needs nothing of Accelerate but its ranks."""

    config: Config  # says where it runs; its hardware and devices are settled
    folder: Path  # has its launch/ and logs/, and every node sees it
    module: str
    arguments: tuple[str, ...] | None = None  # by default the folder, wherever that has been moved

    def deepspeed_settings(self) -> dict[str, Any] | None:
        """The contents of `launch/deepspeed.json`, if the program needs one."""
        return None

    def step_down(self, error: str) -> bool:
        """Rewrites the launch files to need less memory. Returns whether there was a way."""
        return False

    def clean_up(self) -> None:
        """Removes what the program left on the machine that started it, once its processes are gone."""
