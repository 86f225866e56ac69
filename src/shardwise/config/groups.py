"""Where recipes and the choices of groups are found: in a lab's own folders, and among the shipped ones."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from shardwise.assets import asset_folder
from shardwise.errors import UserError
from shardwise.files import typed_path

GROUPS = ("model", "objective", "method", "strategy", "offload", "cluster", "hardware")
SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class SearchPath:
    """In each folder a YAML file is a recipe, and a folder of them is a group. The first that has a name gives it."""

    config_dirs: tuple[Path, ...] = ()
    beside: Path | None = None  # the folder of the recipe that was named

    @classmethod
    def of(cls, config_dirs: Iterable[str | os.PathLike[str]]) -> Self:
        folders = tuple(typed_path(os.fspath(folder)) for folder in config_dirs)
        if missing := [folder for folder in folders if not os.path.isdir(folder)]:  # noqa: PTH112 (a long name)
            raise UserError(f"--config-dir {missing[0]} is not a folder. Name the one that holds your recipes.")
        return cls(folders)

    def folders(self, group: str) -> list[Path]:
        """Those of a group's choices; for the group "", those of the recipes."""
        if not group:
            own = [folder for each in self.config_dirs for folder in (each, each / "recipes")]
            return [*own, asset_folder("recipes")]
        return [folder / group for folder in (*self.config_dirs, asset_folder("conf"), self.beside) if folder]

    def files(self, group: str) -> dict[str, Path]:
        """By name, in order."""
        paths = (path for folder in reversed(self.folders(group)) if os.path.isdir(folder) for path in _yaml_in(folder))  # noqa: PTH112
        return dict(sorted({path.stem: path for path in paths}.items()))

    def groups(self) -> list[str]:
        own = sorted({path.name for folder in self.config_dirs for path in folder.iterdir()} - {*GROUPS, "recipes"})
        return [*GROUPS, *filter(self.files, own)]

    def own_choices(self) -> dict[str, Path]:
        """Those that are not shipped, by `group=choice`."""
        choices = {f"{group}={name}": path for group in self.groups() for name, path in self.files(group).items()}
        return {name: path for name, path in choices.items() if not path.is_relative_to(asset_folder("conf"))}

    def is_group(self, key: str) -> bool:
        return key in GROUPS or (key.replace("/", "_").replace("-", "_").isidentifier() and bool(self.files(key)))


def _yaml_in(folder: Path) -> Iterator[Path]:
    return (path for suffix in reversed(SUFFIXES) for path in folder.glob(f"[!.]*{suffix}"))


def files_named(name: str, folders: Iterable[Path]) -> Iterator[Path]:
    """Each that the name may mean, with or without its suffix."""
    names = [name] if name.endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
    return filter(os.path.isfile, (folder / each for folder in folders for each in names))


def shipped_files(group: str) -> dict[str, Any]:
    """By choice, read as facts to look things up in."""
    return {name: read_facts(path) for name, path in SearchPath().files(group).items()}


def read_facts(path: Path) -> Any:
    """One of our own files. libyaml is ten times as fast, where PyYAML was built with it."""
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def group_choices(group: str) -> list[str]:
    """The shipped ones."""
    return list(SearchPath().files(group))
