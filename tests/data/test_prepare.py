import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from shardwise.cli import app
from shardwise.commands.base_model import warn_of_untrained_tokens
from shardwise.data import prepare as preparing
from shardwise.data import tokenise
from shardwise.data.prepare import is_prepared, source_bytes
from shardwise.data.store import TokenData
from shardwise.data.template import prompt_ids
from shardwise.stored.tokenizer import load_tokenizer
from tests.data.toys import CHATML, chat, jsonl, save_tokenizer, suggested, texts, trained, turns, warned
from tests.tiny import architecture_of


def rows(count, start=0):
    return jsonl(*({"prompt": f"Q{index}", "completion": f"A{index}"} for index in range(start, start + count)))


LONG_REPLY = jsonl({"prompt": "Q", "completion": "z" * 100})
LONG_PROMPT = jsonl({"prompt": "z" * 100, "completion": "A"})
LIMIT = "data.max_length=40"


def test_a_few_long_examples_are_dropped_and_reported(bench):
    prepared = bench.prepare(rows(9) + LONG_REPLY, LIMIT)
    assert (prepared.summary.examples, prepared.summary.dropped) == (9, 1)
    assert "1 of 10 training examples is longer" in warned(prepared)
    assert "line 10" in bench.refusal(rows(9) + LONG_REPLY, LIMIT, "data.overflow=error")


def test_more_than_a_tenth_stops_with_the_length_that_keeps_them(bench):
    content = rows(8) + LONG_REPLY
    needed = suggested(bench.refusal(content, LIMIT), 2)[1]
    prepared = bench.prepare(content, needed)
    assert prepared.summary.dropped == 0
    assert needed == f"data.max_length={prepared.tokens.train.extremes.longest}"
    assert bench.prepare(content, LIMIT, "data.overflow=drop").summary.dropped == 1


def test_truncation_drops_what_loses_its_labels(bench):
    prepared = bench.prepare(LONG_REPLY + LONG_PROMPT, LIMIT, "data.overflow=truncate")
    assert (prepared.summary.truncated, prepared.summary.dropped, prepared.summary.tokens) == (1, 1, 40)
    assert set(trained(prepared)[0][0]) == {"z"}
    assert "none has a label left. data.max_length=" in bench.refusal(LONG_PROMPT, LIMIT, "data.overflow=truncate")


def test_duplicates_and_overlap_are_reported(bench):
    held_out = bench.write("held.jsonl", rows(2) + rows(1, 50) + jsonl({"prompt": "Q3", "completion": "Other"}))
    prepared = bench.prepare(rows(5) + rows(3), f"data.eval_path={held_out}")
    assert (prepared.summary.examples, prepared.summary.duplicates, prepared.summary.eval_overlap) == (8, 3, 2)
    assert "1 evaluation example with a first prompt that is trained on" in warned(prepared)


def test_a_held_out_share_is_spread_and_never_leaks(bench):
    def contents(store):
        return [sequence.tokens.tobytes() for sequence in store.sequences(range(len(store)))]

    everything = contents(bench.prepare(rows(50) * 2).tokens.train)
    split = bench.prepare(rows(50) * 2, "data.eval_fraction=0.2")
    train, held_out = contents(split.tokens.train), contents(split.tokens.eval)
    assert len(held_out) == 20
    assert train == [example for example in everything if example not in held_out]
    assert {everything.index(example) // 25 for example in held_out} == {0, 1}


def test_tokenising_happens_once_and_again_after_any_change(bench, caplog):
    bench.model = shutil.copytree(bench.model, bench.folder / "model")
    template = bench.write("own.jinja", CHATML)
    path, own = bench.write("data.jsonl", rows(2) * 2), f"model.chat_template={template}"
    assert not is_prepared(bench.config(path, own))
    first = bench.prepare_path(path, own)
    assert is_prepared(bench.config(path, own, "optim.lr=1", "train.seed=5"))
    assert source_bytes(bench.config(path)) == len(rows(2) * 2)
    caplog.clear()
    written = (first.folder / "train/tokens.bin").stat().st_mtime_ns
    assert (bench.prepare_path(path, own).folder / "train/tokens.bin").stat().st_mtime_ns == written
    assert "duplicates" in caplog.text

    fingerprints, times = {first.fingerprint}, path.stat()
    for change in (
        lambda: (path.write_text(rows(2, 2) * 2), os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))),
        lambda: template.write_text("Hi " + CHATML),
        lambda: save_tokenizer(bench.model, family="sentencepiece"),
    ):
        change()
        fingerprints.add(bench.prepare_path(path, own).fingerprint)
    assert len(fingerprints) == 4


def test_a_half_purged_cache_is_rebuilt(bench):
    first = bench.prepare(rows(3))
    (first.folder / "train/labels.bin").unlink()
    assert TokenData.open(bench.prepare(rows(3)).folder).train.fingerprint() == first.tokens.train.fingerprint()


