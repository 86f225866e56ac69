"""Columns and message keys that are not read, but could mark a reply as bad. A file that has one is refused.

One row seldom shows what a column is: 0 may be a verdict or the first of ten classes. So the values of all rows decide.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from shardwise.data.shapes.names import IDENTIFIER, normalise
from shardwise.data.shapes.values import as_yes_or_no
from shardwise.data.shapes.verdicts import DIRECTIONS, VERDICTS, Value, as_value, says_yes

Holder = Literal["column", "message key"]
Meaning = Literal["bookkeeping", "bad", "good", "score", "label", "unknown"]


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{'|'.join(words.split())})\d*(?:_|$)")


# The first that matches decides.
_MEANINGS: dict[Meaning, re.Pattern[str]] = {
    "bookkeeping": re.compile(
        r"^(n|num|number)_|(^|_)(count|length|len|tokens|turns?|round|step|version|seed|time|timestamp|created|date|"
        r"level|difficulty|temperature|top_[pk]|penalty|answers?|response|option|choice|model|name|reason|explanation|"
        r"language|source|category|topic|refusal)$"
    ),
    "bad": _any_word(
        r"bad not wrong incorrect invalid undesirable unhelpful unsafe harmful toxic\w* nsfw spam hallucinat\w+ "
        r"errors? fail\w* reject\w* flagged dislike\w* downvote\w* down negative low skip\w* ignored? exclude\w* "
        r"drop\w* discard\w* delete\w* remove\w* masked test eval holdout held rank"
    ),
    "good": _any_word(
        r"good ok correct\w* valid desirable helpful\w* safe accept\w* approve\w* verified pass passed passes "
        r"success\w* solved resolved chosen preferred liked? upvote\w* thumbs? positive keep include\w* kto "
        r"train\w* learn"
    ),
    "score": _any_word(r"scores? ratings? rewards? stars quality verdict judge?ment advantage weights?"),
    "label": _any_word(r"labels? feedback votes? grade preference outcome"),
}
# Yes-or-no keys that describe the task or the request.
_DESCRIPTIVE = _any_word(
    r"classification impossible answerable synthetic translated english multi multiturn code math tools? images? "
    r"reasoning thinking redacted stream store eot ipython prefix end_turn"
)
_ABSENT = "(none)"
_FEW = 8  # a column with more different values holds text or a measure
_DEEPEST = 3


@lru_cache(maxsize=4096)
def _meaning(path: str) -> Meaning:
    """The innermost name that says anything."""
    for name in reversed(path.split(".")):
        if IDENTIFIER.fullmatch(name):
            return "bookkeeping"
        for meaning, pattern in _MEANINGS.items():
            if pattern.search(name):
                return meaning
        if _DESCRIPTIVE.search(name):
            return "bookkeeping"
    return "bookkeeping" if "." in path else "unknown"


def leaves(fields: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its path, such as `meta.score`. A list of objects gives a list of values for each key."""
    for key, value in fields.items():
        path = prefix + normalise(str(key)) if prefix else key
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            names = dict.fromkeys(name for item in value for name in item)
            value = {name: [item[name] for item in value if item.get(name) is not None] for name in names}
        if not isinstance(value, dict):
            if value is not None:
                yield path, value
        elif path.count(".") < _DEEPEST:
            yield from leaves(value, f"{path}.")


@dataclass
class _Seen:
    values: dict[Value, str] = field(default_factory=dict)  # each with the place of its first row
    listed: bool = False  # several values in one cell
    raw_text: bool = False

    def add(self, value: Value, where: str) -> None:
        self.values.setdefault(value, where)
        if len(self.values) > 100 * _FEW:  # keep what the verdict rests on
            numbers = sorted(value for value in self.values if isinstance(value, float))
            kept = {*list(self.values)[: 2 * _FEW], *numbers[:1], *numbers[-1:]}
            self.values = {v: place for v, place in self.values.items() if v in kept or says_yes(v) is not None}


