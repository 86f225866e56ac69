"""Training, as the program that launchers start."""

import logging
from dataclasses import dataclass
from typing import Any

from shardwise.config import Config
from shardwise.data.store import TokenData
from shardwise.engines.zero.settings import deepspeed_settings
from shardwise.files import write_atomically
from shardwise.launchers.program import Program, remove_swap_folder
from shardwise.launchers.scripts import write_launch_files
from shardwise.planner.limits import layout_of
from shardwise.planner.resolve import Resolved, step_down
from shardwise.run.record import Record
from shardwise.spec.architecture import Architecture

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Training(Program):
    module: str = "shardwise.worker"
    asked: Config  # with its `auto` values, among which a leaner layout is sought
    architecture: Architecture
    tokens: TokenData | None
    record: Record

    def deepspeed_settings(self) -> dict[str, Any] | None:
        layout = layout_of(self.config, self.architecture)
        return deepspeed_settings(self.config, layout, self.architecture) if layout.strategy.is_deepspeed else None

    def step_down(self, error: str) -> bool:
        if leaner := step_down(self.asked, self.config, self.tokens, error):
            log.warning("Out of memory. Continuing with a leaner layout, which learns the same. %s", leaner.summary)
            self.write_plan(leaner)
        return leaner is not None

    def clean_up(self) -> None:
        remove_swap_folder(self.config)

    def write_plan(self, resolved: Resolved) -> None:
        """All the files that depend on how the run is computed."""
        self.config = resolved.config
        write_atomically(self.record.folder.config_file, self.config.to_yaml())
        write_launch_files(self)
        self.record.planned(resolved.prediction)
