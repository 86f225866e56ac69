"""What a model is allowed, and what the user is told."""

import json
import logging
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from shardwise.commands.base_model import check_weights
from shardwise.commands.plan import plan
from shardwise.commands.preflight import check_targets
from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.doctor.training import reference
from shardwise.engines.ranks import Ranks
from shardwise.errors import UserError
from shardwise.model.attention import plain_kernel
from shardwise.stored import describe
from shardwise.worker.packing_check import check_packing
from tests.admission.enrol import ROWS, assert_steps, enrol, tensors_in, trainer_of
from tests.families import save_family
from tests.model.folders import edit_json, edit_tensors
from tests.parity.reference import mean_loss
from tests.processes import shardwise
from tests.tiny import config_of, save_model, save_rows, stored_weights

ATTENTION, MLP = "q_proj k_proj v_proj o_proj", "gate_proj up_proj down_proj"


def own_model(folder, **settings):
    shutil.copy(Path(__file__).with_name("own_model.py"), save_model(folder))
    classes = {"AutoConfig": "own_model.OwnConfig", "AutoModelForCausalLM": "own_model.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes, architectures=["OwnForCausalLM"], **settings)
    return folder


def trained(base, run, *settings):
    """What the command said, and the evaluation loss."""
    rows = save_rows(run.with_suffix(".jsonl"), ROWS)
    data = f"data.path={rows}", f"data.eval_path={rows}", "train.steps=2", "optim.lr=1e-2", "hardware=cpu"
    output = shardwise("train", f"model={base}", *data, *settings, f"run.dir={run}")
    return output, json.loads(shardwise("status", run, "--json"))["eval_loss"]


def test_trusted_code_runs_and_its_unknown_argument_is_not_ignored(tmp_path):
    base = own_model(tmp_path / "base", temper=0.5)
    output, loss = trained(base, tmp_path / "run", "model.trust_remote_code=true")
    assert "one at a time, with stock sdpa attention" in output and "does not know the argument `temper`" in output
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model", trust_remote_code=True)
    assert type(exported).__name__ == "OwnForCausalLM"
    assert mean_loss(exported, ROWS) == pytest.approx(loss, rel=1e-5)


def test_a_micro_batch_size_is_refused_where_sequences_go_one_at_a_time(tmp_path):
    settings = [f"model={save_family(tmp_path, 'bloom')}", "hardware=h100_80gb"]
    with pytest.raises(UserError, match=r"compute.micro_tokens=512 does not work.*one sequence at a time"):
        plan(None, [*settings, "compute.micro_tokens=512"])
    for allowed in ("auto", 1):
        assert plan(None, [*settings, f"compute.micro_tokens={allowed}"]).candidates[0].layout.micro_tokens == 1


def test_an_unknown_tensor_style_is_refused(tmp_path):
    settings = [
        f"model={own_model(tmp_path)}",
        "model.trust_remote_code=true",
        "hardware=h100_80gb",
        "cluster.devices=2",
    ]
    with pytest.raises(UserError, match=r"parallel.tensor=2 does not work.*style diagonal \(for mlp.up_proj\)"):
        plan(None, [*settings, "parallel.tensor=2"])
    assert "shared prefixes are computed once" in " ".join(plan(None, [*settings, "parallel.context=2"]).assumptions)


def test_auto_offers_only_the_axes_that_have_passed():
    def axes(model):
        settings = [f"model={model}", "hardware=a100_40gb", "cluster.devices=8", "data.max_length=262144"]
        return {axis for option in plan(None, settings).candidates for axis in option.layout.split_axes}

    assert axes("qwen3_8b") >= {"tensor", "context"}
    assert axes("qwen3_5_9b") == {"pipeline"}
    with pytest.raises(UserError, match=r"parallel.context=2 does not work.*recurrent or convolution"):
        plan(None, ["model=qwen3_5_9b", "hardware=h100_80gb", "cluster.devices=2", "parallel.context=2"])


def test_the_plan_says_what_is_not_calibrated_or_not_counted():
    said = " ".join(plan(None, ["model=qwen3_5_9b", "hardware=h100_80gb"]).assumptions)
    assert "not calibrated against any GPU run for recurrent" in said and "and not model.visual" in said
    assert "calibrated" not in " ".join(plan(None, ["model=llama3_8b", "hardware=h100_80gb"]).assumptions)


def test_a_model_is_admitted_and_its_files_are_checked_only_once(tmp_path, monkeypatch):
    config = config_of(base := save_model(tmp_path))
    check_weights(config, base, None)
    monkeypatch.setattr(describe.subprocess, "run", None)
    monkeypatch.setattr("shardwise.model.weights.ModelWeights", None)
    check_weights(config, base, None)
    edit_json(base / "config.json", rms_norm_eps=0.123)
    with pytest.raises(UserError, match="not callable"):
        check_weights(config, base, None)


def test_a_run_whose_packing_fails_on_the_real_weights_goes_on_one_sequence_at_a_time(tmp_path, caplog):
    base = save_family(tmp_path / "base", "lfm2")
    trainer = trainer_of(base, tmp_path, Ranks(0, 1, torch.device("cpu"), None))
    trainer.engine.model.kernel = lambda *args: 2 * plain_kernel(*args)
    with caplog.at_level(logging.WARNING):
        check_packing(trainer.engine, trainer.data.train)
    assert "packing changes a sequence's loss" in caplog.text
    trainer = type(trainer)(trainer.engine, trainer.data)
    assert_steps(trainer, reference.train(trainer.config, ROWS, ROWS)["steps"])


def test_a_packing_check_that_has_passed_is_made_again_only_when_something_changes(tmp_path):
    base = save_model(tmp_path / "base")
    trainer = trainer_of(base, tmp_path, Ranks(0, 1, torch.device("cpu"), None))
    engine, layout, passes = trainer.engine, trainer.engine.layout, []
    engine.model.register_forward_hook(lambda *_: passes.append(1))

    def is_checked():
        passes.clear()
        check_packing(engine, trainer.data.train, base)
        return bool(passes)

    assert [is_checked(), is_checked()] == [True, False]
    (base / "model.safetensors").touch()
    assert [is_checked(), is_checked()] == [True, False]
    engine.model.fast_paths.add("another")
    engine.model.kernel = lambda *args: 2 * plain_kernel(*args)
    for _ in range(2):  # a failure is not remembered
        engine.layout, engine.model.is_packed = layout, True
        assert (is_checked(), engine.model.is_packed) == (True, False)


@pytest.mark.parametrize(
    ("model", "targets", "expected"),
    [
        ("llama3_8b", "all", f"{ATTENTION} {MLP}"),
        ("mixtral_8x7b", "all", ATTENTION),
        ("mixtral_8x7b", "q_proj,up_proj", "q_proj"),
        ("gpt_oss_20b", "experts", "gate_up_proj down_proj"),
        ("qwen3_5_9b", "all", f"{ATTENTION} {MLP} in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj"),
        ("qwen3_5_9b", "linear_attn.out_proj", "out_proj"),
        ("deepseek_v3", "all", f"q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj {MLP}"),
        ("nemotron3_nano_30b", "all", f"{ATTENTION} in_proj up_proj down_proj"),
    ],
)
def test_lora_finds_its_layers(model, targets, expected):
    config = compose(None, [f"model={model}", "method=lora", f"method.targets={targets}"])
    check_targets(config, architecture := describe.model_architecture(config.model))
    assert {each.name for each in architecture.adapted(config.method).values()} == set(expected.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model=llama3_8b method.targets=q_proj,head", "has head, which names no layer.*q_proj, k_proj"),
        ("model=llama3_8b method.targets=all,experts", "has experts, which names no layer"),
        (
            "model=deepseek_v3 method.targets=q_proj",
            "has q_proj.*q_a_proj, q_b_proj.*experts, embed_tokens, lm_head, or all",
        ),
        ("model=gpt_oss_20b method.targets=q_proj,up_proj", "has up_proj"),
        ("model=gpt_oss_20b method.targets=experts method.dropout=0.1", "method.dropout does not work"),
    ],
)
def test_a_target_that_matches_nothing_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        plan(None, ["method=lora", *settings.split()])


