"""Hydra follows the `defaults` lists of a recipe and its choices, and OmegaConf merges what they name.

`hydra.compose` needs the process's one Hydra, which a user's `@hydra.main` holds, and reads `12:00:00` as a number. So
its private parts are given our documents instead. tests/config/test_hydra.py holds the result equal to its own.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwise.assets import asset_folder
from shardwise.config.documents import (
    Document,
    Setting,
    as_whole_choice,
    check_one_choice,
    read_choice,
    read_document,
    unknown_choice,
)
from shardwise.config.groups import GROUPS, SUFFIXES, SearchPath, files_named
from shardwise.config.interpolation import interpolate, is_interpolated, is_missing, references
from shardwise.config.schema.options import full_name
from shardwise.config.text import flatten, nest, shortened
from shardwise.errors import first_line, suggest
from shardwise.spec.options import OPTIONS

MOST_FILES = 200

_ALIAS = re.compile(r"(?:\S*/)?__(\d+)__")  # what Hydra is told in place of a path, which it would take apart
_REFUSALS = (HydraException, OmegaConfBaseException, ValueError, AssertionError, RecursionError)


@dataclass
class Composition:
    settings: dict[str, Setting] = field(default_factory=dict)
    own: dict[str, Setting] = field(default_factory=dict)  # the settings without those that our groups' choices bring
    choices: dict[str, Setting] = field(default_factory=dict)  # by group, but for the defaults
    waiting: dict[str, Setting] = field(default_factory=dict)  # choices written as `${...}`, left out so far
    replaced: dict[str, Any] = field(default_factory=dict)  # by group, a file's choice that gave way or was deleted
    references: set[str] = field(default_factory=set)  # the keys that any `${...}` names


def compose_files(
    recipe: Document, typed: Mapping[str, str | None], resolved: Mapping[str, Any], search: SearchPath
) -> Composition:
    """`typed` are the command line's choices, with None for `~group`. `resolved` are those that had to wait."""
    files = _Files(recipe, typed, resolved, search)
    try:
        entries = create_defaults_list(files, files.root, [], prepend_hydra=False, skip_missing=False).defaults
    except MissingConfigException as error:
        group, choice, chooser = files.choice_at(str(error.missing_cfg_file))
        raise chooser.document.error(unknown_choice(group, choice, search)) from None
    except _REFUSALS as error:
        problem = _ALIAS.sub(lambda alias: str(files.aliases[int(alias[1])].document.path), str(error).replace("'", ""))
        raise recipe.error(f"defaults: {shortened(' '.join(problem.split()))}") from None
    result, order = files.result, [files.documents[str(entry.config_path)] for entry in entries]
    defaulted = set(GROUPS) - result.choices.keys()
    written = [
        (f"{entry.package}.{name}".lstrip("."), Setting(value, document, document.group in defaulted))
        for entry, document in zip(entries, order, strict=True)
        for name, value in document.values.items()
    ]
    result.settings = _merged(written)
    result.own = _merged([(key, setting) for key, setting in written if setting.document.group not in GROUPS])
    result.references |= references(written)
    _check_choices_hold(result, order)
    return result


def _merged(written: list[tuple[str, Setting]]) -> dict[str, Setting]:
    """OmegaConf sees each value's number and not the value, which so stays text and keeps its file."""
    layers: list[dict[str, int]] = []
    last = {full_name(key): setting.document for key, setting in written if full_name(key) in OPTIONS}
    written = [(key, setting) for key, setting in written if last.get(full_name(key)) in (None, setting.document)]
    for _, of_a_file in groupby(enumerate(written), lambda each: each[1][1].document):
        numbers = {
            key: number
            for number, (key, setting) in of_a_file
            if not (is_missing(key, setting) and any(key in earlier for earlier in layers))
        }
        layers.append(numbers)
    merged = OmegaConf.to_container(OmegaConf.merge({}, *map(nest, layers)))
    return {key: written[number][1] for key, number in flatten(cast(dict, merged)).items()}


