"""Every template that trl ships, on tool calls and reasoning, with the tokens that its model stops on."""

import json
import re

import pytest

from shardwise.config.schema.data import Data
from shardwise.data.formats.messages import Conversation
from shardwise.data.labels import ChatLabeller
from shardwise.data.rows import RowError
from shardwise.data.template import prompt_ids, stable_template
from shardwise.errors import UserError
from tests.data.stock import (
    CASES,
    EVERY,
    TOOLS,
    call,
    calling,
    labelled,
    labels,
    reasoned,
    source,
    stock_tokenizer,
    stops,
)
from tests.data.toys import chat, decoded_turns, make_tokenizer, turns

NEED_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
LIST_NO_TOOLS = re.compile(
    r"cohere2?|deepseek_r1.*|deepseekv3.*|gemma3?|llama3(_1_v2)?|mistral(_v\d)?|olmo3_think.*|phi.*|qwen2(_base|_5_vl)?|smol.*"
)
WRITE_NO_CALLS = ("lfm2", "lfm2_v3")
ONE_CALL = ("gptoss", "llama3_1", "llama3_2")

GEMMA_CALL = '<|tool_call>call:rain{city:<|"|>ARG1<|"|>}<tool_call|><|tool_response>'
GEMMA_THOUGHT = "<|channel>thought\nWHY{}\n<channel|>"
OSS_THOUGHT = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
OSS_CALL = ' to=functions.rain<|channel|>commentary json<|message|>{"city": "ARG1"}<|call|>'


def said(text):
    return re.findall(r"(?:ASK|RULE|RES|SAY|WHY|ARG)\d", text)


def is_refused(name, case):
    name = name.removesuffix("_training")
    lacks_tools = LIST_NO_TOOLS.fullmatch(name) or name in WRITE_NO_CALLS
    return bool(CASES[case][1]) and (lacks_tools or (case == "calls" and name in ONE_CALL))


@pytest.mark.parametrize("name", [name for name in EVERY if name.removesuffix("_training") not in NEED_PARTS])
def test_every_template_keeps_the_rule_or_says_what_it_leaves_out(name):
    tokenizer = stock_tokenizer(name)
    switches = [{"enable_thinking": on} for on in (True, False) if "enable_thinking" in source(name)] or [{}]
    for case, arguments in ((case, arguments) for case in CASES for arguments in switches):
        messages, tools = CASES[case]
        if is_refused(name, case):
            with pytest.raises(RowError, match=r"the chat template (leaves out|refuses)"):
                labelled(name, messages, tools, arguments)
            continue
        example, notes = labelled(name, messages, tools, arguments)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, (prompt, label) in zip(replies, decoded_turns(example, tokenizer), strict=True):
            where = f"{case} {arguments}: {label!r}"
            own = said(json.dumps(messages[index]))
            lost = {word[:3] for word in own if word not in label}
            assert len(said(label)) == len(set(own) & set(said(label))), where
            assert "ARG" not in lost, where
            assert "WHY" not in lost or any("leaves out a reply's reasoning" in note for note in notes), where
            assert "SAY" not in lost or any("leaves out the text beside" in note for note in notes), where
            assert min(label.index(stop) + len(stop) for stop in stops(name) if stop in label) == len(label), where
            if "WHY" not in json.dumps(messages) and "tool_calls" not in json.dumps(messages):
                options = {"chat_template": stable_template(tokenizer), "add_generation_prompt": True} | arguments
                assert prompt == tokenizer.apply_chat_template(messages[:index], tokenize=False, **options), where


