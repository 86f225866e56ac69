"""A vision model's folder keeps the language model's settings, and maybe its template, in other places."""

import json

import pytest

from shardwise.stored.tokenizer import configured_end_ids, load_tokenizer
from tests.data.toys import CHATML, chat, jsonl, save_tokenizer, trained

ROW = jsonl({"messages": chat("Hi", "Hello")})


@pytest.mark.parametrize("outer", [{}, {"eos_token_id": None}, {"eos_token_id": 7}])
def test_end_ids_are_also_inside_text_config(tmp_path, outer):
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": {"eos_token_id": [7, 8]}}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 9}))
    assert configured_end_ids(tmp_path) == [7, 8, 9]


@pytest.mark.parametrize("settings", [{"text_config": {"vocab_size": 5}}, {"vocab_size": 5, "text_config": {"a": 1}}])
def test_the_vocabulary_is_found_at_either_level(bench, settings):
    model = save_tokenizer(bench.folder / "model")
    (model / "config.json").write_text(json.dumps(settings))
    assert "embeddings for only 5" in bench.refusal(ROW, f"model.name={model}")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", CHATML),
        ("chat_template.json", json.dumps({"chat_template": CHATML})),
        ("processor_config.json", json.dumps({"chat_template": CHATML})),
        ("processor_config.json", json.dumps({"chat_template": [{"name": "default", "template": CHATML}]})),
    ],
)
def test_the_processors_template_is_trained_with_and_saved(bench, name, content):
    model = save_tokenizer(bench.folder / "model", template=None)
    assert trained(bench.prepare(ROW, f"model.name={model}")) == [["Hello</s>"]]
    (model / name).write_text(content)
    prepared = bench.prepare(ROW, f"model.name={model}")
    assert trained(prepared) == [["Hello<|im_end|>"]]
    assert load_tokenizer(prepared.folder / "tokenizer").chat_template == CHATML


def test_the_tokenizers_own_template_comes_first(tmp_path):
    (save_tokenizer(tmp_path) / "chat_template.json").write_text(json.dumps({"chat_template": "other"}))
    assert load_tokenizer(tmp_path).chat_template == CHATML
