"""The form in which a chat template wants a message. Each trait is found by rendering, when a row first needs it."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from shardwise.data.formats import names
from shardwise.data.formats.messages import Message
from shardwise.data.rows import RowError

ASK: Message = {"role": "user", "content": "ASK-PROBE"}
ANSWER: Message = {"role": "assistant", "content": "ANSWER-PROBE"}
THOUGHT = "THOUGHT-PROBE"
IN_TAGS: Message = ANSWER | {"content": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER['content']}"}

_AS_PART = "a part of the content"


def _calling(*values: str) -> Message:
    """A reply with a call for each value."""
    functions = [{"name": f"probe_{n}", "arguments": {"key": value}} for n, value in enumerate(values)]
    calls = [{"id": f"probe000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


CALL = _calling("VALUE-PROBE")
_RESULT: Message = {"role": "tool", "content": "RESULT-PROBE", "tool_call_id": CALL["tool_calls"][0]["id"]}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe_0", "description": "A probe.", "parameters": _PARAMETERS}}


class Dialect:
    """Messages come with `reasoning_content`, text as content, and a call's arguments as an object."""

    def __init__(self, render: Callable[[list[Message], list[Any] | None], str]) -> None:
        self._render = render

    def adapted(self, message: Message) -> Message:
        if "tool_calls" in message:
            if message["content"] and "reasoning_content" in message and self.has_one_place_before_a_call:
                message = message | {"content": "", "reasoning_content": _joined(message)}
            message = self._with_arguments(message)
            if not message["content"] and self._writes_empty_text:
                message = message | {"content": None}
        return _with_reasoning(message, self._reasoning_key) if "reasoning_content" in message else message

    @cached_property
    def has_one_place_before_a_call(self) -> bool:
        """It takes reasoning or text there, but refuses the two together."""
        reply = _with_reasoning(self._call | {"reasoning_content": THOUGHT}, self._reasoning_key)
        return THOUGHT in self._tried(reply) and not self._tried(reply | {"content": ANSWER["content"]})

    @cached_property
    def drops_tools(self) -> bool:
        return bool(rendered := self._tried(ANSWER, tools=[_TOOL])) and "probe_0" not in rendered

    @cached_property
    def drops_calls(self) -> bool:
        return bool(rendered := self._tried(self._call | ANSWER)) and "probe_0" not in rendered

    @cached_property
    def moves_text_after_results(self) -> bool:
        return ANSWER["content"] in self._tried(self._call | ANSWER, _RESULT).partition(_RESULT["content"])[2]

    @cached_property
    def drops_further_calls(self) -> bool:
        rendered = self._tried(self._with_arguments(_calling("FIRST-PROBE", "SECOND-PROBE")))
        return ("FIRST-PROBE" in rendered) != ("SECOND-PROBE" in rendered)

    @cached_property
    def pairs_by_id(self) -> bool:
        """It does not write ids, but finds by them which tool a result is from."""
        reply = self._with_arguments(_calling("a", "b"))
        ids = [call["id"] for call in reply["tool_calls"]]
        first, second = (self._tried(reply, _RESULT | {"tool_call_id": each}) for each in ids)
        return ids[0] not in first and first != second

    @cached_property
    def needs_reasoning_apart(self) -> bool:
        """It has a place for reasoning, and does not take `<think>` tags for that."""
        if not self._reasoning_key:
            return False
        apart = self._tried(_with_reasoning(ANSWER | {"reasoning_content": THOUGHT}, self._reasoning_key))
        return _unspaced(apart) != _unspaced(self._tried(IN_TAGS))

    @cached_property
    def _reasoning_key(self) -> str | None:
        for key in (*names.REASONING, _AS_PART):
            for reply in (ANSWER, self._call):
                rendered = self._tried(_with_reasoning(reply | {"reasoning_content": THOUGHT}, key))
                if THOUGHT in rendered and not re.search(rf"""["']{THOUGHT}["']""", rendered):  # not a printed list
                    return key
        return None

    @cached_property
    def _wants_json_text(self) -> bool:
        return not self._tried(CALL) and '{"key": "VALUE-PROBE"}' in self._tried(_with_json_text(CALL))

    @cached_property
    def _writes_empty_text(self) -> bool:
        """Given "" beside a call, it writes the markup of a text with nothing in it."""
        without = self._tried(self._call | {"content": None})
        return "VALUE-PROBE" in without and len(_unspaced(without)) < len(_unspaced(self._tried(self._call)))

    @property
    def _call(self) -> Message:
        return self._with_arguments(CALL)

    def _with_arguments(self, message: Message) -> Message:
        return _with_json_text(message) if self._wants_json_text else message

    def _tried(self, *messages: Message, tools: list[Any] | None = None) -> str:
        try:
            return self._render([ASK, *messages], tools)
        except RowError:
            return ""


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _joined(message: Message) -> str:
    return f"{message['reasoning_content'].rstrip()}\n\n{message['content']}"


def _with_reasoning(message: Message, key: str | None) -> Message:
    if key in (None, "reasoning_content"):
        return message
    rest = dict(message)
    reasoning = rest.pop("reasoning_content")
    if key != _AS_PART:
        return rest | {str(key): reasoning}
    text = [{"type": "text", "text": rest["content"]}] if rest["content"] else []
    return rest | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


def _with_json_text(message: Message) -> Message:
    def written(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    return message | {"tool_calls": [call | {"function": written(call["function"])} for call in message["tool_calls"]]}
