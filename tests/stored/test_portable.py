"""Exports, read by the real transformers 4 that `make install` puts in a folder of its own."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoConfig, AutoTokenizer

from shardwise.checkpoint.export import export
from shardwise.data.prepare import prepare
from shardwise.stored.tokenizer import load_tokenizer
from tests.data.toys import CHATML, make_tokenizer
from tests.model.folders import CONVERSATION, edit_json, stopped_run
from tests.processes import run
from tests.tiny import save_model

TRANSFORMERS_4 = Path(sys.prefix, "transformers4")
READER = """
import json, sys
import transformers
from transformers import AutoConfig, AutoTokenizer
conversation, folders = json.loads(sys.argv[1]), sys.argv[2:]
found = {"version": transformers.__version__}
for folder in folders:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    found[folder] = {"ids": tokenizer.apply_chat_template(conversation), "text": dict(tokenizer("The  12 answers"))}
    if "adapter" not in folder:
        config = AutoConfig.from_pretrained(folder)
        found[folder]["config"] = [str(config.dtype), config.rope_theta, config.rope_scaling]
print(json.dumps(found))
"""
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
ROPE = {"rope_type": "linear", "factor": 2.0}
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}

# The model's type, the tokenizer's family, and its tokenizer_config.json as transformers 4 writes it.
KINDS = {
    "smollm2": (
        "llama",
        "byte_level",
        {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<|im_start|>"], "unk_token": "</s>"},
    ),
    "llama3": ("llama", "byte_level", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "qwen2": ("qwen2", "byte_level", {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None, "pad_token": "</s>"}),
    "mistral": ("mistral", "sentencepiece_legacy", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True}),
    "llama2": ("llama", "sentencepiece_legacy", {"tokenizer_class": "LlamaTokenizer", "unk_token": "</s>"}),
    "only-tokenizer-model": ("llama", None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
    "saved-by-version-5": ("llama", "byte_level", None),
}


def sentencepiece_model():
    lines, model = ["[INST] What is the capital of France? [/INST] Paris is the capital."] * 5, io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, **options
    )
    return model.getvalue()


def save_base(folder, model_type, family, settings):
    save_model(folder, model_type, vocab_size=400, rope_parameters=ROPE | {"rope_theta": 5e5})
    if family:
        make_tokenizer(family).save_pretrained(folder)
    if family != "byte_level":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    if settings:
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        template = CHATML if family == "byte_level" else INSTRUCT
        (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL | settings | {"chat_template": template}))
    return folder


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each kind: its base, the ids that were trained, and its exports."""
    found = {}
    for kind, arguments in KINDS.items():
        root = tmp_path_factory.mktemp(kind)
        base = save_base(root / "base", *arguments)
        folder = stopped_run(base, "method=lora")
        data = prepare(folder.config())
        outputs = [export(folder.path, output=root / "adapter"), export(folder.path, merge=True, output=root / "new")]

        shutil.rmtree(folder.skeleton)  # and as the first release wrote it
        shutil.copytree(data.folder / "tokenizer", folder.skeleton)
        shutil.copy(base / "config.json", folder.skeleton)
        outputs.append(export(folder.path, merge=True, output=root / "old"))
        found[kind] = base, data.tokens.train[0][0].tokens.tolist(), outputs
    return found


@pytest.fixture(scope="module")
def in_version_4(exports):
    assert TRANSFORMERS_4.is_dir(), "run `make install`"
    folders = [folder for *_, outputs in exports.values() for folder in outputs]
    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4), "USE_TORCH": "0"}
    command = [sys.executable, "-c", READER, json.dumps(CONVERSATION), *folders]
    result = run(command, env=environment, stderr=subprocess.PIPE)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["version"].startswith("4.57.")
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_both_versions_give_the_ids_that_were_trained(exports, in_version_4, kind):
    base, trained, outputs = exports[kind]
    text = load_tokenizer(base)("The  12 answers")
    for folder in outputs:
        old, new = in_version_4[str(folder)], AutoTokenizer.from_pretrained(folder)
        assert old["ids"][: len(trained)] == trained  # what follows the last end token is not trained
        assert new.apply_chat_template(CONVERSATION, return_dict=False) == old["ids"]
        assert old["text"] == dict(new("The  12 answers")) == dict(text)


@pytest.mark.parametrize("kind", ["llama3", "qwen2", "mistral"])
def test_both_versions_read_the_same_config(exports, in_version_4, kind):
    for folder in exports[kind][2][1:]:
        assert in_version_4[str(folder)]["config"] == ["float32", 5e5, ROPE]
        assert AutoConfig.from_pretrained(folder).rope_parameters == ROPE | {"rope_theta": 5e5}


@pytest.mark.parametrize(
    ("kind", "name"),
    [("llama3", "tokenizer.json"), ("mistral", "tokenizer.json"), ("only-tokenizer-model", "tokenizer.model")],
)
def test_the_bases_own_files_are_carried(exports, kind, name):
    base, _, outputs = exports[kind]
    assert {(folder / name).read_bytes() for folder in outputs[:2]} == {(base / name).read_bytes()}


def test_the_trained_template_is_the_only_one(tmp_path):
    base = save_base(tmp_path / "base", *KINDS["llama3"])
    edit_json(base / "tokenizer_config.json", chat_template="the base's")
    (tmp_path / "own.jinja").write_text(CHATML)
    exported = export(stopped_run(base, f"model.chat_template={tmp_path / 'own.jinja'}").path)
    assert (exported / "chat_template.jinja").read_text() == CHATML
    assert "chat_template" not in json.loads((exported / "tokenizer_config.json").read_text())


def test_mistral_common_is_never_chosen(tmp_path, monkeypatch):
    base = save_base(tmp_path, *KINDS["mistral"])
    (base / "tekken.json").write_text("{}")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    assert load_tokenizer(base).chat_template == INSTRUCT
