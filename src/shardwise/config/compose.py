"""Defaults, then the recipe, then the command line, with group choices before single keys; and a default folder."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwise.config.groups import GROUPS, default_settings, group_choices, group_settings
from shardwise.config.recipes import Recipe, read_recipe
from shardwise.config.rules import check_rules
from shardwise.config.schema import Config, is_entry
from shardwise.config.stages import stage_settings
from shardwise.config.text import is_text, shortened
from shardwise.config.validate import validate
from shardwise.errors import UserError
from shardwise.spec.tables import TABLES

log = logging.getLogger(__name__)


def compose(recipe: str | None = None, overrides: Sequence[str] = ()) -> Config:
    read = read_recipe(recipe)
    if read.sweep:
        log.warning("The recipe's sweep is left out; `shardwise sweep` runs it.")
    config = compose_settings(read, parse_overrides(overrides))
    check_rules(config)
    return config


def compose_settings(recipe: Recipe, typed: Mapping[str, Any]) -> Config:
    """Each value is valid; whether they work together is left to `check_rules`."""
    replaced = {group for group in GROUPS if typed.get(group)}
    kept = {key: value for key, value in recipe.settings.items() if key not in replaced}
    given = _expand_groups(kept) | _expand_groups(typed)
    given |= _under_hardware_keys(given, typed if "hardware" in replaced else kept | dict(typed))
    sources = {key: recipe.path for key in kept.keys() - typed.keys() if recipe.path}
    config = validate(default_settings() | given, sources)
    if inherited := stage_settings(config, given):
        given |= inherited
        config = validate(default_settings() | given, sources)
    if config.model.new_tokens and config.method.adapters:  # their rows would stay as they start
        config = config.replace({"method.targets": [*config.method.targets, *TABLES]})
    if "optim.lr" not in given:
        config = config.replace({"optim.lr": config.objective.spec.learning_rates[config.method.adapters]})
    if config.run.dir is None:
        config = with_default_folder(config, recipe.name, given)
    return config


def parse_overrides(overrides: Iterable[str]) -> dict[str, str | None]:
    """Values stay as typed. Hydra's `+key=` and a quoted value are understood, but never needed."""
    return {key: parse_value(value) for key, value in map(split_override, overrides)}


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals or not key:
        raise UserError(f"'{override}' is not a setting. Write key=value, with no spaces around the '='.")
    if not is_text(override):
        raise UserError(f"{shortened(ascii(override))} holds a NUL or is not UTF-8. Retype it, or rename the file.")
    return key.lstrip("+"), value


def parse_value(value: str) -> str | None:
    quoted = len(value) >= 2 and value[0] == value[-1] and value[0] in "'\"" and value[0] not in value[1:-1]
    return value[1:-1] if quoted else None if value == "null" else value


def _under_hardware_keys(given: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """The sheet that `hardware.name` or `cluster.hardware` means, for the keys that were not `written` one by one."""
    is_blank = written.get("hardware.memory_gib", "") is None  # like `hardware=auto`, where null means "find out"
    nulls = set() if is_blank else {key for key, value in written.items() if value is None}
    choice = given.get("hardware.name", "auto")
    if choice == "auto" and given.get("cluster.hardware"):
        choice = str(given["cluster.hardware"])
    elif choice == "auto":  # the sheet that is found later fills every null
        return {"hardware.link_gb_s": 0} if "hardware.link_gb_s" in nulls else {}
    elif "hardware.name" not in written or choice not in group_choices("hardware"):
        return {}
    sheet = group_settings("hardware", choice)
    return {key: sheet[key] for key in sheet if key == "hardware.name" or (given.get(key) is None and key not in nulls)}


def _expand_groups(settings: Mapping[str, Any]) -> dict[str, Any]:
    expanded: dict[str, Any] = {}
    for group in GROUPS:
        if settings.get(group) is not None:
            expanded |= group_settings(group, str(settings[group]))
    return expanded | {key: value for key, value in settings.items() if key not in GROUPS}


def with_default_folder(config: Config, recipe: str, given: Mapping[str, Any]) -> Config:
    return config.replace({"run.dir": f"runs/{recipe}-{_learned_hash(config, given)}"})


def namesakes(folder: Path) -> list[Path]:
    """For a default folder, of a run or a sweep: those beside it whose names differ in the hash alone."""
    if folder.parent != Path.cwd() / "runs" or not (match := re.fullmatch(r"(.*-)[0-9a-f]{8}", folder.name, re.DOTALL)):
        return []
    pattern = re.compile(re.escape(match[1]) + "[0-9a-f]{8}")
    return sorted(path for path in folder.parent.glob("*") if pattern.fullmatch(path.name))


def _learned_hash(config: Config, given: Mapping[str, Any]) -> str:
    """Keys left at their default are not covered, so that a key added later does not move anyone's run."""
    named = {".".join(key.split(".")[:parts]) for key in given for parts in (2, 3)}  # data.path.weight names data.path
    learned = {key: value for key, value in config.learned().items() if key in named or is_entry(key)}
    return hashlib.sha256(json.dumps(learned, sort_keys=True).encode()).hexdigest()[:8]
