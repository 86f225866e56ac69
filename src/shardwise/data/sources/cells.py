"""Cells that hold a list or an object as text: JSON, or Python's and NumPy's notation as pandas writes it."""

import ast
import re
from contextlib import suppress
from typing import Any

from shardwise.config.schema.data import Columns
from shardwise.data.formats import names
from shardwise.data.formats.names import normalise
from shardwise.data.rows import MAX_PYTHON_VALUES, TOO_DEEP, Notes, Row, RowError, excerpt
from shardwise.data.sources.json_rows import DECODER
from shardwise.errors import UserError

_NEVER_TEXT = frozenset(
    (*names.CONVERSATION, *names.TOOLS, *names.LABEL_MASKS, "history", "instances", "chat_template_kwargs")
) | {"input_ids", "labels", "attention_mask", "position_ids", "seq_lengths"}
_OPENING = re.compile(r"\s*[\[{]")
_MAY_BE_MESSAGES = re.compile(r"""\s*+\[?\s*+\{.*?["'](?:role|from)["']\s*:""", re.DOTALL | re.IGNORECASE)
_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[\w.+-]+|\S""", re.DOTALL)
_CONSTANTS = {"nan": None, "NaN": None, "null": None, "true": True, "false": False}


class CellReader:
    """Text stays text unless its column, or the whole of a message list, shows that it is not."""

    def __init__(self, columns: Columns, notes: Notes) -> None:
        self._notes = notes
        parts: dict[str, list[str]] = {
            key: value.split(",") if value else [] for key, value in columns.model_dump().items()
        }
        whole = {key: [normalise(part) for part in each] for key, each in parts.items()}
        self._indexed = {
            normalise(part.split(".")[0]): part.strip() for each in parts.values() for part in each if "." in part
        }
        self._structures = (_NEVER_TEXT - names.chosen_names(columns)) | set(whole["messages"])
        self._is_chat = not (columns.text or columns.messages)
        self._prompts = set(whole["prompt"] or names.PROMPT)
        self._replies = {*whole["chosen"], *whole["rejected"], *(whole["response"] or (*names.RESPONSE, *names.SIDES))}

    def of_table(self, row: Row) -> Row:
        return self._read(row, is_table=True)

    def of_record(self, row: Row) -> Row:
        """JSON and Arrow can hold a list, so their strings are more likely meant as strings."""
        return self._read(row, is_table=False)

    def _read(self, row: Row, is_table: bool) -> Row:
        fields = row.fields
        try:
            if self._indexed:
                self._open_indexed(fields)
            bracketed = [key for key, cell in fields.items() if isinstance(cell, str) and _OPENING.match(cell)]
            for key in bracketed:
                if is_table and normalise(key) in self._structures:
                    fields[key] = fields[key] if (value := parse(fields[key])) is None else value
            if bracketed and self._is_chat:
                self._open_turns(row, is_table)
        except RowError as error:
            raise UserError(f"{row.where}: {error}") from None
        return row

    def _open_indexed(self, fields: dict[str, Any]) -> None:
        for key, cell in fields.items():
            path = self._indexed.get(normalise(key))
            if path and isinstance(cell, str) and cell.strip() and normalise(path) not in map(normalise, fields):
                if (value := parse(cell)) is None and path.endswith(".0") and not _OPENING.match(cell):
                    value = [cell]  # one answer, where other rows list several
                if value is None:
                    raise RowError(
                        f"{path} is a part of {key}, but that holds {excerpt(cell)}, which is no list or object. "
                        f"Mend this row, or if the column is plain text, name it as {key} in data.columns."
                    )
                fields[key] = value

    def _open_turns(self, row: Row, is_table: bool) -> None:
        fields = row.fields
        prompts = [key for key, cell in fields.items() if normalise(key) in self._prompts and cell]
        asked = next(iter(prompts), None)
        prompt = _messages(fields[prompts[0]]) if len(prompts) == 1 else None  # beside an instruction it is quoted
        if not (prompt or is_table):
            return
        opened = {}
        for key in fields:
            if normalise(key) not in self._replies:
                continue
            if not (reply := _messages(fields[key])):
                if is_table and str(fields[key]).startswith("['"):
                    note = f"{key} is a list, and is taught as written. In data.columns, {key}.0 is its first item."
                    self._notes.add(note, row.where)
                continue
            turns = reply if isinstance(reply, list) else []
            repeats_prompt = not asked or any(fields[asked] in turn.values() for turn in turns)
            if prompt or (turns and repeats_prompt):
                opened[key] = reply
            elif turns and _role(turns[0]) == "assistant":
                opened[key] = reply
                self._notes.add(f"{key} holds a list of messages, and was read as that, not as text.", row.where)
        last = prompt[-1] if isinstance(prompt, list) else prompt
        if asked and last and (opened or (is_table and _role(last) in ("user", "tool"))):
            opened[asked] = prompt
        fields |= opened


def parse(text: str) -> Any:
    """The list or object that `text` spells, or None."""
    text = text.strip()
    if not text.startswith(("[", "{", "(", "array(")):
        return None
    try:
        with suppress(ValueError):
            return DECODER.decode(text)
        source, is_numpy = _with_commas(text)
        value = _evaluate(ast.parse(source, mode="eval").body, is_numpy)
    except (RecursionError, MemoryError):
        raise RowError(TOO_DEEP) from None
    except (SyntaxError, ValueError, TypeError):
        return None
    return value if isinstance(value, list | dict) else None


def _with_commas(text: str) -> tuple[str, bool]:
    """NumPy prints none between values, and Python would join two such strings into one."""
    tokens: list[str] = []
    is_numpy, after_value, values = False, False, 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("'", '"'):
            raise ValueError("a string is not closed")
        is_prefixed = after_value and tokens[-1] in ("u", "b", "r")
        is_value = token not in ",:=([{)]}"
        if after_value and (is_value or token in "[{") and not is_prefixed:
            tokens.append(",")
            is_numpy = True
        tokens.append(token)
        is_numpy |= token == "array"
        after_value = is_value or token in ")]}"
        if (values := values + (is_value or token in "([{")) > MAX_PYTHON_VALUES:
            raise RowError(f"a cell has more than the limit of {MAX_PYTHON_VALUES:,} values. Write it as JSON.")
    return "".join(tokens), is_numpy


def _evaluate(node: ast.expr | None, is_numpy: bool) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate(item, is_numpy) for item in items]
        case ast.Dict(keys, values):
            pairs = ((_evaluate(k, is_numpy), _evaluate(v, is_numpy)) for k, v in zip(keys, values, strict=True))
            # Arrays come from Arrow, which gives every object the keys of all the others, as nulls.
            return {str(key): value for key, value in pairs if value is not None or not is_numpy}
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [value]):
            return _evaluate(value, is_numpy)
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Constant(value) if value is ...:
            raise RowError("NumPy left out the middle of a long list (...). Save the data as JSONL or Parquet.")
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("not a literal")


def _messages(cell: Any) -> Any:
    """The message, or the list of them, that is all that a cell holds."""
    if not isinstance(cell, str) or not _MAY_BE_MESSAGES.match(cell):
        return None
    try:
        value = parse(cell)
    except RowError:
        return None
    turns = value if isinstance(value, list) else [value]
    keys = {"content", "value", "text", "parts", "tool_calls"}
    return value if all(_role(turn) and keys & set(map(normalise, turn)) for turn in turns) else None


def _role(message: Any) -> str | None:
    fields = {normalise(key): value for key, value in message.items()} if isinstance(message, dict) else {}
    return names.ROLES.get(normalise(str(fields.get("role") or fields.get("from"))))
