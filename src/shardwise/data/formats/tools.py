"""Tools and calls to them, in any common dialect, become OpenAI's form, which chat templates read."""

import json
import re
from typing import Any

from shardwise.data.formats.values import as_structure, as_text, by_name, holds_text, plain
from shardwise.data.rows import RowError, excerpt

Tool = dict[str, Any]
Call = dict[str, Any]

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_IDS = ("id", "tool_use_id", "call_id")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_MAY_BE_NULL = ("default", "const", "enum", "example", "examples")


def read_tools(value: Any) -> list[Tool] | None:
    if isinstance(value, dict) and "name" not in value:  # Bedrock's toolConfig holds the list; Gemini's holds none
        value = value.get("tools", [] if "function_calling_config" in by_name(value) else value)
    tools = []
    for entry in value if isinstance(value, list) else [value] if value else []:
        tool = plain(as_structure(entry, "a tool"))
        if not isinstance(tool, dict):
            raise RowError(f"tools must be a list of JSON schemas, not {excerpt(value)}.")
        fields = by_name(tool)
        declared = fields.get("function_declarations", [fields.get("tool_spec", tool)])
        if not isinstance(declared, list) or not all(isinstance(each, dict) for each in declared):
            raise RowError(f"tools must be a list of JSON schemas, not {excerpt(declared)}.")
        tools += [_tool(_without_padding(each)) for each in declared]
    return tools or None


def read_calls(value: Any) -> list[Call]:
    calls = as_structure(value, "tool_calls")
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls] if calls else [])]


def split_calls(value: Any) -> tuple[str, str, list[Call]]:
    """The reasoning, the text and the calls of a message whose role says that it is a call."""
    if not isinstance(value, str):
        return "", "", read_calls(value)
    reasoning = ""
    if value.lstrip().startswith("<think>") and "</think>" in value:
        reasoning, _, value = value.lstrip().removeprefix("<think>").partition("</think>")
    if value.lstrip().startswith(("{", "[")) or not (tagged := _TAGGED_CALL.findall(value)):
        return reasoning.strip(), "", read_calls(value)
    return reasoning.strip(), _TAGGED_CALL.sub("", value).strip(), read_calls(tagged)


def are_listed(tools: list[Tool], text: str) -> bool:
    """Whether a system prompt spells out every schema, in JSON or in Python's notation."""
    functions = [tool.get("function", tool) for tool in tools]
    if not all(isinstance(function, dict) and str(function.get("name")) in text for function in functions):
        return False
    written = {*re.findall(r"\w+", text), "true", "false", "null"}
    return any(
        written.issuperset(re.findall(r"\w+", json.dumps(functions, ensure_ascii=escaped))) for escaped in (False, True)
    ) and bool(re.search(r"""["']name["']\s*:""", text))


def _tool(tool: dict[str, Any]) -> Tool:
    if "function" in tool:
        return tool
    if key := next((key for key in ("input_schema", "inputSchema") if key in tool), None):
        schema = tool[key]["json"] if isinstance(tool[key], dict) and "json" in tool[key] else tool[key]
        function = {name: tool[name] for name in ("name", "description") if name in tool} | {"parameters": schema}
        return {"type": "function", "function": function}
    return tool if "type" in tool else {"type": "function", "function": tool}


def _without_padding(schema: Any) -> Any:
    """A schema has null only as a value that a parameter takes. Arrow filled in any other."""
    if isinstance(schema, list):
        return [_without_padding(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: item if key in _MAY_BE_NULL else _without_padding(item)
        for key, item in schema.items()
        if item is not None or key in ("default", "const")
    }


def _call(entry: Any) -> Call:
    call = as_structure(entry, "a tool call")
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f'a tool call needs "name" and "arguments", not {excerpt(plain(call))}.')
    key = next((key for key in _ARGUMENTS if function.get(key) is not None), None)
    if key is None and (others := [k for k, item in function.items() if isinstance(item, dict) and holds_text(item)]):
        raise RowError(f'a tool call has {others[0]!r} and no "arguments". Rename the key.')
    # Given as a string, which is OpenAI's form, most templates would encode the arguments a second time.
    arguments = as_structure(function.get(key), "the arguments of a tool call")
    tidy = {"type": "function", "function": {"name": function["name"], "arguments": plain(arguments or {})}}
    return tidy | call_id(by_name(call), "id")


def call_id(fields: dict[str, Any], as_key: str) -> dict[str, str]:
    return next(({as_key: as_text(fields[key], key)} for key in _CALL_IDS if key in fields), {})