@pytest.mark.parametrize("kind", ["gemma3", "gpt2", "qwen3_5"])
def test_qlora(tmp_path, kind):
    enrol(save_family(tmp_path / "base", kind), tmp_path, "method=qlora")


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_vision_models_export_is_whole_and_loads_as_either_class(tmp_path, method):
    base = save_family(tmp_path / "base", "qwen3_5")
    edit_tensors(base, {"mtp.fc.weight": torch.randn(32, 64).bfloat16()})
    (base / "preprocessor_config.json").write_text("{}")
    _, loss = trained(base, run := tmp_path / "run", f"method={method}")
    whole = Path(shardwise("export", run, "--merge", "--output", tmp_path / "whole").strip())

    before, after = tensors_in(base), tensors_in(whole)
    assert after.keys() == before.keys() and (whole / "preprocessor_config.json").is_file()
    untouched = [name for name in before if name.startswith(("mtp.", "model.visual."))]
    assert len(untouched) > 10
    torch.testing.assert_close(
        [after[name] for name in untouched], [before[name] for name in untouched], rtol=0, atol=0
    )
    for load in (
        partial(reference.load, method="full"),
        partial(AutoModelForCausalLM.from_pretrained, dtype="float32"),
    ):
        models = [load(whole)]
        if method == "lora":
            from peft import PeftModel

            models.append(PeftModel.from_pretrained(load(base), run / "model"))
        assert [mean_loss(model, ROWS) for model in models] == pytest.approx([loss] * len(models), rel=1e-5)


