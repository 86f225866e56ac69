"""A recipe or a group's choice, as it is written: its settings as text, and what it builds on."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from shardwise.assets import asset_folder
from shardwise.config.groups import GROUPS, SUFFIXES, SearchPath, files_named, group_choices
from shardwise.config.schema import Config
from shardwise.config.schema.types import is_on_disk
from shardwise.config.text import read_settings, set_once, shortened
from shardwise.config.validate import check_shape, is_section
from shardwise.errors import UserError, suggest
from shardwise.files import typed_path

MISSING = "???"  # Hydra's way to ask for a value
GLOBAL = "_global_"  # Hydra's name for the top of the config

FUNCTION_KEYS = ("eval.metric", "objective", "objective.name")  # which may be FILE.py:NAME
# A relative path under one of these keys is looked for beside its file first.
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

_BASE_OF_OWN_FILE = {"cluster": "slurm", "hardware": "auto"}
_OTHER_CHOICES = {"model": ", a Hub id or a folder", "objective": ", or your own function as FILE.py:NAME"}
_OTHER_CHOICES |= dict.fromkeys(_BASE_OF_OWN_FILE, ", or your own YAML file")
_PACKAGE = re.compile(r"\s*(?:#.*\n\s*)*?#\s*@package +(\S+)")


@dataclass(frozen=True, eq=False)
class Document:
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key, from its package
    path: Path | None = None
    defaults: list[Any] = field(default_factory=list)
    group: str = ""  # of which it is a choice
    package: str | None = GLOBAL  # None leaves it to Hydra, which takes the group's
    is_resolved: bool = False  # so a `${` in it is text

    @classmethod
    def of(cls, written: Mapping[str, Any], **fields: Any) -> Self:
        settings = {key: value for key, value in written.items() if key != "defaults"}
        document = cls(settings, defaults=written.get("defaults") or [], **fields)
        if not isinstance(document.defaults, list) or any(key.startswith("defaults.") for key in settings):
            raise document.error("defaults must be a list, such as [zero3, {hardware: l40s}, _self_].")
        if problem := check_shape(settings):
            raise document.error(problem)
        return document

    @property
    def choices(self) -> dict[str, str]:
        """`strategy: zero3` among the settings is short for that entry in `defaults`."""
        sections = [key for key in Config.model_fields if self.package == GLOBAL]
        return {key: str(self.settings[key]) for key in sections if self.settings.get(key) is not None}

    @property
    def values(self) -> dict[str, Any]:
        """The other settings. A heading with nothing under it sets nothing."""
        is_global = self.package == GLOBAL
        return {
            key: value
            for key, value in self.settings.items()
            if not (is_global and (key in Config.model_fields or (value is None and is_section(key))))
        }

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}: {problem}" if self.path else problem)

    def locate(self, key: str, value: Any) -> Any:
        """A value as this file means it."""
        if not self.path or key not in PATH_KEYS:
            return value
        if key in FUNCTION_KEYS and isinstance(value, str):
            file, colon, name = value.rpartition(":")
            return f"{_beside(self.path.parent, file)}{colon}{name}"
        return _beside(self.path.parent, value, is_choice="." not in key)


def read_document(path: Path, group: str = "") -> Document:
    if path.name == "config.yaml" and (path.parent / "run.json").is_file():
        # The folder may have moved since, and `stop_after` held for one launch.
        now = {"run.dir": str(path.parent), "run.stop_after": None}
        return Document.of(read_settings(path, limited=False) | now, path=path, is_resolved=True)
    written = read_settings(path)
    header = _PACKAGE.match(path.read_text(encoding="utf-8-sig", errors="replace"))
    package = header[1] if header else None if group else GLOBAL
    if package is None:
        written = set_once(((key.removeprefix(f"{group}."), value) for key, value in written.items()), path, group)
    return Document.of(written, path=path, group=group, package=package)


def read_choice(group: str, choice: str, search: SearchPath) -> Document | None:
    if choice == MISSING:
        return Document({"name": MISSING}, group=group, package=None)
    if group in _BASE_OF_OWN_FILE and choice.endswith(SUFFIXES):
        return as_whole_choice(read_document(typed_path(choice), group))
    if not choice.startswith(("/", ".")) and (path := next(files_named(choice, search.folders(group)), None)):
        return as_whole_choice(read_document(path, group))
    is_model = group == "model" and (os.path.isdir(choice) or ("/" in choice and "," not in choice))  # noqa: PTH112
    if is_model or (group == "objective" and ".py" in choice):
        return Document({"name": choice}, group=group, package=None, is_resolved=True)
    return None


def unknown_choice(group: str, choice: str, search: SearchPath) -> str:
    choice, choices = shortened(choice), list(search.files(group))
    if not choices and is_section(group):
        return f"{group} is a section, not a key, and no --config-dir has a {group}/{choice}.yaml."
    if not choices:
        return f"{shortened(group)} is not a known group.{suggest(group, search.groups())}"
    return (
        f"{group}={choice} is not a known choice.{suggest(choice, choices)} "
        f"Choose from {', '.join(choices)}{_OTHER_CHOICES.get(group, '')}."
    )


def as_whole_choice(document: Document) -> Document:
    """A site's profile or a sheet that builds on nothing starts from a shipped one, and has its file's name."""
    own, base, path = document.settings, _BASE_OF_OWN_FILE.get(document.group), document.path
    builds = any(entry != "_self_" for entry in document.defaults)
    if not base or not path or builds or document.package or path.is_relative_to(asset_folder("conf")):
        return document
    if document.group == "hardware" and own.get("name") in group_choices("hardware") and not own.get("memory_gib"):
        base = own["name"]  # it is no sheet by itself, and only changes a shipped one
    shipped = asset_folder("conf") / document.group / f"{base}.yaml"
    return replace(document, settings={"name": path.stem} | own, defaults=[str(shipped)])


def check_one_choice(document: Document, search: SearchPath) -> None:
    """In a file, `strategy` and `strategy.name` are two spellings of one key."""
    for key in (prefix + group for prefix in ("", "sweep.") for group in GROUPS):
        group = key.removeprefix("sweep.")
        choice, name = document.settings.get(key), document.settings.get(f"{key}.name")
        if document.package != GLOBAL or choice is None or name is None or name == choice:
            continue
        files = search.files(group)
        is_label = group in _BASE_OF_OWN_FILE and str(name) not in files  # for a sheet or a site
        if not is_label and (str(choice) not in files or read_document(files[choice]).settings.get("name") != name):
            raise document.error(f"{group} is set twice, to {choice} and by {group}.name to {name}. Keep one.")


def _beside(folder: Path, value: Any, is_choice: bool = False) -> Any:
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    if isinstance(value, dict):
        return {key: _beside(folder, item) if key == "path" else item for key, item in value.items()}
    if not isinstance(value, str) or not value or (is_choice and value.isidentifier()):
        return value
    return str(folder / value) if is_on_disk(str(folder / value)) else value


@dataclass(frozen=True)
class Setting:
    """A value, and where it was written."""

    value: Any
    document: Document = field(default_factory=Document)  # by default the command line
    is_default: bool = False  # nobody asked for it
