"""The paths among a run's settings, and where they lead after its project has moved."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shardwise.config import Config
from shardwise.config.schema.types import is_on_disk

PATH_KEYS = ("model.name", "model.adapter", "model.chat_template", "data.path", "data.eval_path", "objective.name")


def local_paths(learned: Mapping[str, Any]) -> list[str]:
    """Hub ids are left out."""
    found: list[str] = []

    def note(path: str) -> str:
        found.append(path)
        return path

    map_paths(learned, note)
    return found


def map_paths(learned: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [entry | {"path": changed(entry["path"])} for entry in value]
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        named = re.fullmatch(r"(.*\.py)(:\w+)", value)  # a function in a file
        return change(named[1]) + named[2] if named else change(value)

    return {key: changed(value) if key in PATH_KEYS else value for key, value in learned.items()}


def moved_along(path: str, old: Path, new: Path) -> str:
    """Where `path` is if it kept its place relative to a folder that went from `old` to `new`."""
    return os.path.normpath(new / os.path.relpath(path, old))


def follow_move(config: Config, old: Path, new: Path) -> Config:
    """Changes only the paths that lead nowhere, and only to ones that exist."""

    def found(path: str) -> str:
        return path if is_on_disk(path) or not is_on_disk(moved := moved_along(path, old, new)) else moved

    if old == new:
        return config
    learned = config.learned()
    moved = {key: value for key, value in map_paths(learned, found).items() if value != learned[key]}
    if (file := config.eval.metric_file) and found(file) != file:
        moved["eval.metric"] = str(config.eval.metric).replace(file, found(file), 1)
    return config.replace(moved)
