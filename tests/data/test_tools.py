"""Every dialect of tool use gives the tokens of OpenAI's."""

import json

import pytest

from tests.data.toys import STOCK, chat, jsonl, texts, trained

QWEN = f"model.chat_template={STOCK / 'qwen3.jinja'}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "default": None}}}
ABOUT = {"name": "sky", "description": "The weather"}
FUNCTION = ABOUT | {"parameters": SCHEMA}
CITIES = ({"city": "Oslo"}, {"city": None})
CALLS = [{"name": "sky", "arguments": city} for city in CITIES]
RESULTS = ('{"sky": "wet"}', '{"sky": "dry"}')


def talk(*middle):
    turns = [("user", "Rain?"), *middle, ("assistant", "Some")]
    return [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in turns]


ANSWERED = [("tool", result) for result in RESULTS]
OPENAI = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": talk({"role": "assistant", "tool_calls": [{"function": call} for call in CALLS]}, *ANSWERED),
}
TAGGED_CALLS = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in CALLS)
TAGGED_RESULTS = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in RESULTS)
DIALECTS = {
    "a message a call": {"messages": talk(*(("tool_call", json.dumps(call)) for call in CALLS), *ANSWERED)},
    "a reply a call": {"messages": talk(*({"role": "assistant", "tool_calls": [call]} for call in CALLS), *ANSWERED)},
    "parts": {"messages": talk(("gpt", [{"type": "tool_call", "value": json.dumps(c)} for c in CALLS]), *ANSWERED)},
    "tags": {"messages": talk(("gpt", TAGGED_CALLS), ("tool", TAGGED_RESULTS))},
    "tags in a call": {"messages": talk(("function_call", TAGGED_CALLS), *ANSWERED)},
    "langchain": {
        "messages": talk({"role": "ai", "tool_calls": [{"name": "sky", "args": c} for c in CITIES]}, *ANSWERED)
    },
    "padded schema": {"tools": [FUNCTION | {"strict": None}]},
    "anthropic": {
        "tools": [ABOUT | {"input_schema": SCHEMA}],
        "messages": talk(
            ("assistant", [{"type": "tool_use", "id": "a", "name": "sky", "input": city} for city in CITIES]),
            ("user", [{"type": "tool_result", "content": [{"type": "text", "text": text}]} for text in RESULTS]),
        ),
    },
    "gemini": {
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "messages": talk(
            ("model", [{"functionCall": {"name": "sky", "args": city}} for city in CITIES]),
            ("function", [{"functionResponse": {"name": "sky", "response": json.loads(text)}} for text in RESULTS]),
        ),
    },
    "bedrock": {
        "tools": None,
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": talk(
            ("assistant", [{"toolUse": {"toolUseId": "a", "name": "sky", "input": city}} for city in CITIES]),
            ("user", [{"toolResult": {"toolUseId": "a", "content": [{"json": json.loads(text)}]}} for text in RESULTS]),
        ),
    },
}


def test_two_calls_are_one_reply_and_nulls_are_kept(bench):
    prepared = bench.prepare(jsonl(OPENAI), QWEN)
    assert trained(prepared) == [[f"<think>\n\n</think>\n\n{text}<|im_end|>" for text in (TAGGED_CALLS, "Some")]]
    assert '"default": null' in texts(prepared)[0]
    assert f"user\n{TAGGED_RESULTS}<|im_end|>" in texts(prepared)[0]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_gives_the_same_tokens(bench, dialect):
    expected, found = texts(bench.prepare(jsonl(OPENAI, OPENAI | DIALECTS[dialect]), QWEN))
    assert found == expected


@pytest.mark.parametrize(
    ("turns", "reply"),
    [
        ([("function_call", f"<think>\nLook\n</think>\n{json.dumps(CALLS)}")], "<think>\nLook\n</think>\n\n"),
        ([("assistant", "Wait"), ("tool_call", json.dumps(CALLS))], "<think>\n\n</think>\n\nWait\n"),
    ],
)
def test_what_comes_before_a_call_is_part_of_its_reply(bench, turns, reply):
    [labels] = trained(bench.prepare(jsonl(OPENAI | {"messages": talk(*turns, *ANSWERED)}), QWEN))
    assert labels[:-1] == [f"{reply}{TAGGED_CALLS}<|im_end|>"]


@pytest.mark.parametrize("system", [f"<tools>{json.dumps([FUNCTION])}</tools>", repr(FUNCTION), 'Use {"name": "sky"}.'])
def test_tools_are_listed_once(bench, system):
    prepared = bench.prepare(jsonl(OPENAI | {"messages": chat("a", "b", system=system)}), QWEN)
    assert texts(prepared)[0].count("The weather") == 1
