"""`data.template_args` is written into the template, so that whoever renders it later gets the trained prompts."""

import pytest

from shardwise.data.arguments import argument_names
from shardwise.data.template import Template, prompt_ids, stable_template
from shardwise.errors import UserError
from shardwise.stored.tokenizer import load_tokenizer
from tests.data.stock import ORIGINALS, source, stock_tokenizer
from tests.data.toys import STOCK, chat, jsonl, make_tokenizer, texts, trained, turns

QWEN, OFF = f"model.chat_template={STOCK / 'qwen3.jinja'}", "data.template_args.enable_thinking=false"
ROW = {"messages": chat("Hi", "Hello")}


def test_an_argument_reaches_the_template_and_a_rows_own_wins(bench):
    prepared = bench.prepare(jsonl(ROW, ROW | {"chat_template_kwargs": {"enable_thinking": True}}), QWEN, OFF)
    assert trained(prepared) == [["Hello<|im_end|>"], ["<think>\n\n</think>\n\nHello<|im_end|>"]]
    assert texts(prepared)[0].endswith("assistant\n<think>\n\n</think>\n\nHello<|im_end|>")


def test_the_saved_tokenizer_renders_the_trained_prompt_unless_told_otherwise(bench):
    prepared = bench.prepare(jsonl(ROW), QWEN, OFF)
    saved, [(prompt, _)] = load_tokenizer(prepared.folder / "tokenizer"), turns(prepared.tokens.train[0])
    options = {"add_generation_prompt": True, "return_dict": False}
    assert prompt == prompt_ids(saved, chat("Hi")) == saved.apply_chat_template(chat("Hi"), **options)
    assert "think" not in saved.decode(saved.apply_chat_template(chat("Hi"), enable_thinking=True, **options))


@pytest.mark.parametrize("name", [name for name in ORIGINALS if "enable_thinking" in source(name)])
def test_a_written_argument_renders_as_a_passed_one(name):
    tokenizer, messages = stock_tokenizer(name), chat("a", "b", "c", system="S")
    passed = Template(tokenizer, stable_template(tokenizer)).with_arguments({"enable_thinking": False})
    written = Template(tokenizer, stable_template(tokenizer, {"enable_thinking": False}))
    assert written.render(messages, prompt=True) == passed.render(messages, prompt=True)


@pytest.mark.parametrize("value", ['it\'s "so" \\n\n%} {{ x }} é😀', 1e-7, ["a", 1, None], {"a": {"b": True}}])
def test_any_value_is_written_exactly(value):
    tokenizer = make_tokenizer(template="\n {% macro show() %}{{ x | tojson }}{% endmacro %}{{ show() }}")
    written = tokenizer.apply_chat_template(
        chat("a"), chat_template=stable_template(tokenizer, {"x": value}), tokenize=False
    )
    assert written == tokenizer.apply_chat_template(chat("a"), x=value, tokenize=False)


def test_a_tuned_model_takes_other_arguments_when_it_is_tuned_again():
    tokenizer = make_tokenizer(template=source("gptoss"))
    tokenizer.chat_template = stable_template(tokenizer, {"reasoning_effort": "low"})
    assert stable_template(tokenizer) == tokenizer.chat_template
    tokenizer.chat_template = stable_template(tokenizer, {"reasoning_effort": "high"})
    assert "Reasoning: high" in tokenizer.apply_chat_template(chat("a"), tokenize=False)


def test_a_templates_own_variables_are_no_arguments():
    assert argument_names(source("gptoss")) == ("builtin_tools", "model_identity", "reasoning_effort")
    assert argument_names(source("qwen3")) == ("enable_thinking",)
    assert argument_names(source("glm5_1")) == ("clear_thinking", "enable_thinking")


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("qwen3", {"enable_thinkng": False}, r"enable_thinkng: .* no such argument.*Did you mean enable_thinking"),
        ("qwen3", {"think": False}, "It takes enable_thinking"),
        ("qwen2_5", {"enable_thinking": False}, "It takes none"),
        ("inkling", {"reasoning_effort": "huge"}, r"refuses data\.template_args\.reasoning_effort: .*huge"),
    ],
)
def test_what_the_template_does_not_take_is_refused(name, arguments, said):
    with pytest.raises(UserError, match=said):
        stable_template(stock_tokenizer(name), arguments)


def test_arguments_are_refused_for_raw_text(bench):
    assert "applies to conversations" in bench.refusal(jsonl({"text": "a b"}), QWEN, OFF)
