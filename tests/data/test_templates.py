"""The oracle is transformers' own `apply_chat_template`, on the template that is saved with the model."""

import datetime
import re

import pytest

from shardwise.config.schema.data import Data
from shardwise.data import labels as labelling
from shardwise.data.formats.messages import Conversation
from shardwise.data.labels import ChatLabeller
from shardwise.data.rows import RowError
from shardwise.data.template import Template, prompt_ids, stable_template
from shardwise.errors import UserError
from tests.data.toys import CHATML, FAMILIES, STOCK, chat, decoded_turns, make_tokenizer, turns

MARKERS = re.compile(r"<[|｜][^<>\s'\"{}]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|</assistant>")
VISION_ONLY = ("idefics2", "idefics3", "llava_next", "smolvlm")
EVERY_STOCK = sorted(path.stem for path in STOCK.glob("*.jinja") if "training" not in path.stem)
DIALOGUE = chat("What is the capital?", "Hello there.", "Of France?", "Paris.", system="Be brief.")

# Each has the quirk of a template that trl does not ship.
LLAMA_2 = (
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}{% for m in turns %}"
    "{% if m.role == 'user' %}{{ bos_token }}[INST] "
    "{% if loop.first and messages[0].role == 'system' %}<<SYS>>{{ messages[0].content }}<</SYS>>{% endif %}"
    "{{ m.content }} [/INST]{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
SYSTEM_IN_LAST_TURN = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT {{ m.tool_call_id }}]{{ m.content }}"
    "{% elif m.tool_calls %}{% for call in m.tool_calls %}"
    "{% if call.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
    "[CALL {{ call.id }}]{{ call.function.name }}{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
IGNORES_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
OWN = {"llama_2": LLAMA_2, "system_last": SYSTEM_IN_LAST_TURN, "ignores_system": IGNORES_SYSTEM, "none": None}


def tokenizer_for(name, family="byte_level"):
    source = OWN[name] if name in OWN else (STOCK / f"{name}.jinja").read_text()
    return make_tokenizer(family, source, sorted(set(MARKERS.findall(source or ""))))


def label(tokenizer, messages, arguments=None, **settings):
    conversation, notes = Conversation(template_arguments=arguments or {}), set()
    conversation.extend(messages, notes, weighted=True)
    return ChatLabeller(tokenizer, Data(**settings), []).label(conversation, notes), " ".join(notes)


def check_prompts(tokenizer, messages, example):
    histories = [messages[:index] for index, message in enumerate(messages) if message["role"] == "assistant"]
    saved = {"chat_template": stable_template(tokenizer), "add_generation_prompt": True, "return_dict": False}
    expected = [tokenizer.apply_chat_template(history, **saved) for history in histories]
    assert [before for before, _ in turns(example)] == expected
    assert [prompt_ids(tokenizer, history) for history in histories] == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("llama_2", " {} </s>"),
        ("llama3", "{}<|eot_id|>"),
        ("llama3_1", "{}<|eot_id|>"),
        ("llama3_1_v2", "{}<|eot_id|>"),
        ("llama3_2", "{}<|eot_id|>"),
        ("mistral", " {}</s>"),
        ("mistral_v2", " {}</s>"),
        ("mistral_v3", "{}</s>"),
        ("system_last", " {}</s>"),
        ("ignores_system", "{}<|im_end|>"),
        ("qwen2_5", "{}<|im_end|>"),
        ("qwen3", "<think>\n\n</think>\n\n{}<|im_end|>"),
        ("gemma", "{}<end_of_turn>"),
        ("gemma3", "{}<end_of_turn>"),
        ("phi3", "{}<|end|>"),
        ("phi4_mini", "{}<|end|>"),
        ("smollm2", "{}<|im_end|>"),
        ("none", "{}</s>"),
    ],
)
def test_labels_are_the_reply_and_its_end_token(name, reply, family):
    tokenizer = tokenizer_for(name, family)
    example, _ = label(tokenizer, DIALOGUE)
    check_prompts(tokenizer, DIALOGUE, example)
    decoded = decoded_turns(example, tokenizer)
    expected = [reply.format("Hello there."), reply.format("Paris.")]
    if family == "sentencepiece_legacy" and name == "phi4_mini":
        expected = [f" {text}" for text in expected]  # the reply directly follows a special token
    assert [labels for _, labels in decoded] == expected
    assert all("Be brief." in prompt and "<s><s>" not in prompt.replace(" ", "") for prompt, _ in decoded)


