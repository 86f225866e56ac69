"""What a value says about a reply, and the tests of `data.columns.label`."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from shardwise.data.formats.names import normalise
from shardwise.data.formats.values import as_yes_or_no
from shardwise.data.rows import RowError, excerpt
from shardwise.errors import UserError

Value = str | float

# These judge a reply under any name.
VERDICTS = {
    **dict.fromkeys(("good", "ok", "correct", "right", "desirable", "helpful", "safe", "valid", "chosen"), True),
    **dict.fromkeys(("accept", "accepted", "approved", "pass", "passed", "success", "keep", "like", "liked"), True),
    **dict.fromkeys(("very_good", "great", "excellent", "perfect"), True),
    **dict.fromkeys(("thumbs_up", "thumb_up", "thumbsup", "upvote", "👍", "✓", "✔", "✅"), True),
    **dict.fromkeys(("bad", "poor", "incorrect", "wrong", "undesirable", "unhelpful", "unsafe", "invalid"), False),
    **dict.fromkeys(("reject", "rejected", "fail", "failed", "failure", "discard", "dislike", "disliked"), False),
    **dict.fromkeys(("thumbs_down", "thumb_down", "thumbsdown", "downvote", "👎", "✗", "✘", "❌"), False),
}
# These do so only under a name that speaks of quality.
DIRECTIONS = dict.fromkeys(("up", "high", "positive", "pos", "+"), True) | dict.fromkeys(
    ("down", "low", "negative", "neg", "none"), False
)

LONG_TEXT = "..."  # stands for any value that is too long to be a verdict
_LONGEST = 32
_TEST = re.compile(r"\s*([^<>=]+?)\s*(?:(>=|<=|==?|>|<)\s*([^<>=]+?))?\s*")


def as_value(cell: Any) -> Value:
    """The same whether the file is JSON or a table: a number, or lower-case text."""
    text = str(cell).strip().lower() if not isinstance(cell, str) or len(cell) <= _LONGEST else LONG_TEXT
    try:
        number = float(text)
    except ValueError:
        return re.sub(r"[ -]", "_", text)
    return number if math.isfinite(number) else ""


def says_yes(value: Value) -> bool | None:
    """An empty cell is a box that was not ticked."""
    if value in ("", -1):
        return False
    return (
        as_yes_or_no(value)
        if isinstance(value, float)
        else VERDICTS.get(value, DIRECTIONS.get(value, as_yes_or_no(value)))
    )


class Test(NamedTuple):
    """`NAME`, `NAME=VALUE`, or a comparison with a number."""

    written: str
    name: str
    operator: str | None
    value: Value

    def passes(self, cell: Any) -> bool:
        if isinstance(cell, list):
            return all(map(self.passes, cell))
        value = as_value(cell)
        if self.operator is None:
            if (verdict := says_yes(value)) is None:
                raise self._misfit(
                    cell, "is neither yes nor no. Add the least good score, as in NAME>=4, or NAME=VALUE"
                )
            return verdict
        if self.operator.startswith("="):
            wanted = as_yes_or_no(self.value) if isinstance(self.value, str) else None
            return (
                value == self.value
                or (wanted is not None and says_yes(value) == wanted)
                or (self.value in (0, 1) and as_yes_or_no(value) == self.value)
            )
        if value == "":
            return False
        if isinstance(value, str):
            raise self._misfit(cell, "is no number. Mend the row, or name the good value, as in NAME=VALUE")
        difference = (value - float(self.value)) * (1 if ">" in self.operator else -1)
        return difference > 0 or (difference == 0 and "=" in self.operator)

    def _misfit(self, cell: Any, problem: str) -> RowError:
        return RowError(
            f"data.columns.label tests {self.name}, but {excerpt(cell)} {problem.replace('NAME', self.name)}."
        )


@lru_cache
def read_tests(setting: str | None) -> tuple[Test, ...]:
    tests = []
    for written in setting.split(",") if setting else ():
        match = _TEST.fullmatch(written)
        value = as_value(match[3] or "") if match else ""
        if not match or (match[2] and match[2][0] in "<>" and isinstance(value, str)):
            raise UserError(
                f"data.columns.label cannot test {written!r}. Write NAME, NAME=VALUE, NAME>=NUMBER or NAME<=NUMBER."
            )
        tests.append(Test(written, as_path(match[1]), match[2], value))
    return tuple(tests)


def as_path(name: str) -> str:
    return ".".join(map(normalise, name.split(".")))