@pytest.mark.parametrize(
    ("name", "key", "arguments"),
    [
        ("gptoss", "thinking", {}),
        ("lfm2_2_5", "thinking", {}),
        ("gemma4", "reasoning", {"enable_thinking": True}),
        ("gemma4_v10", "reasoning", {"enable_thinking": True}),
        ("glm4_7", "reasoning_content", {}),
        ("nemotron_3_nano", "reasoning_content", {}),
        ("qwen3_5_think", "reasoning_content", {}),
        ("mistral_medium_3_5", "reasoning_content", {}),
    ],
)
def test_prompts_are_those_of_a_client_that_speaks_the_templates_own_form(name, key, arguments):
    tokenizer = stock_tokenizer(name)
    own = calling(call(1, "rain"), **{key: "WHY"}) + chat("ASK2", "SAY3")
    options = {"chat_template": stable_template(tokenizer), "add_generation_prompt": True, "return_dict": False}
    expected = [tokenizer.apply_chat_template(own[:end], TOOLS, **options, **arguments) for end in (1, 3, 5)]
    for given in ("reasoning_content", "thinking", "reasoning"):
        example, _ = labelled(name, calling(call(1, "rain"), **{given: "WHY"}) + chat("ASK2", "SAY3"), TOOLS, arguments)
        assert [prompt for prompt, _ in turns(example)] == expected
    assert arguments or prompt_ids(tokenizer, own[:3], TOOLS) == expected[1]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning", None])
@pytest.mark.parametrize(
    ("name", "arguments", "reply"),
    [
        ("gptoss", {}, OSS_THOUGHT.format("WHY{0}") + "<|channel|>final<|message|>SAY{0}<|return|>"),
        ("gemma4", {"enable_thinking": True}, GEMMA_THOUGHT.format("{0}") + "SAY{0}<turn|>"),
        ("gemma4_v9", {"enable_thinking": True}, GEMMA_THOUGHT.format("{0}") + "SAY{0}<turn|>"),
        ("gemma4_v10", {"enable_thinking": True}, GEMMA_THOUGHT.format("{0}") + "SAY{0}<turn|>"),
        ("deepseekv3_v2", {}, "<think>\nWHY{0}\n</think>\n\nSAY{0}<｜end▁of▁sentence｜>"),
        ("deepseekv3_v5", {"thinking": True}, "WHY{0}</think>SAY{0}<｜end▁of▁sentence｜>"),
        ("glm4_7", {}, "WHY{0}</think>SAY{0}<|user|>"),
        ("laguna_v3", {"enable_thinking": True}, "WHY{0}</think>SAY{0}</assistant>"),
        ("mistral_medium_3_5", {}, "[THINK]WHY{0}[/THINK]SAY{0}</s>"),
        ("qwen3_5_think", {}, "WHY{0}\n</think>\n\nSAY{0}<|im_end|>"),
    ],
)
def test_reasoning_in_any_field_is_trained_in_the_models_own_form(name, arguments, reply, key):
    assert labels(name, reasoned(key), **arguments) == [reply.format(1), reply.format(2)]
    assert not labelled(name, reasoned(key), None, arguments)[1]


@pytest.mark.parametrize(
    ("name", "case", "expected"),
    [
        (
            "gptoss",
            "reasoning_and_call",
            [
                OSS_THOUGHT.format("WHY1") + OSS_CALL,
                OSS_THOUGHT.format("WHY2") + "<|channel|>final<|message|>SAY2<|return|>",
            ],
        ),
        ("gptoss", "everything", [OSS_THOUGHT.format("WHY1\n\nSAY1") + OSS_CALL]),
        (
            "gemma4",
            "reasoning_and_call",
            [GEMMA_THOUGHT.format(1) + GEMMA_CALL, GEMMA_THOUGHT.format(2) + "SAY2<turn|>"],
        ),
        # After a result, this one's prompt has opened the thought.
        ("gemma4_v10", "reasoning_and_call", [GEMMA_THOUGHT.format(1) + GEMMA_CALL, "WHY2\n<channel|>SAY2<turn|>"]),
        ("gemma4_v10", "call", [GEMMA_CALL, "<channel|>SAY2<turn|>"]),
        (
            "glm4_7",
            "reasoning_and_call",
            [
                "WHY1</think><tool_call>rain<arg_key>city</arg_key><arg_value>ARG1</arg_value></tool_call><|observation|>"
            ],
        ),
        (
            "inkling",
            "call",
            [
                'rain<|content_invoke_tool_json|>{"name":"rain","args":{"city":"ARG1"}}<|end_message|>'
                "<|content_model_end_sampling|>"
            ],
        ),
    ],
)
def test_calls_and_the_reasoning_around_them(name, case, expected):
    assert labels(name, *CASES[case], enable_thinking=True)[: len(expected)] == expected


