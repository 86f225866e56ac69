"""What a run starts from: a PEFT adapter, new tokens, a changed config. Plain peft and transformers are the judges."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.checkpoint.huggingface import write_export
from shardwise.commands.base_model import write_skeleton
from shardwise.commands.pipeline import Pipeline
from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.errors import UserError
from shardwise.stored.changes import changed
from tests.data.toys import make_tokenizer
from tests.objectives.trainers import trainer_of
from tests.parity import reference
from tests.tiny import config_of, save_model, save_rows, token_rows

ROWS = token_rows(4)
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ADAPTERS = {
    "plain": ({}, {"target_modules": ["q_proj", "v_proj"]}),
    "patterns": (
        {},
        {
            "target_modules": "all-linear",
            "rank_pattern": {"up_proj": 6},
            "alpha_pattern": {"1.self_attn.k_proj": 3},
            "use_rslora": True,
        },
    ),
    "one layer": ({}, {"target_modules": r".*\.1\.mlp\.\w+_proj"}),
    "tables": ({}, {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    "adapted tables": ({}, {"target_modules": ["o_proj", "embed_tokens", "lm_head"]}),
    "experts": (
        MIXTURE,
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    ),
}


def save_adapter(folder, base, settings):
    """Returns the model with it."""
    model = get_peft_model(reference.load(base, "full"), settings)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model.eval()


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM", "target_modules": ["q_proj"]} | options)


def exported(config, folder, **options):
    """The model of step 0."""
    if not (skeleton := folder.with_name("skeleton")).exists():
        write_skeleton(config, prepare(config), skeleton)
    write_export(config, None, skeleton, folder, Path(config.model.name), **options)
    return folder


def refusal(model, folder, *settings):
    data = f"data.path={save_rows(folder / 'rows.jsonl', ROWS)}"
    with pytest.raises(UserError) as caught:
        Pipeline().prepare(compose(None, [f"model={model}", data, "hardware=cpu", f"run.dir={folder}/run", *settings]))
    return str(caught.value)


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("method", ["", "method=full", "method.rank=8 method.alpha=1"])
def test_a_run_starts_as_peft_loads_the_adapter(tmp_path, kind, method):
    shape, options = ADAPTERS[kind]
    base, data = save_model(tmp_path / "base", **shape), save_rows(tmp_path / "rows.jsonl", ROWS)
    expected = reference.mean_loss(save_adapter(tmp_path / "adapter", base, lora(**options)), ROWS)
    assert abs(expected - reference.mean_loss(reference.load(base, "full"), ROWS)) > 1e-4

    trainer = trainer_of(tmp_path / "adapter", data, *method.split())
    Pipeline().prepare(config := trainer.config)
    assert (config.model.name, config.method.adapters) == (str(base), method != "method=full")
    assert trainer.step(1).loss == pytest.approx(expected, abs=1e-5)
    models = [reference.load(exported(config, tmp_path / "whole", merge=config.method.adapters), "full")]
    if config.method.adapters:
        models.append(PeftModel.from_pretrained(reference.load(base, "full"), exported(config, tmp_path / "again")))
    assert [reference.mean_loss(model, ROWS) for model in models] == pytest.approx([expected] * len(models), abs=1e-5)


@pytest.mark.parametrize(
    ("adapter", "settings", "said"),
    [
        (lora(use_dora=True), "", "its use_dora is True"),
        (lora(bias="all"), "", "its bias is all"),
        (lora(init_lora_weights="olora"), "", "its init_lora_weights is olora"),
        (IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "", "its peft_type is IA3"),
        (lora(modules_to_save=["norm"]), "", "no part of plain LoRA"),
        (lora(modules_to_save=["lm_head"]), "", "in its base they are tied"),
        (lora(), "method.rank=2", "below its rank of 4"),
        (lora(), "method.targets=v_proj", "method.targets leaves out model.layers.0.self_attn.q_proj"),
    ],
)
def test_an_adapter_that_cannot_be_continued_is_refused(tmp_path, adapter, settings, said):
    save_adapter(tmp_path / "adapter", save_model(tmp_path / "base", tie_word_embeddings=True), adapter)
    assert said in refusal(tmp_path / "adapter", tmp_path, *settings.split())


def test_a_missing_or_wrong_base_is_refused_with_the_way_on(tmp_path):
    save_adapter(adapter := tmp_path / "adapter", save_model(tmp_path / "base"), lora())
    (tmp_path / "base").rename(moved := tmp_path / "moved")
    assert f"model=BASE model.adapter={adapter}" in refusal(adapter, tmp_path)
    assert compose(None, [f"model={moved}", f"model.adapter={adapter}"]).method.rank == 4
    shutil.copy(moved / "config.json", adapter)  # as Axolotl leaves it
    assert "is missing" in refusal(adapter, tmp_path)
    other = save_model(tmp_path / "other", hidden_size=64)
    assert "is not of this base" in refusal(other, tmp_path, f"model.adapter={adapter}")
    shutil.copyfile(moved / "config.json", adapter / "adapter_model.safetensors")
    assert "cannot be read" in refusal(adapter, tmp_path)


def chat_model(folder, spare=0, **shape):
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(save_model(folder, vocab_size=len(tokenizer) + spare, **shape))
    return folder, len(tokenizer)


@pytest.mark.parametrize(("spare", "tied"), [(0, False), (1, True), (5, False)])
def test_new_rows_start_from_the_mean(tmp_path, spare, tied):
    base, known = chat_model(tmp_path / "base", spare, tie_word_embeddings=tied)
    data = save_rows(tmp_path / "rows.jsonl", [{"prompt": "Hello", "response": "<plan>four</plan>"}])
    config = config_of(base, f"data.path={data}", "model.new_tokens=[<plan>,</plan>]")
    assert {known, known + 1} <= set(prepare(config).tokens.train.labels)
    old, new = (AutoModelForCausalLM.from_pretrained(each) for each in (base, exported(config, tmp_path / "grown")))
    assert new.config.vocab_size == known + max(2, spare)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model, table)().weight for model in (old, new))
        assert torch.equal(after[:known], before[:known])
        torch.testing.assert_close(after[known : known + 2], before[:known].mean(0).expand(2, -1))
    assert AutoTokenizer.from_pretrained(tmp_path / "grown").encode("</plan>", add_special_tokens=False) == [known + 1]
    assert "has already" in refusal(tmp_path / "grown", tmp_path, "model.new_tokens=[<plan>]")


YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_a_changed_config_is_trained_and_exported(tmp_path, key):
    base, data = save_model(tmp_path / "base", initializer_range=0.2), save_rows(tmp_path / "rows.jsonl", ROWS)
    settings = [f"model.config.{key}.{name}={value}" for name, value in YARN.items()] + ["model.config.rope_theta=500"]
    by_hand = AutoModelForCausalLM.from_pretrained(base, rope_parameters=YARN | {"rope_theta": 500})
    expected, trainer = reference.mean_loss(by_hand, ROWS), trainer_of(base, data, *settings)
    assert abs(expected - reference.mean_loss(reference.load(base, "full"), ROWS)) > 1e-3
    assert trainer.step(1).loss == pytest.approx(expected, abs=1e-5)
    whole = exported(trainer.config, tmp_path / "whole")
    assert reference.mean_loss(reference.load(whole, "full"), ROWS) == pytest.approx(expected, abs=1e-5)
    written = json.loads((whole / "config.json").read_text())
    assert (written["rope_scaling"], written["rope_theta"]) == (YARN, 500), "as transformers 4 reads it"


def test_another_kind_of_rope_drops_the_old_ones_keys_in_any_spelling():
    old = {"rope_theta": 5.0, "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "factor": 8.0}}
    changes = {"rope_scaling": {"type": "linear", "factor": 2}, "sliding_window": 9}
    new = {
        "rope_theta": 5.0,
        "rope_scaling": {"rope_theta": 5.0, "rope_type": "linear", "factor": 2},
        "sliding_window": 9,
    }
    assert changed(old, changes) == changed(new, changes) == new
    assert changed({"text_config": old}, changes) == {"text_config": new}


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("rope_thta=5", "Did you mean rope_theta?"),
        ("rope_scaling.factor=2", "Set its rope_type too"),
        ("vocab_size=300", "model.new_tokens"),
        ("intermediate_size=96", "model.config cannot change the shapes"),
    ],
)
def test_a_change_that_cannot_work_is_refused(tmp_path, setting, said):
    assert said in refusal(save_model(tmp_path / "base"), tmp_path, f"model.config.{setting}")