@dataclass
class Marks:
    _seen: dict[tuple[Holder, str], _Seen] = field(default_factory=dict)
    _counts: Counter[tuple[Holder, str | None]] = field(default_factory=Counter)  # None counts the holders

    def observe(self, holder: Holder, values: list[tuple[str, Any]], where: str, raw_text: bool = False) -> None:
        """What one row, or one trained reply, has beside what was read."""
        self._counts[holder, None] += 1
        for path, cell in values:
            meaning, listed = _meaning(path), isinstance(cell, list)
            if meaning == "bookkeeping" or (listed and meaning == "unknown" and not _is_mask(cell)):
                continue
            self._counts[holder, path] += 1
            seen = self._seen.get((holder, path)) or self._seen.setdefault((holder, path), _Seen(raw_text=raw_text))
            seen.listed |= listed
            for item in cell if listed else [cell]:
                if not isinstance(item, list | dict):
                    seen.add(as_value(item), where)

    def merge(self, other: "Marks") -> None:
        self._counts += other._counts
        for key, theirs in other._seen.items():
            seen = self._seen.setdefault(key, _Seen(raw_text=theirs.raw_text))
            seen.listed |= theirs.listed
            for value, where in theirs.values.items():
                seen.add(value, where)

    def end_source(self) -> None:
        """A key that only some rows of a source have marks them. Another source may well have other columns."""
        for (holder, path), count in self._counts.items():
            if path is not None and count < self._counts[holder, None]:
                self._seen[holder, path].values[_ABSENT] = ""
        self._counts.clear()

    def problem(self, label: str | None) -> str | None:
        """The first column that could mark a reply as bad, with the way on. `label` is `data.columns.label`."""
        for (holder, path), seen in sorted(self._seen.items(), key=lambda item: _meaning(item[0][1]) == "unknown"):
            if not (found := _suspect(holder, path, seen)):
                continue
            value, test = found
            if seen.listed:
                fix = "If it does, remove those rows, or give those replies a `weight` of 0."
            elif test is None:
                fix = "If it does, name the good value in data.columns.label, as NAME=VALUE, or remove the bad rows."
            else:
                setting = shlex.quote(f"data.columns.label={f'{label},' if label else ''}{path}{test}")
                fix = f"If it does, set {setting} to train only on the good ones; any NAME=VALUE or NAME>=N works."
            shown = f"{value:g}" if isinstance(value, float) else value or "empty"
            return (
                f"{seen.values[value]}: the {holder} {path!r} is {shown}, which could mark a reply as bad. {fix} "
                "If it says no such thing, list it in data.columns.ignore."
            )
        return None

    def notes(self) -> list[str]:
        return [
            f"The message key {path!r} is the same on every reply, and is not read."
            for (holder, path), seen in self._seen.items()
            if holder == "message key" and all(isinstance(v, str) and as_yes_or_no(v) is not None for v in seen.values)
        ]


def _is_mask(cell: list[Any]) -> bool:
    return all(isinstance(item, int) and item in (0, 1) for item in cell)


def _suspect(holder: Holder, path: str, seen: _Seen) -> tuple[Value, str | None] | None:
    """A value that could mean bad, and what follows the name in a test that keeps the good replies, if one is known."""
    meaning, sparse = _meaning(path), _ABSENT in seen.values
    values = [value for value in seen.values if value != _ABSENT]
    numbers = [value for value in values if isinstance(value, float)]
    words = [value for value in values if isinstance(value, str) and value]
    if not words and (not numbers or (seen.raw_text and meaning not in ("good", "bad"))):
        return None  # a document's class or score judges no reply
    if meaning != "unknown" or len(values) <= _FEW:
        verdicts = VERDICTS if meaning == "unknown" else VERDICTS | DIRECTIONS
        if (bad := next((word for word in words if verdicts.get(word) is False), None)) and meaning != "bad":
            good = [word for word in words if verdicts.get(word)]
            understood = all(says_yes(value) is not None for value in values)
            return bad, "" if understood and (good or sparse) else f"={good[0]}" if len(good) == 1 else None
    if all(says_yes(value) is not None for value in values) and not path.endswith("rank"):
        return _suspect_yes_or_no(holder, meaning, values, sparse)
    if meaning == "unknown":
        return None
    if numbers and not words:
        low, high = min(numbers), max(numbers)
        if meaning == "label" and all(number.is_integer() for number in numbers) and "label" in path:
            return None  # classes
        if low == high:
            return (low, None) if low < 0 else None
        middle = f"{(low + high) / 2:g}"
        return (high, f"<={middle}") if meaning == "bad" else (low, f">={middle}")
    if meaning == "bad":
        return next(((word, None) for word in words if as_yes_or_no(word) or VERDICTS.get(word) is False), None)
    if no := next((word for word in words if as_yes_or_no(word) is False and len(word) > 1), None):
        return no, "=true" if any(map(says_yes, values)) else None
    return (words[-1], None) if meaning != "label" and 1 < len(values) <= _FEW and "..." not in words else None


def _suspect_yes_or_no(
    holder: Holder, meaning: Meaning, values: list[Value], sparse: bool
) -> tuple[Value, str | None] | None:
    yes, no = ([value for value in values if says_yes(value) is answer] for answer in (True, False))
    if meaning == "bad":
        if any(VERDICTS.get(str(value)) is not None for value in values):  # as in error_check: pass
            return (no[0], "") if no else None
        return (yes[0], "=false" if no or sparse else None) if yes else None
    if meaning == "unknown":
        if any(value in DIRECTIONS for value in values):
            return None
        if not no:
            return (yes[0], "=false") if sparse and as_yes_or_no(yes[0]) and isinstance(yes[0], str) else None
        if not yes and not sparse and holder == "column":
            return None  # the same on every row, so it tells none apart
    return (no[0], "" if yes or sparse else None) if no else None
