"""A row with a better and a worse reply. Its prompt is given, or is what the two sides begin with."""

import re
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from shardwise.config.schema.data import Columns, Data
from shardwise.data.formats import names
from shardwise.data.formats.conversation import joined, named_columns, read_conversation
from shardwise.data.formats.detect import Shape, begins_with_a_prompt, conversation_column, preference_pair
from shardwise.data.formats.fields import Cells
from shardwise.data.formats.messages import Conversation, Message, is_conversation, is_message
from shardwise.data.formats.screening import Findings
from shardwise.data.formats.tokens import integers, read_tokens
from shardwise.data.formats.values import by_name, holds_text, opened
from shardwise.data.rows import RowError, TextBlock, excerpt
from shardwise.data.store import NO_LABEL, TokenSequence
from shardwise.spec.tables import RowKind

Side = Conversation | TextBlock | TokenSequence

TEXT_PAIRS, TOKEN_PAIRS = "pairs of raw text", "pairs of ready tokens"
_SPEAKER = re.compile(r"(?:\A\s*|(?:\r?\n){2})(Human|Assistant):")  # in Anthropic's transcripts


class Pair(NamedTuple):
    chosen: Side
    rejected: Side


def side_columns(row: Cells, columns: Columns, kind: RowKind, found: Findings) -> tuple[str, str] | None:
    """None where the row is to be read as a single reply."""
    if kind == "replies" or columns.response or columns.text:
        return None
    if columns.chosen:
        (chosen, *more), (rejected, *others) = (named_columns(row, columns, found, key) for key in Pair._fields)
        if more or others:
            raise RowError("data.columns.chosen and data.columns.rejected name one column each. Keep one.")
        return chosen, rejected
    # A null side is an empty one.
    present = dict.fromkeys(map(names.normalise, row.written), "") if row.fields.keys() & names.SIDES else {}
    sides = preference_pair(present | row.fields, (*names.PREFERENCE, *names.OTHER_PAIRS))
    if not sides and kind == "pairs":
        other = "objective=kto" if row.fields.keys() & names.VERDICT else "objective=sft"
        raise RowError(
            f"the objective learns from pairs, and the columns {', '.join(map(excerpt, row.written[:20]))} hold no "
            f"chosen and rejected reply. Name those in data.columns.chosen and .rejected. "
            f"For single replies, set {other}."
        )
    return sides


def read_pair(
    row: Cells, sides: tuple[str, str], data: Data, vocabulary: int, aside: frozenset[str], found: Findings
) -> tuple[Shape, Pair]:
    cells = ["" if (cell := row.take(side)) is None else cell for side in sides]
    if "prompt_ids" in row.fields:
        return Shape(TOKEN_PAIRS, is_pair=True), _ready_tokens(
            row.take("prompt_ids"), dict(zip(sides, cells, strict=True)), vocabulary
        )
    _lift_request(row)
    asked, layout = _prompt_columns(row, data.columns, found), "pairs"
    prompt, *more = [Cells(row.fields).take(name) for name in asked] or [""]
    if is_conversation(prompt):  # a table holds ShareGPT's single messages as text
        cells = [opened(cell) if is_message(opened(cell)) else cell for cell in cells]
    elif turns := None if more else _transcripts(prompt, cells):
        row.read.update(map(names.normalise, asked))
        cells, asked, layout = turns, (), "Human/Assistant pairs"
    elif any(map(begins_with_a_prompt, cells)):
        row.read.update(map(names.normalise, asked[:1] if prompt in _texts(cells[0]) else ()))
        asked = ()
    elif not asked:
        found.notes.add(
            "it has no prompt, so the sides are raw text, with no chat template. data.columns.prompt names one."
        )
        texts = (joined([cell], (side,), key) for cell, side, key in zip(cells, sides, Pair._fields, strict=True))
        return Shape(TEXT_PAIRS, is_pair=True), Pair(*map(TextBlock, texts))

    def side(name: str, cell: Any) -> Conversation:
        shape = Shape(layout, prompt=asked, response=(name,)) if asked else Shape(layout, messages=name)
        own = Cells(row.fields | {names.normalise(name): ("" if asked else []) if cell in ("", []) else cell})
        conversation = read_conversation(own, shape, data, aside, found)
        row.read |= own.read
        return conversation

    chosen, rejected = map(side, sides, cells)
    _leave_out_common_turns(chosen, rejected)
    return Shape(layout, is_pair=True), Pair(chosen, rejected)


def _ready_tokens(prompt_ids: Any, replies: dict[str, Any], vocabulary: int) -> Pair:
    prompt = integers(prompt_ids, "prompt_ids").tolist()
    sides = (integers(cell or [], name).tolist() for name, cell in replies.items())
    rows = ({"input_ids": prompt + reply, "labels": [NO_LABEL] * len(prompt) + reply} for reply in sides)
    return Pair(*(read_tokens(row, vocabulary)[0] for row in rows))


def _texts(conversation: Any) -> list[Any]:
    turns = conversation if isinstance(conversation, list) else []
    return [value for turn in turns if isinstance(turn, dict) for value in turn.values()]


def _lift_request(row: Cells) -> None:
    """OpenAI has the messages and the tools inside `input`."""
    if isinstance(request := opened(row.fields.get("input")), dict) and "messages" in request:
        row.read.add("input")
        row.fields |= by_name(request)


def _prompt_columns(row: Cells, columns: Columns, found: Findings) -> tuple[str, ...]:
    if columns.prompt or columns.messages:
        return named_columns(row, columns, found, "prompt" if columns.prompt else "messages")
    conversation = conversation_column(row.fields)
    if conversation and not any(row.fields[conversation] == row.fields[name] for name in row.read & {*row.fields}):
        return (conversation,)  # and not UltraFeedback's copy of the better side
    prompts = [name for name in names.PROMPT if name in row.fields]
    context = [name for name in names.CONTEXT if name in row.fields and [name] != prompts[:1]]
    if any(holds_text(row.fields[name]) for name in prompts[1:] if name not in context):
        raise RowError(f"several columns could be the prompt ({', '.join(prompts)}). Name it in data.columns.prompt.")
    return (prompts[0], *context) if prompts else ()


def _transcripts(prompt: Any, cells: list[Any]) -> list[Any] | None:
    """Both sides as messages, if they are Anthropic's: whole, or after a prompt that ends with `Assistant:`."""
    if not all(isinstance(text, str) for text in (prompt, *cells)):
        return None
    if prompt.rstrip().endswith("Assistant:") and not _SPEAKER.match(cells[0]):
        cells = [prompt + cell for cell in cells]
    if not any(cells) or not all((start := _SPEAKER.match(cell)) and start[1] == "Human" for cell in cells if cell):
        return None
    return list(map(_turns, cells))


def _turns(transcript: str) -> list[Message]:
    """One speaker's paragraphs are one message, though the file may name the speaker again."""
    messages: list[Message] = []
    parts = _SPEAKER.split(transcript)[1:]
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        role = names.ROLES[speaker.lower()]
        before = [messages.pop()["content"]] if messages and messages[-1]["role"] == role else []
        messages.append({"role": role, "content": "\n\n".join([*before, text.strip()])})
    return messages


def _leave_out_common_turns(chosen: Conversation, rejected: Conversation) -> None:
    """They are the prompt."""
    common = range(len(list(takewhile(bool, map(eq, chosen.messages, rejected.messages)))))
    chosen.untrained.update(common)
    rejected.untrained.update(common)
