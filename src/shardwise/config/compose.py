"""A recipe and a command line become a `Config`, with what follows from their values and a default folder."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwise.config.axes import is_sweep
from shardwise.config.documents import Setting
from shardwise.config.groups import GROUPS
from shardwise.config.interpolation import interpolate, is_missing, references
from shardwise.config.overrides import parse_overrides, split_override
from shardwise.config.recipes import Recipe, Typed, as_recipe
from shardwise.config.rules import check_rules
from shardwise.config.schema import Config, default_settings, is_entry
from shardwise.config.stages import stage_settings
from shardwise.config.text import shortened
from shardwise.config.validate import is_section, validate
from shardwise.errors import UserError

log = logging.getLogger(__name__)


def compose(recipe: Recipe | str | None = None, overrides: Sequence[str] = (), after: Path | None = None) -> Config:
    """`after` is the run that this one is queued behind, so that `model=` may name it unfinished."""
    read = as_recipe(recipe)
    config = compose_one(read, overrides, after)
    if read.sweep(parse_overrides(overrides)):
        log.warning("The recipe's sweep is left out; `shardwise sweep` runs it.")
    check_rules(config)
    return config


def compose_one(recipe: Recipe, overrides: Sequence[str], after: Path | None = None) -> Config:
    """As `compose_settings`, from the words of a command that is no sweep."""
    typed = parse_overrides(overrides)
    try:
        config = compose_settings(recipe, typed, after)
    except UserError as error:
        for key, value in map(split_override, overrides):
            if is_sweep(value) and re.search(rf"{re.escape(key)}(\.name)?={re.escape(shortened(value))}", str(error)):
                raise UserError(
                    f"{error}\nTo try several values of {key}, use `shardwise sweep` or `launch -m`."
                ) from None
        raise
    warn_of_surprises(recipe, overrides, typed)
    return config


def warn_of_surprises(recipe: Recipe, overrides: Sequence[str], typed: Typed) -> None:
    """Hydra refuses these. The first release took them, so they are only named."""
    for key, _ in (split_override(override) for override in overrides if re.match(r"\+(?!\+)", override)):
        if recipe.sets(key, typed):
            log.warning("+%s adds a key, but the recipe sets it already. It is overridden, as by ++%s.", key, key)
    for key in (key for key in typed if typed[key] is None and is_section(key)):
        log.warning("%s=null changes nothing. To delete what the recipe says there, write ~%s.", key, key)


def compose_settings(recipe: Recipe, typed: Typed, after: Path | None = None) -> Config:
    """Each value is valid; whether they work together is left to `check_rules`."""
    settings, keys = recipe.settings(typed)
    if missing := [key for key in keys if is_missing(key, settings[key]) and key not in typed]:
        name = missing[0].removesuffix(".name")
        raise recipe.document.error(f"{name} is ???, so it must be given: {name}=VALUE.")
    if "model.name" not in keys:
        raise recipe.document.error("no model is left. Choose one: model=NAME.")
    config = _completed(recipe, settings, interpolate(keys, settings, default_settings(), recipe.times), after)
    if references(settings.items()):
        # Some defaults follow from other keys, as those of optim.lr and run.dir do.
        config = _completed(recipe, settings, interpolate(keys, settings, config.settings(), recipe.times), after)
    return config


def _completed(
    recipe: Recipe, settings: Mapping[str, Setting], values: Mapping[str, Any], after: Path | None
) -> Config:
    """With what follows from the values: a stage's start, the default learning rate and the default folder."""
    given = {key: value for key, value in values.items() if not settings[key].is_default}
    written = {key: value for key, value in given.items() if settings[key].document.group not in GROUPS}
    given |= _under_hardware_keys(recipe, given, written)
    sources = {key: path for key in given.keys() & settings.keys() if (path := settings[key].document.path)}
    config = validate({**values, **given}, sources)
    if inherited := stage_settings(config, given, after):
        given |= inherited
        config = validate({**values, **given}, sources)
    config = config.with_trained_tables()
    if "optim.lr" not in given:
        config = config.replace({"optim.lr": config.objective.spec.learning_rates[config.method.adapters]})
    if config.run.dir is None:
        config = with_default_folder(config, recipe.name, given)
    return config


def _under_hardware_keys(recipe: Recipe, given: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """The sheet that `hardware.name` or `cluster.hardware` means, for the keys that were not `written` one by one."""
    is_blank = written.get("hardware.memory_gib", "") is None  # like `hardware=auto`, where null means "find out"
    nulls = set() if is_blank else {key for key, value in written.items() if value is None}
    choice = given.get("hardware.name", "auto")
    if choice == "auto" and given.get("cluster.hardware"):
        choice = str(given["cluster.hardware"])
    elif choice == "auto":  # the sheet that is found later fills every null
        return {"hardware.link_gb_s": 0} if "hardware.link_gb_s" in nulls else {}
    elif "hardware.name" not in written or str(choice) not in recipe.search.files("hardware"):
        return {}
    sheet = recipe.choice_settings("hardware", choice)
    return {key: sheet[key] for key in sheet if key == "hardware.name" or (given.get(key) is None and key not in nulls)}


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
