"""A program's `dict` or `DictConfig`, as a recipe or as overrides."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwise.config.documents import Document, Setting
from shardwise.config.groups import SearchPath
from shardwise.config.interpolation import escaped, is_interpolated, unresolved
from shardwise.config.recipes import SWEEP, ConfigDirs, Recipe
from shardwise.config.sweep import OPTIONS
from shardwise.config.text import as_text, flatten
from shardwise.errors import UserError

# Hydra's own reader has made 43200 of 12:00:00, and 83 of 0123.
_NEVER_NUMBERS = ("cluster.time", "cluster.account")
_NOW = re.compile(r"(?<!\\)\$\{now:[^${}]*\}")
_KEY = re.compile(r"((?<!\\)\$\{(?:oc\.(?:select|dict\.\w+):)?)(\.*)([\w.-]*\w)(?=[},[]|\.\$\{)")
_OUTSIDE = "outside"  # the section that holds what a part refers to around it


def recipe_of(settings: Mapping[Any, Any], config_dirs: ConfigDirs) -> Recipe:
    document = Document.of(as_text(_flat(settings)))
    return Recipe(document=document, search=SearchPath.of(config_dirs), typed_as="YOUR_RECIPE")


def as_overrides(overrides: Mapping[Any, Any] | Sequence[str] | None, for_a_sweep: bool = False) -> list[str]:
    """As they would stand on the command line. For a sweep, a list under `sweep` holds that key's values."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides or ())
    words = []
    for key, value in _flat(overrides).items():
        if for_a_sweep and key.startswith(SWEEP) and key.removeprefix(SWEEP) not in OPTIONS:
            key = key.removeprefix(SWEEP)
            words.append(f"{key}={','.join(map(_choice, value)) if isinstance(value, list) else value}")
        else:
            words.append(f"{key}={_choice(value) if for_a_sweep and key != 'run.dir' else _typed(value)}")
    return words


def _typed(value: Any) -> str:
    if value is None or isinstance(value, bool | list):
        return json.dumps(value, default=str, ensure_ascii=False)
    return str(value)


def _choice(value: Any) -> str:
    return value.replace(",", "\\,") if isinstance(value, str) else _typed(value)


def _flat(settings: Mapping[Any, Any]) -> dict[str, Any]:
    if not isinstance(settings, DictConfig):
        return {key: _plain(value) for key, value in flatten(settings).items()}
    flat, outside = flatten(cast(dict, OmegaConf.to_container(settings))), dict[str, Any]()
    for key in _NEVER_NUMBERS:
        if isinstance(flat.get(key), int):
            raise UserError(f"{key}={flat[key]}: Hydra reads 12:00:00 and 0123 as numbers. Put the value in quotes.")
    for key in [key for key in flat if is_interpolated(key, Setting(flat[key]))]:
        try:
            flat[key] = _detached(flat[key], key, settings, outside)
        except OmegaConfBaseException as error:
            raise unresolved(key, Setting(flat[key]), error) from None
    return flat | flatten(outside)


def _plain(value: Any) -> Any:
    """A list for a tuple, a `ListConfig` or an array."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, Iterable) and not isinstance(value, str) else value


def _detached(value: Any, key: str, part: DictConfig, outside: dict[str, Any]) -> Any:
    """Its `${...}` stay, to follow the overrides. What only the whole config can give them goes into `outside`."""
    if isinstance(value, list):
        return [_detached(item, f"{key}.{index}", part, outside) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: _detached(item, f"{key}.{name}", part, outside) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    whole, prefix = part._get_root(), f"{part._get_full_key('')}.".lstrip(".")  # nothing public gives either

    def moved(match: re.Match[str]) -> str:
        start, dots, name = match.groups()
        target = ".".join([*(prefix + key).split(".")[: -len(dots)], name]) if dots else name
        if target.startswith(prefix):
            return start + target.removeprefix(prefix)
        if (found := OmegaConf.select(whole, target, default=..., throw_on_missing=True)) is ...:
            return match[0]  # perhaps one of our own keys
        outside[f"{_OUTSIDE}.{target}"] = escaped(_OUTSIDE, _plain(found))
        return f"{start}{_OUTSIDE}.{target}"

    # The whole config remembers its time, so every call that is given it names the same folder.
    return _KEY.sub(moved, _NOW.sub(lambda match: OmegaConf.create([match[0]], parent=part)[0], value))
