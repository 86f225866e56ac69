"""The model's tokenizer and chat template, as training and inference both use them."""

import datetime
from pathlib import Path
from typing import Any

from shardwise.data.rows import RowError
from shardwise.data.shapes.messages import Conversation, Message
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


def prompt_ids(tokenizer: Any, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> list[int]:
    """What the model is fed before its reply: the same ids that come before that reply in training."""
    conversation = Conversation()
    try:
        conversation.extend(messages, set(), weighted=False)
        text = Template(tokenizer, stable_template(tokenizer)).render(conversation.messages, tools, prompt=True)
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
        self._render, self._special_tokens = render_jinja_template, dict(tokenizer.special_tokens_map)

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            rendered, _ = self._render(
                [messages], tools, chat_template=self.source, add_generation_prompt=prompt, **self._special_tokens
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
