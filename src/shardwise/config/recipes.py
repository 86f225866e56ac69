"""A recipe: finding it, and the settings that it gives with a command line."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.config.documents import Document, Setting, read_document
from shardwise.config.groups import GROUPS, SearchPath, files_named
from shardwise.config.interpolation import interpolate, references
from shardwise.config.overrides import DELETE, with_overrides
from shardwise.config.schema import Config, default_settings
from shardwise.config.text import shortened
from shardwise.errors import UserError, suggest
from shardwise.files import typed_path

if TYPE_CHECKING:
    from shardwise.config.defaults import Composition

SWEEP = "sweep."

Typed = Mapping[str, Any]
ConfigDirs = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True, eq=False)
class Recipe:
    """Its methods take the command line's overrides, as `parse_overrides` gives them, since those choose its files."""

    name: str = "default"
    document: Document = field(default_factory=Document)
    search: SearchPath = field(default_factory=SearchPath)
    typed_as: str | None = None  # for the commands that are suggested
    heeded: re.Pattern[str] = re.compile(".*", re.DOTALL)  # its other keys are left out
    times: dict = field(default_factory=dict, repr=False)  # what its `${now:...}` have given
    _composed: dict[str, "Composition"] = field(default_factory=dict, repr=False)  # a sweep's trials share these

    @classmethod
    def of_values(cls, settings: Mapping[str, Any], search: SearchPath, name: str = "default") -> "Recipe":
        """From values that are taken as they are."""
        return cls(name, Document(dict(settings), is_resolved=True), search)

    @property
    def words(self) -> list[str]:
        """What names it on a command line."""
        return [*filter(None, [self.typed_as]), *(f"--config-dir={folder}" for folder in self.search.config_dirs)]

    def settings(self, typed: Typed) -> tuple[dict[str, Setting], list[str]]:
        """Every one, and the keys among them that are the config's: not the sweep's, and no mere variables."""
        composed = self._composition(typed)
        settings = with_overrides(composed.settings, self._single_keys(typed, composed))
        keys = [key for key in settings if key in typed or (self.heeded.fullmatch(key) and not key.startswith(SWEEP))]
        return settings, _without_variables(keys, composed, typed)

    def written(self, typed: Typed) -> dict[str, Setting]:
        """As one flat recipe would say it all: with `strategy`, and not what that choice stands for."""
        composed = self._composition(typed)
        choices = {group: choice for group, choice in composed.choices.items() if group in GROUPS}
        deletions = {key: None for key in self._single_keys(typed, composed) if key.startswith(DELETE)}
        given = {key: Setting(value) for key, value in typed.items() if not key.startswith(DELETE)}
        made = {group: choices[group] for group in choices if typed.get(group, "") is not None}
        settings = with_overrides(composed.own, deletions, checked=False) | given | made
        keys = _without_variables(settings, composed, typed)
        return {key: settings[key] for key in keys if not key.startswith(SWEEP)}

    def spelled_out(self, typed: Typed) -> dict[str, Any]:
        """The overrides, with a choice in a lab's own group replaced by what it brings."""
        composed = self._composition(typed)
        brought = {group: each for group, each in composed.choices.items() if group in GROUPS and group not in typed}
        brought |= composed.own
        kept = {key: value for key, value in typed.items() if self._group_of(key) in (None, *GROUPS)}
        return {key: each.document.locate(key, each.value) for key, each in brought.items()} | kept

    def sets(self, key: str, typed: Typed) -> bool:
        """Whether its files give that key a value, or that group a choice."""
        composed = self._composition(typed)
        return key in composed.replaced or (key in composed.own and composed.own[key].value is not None)

    def sweep(self, typed: Typed) -> dict[str, Setting]:
        """What stands under `sweep:`. In a list, a `${...}` is left for each trial."""
        composed = self._with_choices(self._choices(typed), {})
        single = {key: typed[key] for key in typed if not key.startswith(SWEEP) and not self._group_of(key)}
        settings = with_overrides(composed.settings, single, checked=False)
        found = {key: setting for key, setting in settings.items() if key.startswith(SWEEP)}
        resolved = interpolate(
            [key for key in found if isinstance(found[key].value, str)], settings, default_settings()
        )
        return {
            key.removeprefix(SWEEP): Setting(resolved.get(key, each.value), each.document)
            for key, each in found.items()
        }

    def choice_settings(self, group: str, choice: str) -> dict[str, Any]:
        """What that choice alone sets."""
        settings = self._bare._composition({group: choice}).settings
        return interpolate([key for key in settings if key.startswith(f"{group}.")], settings, default_settings())

    @cached_property
    def _bare(self) -> "Recipe":
        return Recipe(search=self.search)

    def _composition(self, typed: Typed) -> "Composition":
        choices = self._choices(typed)
        composed = self._with_choices(choices, {})
        waiting = {f"{group}.name": each for group, each in composed.waiting.items() if self.heeded.fullmatch(group)}
        if not waiting:
            return composed
        settings = with_overrides(composed.settings, self._single_keys(typed, composed), checked=False)
        resolved = interpolate(waiting, settings | waiting, default_settings())
        again = self._with_choices(choices, {key.removesuffix(".name"): resolved[key] for key in resolved})
        for group in again.waiting.keys() - composed.waiting.keys():
            raise again.waiting[group].document.error(f"a ${{...}} chose this file, so none may choose its {group}.")
        return again

    def _with_choices(self, choices: dict[str, str | None], resolved: dict[str, Any]) -> "Composition":
        from shardwise.config.defaults import compose_files  # workers and `status` do without Hydra

        key = repr((choices, resolved))
        if key not in self._composed:
            self._composed[key] = compose_files(self.document, choices, resolved, self.search)
        return self._composed[key]

    def _group_of(self, key: str) -> str | None:
        group = key.removeprefix(DELETE)
        is_variable = group in self.document.settings and group not in Config.model_fields
        return group if not is_variable and self.search.is_group(group) else None

    def _choices(self, typed: Typed) -> dict[str, str | None]:
        """A lab's own groups come first, since a file of theirs may choose in ours."""
        keys = sorted(filter(self._group_of, typed), key=lambda key: key.removeprefix(DELETE) in GROUPS)
        made = [key for key in keys if key.startswith(DELETE) or typed[key] is not None]
        return {key.removeprefix(DELETE): None if key.startswith(DELETE) else str(typed[key]) for key in made}

    def _single_keys(self, typed: Typed, composed: "Composition") -> dict[str, Any]:
        """The overrides that are no choices. Where no file chose, `~cluster` deletes that section."""
        single = {}
        for key, value in typed.items():
            if not (group := self._group_of(key)) or (key != group and group not in {*composed.replaced, *typed}):
                single[key] = value
            elif key != group and value not in (None, chosen := composed.replaced.get(group)):
                raise UserError(shortened(f"{key}={value} deletes nothing, as {group} is {chosen}. Write just {key}."))
        return single