def test_arguments_go_as_json_text_to_a_template_that_takes_no_object():
    written = '<｜tool▁call▁begin｜>rain<｜tool▁sep｜>{"city": "ARG1"}<｜tool▁call▁end｜>'
    assert labels("deepseekv3_v5", calling(call(1, "rain"))) == [
        f"<｜tool▁calls▁begin｜>{written}<｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        "SAY2<｜end▁of▁sentence｜>",
    ]


@pytest.mark.parametrize("name", ["gemma4_v10", "inkling", "muse_glimmer", "muse_spark"])
@pytest.mark.parametrize("by_name", [False, True])
def test_results_without_ids_find_their_calls(name, by_name):
    paired = calling(call(1, "rain"), call(2, "wind"))
    if by_name:
        paired[2:4] = paired[3] | {"name": "wind"}, paired[2] | {"name": "rain"}
    bare = json.loads(re.sub(r'"(tool_call_)?id": "\w+", ', "", json.dumps(paired)))
    assert "call0000" not in json.dumps(bare)
    assert turns(labelled(name, bare, TOOLS)[0]) == turns(labelled(name, paired, TOOLS)[0])


@pytest.mark.parametrize(
    ("name", "messages", "tools", "lost"),
    [
        ("gemma3", chat("Will it rain, with wind?", "No"), TOOLS, "the list of tools"),
        ("phi3", calling(call(1, "rain"), content="It may rain")[:2], None, "tool calls"),
        ("gptoss", calling(call(1, "rain"), call(2, "rain")), TOOLS, "all but one of a reply's tool calls"),
    ],
)
def test_a_tools_name_elsewhere_in_the_text_hides_no_loss(name, messages, tools, lost):
    with pytest.raises(RowError, match=f"leaves out {lost}"):
        labelled(name, messages, tools)


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("qwen3_5_nothink", "enable_thinking"),
        ("gemma4_v10", "enable_thinking"),
        ("deepseekv3_v5", "thinking"),
        ("laguna_v3", "enable_thinking"),
    ],
)
@pytest.mark.parametrize("key", ["reasoning_content", None])
def test_reasoning_that_is_lost_to_thinking_being_off_names_the_switch(name, switch, key):
    [note] = labelled(name, reasoned(key))[1]
    assert f"data.template_args.{switch}=true" in note
    assert labels(name, reasoned(key)) == labels(name, chat("ASK1", "SAY1", "ASK2", "SAY2"))


def test_text_that_is_moved_past_a_result_is_reported():
    assert "after its result" in " ".join(labelled("gemma4_v10", *CASES["text_and_call"])[1])
    assert not labelled("qwen3_5_think", *CASES["text_and_call"])[1]


def test_reasoning_goes_as_a_part_to_a_template_that_takes_only_that():
    template = (
        "{% for m in messages %}{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% endfor %}"
        "{{ eos_token if m.role == 'assistant' else '[/INST]' }}{% endfor %}"
    )
    tokenizer = make_tokenizer(template=template, special=("[THINK]", "[/THINK]", "[/INST]"))
    example = ChatLabeller(tokenizer, Data(), []).label(Conversation(reasoned("reasoning_content")), set())
    assert [label for _, label in decoded_turns(example, tokenizer)] == [
        f"[THINK]WHY{n}[/THINK]SAY{n}</s>" for n in (1, 2)
    ]


@pytest.mark.parametrize("name", [f"{name}_training" for name in NEED_PARTS])
def test_a_template_that_takes_only_parts_is_refused(name):
    with pytest.raises(UserError, match=r"model\.chat_template="):
        labelled(name, *CASES["one_turn"])
