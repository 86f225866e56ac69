"""`data.columns.label` keeps the good replies. Whatever else stands beside them is watched for marks."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from shardwise.config.schema.data import Data
from shardwise.data.formats import names
from shardwise.data.formats.detect import Shape, preference_pair
from shardwise.data.formats.fields import Cells
from shardwise.data.formats.marks import Marks, leaves
from shardwise.data.formats.messages import Conversation
from shardwise.data.formats.verdicts import as_path, as_value, read_tests, says_yes
from shardwise.data.rows import RowError, excerpt

_SIDE = re.compile(r"chosen|rejected|preferred")
_CLASS = re.compile(r"label|categor|class|intent|sentiment|topic", re.IGNORECASE)
_NUMBER = re.compile(r"labels?(_num|_number|_code|_int)?")


@dataclass
class Findings:
    """What reading a row showed. `marks` and `used` are shared by many rows."""

    where: str
    marks: Marks
    used: set[tuple[str, str]]  # the `data.*` keys that had an effect, each with the column that it names, if any
    notes: set[str] = field(default_factory=set)


@lru_cache
def ignored_names(setting: str | None) -> tuple[str, ...]:
    return tuple(as_path(name) for name in setting.split(",")) if setting else ()


def chat_settings(data: Data) -> list[str]:
    """The keys under `data` that are set, and that only a conversation heeds."""
    settings = {"system": data.system, "columns.system": data.columns.system, "train_on": data.train_on == "last_reply"}
    return [key for key, is_set in settings.items() if is_set] + [f"template_args.{n}" for n in data.template_args]


def is_good_row(row: Cells, set_aside: dict[str, Any], shape: Shape, data: Data, found: Findings) -> bool:
    if (beside := _unexplained([row.unread() | set_aside], data, found)) is None:
        return False
    if shape.is_pair:  # its names say which side is the better
        return True
    # Of a preference pair the user has picked one side, and lists of other candidates have verdicts of their own.
    if preference_pair(row.fields):
        beside = [(path, value) for path, value in beside if not _SIDE.search(path)]
    if data.columns.response and _CLASS.search(data.columns.response):  # its number is no verdict on a class's name
        beside = [(path, value) for path, value in beside if not (_NUMBER.fullmatch(path) and str(value).isdigit())]
    beside = [(path, value) for path, value in beside if not (isinstance(value, list) and value[1:] and "." in path)]
    found.marks.observe("column", beside, found.where, bool(shape.text))
    return True


def verdict_of(row: Cells, set_aside: dict[str, Any], data: Data, found: Findings) -> bool:
    """For an objective that learns from the bad rows too. One that says neither is a mistake."""
    fix = "Name the column that marks it as good or bad in data.columns.label, as NAME, NAME=VALUE or NAME>=N."
    passes = _unexplained([fields := row.unread() | set_aside], data, found) is not None
    if tests := read_tests(data.columns.label):
        said = [path for path, value in leaves(fields) if as_value(value) != ""]
        if silent := [test.name for test in tests if not any(_is_inside(path, test.name) for path in said)]:
            raise RowError(
                f"data.columns.label tests {silent[0]}, and this row has none. Fill it in, or remove the row."
            )
        return passes
    if as_value(mark := "" if (cell := row.first(names.VERDICT)) is None else cell) == "":
        raise RowError(
            f"objective=kto needs each reply's verdict, and this row has no label. {fix} objective=sft needs none."
        )
    if (verdict := says_yes(as_value(mark))) is None:
        raise RowError(f"its label is {excerpt(mark)}, which is neither yes nor no. {fix}")
    return verdict


def mask_bad_replies(conversation: Conversation, data: Data, found: Findings) -> None:
    for index, message in enumerate(conversation.messages):
        is_trained = message["role"] == "assistant" and index not in conversation.untrained
        beside = _unexplained(conversation.unread[index], data, found) if index in conversation.unread else []
        if is_trained and beside is None:
            conversation.untrained.add(index)
        elif is_trained and beside is not None:
            found.marks.observe("message key", beside, found.where)


def _unexplained(objects: list[dict[str, Any]], data: Data, found: Findings) -> list[tuple[str, Any]] | None:
    """The values that no setting names; None if `data.columns.label` finds that they mark a bad reply."""
    others, is_good = [], True
    for path, value in (leaf for fields in objects for leaf in leaves(fields)):
        tests = [test for test in read_tests(data.columns.label) if _is_inside(path, test.name)]
        ignored = [name for name in ignored_names(data.columns.ignore) if _is_inside(path, name)]
        found.used.update([("columns.label", test.name) for test in tests], [("columns.ignore", n) for n in ignored])
        is_good &= all(test.passes(value) for test in tests)
        if not tests and not ignored and not (data.message_weights == "ignore" and _is_weight(path)):
            others.append((path, value))
    return others if is_good else None


def _is_inside(path: str, name: str) -> bool:
    return path == names.normalise(name) or f"{path}.".startswith(f"{name}.")


def _is_weight(path: str) -> bool:
    return path.rpartition(".")[2] in names.WEIGHT
