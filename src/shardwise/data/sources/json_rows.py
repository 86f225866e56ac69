"""JSON in any layout: one object a line, an array, or pretty-printed objects one after another.

The standard library decodes each row. ijson cannot: it respells numbers, refuses pandas' NaN, and knows no lines.
"""

import json
import re
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Any

from shardwise.data.formats.messages import is_message, is_only_a_message
from shardwise.data.formats.values import holds_text
from shardwise.data.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, RowError, WrittenNumber, excerpt
from shardwise.data.sources.text_files import TextFile
from shardwise.errors import UserError

_BLOCK = 1 << 22
_GAP = re.compile(r"[\s,\ufeff\x1a\x1e]+|```\w*")  # a chat model puts its answer in a code fence
_CONVERSATION = re.compile(r'\[\s*\{\s*"(role|from)"', re.IGNORECASE)
_FIRST_OBJECT = re.compile(r"\[\s*(?=\{)")
_WRAPPERS = ("data", "rows", "examples", "records", "items", "train")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise RowError(f"the key {key!r} has two values. Keep one.")
    return fields


# pandas writes a missing value as NaN.
DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_float=WrittenNumber,
    parse_constant={"Infinity": inf, "-Infinity": -inf}.get,
    strict=False,
)


def read_json(path: Path, file: TextFile) -> Iterator[Row]:
    """`text` reaches a whole row's limit past `start`, so one call of the decoder reads the row or refuses it."""
    text, start, line, in_array, ended = "", 0, 1, False, False
    read_before = read = 0.0
    on_line = 0  # rows so far; `json.dump` puts all of an array on one line

    def place(is_wrapped: bool = False) -> str:
        return f"{path}, line {line}" + (f", row {on_line + 1}" if on_line or is_wrapped else "")

    try:
        while start < len(text) or not ended:
            if not ended and len(text) - start <= MAX_ROW_CHARACTERS:
                more = file.stream.read(_BLOCK)
                read_before += (read - read_before) * start / max(1, len(text))
                text, start, ended, read = text[start:] + more, 0, not more, file.progress()
                continue
            if gap := _GAP.match(text, start):
                end = gap.end()
            elif text[start] == "]" if in_array else text[start] == "[" and not _is_conversation(text, start):
                in_array, end = not in_array, start + 1
            else:
                value, end = _decode(text, start, line)
                progress, wrapped = read_before + (read - read_before) * end / len(text), _unwrap(value)
                for record in (records := wrapped or [value]):
                    yield Row(place(bool(wrapped)), _fields(record), (end - start) // len(records), progress)
                    on_line += 1
            if breaks := text.count("\n", start, end):
                line, on_line = line + breaks, 0
            start = end
        if in_array:
            raise RowError("the array is never closed, so the file seems cut short. Copy or export it again.")
    except RowError as error:
        raise UserError(f"{place()}: {error}") from None


def _is_conversation(text: str, start: int) -> bool:
    """A list of messages is one row, whatever the order of their keys. Any other list holds rows."""
    if _CONVERSATION.match(text, start):
        return True
    first = _FIRST_OBJECT.match(text, start)
    try:
        return first is not None and is_only_a_message(DECODER.raw_decode(text, first.end())[0])
    except (ValueError, RecursionError, RowError):
        return False  # reading it as a row says what is wrong


def _decode(text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        value, end = DECODER.raw_decode(text, start)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos + len("-Infinity")
        if reached - start > MAX_ROW_CHARACTERS:
            raise RowError(TOO_LARGE) from None
        below = text.count("\n", start, error.pos)
        noticed = f", noticed on line {line + below}" if below else ""
        near = text[max(start, error.pos - 30) : error.pos + 20]
        raise RowError(
            f"not valid JSON ({error.msg.removesuffix(' at')}{noticed}) near {near!r}. Mend or remove this row."
        ) from None
    except ValueError:
        raise RowError("a number has thousands of digits. Put it in quotes.") from None
    if end - start > MAX_ROW_CHARACTERS:
        raise RowError(TOO_LARGE)
    return value, end


def _unwrap(value: Any) -> list[Any] | None:
    """The rows of `{"data": [...]}`, or of a table saved column by column as pandas does."""
    if not isinstance(value, dict) or not value:
        return None
    first = next(iter(value.values()))
    numbered = isinstance(first, dict) and first and all(map(str.isdigit, first))
    if numbered and all(isinstance(column, dict) and column.keys() == first.keys() for column in value.values()):
        return [{name: column[index] for name, column in value.items()} for index in first]
    for name in _WRAPPERS:
        rows = value.get(name)
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and not is_message(rows[0]):
            # Text beside the rows may belong to each of them, so it is trained on or reported like any column.
            beside = {key: other for key, other in value.items() if key != name and holds_text(other)}
            is_own_row = any(isinstance(other, list) or key in rows[0] for key, other in beside.items())
            return None if is_own_row else [beside | _fields(row) for row in rows]
    return None


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    raise RowError(f'a row must be an object, such as {{"text": "..."}}, not {excerpt(value)}.')
