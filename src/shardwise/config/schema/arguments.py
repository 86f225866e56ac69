"""Arguments for a chat template, and changes to a model's config. No schema types them, so each is what it spells."""

import json
import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from shardwise.config.brackets import parse_brackets
from shardwise.config.text import flatten

# What transformers itself gives a template, or takes as an option of `apply_chat_template`.
RESERVED_ARGUMENTS = (
    *("messages", "conversations", "tools", "chat_template", "raise_exception", "strftime_now"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)
_SPECIAL_TOKEN = re.compile(r"(bos|eos|unk|sep|pad|cls|mask)_token")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# A template would take the text "no" for true.
_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def is_reserved(name: str) -> bool:
    return name in RESERVED_ARGUMENTS or bool(_SPECIAL_TOKEN.fullmatch(name))


def _arguments(value: Any) -> dict[str, Any]:
    given = {} if value is None else parse_brackets(value)
    if not isinstance(given, dict):
        raise ValueError("name each argument, as in data.template_args.enable_thinking=false")
    for name in map(str, given):
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot be the name of an argument. Use letters, digits and _")
        if is_reserved(name):
            raise ValueError(f"{name} is reserved, as the data and the tokenizer decide it. Take it out")
    return as_spelled(given)


def _config_changes(value: Any) -> dict[str, Any]:
    given = {} if value is None else parse_brackets(value)
    if not isinstance(given, dict):
        raise ValueError("name each key, as in model.config.rope_theta=1000000")
    if unset := [key for key, each in flatten(given).items() if each is None]:
        raise ValueError(f"{unset[0]} is null, which would change nothing. Give it a value, or leave it out")
    return as_spelled(given)


def as_spelled(value: Any) -> Any:
    """A run's config.yaml is read as text again, and must give the same values."""
    value = parse_brackets(value)
    if isinstance(value, dict):
        entries = {str(key): as_spelled(item) for key, item in value.items()}
        return {key: entries[key] for key in sorted(entries) if entries[key] not in (None, {})}
    if isinstance(value, list):
        return [as_spelled(item) for item in value]
    if not isinstance(value, str):
        return value
    if _NUMBER.fullmatch(value) and math.isfinite(number := json.loads(value)):
        return number
    return _BOOLEANS.get(value.lower(), value)


TemplateArguments = Annotated[dict[str, Any], BeforeValidator(_arguments)]
ConfigChanges = Annotated[dict[str, Any], BeforeValidator(_config_changes)]