def test_mxfp4_loads_as_transformers_unpacks_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    base, changes, expected = save_family(tmp_path / "base", "gpt_oss"), {}, {}
    for name, weight in tensors_in(base).items():
        if name.endswith("_proj"):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            exponents = torch.randint(119, 123, codes.shape[:-1], dtype=torch.uint8)
            changes |= {name: None, f"{name}_blocks": codes, f"{name}_scales": exponents}
            expected[name] = convert_moe_packed_tensors(codes, exponents)
    edit_tensors(base, changes)
    edit_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    stored = stored_weights(base)
    assert len(expected) == 4
    torch.testing.assert_close(
        {name: stored.get(name, each.shape) for name, each in expected.items()}, expected, rtol=0, atol=0
    )

    _, loss = trained(base, tmp_path / "run")
    assert mean_loss(reference.load(tmp_path / "run/model", "full"), ROWS) == pytest.approx(loss, rel=1e-5)
    edit_tensors(base, {f"{next(iter(expected))}_scales": None})
    with pytest.raises(UserError, match=r"has no model.layers.0.mlp.experts"):
        check_weights(config_of(base), base, None)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("qwen3_moe", "model.layers.1.mlp.experts.3.up_proj.weight"),
    ],
)
def test_a_missing_buffer_or_expert_is_named(tmp_path, kind, name):
    edit_tensors(base := save_family(tmp_path, kind), {name: None})
    with pytest.raises(UserError, match=f"has no {name}"):
        check_weights(config_of(base), base, None)


def test_an_example_beyond_a_table_of_positions_is_refused_until_the_advice_is_followed(tmp_path, caplog):
    base, rows = save_family(tmp_path / "base", "gpt2", max_position_embeddings=40), tmp_path / "rows.jsonl"
    save_rows(rows, [{"input_ids": list(range(n)), "labels": list(range(n))} for n in (50, *range(5, 35))])
    output = shardwise("train", f"model={base}", f"data.path={rows}", f"run.dir={tmp_path / 'run'}", expect=2)
    assert "a table of only 40 positions. Set data.max_length=40" in output
    config = config_of(base, f"data.path={rows}", "data.max_length=40")
    check_weights(config, base, prepare(config))
    assert "positions" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (
            "granitemoehybrid",
            "in_proj input_linear output_linear",
        ),  # a GPU's kernel reads out_proj directly
        ("qwen3_5_moe_text", f"{MLP} in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj"),  # as wide as the router
    ],
)
def test_lora_leaves_out_routers_and_what_fused_kernels_read(tmp_path, kind, expected):
    config = config_of(base := save_family(tmp_path, kind), "method=lora")
    first = describe.folder_architecture(base, config.model).layers[0]
    assert {each.name for each in first.adapted(config.method)} == set(expected.split())


def test_dynamic_rope_gives_each_sequence_the_frequencies_of_its_own_length(tmp_path):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 11}
    base = save_model(tmp_path / "base", initializer_range=0.2, **rope)
    trainer = trainer_of(base, tmp_path, Ranks(0, 1, torch.device("cpu"), None))
    fresh = [reference.summed_loss(reference.load(base, "full"), row).item() for row in ROWS]
    assert trainer.evaluate()["loss"].mean() == pytest.approx(sum(fresh) / reference.label_count(ROWS), rel=1e-6)