def _check_choices_hold(result: Composition, order: list[Document]) -> None:
    """`override` changes a choice where the base made it, so a `name` among the base's settings would undo it."""
    for group, choice in result.choices.items():
        name = result.settings.get(f"{group}.name")
        if name and name.document.group != group and name.document in order[: order.index(choice.document)]:
            raise choice.document.error(
                f"`override {group}` has no effect, as {name.document.path} sets {group}.name. Leave out `override`."
            )


@dataclass(frozen=True)
class _Node:
    document: Document
    parent: "_Node | None" = None

    def chain(self) -> list[Path]:
        """The files that led to it, and its own."""
        own = [self.document.path.resolve()] if self.document.path else []
        return [*(self.parent.chain() if self.parent else []), *own]


class _Files(ConfigRepository):
    """Hydra asks for a file before those that it builds on, and for the last entry of a list first."""

    def __init__(
        self, recipe: Document, typed: Mapping[str, str | None], resolved: Mapping[str, Any], search: SearchPath
    ) -> None:
        self.result = Composition()
        self.aliases: list[_Node] = []
        self.documents: dict[str, Document] = {}  # by Hydra's path, like the next two
        self._loaded: dict[str, ConfigResult] = {}
        self._choices: dict[str, tuple[str, str, _Node]] = {}
        self._chosen: set[str] = set()  # groups in which a later entry replaces all earlier ones
        self._search, self._resolved, self._typed, self._recipe = search, resolved, typed, _Node(recipe)
        self._shipped = read_document(asset_folder("conf") / "config.yaml")

        # The command line comes last, so its choices also win over the recipe's single keys.
        top = _Node(Document())
        self.root = self._alias(top)
        entries: list[InputDefault] = [ConfigDefault(path=self._alias(_Node(each))) for each in (self._shipped, recipe)]
        made = {group: choice for group, choice in typed.items() if choice is not None}
        self._load(self.root, top, [*entries, ConfigDefault(path="_self_")], made)

    def config_exists(self, config_path: str) -> bool:
        return True

    def get_sources(self) -> list[Any]:
        return []

    def get_group_options(self, *_: Any, **__: Any) -> list[str]:
        return []  # for its message, which is replaced

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path not in self._loaded and (node := self._node_at(config_path)):
            check_one_choice(node.document, self._search)
            self._load(config_path, node, self._entries(node), node.document.choices)
        return self._loaded.get(config_path)

    def choice_at(self, config_path: str) -> tuple[str, str, _Node]:
        """The group, the choice and who made it. Hydra makes some paths itself, from a `${...}` or a list."""
        group, _, choice = config_path.partition("/")
        return self._choices.get(config_path, (group, choice, self._recipe))

    def _node_at(self, config_path: str) -> _Node | None:
        if config_path not in self._choices and (alias := _ALIAS.fullmatch(config_path)):
            return self.aliases[int(alias[1])]
        group, choice, chooser = self.choice_at(config_path)
        if not (document := read_choice(group, choice, self._search)):
            return None
        if chooser.document is not self._shipped:
            self.result.choices[group] = Setting(choice, chooser.document)
        return _Node(document, chooser)

    def _alias(self, node: _Node) -> str:
        if len(self.aliases) >= MOST_FILES:
            raise self._recipe.document.error(f"defaults: the lists name more than {MOST_FILES} files. Use fewer.")
        self.aliases.append(node)
        return f"__{len(self.aliases) - 1}__"

    def _entries(self, node: _Node) -> list[InputDefault]:
        document = node.document
        try:
            entries = self._create_defaults_list("the list", OmegaConf.create(document.defaults))
        except _REFUSALS as error:
            problem = shortened(first_line(error))
            raise document.error(f"defaults: {problem}. Write each entry as `NAME` or `GROUP: CHOICE`.") from None
        bases = [entry for entry in entries if isinstance(entry, ConfigDefault) and not entry.is_self()]
        for entry in bases:
            entry.path = self._base(str(entry.path), node, is_first=entry is bases[0])
        return entries if any(entry.is_self() for entry in entries) else [*entries, ConfigDefault(path="_self_")]

    def _base(self, name: str, node: _Node, is_first: bool) -> str:
        """The alias of a file that another builds on. It is looked for beside that one first."""
        document = node.document
        name = str(interpolate(["defaults"], {"defaults": Setting(name, document)}, {})["defaults"])
        is_path = name.startswith((".", "~")) or (name.startswith("/") and name.endswith(SUFFIXES))
        folder, slash, stem = ("", "", os.path.expanduser(name)) if is_path else name.rpartition("/")  # noqa: PTH111
        group = _from_the_top(folder + slash, document.group)
        beside = [] if name.startswith("/") and not is_path else [(document.path or Path.cwd() / "_").parent / folder]
        found = list(files_named(stem, [*beside, *([] if is_path else self._search.folders(group))]))
        if not found:
            nearest = suggest(shortened(stem), self._search.files(group))
            raise document.error(f"defaults: no {shortened(name)} is beside it, in a --config-dir or shipped.{nearest}")
        chain = node.chain()
        path = next((path for path in found if [path.resolve()] != chain[-1:]), found[0])  # it may extend a namesake
        if path.resolve() in chain:
            cycle = " -> ".join(each.name for each in [*chain[chain.index(path.resolve()) :], path])
            raise document.error(f"defaults: {cycle} is a cycle. Take one of these entries out.")
        base = read_document(path, group)
        return folder + slash + self._alias(_Node(as_whole_choice(base) if is_first else base, node))

    def _load(self, config_path: str, node: _Node, entries: list[InputDefault], choices: Mapping[str, str]) -> None:
        """`choices` were made among the settings. They come after what the file builds on, and before its keys."""
        document, own = node.document, next(index for index, entry in enumerate(entries) if entry.is_self())
        short = [GroupDefault(group=f"/{group}", value=choice) for group, choice in choices.items()]
        entries, groups = [*entries[:own], *short, *entries[own:]], set()
        for entry in [entry for entry in entries if isinstance(entry, GroupDefault)]:
            group = _from_the_top(str(entry.group), document.group)
            if group in groups or group == document.group:
                raise document.error(f"{group} is chosen twice. Keep one; to build on a choice, list just its name.")
            groups.add(group)
            if self._is_replaced(group, entry.value, document):
                entries.remove(entry)
            else:
                self._choose(entry, group, node, among_settings=group in choices)
        self.result.references |= references((group, Setting(choices[group], document)) for group in choices)
        self.documents[config_path] = document
        entries.sort(key=lambda entry: entry.is_override())  # as Hydra wants them
        self._loaded[config_path] = ConfigResult("", "", DictConfig({}), {"package": document.package}, entries)

    def _is_replaced(self, group: str, choice: Any, document: Document) -> bool:
        """By a later choice. Hydra alone would want the word `override` for that."""
        if document is not self._shipped and (group in self._chosen or self._typed.get(group, "") is None):
            self.result.replaced.setdefault(group, choice)
            return True
        return group in self._chosen

    def _choose(self, entry: GroupDefault, group: str, node: _Node, among_settings: bool) -> None:
        if not entry.override:
            self._chosen.add(group)
        written = Setting(entry.value, node.document)
        if not isinstance(entry.value, str):
            return
        choice: Any = entry.value
        if is_interpolated(group, written):
            if not (among_settings or "oc.env" in entry.value):
                return  # Hydra resolves it, from the other choices
            if (choice := self._resolved.get(group)) is None:
                self.result.waiting[group], entry.value = written, None
                return
        if isinstance(choice, dict):  # `optim: ${shared}` is no choice, but the values themselves
            values = Document(flatten(choice), node.document.path, group=group, package=None, is_resolved=True)
            entry.value, self.result.choices[group] = self._alias(_Node(values, node)), Setting(choice, node.document)
            return
        choice = node.document.locate(group, choice)
        entry.value = choice if re.fullmatch(r"[A-Za-z0-9][\w-]*", str(choice)) else self._alias(node)
        self._choices.setdefault(f"{group}/{entry.value}", (group, str(choice), node))


def _from_the_top(group: str, within: str) -> str:
    """A group's path, which in a choice's file is relative to that choice's group."""
    return (group if group.startswith("/") else f"{within}/{group}").strip("/")
