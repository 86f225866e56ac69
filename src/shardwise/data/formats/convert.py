"""A row's columns become what is tokenised."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from shardwise.config.schema.data import Columns, Data
from shardwise.data.formats import media, names
from shardwise.data.formats.conversation import joined, named_columns, read_conversation
from shardwise.data.formats.detect import RAW_TEXT, Shape, detect, preference_pair
from shardwise.data.formats.fields import Cells
from shardwise.data.formats.messages import Conversation, read_weight
from shardwise.data.formats.numbers import numeric_columns, row_weight
from shardwise.data.formats.pairs import Pair, read_pair, side_columns
from shardwise.data.formats.screening import (
    Findings,
    chat_settings,
    ignored_names,
    is_good_row,
    mask_bad_replies,
    verdict_of,
)
from shardwise.data.formats.tokens import TOKEN_COLUMNS, read_tokens
from shardwise.data.formats.values import by_name, holds_text
from shardwise.data.formats.verdicts import as_value, read_tests
from shardwise.data.rows import RowError, TextBlock
from shardwise.data.store import IS_GOOD, NO_LABEL, WEIGHT, TokenSequence
from shardwise.errors import UserError
from shardwise.spec.tables import RowKind


class LeftOut(NamedTuple):
    reason: str


Content = Conversation | TextBlock | TokenSequence | Pair | LeftOut


class Converted(NamedTuple):
    shape: str  # its name
    content: Content
    numbers: dict[str, float]


def check_columns(columns: Columns) -> None:
    if columns.text and (columns.prompt or columns.response or columns.messages or columns.system):
        raise UserError(
            "data.columns.text trains on raw text, which has no prompt, response, messages or system. Keep one kind."
        )
    if columns.messages and (columns.prompt or columns.response):
        raise UserError("data.columns.messages is the whole conversation. Unset data.columns.prompt and .response.")
    if bool(columns.chosen) != bool(columns.rejected) or (columns.chosen and columns.chosen == columns.rejected):
        raise UserError(
            "data.columns.chosen and data.columns.rejected name the two sides of a pair. Give each its own."
        )
    if columns.chosen and (columns.response or columns.text):
        raise UserError("data.columns.chosen and .rejected are the replies. Unset data.columns.response and .text.")
    tested, ignored = {test.name for test in read_tests(columns.label)}, set(ignored_names(columns.ignore))
    if twice := (tested & ignored) | ((tested | ignored) & names.chosen_names(columns)):
        raise UserError(f"Two keys of data.columns name {min(twice)!r}, to different ends. Keep one.")


def convert(
    written: dict[str, Any], data: Data, kind: RowKind, vocabulary: int, found: Findings
) -> Iterator[Converted]:
    """The row's examples, usually one. `kind` is what the objective wants."""
    if instances := _instances(written, data):
        for instance in instances:
            yield from convert(instance, data, kind, vocabulary, found)
        return
    paths = [*(test.name for test in read_tests(data.columns.label)), *ignored_names(data.columns.ignore)]
    aside = frozenset(map(names.normalise, paths))
    row = Cells(
        {key: value for key, value in written.items() if names.normalise(key) not in aside} if aside else written
    )
    set_aside = {name: value for name, value in by_name(written).items() if name in aside} if aside else {}
    media.check_row(row.fields | set_aside, names.chosen_names(data.columns), aside)
    numbers = {WEIGHT: row_weight(row, data.columns, found)} if data.columns.weight else {}
    contents: list[Any]
    if sides := side_columns(row, data.columns, kind, found):
        shape, pair = read_pair(row, sides, data, vocabulary, aside, found)
        contents = [pair]
    else:
        shape, contents = _single(row, data, vocabulary, aside, found)
    if not isinstance(contents[0].chosen if sides else contents[0], Conversation):
        found.notes.update(f"data.{key} has no effect on {shape.name}." for key in chat_settings(data))
    if kind == "any":
        numbers |= numeric_columns(written, row)
    weights = {key: row.take(key) for key in names.ROW_WEIGHT if key in row.fields and key not in row.read}
    if kind == "verdicts" and not sides:
        numbers[IS_GOOD] = verdict_of(row, set_aside, data, found)
    _note_lost_columns(row, [shape.messages or "", *(sides or ())], kind, found)
    if numbers.get(WEIGHT) == 0 or (data.message_weights == "use" and read_weight(weights) == 0):
        contents = [LeftOut("every reply has weight 0")]
    elif IS_GOOD not in numbers and not is_good_row(row, set_aside, shape, data, found):
        contents = [LeftOut("data.columns.label marks it as bad")]
    elif isinstance(contents[0], Conversation):
        mask_bad_replies(contents[0], data, found)
    for content in contents:
        yield Converted(shape.name, content, numbers)


