"""Columns and message keys that are not read, but could mark a reply as bad. A file that has one is refused.

One row seldom shows what a column is: 0 may be a verdict or the first of ten classes. So the values of all rows decide.
"""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardwise.data.formats.names import normalise
from shardwise.data.formats.suspects import ABSENT, FEW, Holder, Suspect, meaning_of, suspect
from shardwise.data.formats.values import as_yes_or_no, opened
from shardwise.data.formats.verdicts import Value, as_value, says_yes
from shardwise.data.rows import excerpt

_DEEPEST = 3


def leaves(fields: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its path, such as `meta.score`. A list of objects gives a list of values for each key."""
    for key, value in fields.items():
        path, value = prefix + normalise(str(key)) if prefix else key, opened(value)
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
        if len(self.values) > 100 * FEW:  # keep what the verdict rests on
            numbers = sorted(value for value in self.values if isinstance(value, float))
            kept = {*list(self.values)[: 2 * FEW], *numbers[:1], *numbers[-1:]}
            self.values = {v: place for v, place in self.values.items() if v in kept or says_yes(v) is not None}


@dataclass
class Marks:
    _seen: dict[tuple[Holder, str], _Seen] = field(default_factory=dict)
    _counts: Counter[tuple[Holder, str | None]] = field(default_factory=Counter)  # None counts the holders

    def observe(self, holder: Holder, values: list[tuple[str, Any]], where: str, raw_text: bool = False) -> None:
        """What one row, or one trained reply, has beside what was read."""
        self._counts[holder, None] += 1
        for path, cell in values:
            meaning, listed = meaning_of(path), isinstance(cell, list)
            is_metadata = holder == "column" and "." in path
            if meaning == "bookkeeping" or (meaning == "unknown" and (is_metadata or (listed and not _is_mask(cell)))):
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
                self._seen[holder, path].values[ABSENT] = ""
        self._counts.clear()

    def problem(self, label: str | None) -> str | None:
        """The first column that could mark a reply as bad, with the way on. `label` is `data.columns.label`."""
        suspects = [
            (holder, path, seen, found)
            for (holder, path), seen in sorted(self._seen.items(), key=lambda item: meaning_of(item[0][1]) == "unknown")
            if (found := _choice_of_turns(path, seen) or suspect(holder, path, list(seen.values), seen.raw_text))
        ]
        if not suspects:
            return None
        (holder, path, seen, (value, test)), *others = suspects
        if seen.listed:
            fix = "If it does, remove those rows, or give those replies a `weight` of 0."
        elif test is None:
            fix = "If it does, name the good value in data.columns.label, as NAME=VALUE, or remove the bad rows."
        else:
            setting = shlex.quote(f"data.columns.label={f'{label},' if label else ''}{path}{test}")
            fix = f"If it does, set {setting} to train only on the good ones; any NAME=VALUE or NAME>=N works."
            fix += " With objective=kto, the bad ones are learned from too." if holder == "column" else ""
        shown = f"{value:g}" if isinstance(value, float) else excerpt(value)
        # Not spelled out: pasted unread, it would train the bad replies.
        ignore = "If it says no such thing, list it as data.columns.ignore=NAME,NAME."
        more = f" The same goes for {', '.join(repr(other[1]) for other in others[:10])}." if others else ""
        where = seen.values[value]
        return f"{where}: the {holder} {path!r} is {shown}, which could mark a reply as bad. {fix} {ignore}{more}"

    def notes(self) -> list[str]:
        return [
            f"The message key {path!r} is the same on every reply, and is not read."
            for (holder, path), seen in self._seen.items()
            if holder == "message key" and all(isinstance(v, str) and as_yes_or_no(v) is not None for v in seen.values)
        ]


def _choice_of_turns(path: str, seen: _Seen) -> Suspect | None:
    """As in `train_turns: [3]`."""
    numbers = [value for value in seen.values if isinstance(value, float)]
    return (numbers[0], None) if seen.listed and numbers and "train" in path else None


def _is_mask(cell: list[Any]) -> bool:
    return all(isinstance(item, int) and item in (0, 1) for item in cell)