def _without_variables(keys: Iterable[str], composed: "Composition", typed: Typed) -> list[str]:
    """A key of the user's own is understood if a `${...}` uses it, or in a file, another key of its section."""
    named = composed.references | references((key, Setting(value)) for key, value in typed.items())
    named = {name for name in named if name.split(".")[0] not in Config.model_fields}

    def is_variable(key: str) -> bool:
        if key in composed.settings:
            return any(name.split(".")[0] == key.split(".")[0] for name in named)
        return any(f"{key}.".startswith(f"{name}.") for name in named)

    return [key for key in keys if not is_variable(key)]


def as_recipe(recipe: Recipe | str | None) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else read_recipe(recipe)


def read_recipe(name: str | None, config_dirs: ConfigDirs = ()) -> Recipe:
    search = SearchPath.of(config_dirs)
    if name is None:
        return Recipe(search=search)
    path = find_recipe(name, search)
    return Recipe(path.stem, read_document(path), replace(search, beside=path.parent), name)


def find_recipe(name: str, search: SearchPath) -> Path:
    path = typed_path(name)
    named = files_named(name, search.folders("")) if search.config_dirs or name in search.files("") else ()
    if found := next(filter(os.path.isfile, [path, *named, path / "config.yaml"]), None):
        return found
    name = shortened(name)
    raise UserError(
        f"{name} is neither a YAML file nor a shipped recipe.{suggest(name, search.files(''))} "
        "`shardwise recipes` lists them; settings are written key=value."
    )


def recipe_summaries(search: SearchPath) -> dict[str, str]:
    """The recipes, and then a lab's own choices as `group=choice`. A file's first comment says what it is for."""
    return {name: _summary(path) for name, path in (search.files("") | search.own_choices()).items()}


def _summary(path: Path) -> str:
    first = next((line for line in recipe_text(path).splitlines() if "@package" not in line), "")
    return first.lstrip("# ") if first.startswith("#") else ""


def recipe_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")
