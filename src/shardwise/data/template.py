"""The model's tokenizer and chat template, as training and inference both use them."""

import datetime
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from shardwise.config.schema.arguments import RESERVED_ARGUMENTS
from shardwise.data.arguments import with_defaults
from shardwise.data.dialect import ASK, IN_TAGS, Dialect
from shardwise.data.formats.messages import Conversation, Message, with_short_call_ids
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


def prompt_ids(tokenizer: Any, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> list[int]:
    """What the model is fed before its reply: the same ids that come before that reply in training."""
    conversation = Conversation()
    try:
        conversation.extend(messages, set(), weighted=False)
        template = Template(tokenizer, stable_template(tokenizer))
        text = template.render(template.tidied(conversation).messages, tools, prompt=True)
    except RowError as error:
        raise UserError(f"Cannot build a prompt: {error}") from None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def stable_template(tokenizer: Any, arguments: Mapping[str, Any] | None = None) -> str:
    """The tokenizer's template or the plain one, made to ignore today's date and to keep a system prompt.

    `arguments` are those of `data.template_args`.
    """
    source = tokenizer.chat_template or PLAIN_TEMPLATE.read_text()
    if isinstance(source, dict):  # transformers picks by whether tools are given
        default = source.get("default") or next(iter(source.values()))
        with_tools = source.get("tool_use")
        source = f"{{%- if tools -%}}{with_tools}{{%- else -%}}{default}{{%- endif -%}}" if with_tools else default
    if "strftime_now" in source and _FIXED_DATE not in source:
        source = _FIXED_DATE + source
    if not _keeps_system(Template(tokenizer, source)) and _keeps_system(Template(tokenizer, SYSTEM_INTO_USER + source)):
        source = SYSTEM_INTO_USER + source
    changed = with_defaults(source, arguments or {})
    if arguments and Template(tokenizer, source).tried([ASK], prompt=True):
        try:
            Template(tokenizer, changed).render([ASK], prompt=True)
        except RowError as error:
            given = ", ".join(f"data.template_args.{name}" for name in arguments)
            raise UserError(f'The chat template refuses {given}: "{error.__cause__}". Give another value.') from None
    return changed


class Template:
    """Renders as `apply_chat_template` does, without gathering the tokenizer's settings again for each row."""

    def __init__(self, tokenizer: Any, source: str, variables: dict[str, Any] | None = None) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self.source, self._tokenizer = source, tokenizer
        self._render, self._variables = render_jinja_template, variables or dict(tokenizer.special_tokens_map)
        self.dialect = Dialect(self._as_given)

    def with_arguments(self, arguments: dict[str, Any]) -> "Template":
        """As a row's `chat_template_kwargs` ask."""
        if name := next((name for name in arguments if name in RESERVED_ARGUMENTS), None):
            raise RowError(f"chat_template_kwargs cannot set {name}, which training decides. Take it out.")
        return Template(self._tokenizer, self.source, self._variables | arguments)

    def tidied(self, conversation: Conversation) -> Conversation:
        """Without tags that the template would write a second time, and with the ids that it needs."""
        unpaired = any(message["role"] == "tool" and "tool_call_id" not in message for message in conversation.messages)
        if unpaired and self.dialect.pairs_by_id:
            conversation = with_short_call_ids(conversation)
        return replace(conversation, messages=list(map(self._without_own_markup, conversation.messages)))

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        return self._as_given(list(map(self.dialect.adapted, messages)), tools, prompt)

    def tried(self, messages: list[Message], prompt: bool = False) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, prompt=prompt)
        except RowError:
            return ""

    def _without_own_markup(self, message: Message) -> Message:
        content = message["content"]
        if message["role"] == "tool" and "tool_response" in self.source and (inner := _RESULT.fullmatch(content)):
            return message | {"content": inner[1].strip("\n")}
        if message["role"] == "assistant" and "</think>" in content and "reasoning_content" not in message:
            thought, _, rest = content.partition("</think>")
            if (thought.lstrip().startswith("<think>") or thought.endswith("\n")) and self._takes_no_tags:
                reasoning = thought.strip().removeprefix("<think>").strip()
                return message | {"content": rest.lstrip()} | ({"reasoning_content": reasoning} if reasoning else {})
        return message

    @cached_property
    def _takes_no_tags(self) -> bool:
        """Reasoning has another place, or the tags would follow a thought that the template has ended."""
        return self.dialect.needs_reasoning_apart or self.tried([ASK, IN_TAGS]).count("</think>") > 1

    def _as_given(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            rendered, _ = self._render(
                [messages], tools, chat_template=self.source, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(
                f'the chat template refuses this conversation: "{error}". '
                f"Change the row, or use a template that takes any conversation: {USE_PLAIN}"
            ) from error
        return rendered[0]


def _keeps_system(template: Template) -> bool:
    return "SYSTEM-PROBE" in template.tried([{"role": "system", "content": "SYSTEM-PROBE"}, ASK], prompt=True)
