"""The Hydra groups in `conf/`: a choice such as `strategy=zero3` becomes the settings that it stands for."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml

from shardwise.assets import asset_folder
from shardwise.config.text import flatten, read_settings, set_once, shortened
from shardwise.config.validate import check_no_overlap
from shardwise.errors import UserError, suggest
from shardwise.files import typed_path

GROUPS = ("model", "objective", "method", "strategy", "offload", "cluster", "hardware")

# Groups that take the user's own YAML file, and the shipped choice that such a file starts from.
_BASE_OF_OWN_FILE = {"cluster": "slurm", "hardware": "auto"}


_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, where PyYAML was built with it


def group_choices(group: str) -> list[str]:
    return sorted(path.stem for path in (asset_folder("conf") / group).glob("*.yaml"))


@cache
def _hydra_compose(*overrides: str) -> dict[str, Any]:
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    with initialize_config_dir(str(asset_folder("conf")), version_base="1.3"):
        composed = OmegaConf.to_container(compose("config", list(overrides)), resolve=False)
    # A preset's shape is a fact about the model and not a setting.
    return {key: value for key, value in flatten(cast(dict, composed)).items() if not key.startswith("model.shape.")}


def default_settings() -> dict[str, Any]:
    return dict(_hydra_compose())


def group_settings(group: str, choice: str) -> dict[str, Any]:
    """What one choice sets, by dotted key."""
    choices = group_choices(group)
    if choice in choices:
        defaults = default_settings()
        composed = _hydra_compose(f"{group}={choice}")
        return {key: value for key, value in composed.items() if key.startswith(f"{group}.") or key not in defaults}
    if group == "model" and ("/" in choice or os.path.isdir(choice)):  # noqa: PTH112 (pathlib raises on a long name)
        return {"model.name": choice}
    if group == "objective" and ".py" in choice:
        return {"objective.name": choice}
    if group in _BASE_OF_OWN_FILE and choice.endswith((".yaml", ".yml")):
        return _own_file(group, typed_path(choice))
    other = {"model": ", a Hub id or a folder", "objective": ", or your own function as FILE.py:NAME"}
    other |= dict.fromkeys(_BASE_OF_OWN_FILE, ", or your own YAML file")
    choice = shortened(choice)
    raise UserError(
        f"{group}={choice} is not a known choice.{suggest(choice, choices)} "
        f"Choose from {', '.join(choices)}{other.get(group, '')}."
    )


def check_one_choice(settings: Mapping[str, Any], path: Path) -> None:
    """In a file, `strategy` and `strategy.name` are two spellings of one key."""
    for group in GROUPS:
        choice, name = settings.get(group), settings.get(f"{group}.name")
        if choice is None or name is None or name == choice:
            continue
        is_label = group in _BASE_OF_OWN_FILE and name not in group_choices(group)  # for a sheet or a site
        if not is_label and (
            choice not in group_choices(group) or group_settings(group, choice)[f"{group}.name"] != name
        ):
            raise UserError(f"{path}: {group} is set twice, to {choice} and by {group}.name to {name}. Keep one.")


def _own_file(group: str, path: Path) -> dict[str, Any]:
    written = read_settings(path).items()
    own = set_once(((f"{group}.{key.removeprefix(f'{group}.')}", value) for key, value in written), path)
    check_no_overlap(own, path)
    base = _BASE_OF_OWN_FILE[group]
    if own.get("hardware.name") in group_choices("hardware") and own.get("hardware.memory_gib") is None:
        base = own["hardware.name"]  # it is no sheet by itself, and only changes a shipped one
    return group_settings(group, base) | {f"{group}.name": path.stem} | own


def shipped_files(group: str) -> list[dict[str, Any]]:
    """Those of a group, read as facts to look things up in."""
    return [yaml.load(path.read_bytes(), _LOADER) for path in sorted((asset_folder("conf") / group).glob("*.yaml"))]
