"""A program's `dict` or `DictConfig`, as a recipe or as overrides."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwise.config.documents import Document, Setting
from shardwise.config.groups import SearchPath
from shardwise.config.interpolation import escaped, is_interpolated
from shardwise.config.recipes import SWEEP, ConfigDirs, Recipe
from shardwise.config.sweep import OPTIONS
from shardwise.config.text import as_text, flatten
from shardwise.errors import UserError

# Hydra's own reader has made 43200 of 12:00:00, and 83 of 0123.
_NEVER_NUMBERS = ("cluster.time", "cluster.account")


def recipe_of(settings: Mapping[Any, Any], config_dirs: ConfigDirs) -> Recipe:
    document = Document.of(as_text(_flat(settings, are_overrides=False)))
    return Recipe(document=document, search=SearchPath.of(config_dirs), typed_as="YOUR_RECIPE")


def as_overrides(overrides: Mapping[Any, Any] | Sequence[str], for_a_sweep: bool = False) -> list[str]:
    """As they would stand on the command line. For a sweep, a list under `sweep` holds that key's values."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    words = []
    for key, value in _flat(overrides, are_overrides=True).items():
        if for_a_sweep and key.startswith(SWEEP) and key.removeprefix(SWEEP) not in OPTIONS:
            key = key.removeprefix(SWEEP)
            words.append(f"{key}={','.join(map(_choice, value)) if isinstance(value, list | tuple) else value}")
        else:
            words.append(f"{key}={_choice(value) if for_a_sweep and key != 'run.dir' else _typed(value)}")
    return words


def _typed(value: Any) -> str:
    if value is None or isinstance(value, bool | list | tuple):
        return json.dumps(value, default=str, ensure_ascii=False)
    return str(value)


def _choice(value: Any) -> str:
    return value.replace(",", "\\,") if isinstance(value, str) else _typed(value)


def _flat(settings: Mapping[Any, Any], are_overrides: bool) -> dict[str, Any]:
    if not isinstance(settings, DictConfig):
        return flatten(settings)
    flat = flatten(cast(dict, OmegaConf.to_container(settings)))
    # A whole config is a recipe, and follows the overrides. A part may refer to keys around it, which only it can see.
    if are_overrides or settings._get_parent() is not None:
        flat = flatten({key: _resolved(settings, key, value) for key, value in flat.items()})
    for key in _NEVER_NUMBERS:
        if isinstance(flat.get(key), int):
            raise UserError(f"{key}={flat[key]}: Hydra reads 12:00:00 and 0123 as numbers. Put the value in quotes.")
    return flat


def _resolved(config: DictConfig, key: str, value: Any) -> Any:
    """What it cannot resolve is left for composition, which has the defaults, and says what is wrong."""
    if is_interpolated(key, Setting(value)):
        with suppress(OmegaConfBaseException):
            found = _at(config, key)
            return escaped(key, OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found)
    return value


def _at(config: Any, key: str) -> Any:
    """Its own keys may hold dots."""
    name = max((name for name in config if f"{key}.".startswith(f"{name}.")), key=lambda name: len(str(name)))
    return config[name] if key == name else _at(config[name], key.removeprefix(f"{name}."))
