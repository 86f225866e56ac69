"""What `import shardwise` offers: the commands, as functions of a recipe and overrides."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from shardwise.checkpoint.export import export as export_run
from shardwise.commands.evaluate import Queued
from shardwise.commands.evaluate import evaluate as evaluate_target
from shardwise.commands.launch import launch as launch_script
from shardwise.commands.launch.settings import compose_script, compose_script_sweep, user_script
from shardwise.commands.plan import Plan
from shardwise.commands.plan import plan as make_plan
from shardwise.commands.status import RunStatus, status
from shardwise.commands.submit import Submitted
from shardwise.commands.submit import submit as submit_config
from shardwise.commands.train import train as train_config
from shardwise.config import compose
from shardwise.config.mappings import as_overrides, recipe_of
from shardwise.config.recipes import Recipe, read_recipe
from shardwise.config.sweep import compose_sweep
from shardwise.errors import NO_SWEEP_AFTER, UserError
from shardwise.evaluation.scores import Comparison
from shardwise.sweep.results import SweepStatus
from shardwise.sweep.scripts import sweep_script
from shardwise.sweep.start import sweep as run_sweep

__all__ = [
    "Comparison",
    "Plan",
    "Queued",
    "RunStatus",
    "Submitted",
    "SweepStatus",
    "evaluate",
    "export",
    "launch",
    "plan",
    "status",
    "submit",
    "sweep",
    "train",
]

PathLike = str | os.PathLike[str]
Settings = Mapping[Any, Any]  # a DictConfig is one
RecipeLike = PathLike | Settings | None
Overrides = Settings | Sequence[str] | None
ConfigDir = PathLike | Sequence[PathLike] | None


def train(
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    dry_run: bool = False,
    fresh: bool = False,
    config_dir: ConfigDir = (),
) -> RunStatus:
    """Trains on this machine, or resumes the run, and returns when it has finished or stopped."""
    return train_config(compose(_read(recipe, config_dir), as_overrides(overrides)), dry_run=dry_run, fresh=fresh)


def submit(
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    dry_run: bool = False,
    fresh: bool = False,
    config_dir: ConfigDir = (),
    after: PathLike | None = None,
) -> Submitted:
    """Returns once the SLURM job is queued. With `after`, it starts when that run has finished."""
    config = compose(_read(recipe, config_dir), as_overrides(overrides), _path(after))
    return submit_config(config, dry_run=dry_run, fresh=fresh, after=_path(after))


def plan(recipe: RecipeLike = None, overrides: Overrides = (), *, config_dir: ConfigDir = ()) -> Plan:
    """Predicts what fits, and how fast."""
    return make_plan(_read(recipe, config_dir), as_overrides(overrides))


def sweep(
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    submit: bool = False,
    dry_run: bool = False,
    fresh: bool = False,
    config_dir: ConfigDir = (),
) -> SweepStatus:
    """Returns the ranking when the trials have ended; with `submit`, when they are queued."""
    spec = compose_sweep(_read(recipe, config_dir), as_overrides(overrides, for_a_sweep=True))
    return run_sweep(spec, submit=submit, dry_run=dry_run, fresh=fresh)


def evaluate(
    target: PathLike | Settings,
    overrides: Overrides = (),
    *,
    step: int | None = None,
    best: bool = False,
    submit: bool = False,
    config_dir: ConfigDir = (),
    after: PathLike | None = None,
) -> Comparison | Queued:
    """Scores a run beside its base, or a model; with `submit` or `after`, queues that."""
    named, typed, folders = _folder(target, config_dir), as_overrides(overrides), _listed(config_dir)
    return evaluate_target(named, typed, step=step, best=best, submit=submit, config_dirs=folders, after=_path(after))


def export(
    run: PathLike | Settings,
    *,
    merge: bool = False,
    step: int | None = None,
    best: bool = False,
    output: PathLike | None = None,
    dtype: Literal["bf16", "fp16", "fp32"] | None = None,
    config_dir: ConfigDir = (),
) -> Path:
    """Builds a Hugging Face folder from a checkpoint, and returns its path."""
    if dtype not in (None, "bf16", "fp16", "fp32"):
        raise UserError(f"dtype={dtype} is not known. Choose from bf16, fp16, fp32.")
    return export_run(_folder(run, config_dir), merge=merge, step=step, best=best, output=_path(output), dtype=dtype)


def launch(
    script: PathLike,
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    arguments: Sequence[object] | None = (),
    multirun: bool = False,
    submit: bool = False,
    dry_run: bool = False,
    fresh: bool = False,
    config_dir: ConfigDir = (),
    after: PathLike | None = None,
) -> RunStatus | SweepStatus:
    """Runs your own script, or with `multirun` a sweep of it, and returns when it has ended or is queued."""
    own = user_script(script, () if arguments is None else arguments)
    read, typed = _read(recipe, config_dir), as_overrides(overrides, multirun)
    if multirun and after is not None:
        raise UserError(NO_SWEEP_AFTER)
    if multirun:
        return sweep_script(own, compose_script_sweep(own, read, typed), submit=submit, dry_run=dry_run, fresh=fresh)
    config, awaited = compose_script(own, read, typed), _path(after)
    return launch_script(own, config, submit=submit or bool(awaited), dry_run=dry_run, fresh=fresh, after=awaited)


def _read(recipe: RecipeLike, config_dir: ConfigDir) -> Recipe:
    if isinstance(recipe, Mapping):
        return recipe_of(recipe, _listed(config_dir))
    return read_recipe(None if recipe is None else os.fspath(recipe), _listed(config_dir))


def _folder(run: PathLike | Settings, config_dir: ConfigDir) -> str:
    """Settings name the run that `train` makes of them."""
    return str(compose(_read(run, config_dir)).run.dir) if isinstance(run, Mapping) else os.fspath(run)


def _listed(config_dir: ConfigDir) -> Sequence[PathLike]:
    return [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir or ()


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
