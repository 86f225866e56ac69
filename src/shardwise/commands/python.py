"""What `import shardwise` offers: the commands, as functions of a recipe and overrides."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.commands.plan import Plan
from shardwise.commands.plan import plan as make_plan
from shardwise.commands.status import RunStatus, status
from shardwise.commands.submit import Submitted
from shardwise.commands.submit import submit as submit_config
from shardwise.commands.train import train as train_config
from shardwise.config import compose
from shardwise.config.text import flatten

__all__ = ["Plan", "RunStatus", "Submitted", "plan", "status", "submit", "train"]

Recipe = str | os.PathLike[str] | None
Overrides = Mapping[str, Any] | Sequence[str]


def train(recipe: Recipe = None, overrides: Overrides = (), *, dry_run: bool = False, fresh: bool = False) -> RunStatus:
    """Trains on this machine, or continues the run, and returns when it has finished or stopped."""
    return train_config(compose(*_as_typed(recipe, overrides)), dry_run=dry_run, fresh=fresh)


def submit(
    recipe: Recipe = None, overrides: Overrides = (), *, dry_run: bool = False, fresh: bool = False
) -> Submitted:
    """Returns once the SLURM job is queued."""
    return submit_config(compose(*_as_typed(recipe, overrides)), dry_run=dry_run, fresh=fresh)


def plan(recipe: Recipe = None, overrides: Overrides = ()) -> Plan:
    """Predicts what fits, and how fast."""
    return make_plan(*_as_typed(recipe, overrides))


def _as_typed(recipe: Recipe, overrides: Overrides) -> tuple[str | None, list[str]]:
    """As they would stand on the command line."""
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_text(value)}" for key, value in flatten(overrides).items()]
    return None if recipe is None else os.fspath(recipe), [overrides] if isinstance(overrides, str) else list(overrides)


def _text(value: Any) -> str:
    if value is None or isinstance(value, (bool, list, tuple)):
        return json.dumps(value, default=str, ensure_ascii=False)
    return str(value)
