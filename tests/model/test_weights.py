"""The weights are the model's, or there is no launch."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shardwise.checkpoint.export import export
from shardwise.commands.base_model import check_weights
from shardwise.engines.native import fill
from shardwise.errors import UserError
from shardwise.model.build import allocate, meta_model
from shardwise.model.generate import TextGenerator
from shardwise.model.quantised import QuantisedLinear
from shardwise.spec.architecture import ModulePaths
from shardwise.stored.describe import folder_architecture, model_architecture
from tests.model.folders import (
    FP8_GROUPS,
    edit_json,
    edit_tensors,
    run_config,
    save_chat_model,
    stopped_run,
    store_as_fp8,
    store_in_four_bits,
)
from tests.tiny import blueprint_of, save_model, weights_of

EMBEDDING, HEAD = ModulePaths().embedding_weight, ModulePaths().head_weight

QUERY = "model.layers.0.self_attn.q_proj.weight"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("original"))


@pytest.fixture
def base(original, tmp_path):
    return shutil.copytree(original, tmp_path / "base")


def check(base, *settings):
    check_weights(run_config(base, *settings), base, None)


def loaded(base, *settings):
    """As a worker holds it."""
    model = meta_model(blueprint_of(base, *settings))
    allocate(model, CPU, CPU)
    with torch.no_grad():
        fill(model, weights_of(base))
    return model


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY: None}, f"has no {QUERY}"),
        ({HEAD: None}, "has no lm_head.weight.*tie_word_embeddings"),
        ({QUERY: torch.empty(0)}, f"has an empty {QUERY}"),
        ({QUERY: torch.ones(32, 16)}, rf"gives {QUERY} the shape \(32, 16\).*needs \(32, 32\)"),
        ({QUERY: torch.ones(32, 32, dtype=torch.int8)}, f"stores {QUERY} as I8.*names no quantisation"),
        ({QUERY: torch.ones(32, 32).to(torch.float8_e4m3fn)}, f"stores {QUERY} as F8_E4M3"),
        ({QUERY: None, QUERY.replace("weight", "qweight"): torch.ones(4)}, "AWQ, GPTQ"),
        ({f"{QUERY}_scale": torch.ones(1)}, f"has {QUERY}_scale, for which"),
        ({QUERY.replace("weight", "bias"): torch.ones(32)}, "has .*q_proj.bias, for which"),
        ({QUERY.replace(".0.", ".2."): torch.ones(32, 32)}, "has model.layers.2"),
        ({EMBEDDING: None, f"_orig_mod.{EMBEDDING}": torch.ones(1)}, "names begin with _orig_mod."),
    ],
)
def test_tensors_that_are_not_the_models_are_refused(base, changes, message):
    edit_tensors(base, changes)
    with pytest.raises(UserError, match=message):
        check(base)


def test_what_transformers_ignores_is_ignored(base, caplog):
    edit_tensors(base, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    edit_json(base / "config.json", quantization_config={"load_in_4bit": True})  # as merging QLoRA can leave it
    check(base)
    assert not caplog.text
    assert sum(isinstance(module, QuantisedLinear) for module in loaded(base, "method=qlora").modules()) == 14


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}, "model-2.safetensors is missing"),
        ({"weight_map": {"a": "model-1.safetensors", "b": "model-cut.safetensors"}}, "model-cut.* cut short"),
        ({}, "index.json is damaged"),
    ],
)
def test_an_incomplete_download_is_refused(base, index, message):
    shard = (base / "model.safetensors").rename(base / "model-1.safetensors")
    (base / "model-cut.safetensors").write_bytes(shard.read_bytes()[:-1])
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=message):
        check(base)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, "bitsandbytes 8-bit"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, "pack-quantized"),
        (
            {
                "compression_config": {
                    "quant_method": "compressed-tensors",
                    "config_groups": FP8_GROUPS,
                    "transform_config": {"config_groups": {"R1": {}}},
                }
            },
            "compressed-tensors",
        ),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
    ],
)
def test_other_schemes_are_refused_by_name_without_the_weights(base, settings, name):
    (base / "model.safetensors").unlink()
    edit_json(base / "config.json", **settings)
    with pytest.raises(UserError, match=f"quantised with .*{name}.*method=qlora"):
        model_architecture(run_config(base).model)


@pytest.mark.parametrize(
    ("store", "changes", "message"),
    [
        ("fp8", {f"{QUERY}_scale_inv": None}, f"has no {QUERY}_scale_inv"),
        ("fp8", {f"{QUERY}_scale_inv": torch.ones(2, 2)}, r"scales of shape \(2, 2\)"),
        ("fp8", {f"{QUERY}_scale_inv": torch.ones(2, 3, dtype=torch.uint8)}, "has U8 scales"),
        ("fp8", {QUERY: torch.ones(32, 32)}, f"has {QUERY}_scale_inv, for which"),
        ("4-bit", {f"{QUERY}.absmax": None}, f"has no {QUERY}.absmax"),
        ("4-bit", {f"{QUERY}.absmax": torch.ones(3)}, "has 12 bytes in .*absmax, not 64"),
        ("4-bit", {f"{QUERY}.quant_state.bitsandbytes__nf4": None}, f"stores {QUERY} as U8"),
        ("4-bit", {f"{QUERY}.quant_state.bitsandbytes__nf4": torch.ones(3, dtype=torch.uint8)}, "is damaged"),
    ],
)
def test_a_quantised_weight_needs_its_scales(base, store, changes, message):
    store_as_fp8(base, "blocks") if store == "fp8" else store_in_four_bits(base)
    edit_tensors(base, changes)
    with pytest.raises(UserError, match=message):
        check(base)


def test_floats_under_an_fp8_config_are_refused(base):
    edit_json(base / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(UserError, match="has no FP8 tensor"):
        check(base)


STORES = {
    "fp8-blocks": lambda folder: store_as_fp8(folder, "blocks"),
    "fp8-tensor": lambda folder: store_as_fp8(folder, "tensor"),
    "fp8-rows": lambda folder: store_as_fp8(folder, "rows"),
    "nf4": store_in_four_bits,
    "nf4-double": lambda folder: store_in_four_bits(folder, compress_statistics=True, quant_storage=torch.bfloat16),
    "fp4": lambda folder: store_in_four_bits(folder, quant_type="fp4", blocksize=128),
}


def quantised_with_twin(base, store):
    """Quantises `base`, and returns a folder of floats with the values that it then stands for."""
    twin = shutil.copytree(base, base.with_name("twin"))
    edit_tensors(twin, STORES[store](base))
    return twin


@pytest.mark.parametrize("store", STORES)
def test_a_quantised_model_loads_as_the_values_that_it_stands_for(tmp_path, store):
    base = save_model(tmp_path / "base", "mixtral", num_local_experts=2)
    twin = quantised_with_twin(base, store)
    check(base)
    torch.testing.assert_close(loaded(base).stock_parameters(), dict(stock(twin)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("store", ["nf4-double", "fp4"])
def test_qlora_keeps_the_stored_codes_and_the_skipped_layers(base, store):
    expected, model = stock(quantised_with_twin(base, store)), loaded(base, "method=qlora")
    layers = {name: module for name, module in model.stock.named_modules() if name.endswith(".base_layer")}
    assert sum(isinstance(layer, QuantisedLinear) for layer in layers.values()) == 10
    for name, layer in layers.items():
        weight = expected[name.replace("base_layer", "weight")]
        torch.testing.assert_close(layer(torch.eye(weight.shape[1])).T, weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("store", "method"), [("fp8-blocks", "lora"), ("fp4", "qlora"), ("fp8-rows", "qlora")])
def test_training_chat_and_the_merge_see_the_same_weights(base, store, method):
    STORES[store](base)
    run = stopped_run(base, f"method={method}")
    adapter, merged = export(run.path), export(run.path, merge=True)
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    speaker, tokens = (
        TextGenerator(run.config(), base, run.skeleton, adapter),
        torch.arange(9)[None],
    )
    torch.testing.assert_close(
        speaker.model(tokens).logits, AutoModelForCausalLM.from_pretrained(merged)(tokens).logits
    )
    trained = loaded(base, f"method={method}").part("layers")[0].self_attn.q_proj.base_layer
    spoken = speaker.model.model.layers[0].self_attn.q_proj.base_layer
    torch.testing.assert_close(trained(torch.eye(32)), spoken(torch.eye(32)))


@pytest.mark.parametrize("stored", ["embedding", "head", "both alike", "one row differs"])
def test_the_files_decide_the_tie_as_in_transformers(base, stored):
    embedding = load_file(base / "model.safetensors")[EMBEDDING]
    changes = {
        "embedding": {HEAD: None},
        "head": {EMBEDDING: None},
        "both alike": {HEAD: embedding},
        "one row differs": {HEAD: embedding.index_fill(0, torch.tensor(77), 1)},
    }
    edit_tensors(base, changes[stored])
    edit_json(base / "config.json", tie_word_embeddings=True)
    reference = AutoModelForCausalLM.from_pretrained(base)
    tied = reference.lm_head.weight is reference.model.embed_tokens.weight
    assert tied == (stored != "one row differs")

    check(base)
    assert model_architecture(run_config(base).model).tied == tied
    assert_equal(loaded(base).stock_parameters(), reference.named_parameters())
    exported = export(stopped_run(base, change=0).path)
    assert json.loads((exported / "config.json").read_text())["tie_word_embeddings"] == tied
    assert_equal(stock(exported), reference.state_dict())


def test_a_run_that_began_tied_stays_tied(base):
    """Earlier releases took the config's word for it."""
    head = load_file(base / "model.safetensors")[HEAD]
    edit_json(base / "config.json", tie_word_embeddings=True)
    edit_tensors(base, {HEAD: None})
    run = stopped_run(base)
    edit_tensors(base, {HEAD: head})
    assert folder_architecture(base, run.config().model, run.skeleton).tied
    assert HEAD not in load_file(export(run.path) / "model.safetensors")
