"""A recipe and overrides with several values become a config for each trial."""

import hashlib
import itertools
import json
import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.config.axes import MOST_TRIALS, Axis, Interval, Range, parse_axis
from shardwise.config.compose import compose_settings, warn_of_surprises
from shardwise.config.documents import Setting
from shardwise.config.groups import GROUPS
from shardwise.config.interpolation import interpolate
from shardwise.config.overrides import DELETE, parse_value, split_overrides
from shardwise.config.recipes import SWEEP, Recipe, as_recipe
from shardwise.config.rules import NEEDS_HELD_OUT_DATA
from shardwise.config.schema import LEARNED_SECTIONS, Config, default_settings
from shardwise.errors import UserError, suggest

# Under `sweep`, with the least that each may be. Every other name there is a key to vary.
OPTIONS = {"trials": 1, "seed": 0, "parallel": 1, "halving": 2}
_DRAWS_PER_TRIAL = 100


@dataclass(frozen=True)
class Trial:
    overrides: dict[str, str]
    config: Config  # its values are valid, but may not work together

    @property
    def name(self) -> str:
        return Path(str(self.config.run.dir)).name


@dataclass(frozen=True)
class Sweep:
    dir: Path
    trials: list[Trial]
    parallel: int | None = None  # the most trials at once
    halving: int | None = None  # at each rung, the best 1 in this many go on


def compose_sweep(recipe: Recipe | str | None = None, overrides: Sequence[str] = ()) -> Sweep:
    read = as_recipe(recipe)
    fixed, axes, options = _split(read, overrides)
    if not axes or "run.dir" in axes:
        raise UserError("There is nothing to sweep. Give a key other than run.dir several values: optim.lr=1e-5,3e-5.")
    numbers = {name: _option(name, value) for name, value in options.items() if value is not None}

    chosen = _sample(axes, numbers["trials"], numbers.get("seed", 0)) if "trials" in numbers else _grid(axes)
    typed = [fixed | {key: parse_value(each[key]) for key in each} for each in chosen]
    configs = [compose_settings(read, each) for each in typed]
    warn_of_surprises(read, overrides, typed[0])
    written = {key: setting for key, setting in read.written(typed[0]).items() if key not in axes}
    folder = Path(str(configs[0].run.dir))
    if written.get("run.dir", Setting(None)).value is None:
        # The values are left out, so that a sweep with more of them keeps the trials that it has run.
        around = read.settings(typed[0])[0] | {key: Setting(key) for key in axes if key not in GROUPS}
        learned = {key: _value(key, written[key], around) for key in written if key.split(".")[0] in LEARNED_SECTIONS}
        folder = folder.with_name(f"{read.name}-sweep-{_hash([learned, sorted(axes)], 8)}")
    elif any(config.run.dir != configs[0].run.dir for config in configs):
        raise UserError(
            "run.dir is the whole sweep's folder, so it cannot refer to a key that varies. Trials go inside."
        )
    trials = [
        Trial(each, config.replace({"run.dir": str(folder / _trial_name(each))}))
        for each, config in zip(chosen, configs, strict=True)
    ]
    if "halving" in numbers and not all(config.data.holds_out for config in configs):
        raise UserError(f"sweep.halving {NEEDS_HELD_OUT_DATA}")
    if "halving" in numbers and len({config.eval.selected for config in configs}) > 1:
        raise UserError("sweep.halving compares the trials by eval.select, so that cannot vary. Give it one value.")
    return Sweep(folder, trials, numbers.get("parallel"), numbers.get("halving"))


def _split(recipe: Recipe, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, Axis], dict[str, Any]]:
    """What all trials share, the values of what varies, and the sweep's own options."""
    fixed: dict[str, Any] = {}
    varied: dict[str, Axis] = {}
    options = {}
    for key, value in split_overrides(overrides).items():
        is_single = key == "run.dir" or key.startswith((DELETE, SWEEP))
        axis = [value] if is_single else parse_axis(key, value, recipe.search)
        if key.startswith(SWEEP):
            options[key.removeprefix(SWEEP)] = parse_value(value)
        elif isinstance(axis, list) and len(axis) == 1:
            fixed[key] = parse_value(axis[0])
        else:
            varied[key] = axis
    first = {key: parse_value(axis[0]) for key, axis in varied.items() if isinstance(axis, list)}
    axes: dict[str, Axis] = {}
    for key, setting in recipe.sweep(fixed | first).items():  # which files it has may depend on what varies
        if key in OPTIONS:
            options.setdefault(key, setting.value)
        elif key not in fixed:
            axis = parse_axis(key, setting.value, recipe.search)
            axes[key] = [setting.document.locate(key, choice) for choice in axis] if isinstance(axis, list) else axis
    return fixed, axes | varied, options


def _value(key: str, setting: Setting, around: Mapping[str, Setting]) -> Any:
    """A choice was resolved and located when it was made."""
    return setting.value if key in GROUPS else interpolate([key], {**around, key: setting}, default_settings())[key]


def _option(name: str, value: object) -> int:
    if name not in OPTIONS:
        known = [f"sweep.{option}" for option in OPTIONS]
        raise UserError(
            f"sweep.{name} is not a known key.{suggest(f'sweep.{name}', known)} "
            f"Use {', '.join(known)}; to vary a key, write key=a,b."
        )
    if not re.fullmatch(r"\d{1,100}", str(value)) or (number := int(str(value))) < OPTIONS[name]:
        raise UserError(f"sweep.{name}={value}: expected a whole number, at least {OPTIONS[name]}.")
    return number


def _grid(axes: Mapping[str, Axis]) -> list[dict[str, str]]:
    if continuous := [key for key, axis in axes.items() if isinstance(axis, Interval)]:
        raise UserError(f"{continuous[0]} is an interval, which needs a random search. Add sweep.trials=20.")
    lists = {key: axis for key, axis in axes.items() if isinstance(axis, list)}
    ranges = [axis.count for axis in axes.values() if isinstance(axis, Range)]
    _check_count(math.prod([*map(len, lists.values()), *ranges]))
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _sample(axes: Mapping[str, Axis], count: int, seed: int) -> list[dict[str, str]]:
    """Different trials; fewer when no more exist. A larger count begins with the same ones."""
    _check_count(count)
    generators = {key: random.Random(f"{seed} {key}") for key in axes}  # so that the keys' order does not matter
    found: dict[tuple[str, ...], None] = {}
    for _ in range(count * _DRAWS_PER_TRIAL):
        found[tuple(_draw(axis, generators[key]) for key, axis in axes.items())] = None
        if len(found) == count:
            break
    return [dict(zip(axes, values, strict=True)) for values in found]


def _draw(axis: Axis, generator: random.Random) -> str:
    # Python promises the same stream for random() alone.
    return axis[int(generator.random() * len(axis))] if isinstance(axis, list) else axis.draw(generator)


def _check_count(count: int) -> None:
    if count > MOST_TRIALS:
        raise UserError(f"That is more than {MOST_TRIALS:,} trials. Use fewer values, or sample some: sweep.trials=50.")


def _trial_name(overrides: Mapping[str, str]) -> str:
    words = (
        f"{key.rpartition('.')[2]}-{value.rstrip('/').rpartition('/')[2]}" for key, value in sorted(overrides.items())
    )
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', '_'.join(words))[:60]}-{_hash(overrides, 6)}"


def _hash(value: object, length: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]
