"""Finding and reading recipes."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise.assets import asset_folder
from shardwise.config.groups import check_one_choice
from shardwise.config.schema.types import is_on_disk
from shardwise.config.text import read_settings, shortened
from shardwise.config.validate import check_no_overlap
from shardwise.errors import UserError, suggest
from shardwise.files import typed_path

FUNCTION_KEYS = ("eval.metric", "objective", "objective.name")  # which may be FILE.py:NAME
# A relative path under one of these keys is looked for beside the recipe first.
PATH_KEYS = (
    "model",
    "model.name",
    "model.adapter",
    "model.chat_template",
    "data.path",
    "data.path.path",  # of a source that is written as a mapping
    "data.eval_path",
    "data.eval_path.path",
    "cluster",
    "hardware",
    *FUNCTION_KEYS,
)


@dataclass(frozen=True)
class Recipe:
    name: str = "default"
    settings: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None
    sweep: dict[str, Any] = field(default_factory=dict)  # what stands under `sweep:`

    def locate(self, key: str, value: Any) -> Any:
        """A value as the recipe means it."""
        if not self.path or key not in PATH_KEYS:
            return value
        if key in FUNCTION_KEYS and isinstance(value, str):
            file, colon, name = value.rpartition(":")
            return f"{_beside(self.path.parent, file)}{colon}{name}"
        return _beside(self.path.parent, value, is_choice="." not in key)


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(asset_folder("recipes").glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    path, shipped = typed_path(name), shipped_recipes()
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a long name)
        return path
    if name in shipped:
        return shipped[name]
    if os.path.isfile(path / "config.yaml"):  # noqa: PTH113
        return path / "config.yaml"
    name = shortened(name)
    raise UserError(
        f"{name} is neither a YAML file nor a shipped recipe.{suggest(name, shipped)} "
        "`shardwise recipes` lists them; settings are written key=value."
    )


def read_recipe(name: str | None) -> Recipe:
    if name is None:
        return Recipe()
    path = find_recipe(name)
    recipe = Recipe(path.stem, path=path)
    is_of_a_run = path.name == "config.yaml" and (path.parent / "run.json").is_file()
    for key, value in read_settings(path, limited=not is_of_a_run).items():
        if key.startswith("sweep."):
            recipe.sweep[key.removeprefix("sweep.")] = value
        else:
            recipe.settings[key] = recipe.locate(key, value)
    for settings in (recipe.settings, recipe.sweep):
        check_one_choice(settings, path)
        check_no_overlap(settings, path)
    if is_of_a_run:
        # The folder may have moved since, and `stop_after` held for one launch.
        recipe.settings.update({"run.dir": str(path.parent), "run.stop_after": None})
    return recipe


def _beside(folder: Path, value: Any, is_choice: bool = False) -> Any:
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    if isinstance(value, dict):
        return {key: _beside(folder, item) if key == "path" else item for key, item in value.items()}
    if not isinstance(value, str) or not value or (is_choice and value.isidentifier()):
        return value
    return str(folder / value) if is_on_disk(str(folder / value)) else value


def recipe_summaries() -> dict[str, str]:
    """A recipe's first line is a comment that says what it is for."""
    return {name: recipe_text(str(path)).partition("\n")[0].lstrip("# ") for name, path in shipped_recipes().items()}


def recipe_text(name: str) -> str:
    return find_recipe(name).read_text(encoding="utf-8", errors="replace")