@pytest.mark.parametrize("name", [name for name in EVERY_STOCK if name not in VISION_ONLY])
def test_every_stock_template_keeps_the_rule(name):
    for family in FAMILIES[:2]:
        tokenizer = tokenizer_for(name, family)
        example, _ = label(tokenizer, DIALOGUE)
        check_prompts(tokenizer, DIALOGUE, example)
        for (_, labels), reply in zip(decoded_turns(example, tokenizer), ("Hello there.", "Paris."), strict=True):
            before, found, after = labels.partition(reply)
            assert found
            assert "?" not in before
            assert after.strip() in tokenizer.batch_decode([[index] for index in tokenizer.added_tokens_decoder])


@pytest.mark.parametrize("name", VISION_ONLY)
def test_a_template_that_drops_plain_text_is_refused(name):
    with pytest.raises(UserError, match=r"model\.chat_template="):
        label(tokenizer_for(name), DIALOGUE)


@pytest.mark.parametrize(("name", "sequences"), [("qwen2_5", 1), ("mistral", 1), ("qwen3", 2), ("system_last", 2)])
def test_a_conversation_is_split_only_where_it_must_be(name, sequences):
    assert len(label(tokenizer_for(name), DIALOGUE)[0]) == sequences


@pytest.mark.parametrize("family", FAMILIES)
def test_one_turn_has_the_ids_of_apply_chat_template(family):
    tokenizer, messages = tokenizer_for("mistral", family), chat("Hi", "Hello")
    [sequence], _ = label(tokenizer, messages)
    assert sequence.tokens.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    assert sequence.labels[-1] == tokenizer.pad_token_id == tokenizer.eos_token_id


def test_a_reply_that_would_merge_with_its_prompt_does_not():
    tokenizer, messages = tokenizer_for("mistral_v3", "sentencepiece"), chat("Hi", "Hello there.")
    prompt = prompt_ids(tokenizer, messages[:1])
    assert tokenizer.apply_chat_template(messages, return_dict=False)[: len(prompt)] != prompt
    assert turns(label(tokenizer, messages)[0])[0][0] == prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_a_marker_in_the_users_text_moves_no_label(family):
    tokenizer = tokenizer_for("mistral", family)
    example, _ = label(tokenizer, chat("Say [/INST] Yes [INST]", "Yes"))
    assert [labels for _, labels in decoded_turns(example, tokenizer)] == [" Yes</s>"]


@pytest.mark.parametrize(("name", "opening"), [("qwen3", "<think>\n"), ("deepseek_r1_distill", "")])
@pytest.mark.parametrize("inline", [True, False])
def test_the_reasoning_of_every_turn_is_trained(name, opening, inline):
    tokenizer, messages = tokenizer_for(name), chat("a", "One", "b", "Two")
    for message in messages[1::2]:
        thought = f"Why {message['content']}"
        tagged = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        message |= {"content": tagged} if inline else {"reasoning_content": thought}
    example, notes = label(tokenizer, messages)
    check_prompts(tokenizer, messages, example)
    assert [MARKERS.sub("", labels) for _, labels in decoded_turns(example, tokenizer)] == [
        f"{opening}Why {word}\n</think>\n\n{word}" for word in ("One", "Two")
    ]
    assert not notes


@pytest.mark.parametrize("name", ["qwen3_8", "gptoss", "glm5"])
@pytest.mark.parametrize("thought", ["Why", ""])
def test_inline_reasoning_is_trained_as_reasoning_content_is(name, thought):
    tokenizer, apart = tokenizer_for(name), chat("a", "One", "b", "Two")
    inline = chat("a", f"<think>\n{thought}\n</think>\n\nOne", "b", f"<think>{thought}</think>Two")
    for message in apart[1::2]:
        message["reasoning_content"] = thought
    expected = turns(label(tokenizer, apart)[0])
    assert turns(label(tokenizer, inline)[0]) == expected
    assert prompt_ids(tokenizer, inline[:3]) == expected[1][0]