def test_two_commands_at_once_tokenise_once(bench, monkeypatch):
    builds, build = [], preparing.build
    monkeypatch.setattr(preparing, "build", lambda *arguments: builds.append(1) or build(*arguments))
    config = bench.config(bench.write("data.jsonl", rows(200)))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(preparing.prepare, [config, config])
    assert (len(builds), first.fingerprint) == (1, second.fingerprint)


def test_processes_change_nothing_and_report_the_row(bench, monkeypatch):
    content = rows(150) + jsonl({"prompt": "Q", "completion": ""}) + rows(150)
    monkeypatch.setattr(tokenise, "_CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(tokenise, "_process_count", lambda: 1)
    alone = bench.prepare(content)
    shutil.rmtree(alone.folder)
    monkeypatch.setattr(tokenise, "_process_count", lambda: 3)
    assert bench.prepare(content).summary == alone.summary
    assert "line 302" in bench.refusal(content + jsonl({"prompt": "Q"}) + rows(100))


def test_the_saved_tokenizer_renders_the_trained_prompts(bench):
    bench.model = save_tokenizer(bench.folder / "base", template=None, special=())
    prepared = bench.prepare(jsonl({"messages": chat("Hi", "Hello", system="S")}))
    assert texts(prepared) == ["<s>### System:\nS\n\n### User:\nHi\n\n### Assistant:\nHello</s>"]
    assert "no chat template" in warned(prepared)
    saved, asked = load_tokenizer(prepared.folder / "tokenizer"), chat("Hi", system="S")
    [(prompt, _)] = turns(prepared.tokens.train[0])
    assert prompt == saved.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    assert prompt == prompt_ids(saved, asked)


def test_generation_stops_on_the_templates_end_token_and_eos(bench):
    prepared = bench.prepare(rows(1))
    assert load_tokenizer(bench.model).convert_ids_to_tokens(prepared.end_token_ids) == ["<|im_end|>", "</s>"]


def test_ready_tokens_and_cache_hits_load_neither_torch_nor_transformers(bench):
    bare = bench.write("bare/config.json", json.dumps({"vocab_size": 10, "eos_token_id": 2})).parent
    ready, text = bench.write("ready.jsonl", jsonl({"input_ids": [3, 4, 2]})), bench.write("text.jsonl", rows(2))
    bench.prepare_path(text)
    script = f"""
import sys
from shardwise.config import compose
from shardwise.data.prepare import prepare
ready = prepare(compose(None, ["model.name={bare}", "data.path={ready}"]))
assert ready.end_token_ids == [2] and not (ready.folder / "tokenizer").exists()
assert prepare(compose(None, ["model.name={bench.model}", "data.path={text}"])).summary.examples == 2
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert "has no tokenizer" in bench.refusal(rows(1), f"model.name={bare}")


@pytest.mark.parametrize("state", ["trained", "zero", "all alike"])
def test_lora_warns_of_special_tokens_that_were_never_learned(bench, caplog, state):
    import torch
    from safetensors.torch import save_file

    prepared = bench.prepare(rows(1))
    end = prepared.end_token_ids[0]
    head = torch.tensor(np.random.RandomState(0).randn(end + 1, 32), dtype=torch.bfloat16)
    if state != "trained":
        head[end - 3 :] = 0 if state == "zero" else head[end].clone()
    save_file({"lm_head.weight": head}, bench.folder / "model.safetensors")
    warn_of_untrained_tokens(bench.config("data.jsonl", "method=full"), bench.folder, architecture_of(), prepared)
    assert not caplog.text
    warn_of_untrained_tokens(bench.config("data.jsonl", "method=lora"), bench.folder, architecture_of(), prepared)
    assert ("<|im_start|>, <|im_end|>" in caplog.text) == (state != "trained")


def run_data(bench, content, *arguments):
    path = bench.write("data.jsonl", content)
    result = CliRunner().invoke(app, ["data", f"model.name={bench.model}", f"data.path={path}", *arguments])
    assert result.exit_code == 0, result.exception
    return result.stdout


def test_the_command_prints_json(bench):
    report = json.loads(run_data(bench, rows(8), "--json", "data.system=" + "z" * 300))
    store = TokenData.open(Path(report["folder"])).train
    assert (report["examples"], report["dropped"], report["tokens"]) == (8, 0, len(store.tokens))
    assert report["label_tokens"] == 8 * 3
    assert [entry["trained"] for entry in report["preview"]] == [[f"A{index}<|im_end|>"] for index in range(5)]
    assert report["preview"][0]["text"].endswith("Q0<|im_end|>\n<|im_start|>assistant\nA0<|im_end|>")
    assert sum(length_bin["sequences"] for length_bin in report["histogram"]) == 8
    prefixes = {tokens[:end].tobytes() for tokens, _ in store.sequences(range(8)) for end in range(1, len(tokens) + 1)}
    assert report["sharing_saves"] == pytest.approx(1 - len(prefixes) / len(store.tokens), abs=1e-4)


def test_the_command_marks_trained_tokens_and_prints_text_as_text(bench):
    printed = run_data(bench, jsonl({"prompt": "[bold]Q\x1b[2J", "completion": "A"}))
    assert "[bold]Q\\x1b[2J" in printed
    assert "⟦A<|im_end|>⟧" in printed
