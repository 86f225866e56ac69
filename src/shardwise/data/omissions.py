"""What a chat template leaves out of a conversation is refused, or at least said."""

import json
import re
from typing import Any

from shardwise.data.dialect import Dialect
from shardwise.data.formats.messages import Message
from shardwise.data.rows import RowError, excerpt
from shardwise.data.template import USE_PLAIN
from shardwise.data.thoughts import Thoughts, split_reasoning


def check_prompt(messages: list[Message], tools: list[Any] | None, prompt: str, notes: set[str]) -> None:
    for tool in tools or []:
        function = tool.get("function")
        if isinstance(function, dict) and not _survives(str(function.get("name", "")), prompt):
            raise _left_out("the list of tools")
    for message in messages:
        if message["role"] == "assistant":
            check_reply(message, prompt, notes)
        elif not _survives(message["content"], prompt):
            raise _left_out(f"the {message['role']} message {excerpt(message['content'])}")


def check_calls(messages: list[Message], tools: list[Any] | None, dialect: Dialect, notes: set[str]) -> None:
    """A rendering cannot show these, as a tool's name may also be a word of the conversation."""
    if tools and dialect.drops_tools:
        raise _left_out("the list of tools")
    for message in (message for message in messages if "tool_calls" in message):
        if dialect.drops_calls:
            raise _left_out("tool calls")
        if len(message["tool_calls"]) > 1 and dialect.drops_further_calls:
            raise RowError(
                "the chat template leaves out all but one of a reply's tool calls. Give each call a reply of its own, "
                f"followed by its result, or use a template that keeps everything: {USE_PLAIN}"
            )
        if message["content"] and "reasoning_content" in message and dialect.has_one_place_before_a_call:
            notes.add("the chat template has one place for reasoning and text before a tool call, so they are joined.")
        if dialect.moves_text_after_results and split_reasoning(message)[1].strip():
            notes.add(
                "the chat template puts the text beside a tool call after its result, and ends the turn there. "
                "To avoid that, take the text out or make it reasoning."
            )


def check_reply(message: Message, rendered: str, notes: set[str], thoughts: Thoughts | None = None) -> None:
    """`thoughts` is given for a reply that is trained."""
    reasoning, content = split_reasoning(message)
    for call in message.get("tool_calls", ()):
        if call["function"]["name"] not in rendered:
            raise _left_out("tool calls")
    if not _survives(content, rendered):
        if "tool_calls" not in message:
            raise _left_out(f"the reply {excerpt(content)}")
        notes.add(f"the chat template leaves out the text beside a tool call. To keep it: {USE_PLAIN}")
    if reasoning and not _survives(reasoning, rendered):
        if thoughts and thoughts.switch:
            fix = f"data.template_args.{thoughts.switch}=true, unless the row turns it off"
            notes.add(f"the chat template leaves out a reply's reasoning, as thinking is off. To keep it: {fix}.")
        else:
            notes.add(f"the chat template leaves out a reply's reasoning. To keep it: {USE_PLAIN}")


def _left_out(what: str) -> RowError:
    return RowError(f"the chat template leaves out {what}. Use a template that keeps everything: {USE_PLAIN}")


def _survives(text: str, rendered: str) -> bool:
    """Templates trim text, quote it as JSON and take switches such as /think out of it."""
    if text.strip() in rendered or json.dumps(text.strip(), ensure_ascii=False)[1:-1] in rendered:
        return True
    return all(word in rendered for word in re.findall(r"\w+", re.sub(r"</?\w+>|/(no_?)?think", " ", text)))