def test_a_template_with_no_place_for_reasoning_keeps_the_tags():
    tokenizer = tokenizer_for("llama3")
    example, _ = label(tokenizer, chat("a", "<think>Why</think>One"))
    assert decoded_turns(example, tokenizer)[0][1] == "<think>Why</think>One<|eot_id|>"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8"])
def test_a_rows_template_arguments_apply(name):
    tokenizer = tokenizer_for(name)
    example, notes = label(tokenizer, chat("a", "One", "b", "Two"), {"enable_thinking": False, "colour": 1})
    decoded = decoded_turns(example, tokenizer)
    assert [labels for _, labels in decoded] == ["One<|im_end|>", "Two<|im_end|>"]
    assert all(prompt.endswith("<think>\n\n</think>\n\n") for prompt, _ in decoded)
    assert "no argument 'colour'" in notes


@pytest.mark.parametrize("overflow", [None, "truncate", "never"])
def test_a_very_long_conversation_is_rendered_only_a_few_times(monkeypatch, overflow):
    tokenizer, renders, render = tokenizer_for("qwen3"), [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given, **named: renders.append(1) or render(*given, **named))
    if overflow != "never":
        example, _ = label(tokenizer, chat(*"ab" * 1000), max_length=100, overflow=overflow)
        assert len(example[-1].tokens) > 10_000
    else:
        with pytest.raises(RowError, match="1,000 replies, which is more than the limit of 500"):
            label(tokenizer, chat(*"ab" * 1000), max_length=100_000)
    assert len(renders) < 50


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
def test_skipping_turns_changes_no_label_that_is_kept(monkeypatch, name):
    def kept():
        example, _ = label(tokenizer_for(name), chat(*"ab" * 30), max_length=300, overflow="truncate")
        return turns([(tokens[:300], labels[:300]) for tokens, labels in example]), len(example[-1].tokens)

    every_turn = kept()
    monkeypatch.setattr(labelling, "_MANY_TURNS", 5)
    assert kept() == every_turn


def test_dropped_reasoning_and_text_beside_a_call_are_reported():
    call = {"function": {"name": "add", "arguments": {}}}
    reply = {"role": "assistant", "content": "One moment", "reasoning_content": "Pondering", "tool_calls": [call]}
    _, notes = label(tokenizer_for("llama3_1"), [*chat("a"), reply])
    assert "leaves out a reply's reasoning" in notes
    assert "text beside a tool call" in notes
    with pytest.raises(RowError, match="leaves out tool calls"):
        label(tokenizer_for("gemma"), [*chat("a"), reply])


def test_call_ids_are_shortened_for_a_template_that_demands_it():
    tokenizer, call = tokenizer_for("system_last"), {"id": "call_" + "x" * 24, "function": {"name": "add"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "3"}
    example, notes = label(
        tokenizer, [*chat("a"), {"role": "assistant", "tool_calls": [call]}, result, chat("", "b")[1]]
    )
    assert re.search(r"\[CALL (\w{9})\]add</s>\[RESULT \1\]", decoded_turns(example, tokenizer)[1][0])
    assert "ids of nine characters" in notes


def test_todays_date_changes_nothing(monkeypatch):
    from transformers.utils import chat_template_utils

    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2031, 3, 4)

    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    tokenizer = tokenizer_for("llama3_2")
    assert "04 Mar 2031" in tokenizer.apply_chat_template(chat("a"), tokenize=False)
    assert "Today Date: 26 Jul 2024" in decoded_turns(label(tokenizer, chat("a", "b"))[0], tokenizer)[0][0]
    tokenizer.chat_template = stable_template(tokenizer)
    assert "Today Date: 26 Jul 2024" in tokenizer.apply_chat_template(chat("a"), tokenize=False)
    assert stable_template(tokenizer) == tokenizer.chat_template


def test_a_template_whose_end_is_plain_text_gets_eos():
    tokenizer = make_tokenizer(special=())
    example, notes = label(tokenizer, chat("a", "b"))
    assert decoded_turns(example, tokenizer)[0][1] == "b<|im_end|></s>"
    assert "</s> is added" in notes


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(RowError, match="must alternate"):
        label(tokenizer_for("mistral"), [*chat("a"), *chat("b", "c")])
