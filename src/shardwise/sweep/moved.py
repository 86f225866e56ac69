"""A sweep and its trials may be named after paths, so those of a moved project are there under other names."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from shardwise.commands.inputs import changes
from shardwise.config.compose import namesakes
from shardwise.config.sweep import Sweep, Trial
from shardwise.errors import UserError
from shardwise.run.folder import RunFolder
from shardwise.run.paths import moved_along
from shardwise.sweep.index import is_sweep, read_index


def find_sweep(spec: Sweep) -> Sweep:
    if is_sweep(spec.dir):
        return _in_folder(spec, spec.dir)
    for folder in namesakes(spec.dir):
        with suppress(UserError):
            if _is_moved_sweep(folder, spec.trials[0]):
                return _in_folder(spec, folder)
    return spec


def _is_moved_sweep(folder: Path, trial: Trial) -> bool:
    """As for the name, the same keys must vary, and their values do not matter."""
    for name, entry in read_index(folder).trials.items():
        run, varied = RunFolder(folder / name), tuple(f"{key}." for key in entry.overrides)
        with suppress(UserError):  # any whole trial can tell
            fixed = {key for key in changes(run, trial.config) if not f"{key}.".startswith(varied)}
            fixed -= {"optim.lr"} if "method" in entry.overrides else set()  # its default follows the method
            return entry.overrides.keys() == trial.overrides.keys() and bool(run.earlier_places()) and not fixed
    return False


def _in_folder(spec: Sweep, folder: Path) -> Sweep:
    names: dict[frozenset[tuple[str, str]], str] = {}
    for name, entry in read_index(folder).trials.items():
        has_paths = any(value.startswith("/") for value in entry.overrides.values())
        old = RunFolder(folder / name).last_place().parent if has_paths else folder
        moved = {key: moved_along(v, old, folder) if v.startswith("/") else v for key, v in entry.overrides.items()}
        names |= {frozenset(moved.items()): name, frozenset(entry.overrides.items()): name}

    def placed(trial: Trial) -> Trial:
        name = names.get(frozenset(trial.overrides.items()), trial.name)
        return Trial(trial.overrides, trial.config.replace({"run.dir": str(folder / name)}))

    return dataclasses.replace(spec, dir=folder, trials=list(map(placed, spec.trials)))
