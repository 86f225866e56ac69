"""The model's tokenizer and chat template, as training and inference both use them."""

import copy
import datetime
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from shardwise.data.formats.messages import Conversation, Message
from shardwise.data.rows import RowError
from shardwise.errors import UserError

PLAIN_TEMPLATE = Path(__file__).with_name("plain.jinja")
USE_PLAIN = f"model.chat_template={PLAIN_TEMPLATE}"

# What a template lacks is added to the template itself, so that plain transformers renders the same prompts later.
_DATE = datetime.datetime(2024, 7, 26)
_FIXED_DATE = (
    "{%- macro strftime_now(format) -%}{{- format"
    + "".join(f" | replace('%{code}', '{_DATE.strftime(f'%{code}')}')" for code in [*"aAbBdeFHIjmMpSTyY", "-d", "-m"])
    + " -}}{%- endmacro -%}\n"
)
SYSTEM_INTO_USER = (
    "{%- if messages | length > 1 and messages[0]['role'] == 'system' and messages[1]['role'] == 'user' -%}"
    "{%- set messages = [{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}]"
    " + messages[2:] -%}{%- endif -%}\n"
)
_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)
_RESERVED = (
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)


def prompt_ids(tokenizer: Any, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> list[int]:
    """What the model is fed before its reply: the same ids that come before that reply in training."""
    conversation = Conversation()
    try:
        conversation.extend(messages, set(), weighted=False)
        template = Template(tokenizer, stable_template(tokenizer))
        text = template.render(list(map(template.without_own_markup, conversation.messages)), tools, prompt=True)
    except RowError as error:
        raise UserError(f"Cannot build a prompt: {error}") from None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def stable_template(tokenizer: Any) -> str:
    """The tokenizer's template or the plain one, made to ignore today's date and to keep a system prompt."""
    source = tokenizer.chat_template or PLAIN_TEMPLATE.read_text()
    if isinstance(source, dict):  # transformers picks by whether tools are given
        default = source.get("default") or next(iter(source.values()))
        with_tools = source.get("tool_use")
        source = f"{{%- if tools -%}}{with_tools}{{%- else -%}}{default}{{%- endif -%}}" if with_tools else default
    if "strftime_now" in source and _FIXED_DATE not in source:
        source = _FIXED_DATE + source
    if not _keeps_system(Template(tokenizer, source)) and _keeps_system(Template(tokenizer, SYSTEM_INTO_USER + source)):
        source = SYSTEM_INTO_USER + source
    return source


class Template:
    """Renders as `apply_chat_template` does, without gathering the tokenizer's settings again for each row."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self.source = source
        self._render, self._variables = render_jinja_template, dict(tokenizer.special_tokens_map)

    def with_arguments(self, arguments: dict[str, Any], notes: set[str]) -> "Template":
        """As a row's `chat_template_kwargs` ask."""
        for name in arguments:
            if name in _RESERVED:
                raise RowError(f"chat_template_kwargs cannot set {name}, which training decides. Take it out.")
            if name not in self.source:
                notes.add(f"the chat template has no argument {name!r}, which the row gives it.")
        changed = copy.copy(self)
        changed._variables = self._variables | arguments
        return changed

    def without_own_markup(self, message: Message) -> Message:
        """Tags in a message that the template would write a second time."""
        content = message["content"]
        if message["role"] == "tool" and "tool_response" in self.source and (inner := _RESULT.fullmatch(content)):
            return message | {"content": inner[1].strip("\n")}
        if message["role"] == "assistant" and "</think>" in content and "reasoning_content" not in message:
            thought, _, rest = content.partition("</think>")
            if (thought.lstrip().startswith("<think>") or thought.endswith("\n")) and self._needs_reasoning_apart:
                reasoning = thought.strip().removeprefix("<think>").strip()
                return message | {"content": rest.lstrip()} | ({"reasoning_content": reasoning} if reasoning else {})
        return message

    @cached_property
    def _needs_reasoning_apart(self) -> bool:
        """It has a place for `reasoning_content`, and does not take `<think>` tags for that."""
        ask, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}
        try:
            apart = self.render([ask, reply | {"reasoning_content": "THOUGHT-PROBE"}])
            inline = self.render([ask, reply | {"content": "<think>\nTHOUGHT-PROBE\n</think>\n\nHi"}])
        except RowError:
            return False
        return "THOUGHT-PROBE" in apart and re.findall(r"\S", apart) != re.findall(r"\S", inline)

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            rendered, _ = self._render(
                [messages], tools, chat_template=self.source, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(
                f'the chat template refuses this conversation: "{error}". '
                f"Change the row, or use a template that takes any conversation: {USE_PLAIN}"
            ) from None
        return rendered[0]


def _keeps_system(template: Template) -> bool:
    messages = [{"role": "system", "content": "SYSTEM-PROBE"}, {"role": "user", "content": "Hello"}]
    try:
        return "SYSTEM-PROBE" in template.render(messages, prompt=True)
    except RowError:
        return False