def _single(row: Cells, data: Data, vocabulary: int, aside: frozenset[str], found: Findings) -> tuple[Shape, list[Any]]:
    shape = _chosen_shape(row, data.columns, found) or detect(row.fields, row.written)
    if shape.text:
        parts = [row.take(name) for name in shape.text]
        return shape, [parts[0] if isinstance(parts[0], TextBlock) else TextBlock(joined(parts, shape.text, "text"))]
    if shape.messages or shape.response:
        return shape, [read_conversation(row, shape, data, aside, found)]
    return shape, _ready_tokens(row, data, vocabulary)


def _note_lost_columns(row: Cells, learned: list[str], kind: RowKind, found: Findings) -> None:
    """A copy of a `learned` one is not lost."""
    pair = preference_pair(row.fields) if kind == "replies" else None
    for name, value in row.fields.items():
        is_lost = name not in row.read and holds_text(value) and not names.IDENTIFIER.fullmatch(name)
        is_score = len(learned) > 1 and isinstance(as_value(value), float)  # beside a pair
        if is_lost and not is_score and value not in map(row.fields.get, learned):
            fix = "data.columns names what is; `a,b` joins two columns."
            fix = "objective=dpo learns from both sides of a pair." if pair and name == pair[1] else fix
            found.notes.add(f"the column {name!r} is not trained on. {fix}")


def _instances(written: dict[str, Any], data: Data) -> list[dict[str, Any]]:
    """Self-Instruct lists an instruction's inputs and outputs under it."""
    keys = {names.normalise(key): key for key, value in written.items() if value is not None}
    if "instruction" not in keys or "instances" not in keys or data.columns.response:
        return []
    shared = dict(written)
    instances = shared.pop(keys["instances"])
    if isinstance(instances, list) and all(
        isinstance(each, dict) and "instances" not in by_name(each) for each in instances
    ):
        return [shared | instance for instance in instances]
    return []


def _ready_tokens(row: Cells, data: Data, vocabulary: int) -> list[TokenSequence]:
    examples = read_tokens(row.fields, vocabulary)
    row.read.update(TOKEN_COLUMNS)
    if data.train_on == "all" and any((labels[1:] == NO_LABEL).any() for _, labels in examples):
        raise RowError(
            "data.train_on asks for every token, but this row's labels leave some out. "
            "Set data.train_on=replies to follow the row."
        )
    return examples


def _chosen_shape(row: Cells, columns: Columns, found: Findings) -> Shape | None:
    named = partial(named_columns, row, columns, found)
    if columns.text:
        return Shape(RAW_TEXT, text=named("text"))
    if columns.messages:
        if len(conversations := named("messages")) > 1:
            prompt, response = (f"data.columns.{key}" for key in ("prompt", "response"))
            raise RowError(f"data.columns.messages names one column. Name two as {prompt} and {response} instead.")
        return Shape("messages", messages=conversations[0])
    if columns.prompt or columns.response:
        prompts, responses = named("prompt", names.PROMPT), named("response", names.RESPONSE)
        return Shape(f"{','.join(prompts)}/{','.join(responses)}", prompt=prompts, response=responses)
    return None
