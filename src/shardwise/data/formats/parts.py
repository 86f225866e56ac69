"""Content given as a list of parts, which templates would print as Python does, or drop."""

import json
from dataclasses import dataclass, field
from typing import Any

from shardwise.data.formats import media
from shardwise.data.formats.tools import Call, call_id, read_calls
from shardwise.data.formats.values import as_text, by_name, plain
from shardwise.data.rows import RowError, excerpt

_VALUE_KEYS = ("text", "value", "content", "thinking")
_TEXT = ("text", "input_text", "output_text")
_REASONING = ("reasoning", "thinking", "reasoning_content")
_CALL = ("tool_call", "tool_use", "function_call")
_RESULT = ("tool_result", "tool_response", "function_response")
_READ_KEYS = frozenset(("type", "thought", "name", "input", "arguments", "function", *_VALUE_KEYS, *_CALL, *_RESULT))


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # as tool messages
    beside: list[dict[str, Any]] = field(default_factory=list)  # each part's other keys


def read_parts(content: list[Any] | dict[str, Any]) -> Parts:
    """OpenAI and Anthropic give a part a `type`; Gemini and Bedrock name its only key after what it holds."""
    parts = Parts()
    for part in content if isinstance(content, list) else [content]:
        fields = by_name(part) if isinstance(part, dict) else {"text": part}
        value = next((fields[key] for key in _VALUE_KEYS if key in fields), None)
        kind = fields.get("type") or ("text" if value is not None else next(iter(fields), "text"))
        if kind in _REASONING or (kind in _TEXT and fields.get("thought") is True):
            inner = fields.get("reasoning_content")
            if isinstance(inner, dict) and isinstance(inner := by_name(inner).get("reasoning_text"), dict):
                value = inner.get("text")
            parts.reasoning += as_text(value, "a part's text")
        elif kind in _TEXT:
            parts.text += as_text(value, "a part's text")
        elif kind in _CALL:
            parts.calls += read_calls(fields.get(kind) or value or part)
        elif kind in _RESULT:
            parts.results.append(_result(fields.get(kind, part)))
        else:
            raise RowError(f"it has a part of type {excerpt(kind)}, and {media.ONLY_TEXT}. Remove the part.")
        media.check_keys(fields)
        parts.beside.append({key: item for key, item in fields.items() if key not in _READ_KEYS})
    return parts


def holds_results(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and any(kind in _RESULT for kind in (first.get("type"), *by_name(first)))


def result_text(content: Any) -> str:
    """A tool may return any JSON."""
    if not isinstance(content, list | dict):
        return as_text(content, "its content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return read_parts(content).text
    media.check_parts(content if isinstance(content, list) else [])
    return json.dumps(plain(content), ensure_ascii=False)


def _result(part: Any) -> dict[str, Any]:
    fields = by_name(part) if isinstance(part, dict) else {"content": part}
    content = next((fields[key] for key in ("response", *_VALUE_KEYS) if key in fields), "")
    if "content" in fields and isinstance(content, list) and all(isinstance(block, dict) for block in content):
        text = "".join(result_text(block["json"]) if "json" in block else read_parts(block).text for block in content)
    else:
        text = result_text(content)
    name = {"name": as_text(fields["name"], "name")} if "name" in fields else {}
    return {"role": "tool", "content": text} | name | call_id(fields, "tool_call_id")
