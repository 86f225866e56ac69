"""The run folder, and what happens between steps."""

import re
from importlib.util import find_spec
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from shardwise.config.schema.types import LocalPath, Names, Section, listed
from shardwise.errors import UserError

TRACKERS = ("tensorboard", "wandb", "mlflow")  # each is also the name of its module, and of its extra


class CheckpointSettings(Section):
    every_steps: int | None = Field(None, ge=1, description="Save a checkpoint every N steps.")
    every_minutes: float | None = Field(15.0, gt=0, description="Save a checkpoint every N minutes; `null` for never.")
    keep: int = Field(2, ge=1, description="How many of the newest checkpoints to keep, to resume from.")
    export_every_epochs: float | None = Field(
        None, gt=0, description="Keep a weights-only model in `exports/` every N epochs."
    )


class Monitor(Section):
    trackers: Names = Field([], description="Also send the metrics to `tensorboard`, `wandb` or `mlflow`.")
    project: str = Field("shardwise", min_length=1, description="The W&B project, or the MLflow experiment.")
    profile: str | None = Field(None, description="Steps to record with `torch.profiler`, such as `10-12`.")
    hang_minutes: float | None = Field(
        5.0, gt=0, description="The least time without progress that counts as a hang; `null` for never."
    )

    @property
    def profiled_steps(self) -> range:
        return _window(self.profile) if self.profile else range(0)

    def check_installed(self) -> None:
        """Not a validator, since a run's config must stay readable on a machine without its trackers."""
        for name in self.trackers:
            if not find_spec(name):
                raise UserError(f"monitor.trackers={name} needs its extra: pip install 'shardwise[{name}]'")

    @field_validator("trackers")
    @classmethod
    def _check_trackers(cls, names: list[str]) -> list[str]:
        if set(names) - set(TRACKERS):
            raise ValueError(f"choose from {', '.join(map(repr, TRACKERS))}")
        return list(dict.fromkeys(names))

    @field_validator("profile")
    @classmethod
    def _check_profile(cls, steps: str | None) -> str | None:
        if steps is not None and not _window(steps):
            raise ValueError("write one step, or the first and the last like 10-12; steps count from 1")
        return steps


def _window(text: str) -> range:
    match = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", text, re.ASCII)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


class Run(Section):
    dir: LocalPath | None = Field(
        None, description="The run folder; a run that is already there is resumed. Default: `runs/<recipe>-<hash>`."
    )
    stop_after: int | None = Field(
        None, ge=1, description="Save and stop after this step; the run can be resumed later."
    )
    skip_steps: Annotated[list[PositiveInt] | None, BeforeValidator(listed)] = Field(
        None, description="Steps that make no update, such as one whose loss is NaN. Default: those given before."
    )
