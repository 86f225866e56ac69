"""The values that a sweep tries for one key, in Hydra's sweep grammar."""

import math
import random
import re
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from typing import Any, cast

import yaml

from shardwise.config.brackets import split_at_commas
from shardwise.config.groups import SearchPath
from shardwise.config.text import MOST_DEPTH, as_text, shortened
from shardwise.errors import UserError, first_line

MOST_TRIALS = 10_000

_FUNCTION = re.compile(r"(range|choice|interval|tag|glob|sort|shuffle|int|float|str|bool)\(.*", re.DOTALL)
_LARGEST, _SMALLEST = 1e100, 1e-100  # of the numbers in a range or an interval, so that their quotients are finite


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool

    def draw(self, generator: random.Random) -> str:
        whole = isinstance(self.low, int) and isinstance(self.high, int)
        low, high, share = self.low, self.high + whole, generator.random()
        value = low * (high / low) ** share if self.log else low + share * (high - low)
        if whole:
            return str(min(math.floor(value), self.high))
        digits = 3 + max(0, math.ceil(math.log10(max(abs(value), high - low) / (high - low))))  # more in a narrow one
        return repr(min(max(float(f"{value:.{digits}g}"), self.low), self.high))


@dataclass(frozen=True)
class Range:
    """In decimals: Hydra's own floats make range(0.1,0.4,0.1) end with 0.30000000000000004 and 0.4."""

    start: Decimal
    step: Decimal
    count: int

    def at(self, index: int) -> str:
        return str(self.start + index * self.step)

    def draw(self, generator: random.Random) -> str:
        return self.at(int(generator.random() * self.count))


# Choices stay as the user would type each. A range is among them, unless it is too long for a grid.
Axis = list[str] | Interval | Range


def is_sweep(text: str) -> bool:
    """Whether `sweep` would take it for several values."""
    choices = split_at_commas(text)
    return bool(_FUNCTION.fullmatch(text)) or (len(choices) > 1 and all(choices))


def parse_axis(key: str, value: Any, search: SearchPath = SearchPath()) -> Axis:  # noqa: B008 (it is frozen)
    """From the command line's text, or from a recipe's text or list."""
    if isinstance(value, list):
        axis: Axis = [_as_typed(item) for item in value]
    elif _FUNCTION.fullmatch(text := "null" if value is None else str(value)):
        axis = _from_hydra(key, text, search)
    else:
        axis = split_at_commas(text)
    if not axis or (isinstance(axis, list) and len(axis) > 1 and "" in axis):
        raise UserError(f"{key}={value} has an empty choice. Write the values like {key}=a,b.")
    return list(dict.fromkeys(axis)) if isinstance(axis, list) else axis


def _from_hydra(key: str, text: str, search: SearchPath) -> Axis:
    from hydra.core.override_parser import types
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    if max(accumulate((sign in "([{") - (sign in ")]}") for sign in text)) > MOST_DEPTH:
        raise UserError(f"{key}={shortened(text)} is nested more than {MOST_DEPTH} levels deep. Write it like a,b.")
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}").value()
    except (HydraException, ValueError) as error:
        raise UserError(
            f"{key}={text} is not a sweep ({first_line(error)}). "
            "Write a,b or range(1,5) or tag(log,interval(1e-5,1e-3))."
        ) from None
    if isinstance(parsed, types.IntervalSweep):
        _check_numbers(key, text, parsed.start, parsed.end)
        interval = Interval(cast(float, parsed.start), cast(float, parsed.end), "log" in parsed.tags)
        if interval.low >= interval.high or (interval.log and interval.low <= 0):
            raise UserError(f"{key}={text}: an interval goes from low to high, and a log interval is above 0.")
        return interval
    if isinstance(parsed, types.Glob):
        if not search.is_group(key):
            raise UserError(f"{key}={text}: glob() chooses within a group ({', '.join(search.groups())}).")
        return parsed.filter(list(search.files(key)))
    if isinstance(parsed, types.RangeSweep):
        if not parsed.step:
            raise UserError(f"{key}={text}: a range's step cannot be 0.")
        _check_numbers(key, text, parsed.start, parsed.stop, parsed.step)
        start, stop, step = (Decimal(str(number)) for number in (parsed.start, parsed.stop, parsed.step))
        values = Range(start, step, math.ceil((stop - start) / step))
        return values if values.count > MOST_TRIALS else [values.at(index) for index in range(values.count)]
    return [_as_typed(value) for value in (parsed.list if isinstance(parsed, types.ChoiceSweep) else [parsed])]


def _check_numbers(key: str, text: str, *numbers: Any) -> None:
    if not all(number == 0 or _SMALLEST <= abs(number) <= _LARGEST for number in numbers):
        raise UserError(f"{key}={shortened(text)}: use finite numbers, 0 or of a size from {_SMALLEST} to {_LARGEST}.")


def _as_typed(value: Any) -> str:
    value = _unquoted(value)
    if isinstance(value, list | dict):
        return yaml.safe_dump(value, default_flow_style=True, allow_unicode=True, width=math.inf).strip()
    return "null" if value is None else as_text(value)


def _unquoted(value: Any) -> Any:
    """With plain text for Hydra's quoted strings."""
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    return getattr(value, "text", value)
