"""A row's prompt, reply, history, system prompt and tools become one conversation."""

import shlex
from typing import Any

from shardwise.config.schema.data import Columns, Data
from shardwise.data.formats import names
from shardwise.data.formats.detect import Shape
from shardwise.data.formats.fields import Cells
from shardwise.data.formats.messages import Conversation, is_message
from shardwise.data.formats.parts import read_parts
from shardwise.data.formats.screening import Findings
from shardwise.data.formats.tools import are_listed, read_tools
from shardwise.data.formats.values import as_structure, as_text, as_yes_or_no, holds_text, plain
from shardwise.data.rows import RowError, excerpt
from shardwise.errors import suggest


def named_columns(
    row: Cells, columns: Columns, found: Findings, key: str, usual: tuple[str, ...] = ()
) -> tuple[str, ...]:
    """Those that `data.columns.KEY` names; without it, the first of the usual ones."""
    value = getattr(columns, key)
    if value is None:
        present = tuple(name for name in usual if name in row.fields)[:1]
        if not present:
            raise RowError(f"set data.columns.{key} too. The columns are {', '.join(row.written)}.")
        return present
    parts = (value,) if row.has(value) else tuple(part.strip() for part in value.split(","))
    missing = [part for part in parts if not row.has(part) and ("." not in part or row.take(part) is None)]
    if len(missing) == len(parts):
        raise RowError(
            f"data.columns.{key} names {value!r}, but the columns are {', '.join(map(excerpt, row.written[:20]))}."
            f"{suggest(parts[0], row.written)}"
        )
    found.notes.update(f"there is no column {part!r}, which data.columns.{key} names." for part in missing)
    found.used.update((f"columns.{key}", part.strip()) for part in ",".join({*parts} - {*missing}).split(","))
    return parts


def read_conversation(row: Cells, shape: Shape, data: Data, aside: frozenset[str], found: Findings) -> Conversation:
    notes, weighted = found.notes, data.message_weights == "use"
    conversation = Conversation(
        tools=read_tools(row.structure(names.TOOLS)), template_arguments=_template_arguments(row), aside=aside
    )
    if shape.messages:
        conversation.extend(as_structure(row.take(shape.messages), shape.messages), notes, weighted)
    else:
        conversation.extend(row.structure(("history",)) or [], notes, weighted)
        _add_turn(conversation, "user", row, shape.prompt, notes, weighted)
        _add_turn(conversation, "assistant", row, shape.response, notes, weighted)
    _add_system(conversation, row, data, found)
    found.used.add(("conversation", ""))
    first = conversation.messages[0] if conversation.messages else {}
    if conversation.tools and first.get("role") == "system" and are_listed(conversation.tools, first["content"]):
        conversation.tools = None
        notes.add("the system prompt lists the tools, so the chat template does not list them again.")
    return conversation


def _template_arguments(row: Cells) -> dict[str, Any]:
    given = row.structure(("chat_template_kwargs",)) or {}
    if not isinstance(given, dict):
        raise RowError(f'chat_template_kwargs must be like {{"enable_thinking": false}}, not {excerpt(plain(given))}.')
    arguments = {str(key): value for key, value in plain(given).items() if value is not None}
    if (thinking := as_yes_or_no(row.first(("enable_thinking",)))) is not None:
        arguments.setdefault("enable_thinking", thinking)
    return arguments


def _add_turn(
    conversation: Conversation, role: str, row: Cells, columns: tuple[str, ...], notes: set[str], weighted: bool
) -> None:
    values = [row.take(name) for name in columns]
    entries = [values[0]] if isinstance(values[0], dict) else values[0]
    if not (isinstance(entries, list) and entries and is_message(entries[0])):
        conversation.say(role, joined(values, columns, "prompt" if role == "user" else "response"))
        return
    if any(map(holds_text, values[1:])):
        raise RowError(f"{columns[0]} is a conversation, so {columns[1]} cannot be joined to it. Name it alone.")
    before = len(conversation.messages)
    conversation.extend(entries, notes, weighted)
    messages = conversation.messages
    if role == "user":
        conversation.untrained.update(range(before, len(messages)))  # replies inside the prompt are context
        return
    repeated = messages[before + (messages[before]["role"] == "system" != messages[0]["role"]) :]
    if before and messages[:before] == repeated[:before]:  # the reply repeats its prompt
        del messages[:before]
        conversation.shift(-before)


def _add_system(conversation: Conversation, row: Cells, data: Data, found: Findings) -> None:
    chosen = data.columns.system
    own = row.take(chosen) if chosen else row.first(names.SYSTEM)
    if chosen and (own is not None or row.has(chosen)):
        found.used.add(("columns.system", chosen))
    elif chosen:
        found.notes.add(f"there is no column {chosen!r}, which data.columns.system names.")
    if isinstance(own, dict):  # Gemini's is a message
        own = own.get("parts", own.get("content", own))
    own = read_parts(own).text if isinstance(own, list | dict) else "" if own is None else as_text(own, "system")
    messages = conversation.messages
    if not (messages and messages[0]["role"] == "system"):
        if own.strip() or data.system:
            messages.insert(0, {"role": "system", "content": own})
            conversation.shift(1)
    elif own.strip() and own != messages[0]["content"]:
        raise RowError("it has one system prompt in a column and another among its messages. Keep one.")
    if data.system and not messages[0]["content"].strip():
        messages[0]["content"] = data.system
        found.used.add(("system", ""))


def joined(values: list[Any], columns: tuple[str, ...], key: str) -> str:
    texts = []
    for value, name in zip(values, columns, strict=True):
        if isinstance(value, dict | list):
            fix = "Store it as a string"
            if inside := _path_to_text(value):
                named = ",".join(f"{name}.{inside}" if other == name else other for other in columns)
                fix += f", or name a part of it, such as {shlex.quote(f'data.columns.{key}={named}')}"
            raise RowError(f"{name} must be text, not {excerpt(plain(value))}. {fix}.")
        if value is not None or all(other is None for other in values):
            texts.append(as_text(value, name))
    return texts[0] if len(texts) == 1 else "\n\n".join(text for text in texts if text.strip())


def _path_to_text(value: list[Any] | dict[str, Any]) -> str | None:
    """Within an object, only a key that is known to hold the text."""
    keys = (
        [0]
        if isinstance(value, list)
        else [key for key in ("text", "content", "value", *names.RESPONSE) if key in value]
    )
    inner = value[keys[0]] if value and keys else None  # type: ignore[index]
    if not isinstance(inner, list | dict):
        return None if inner is None else str(keys[0])
    return (rest := _path_to_text(inner)) and f"{keys[0]}.{rest}"
