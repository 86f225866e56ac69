import json

import pytest

from docs.presets import record
from shardwise.config import compose
from shardwise.config.groups import group_choices
from shardwise.config.schema.learning import Method, Model
from shardwise.errors import UserError
from shardwise.spec.timetable import layers_per_stage
from shardwise.stored.describe import PRESET_FOLDER, model_architecture
from tests.tiny import SHAPE

PUBLISHED = {
    "llama2_7b": 6_738_415_616,
    "llama2_13b": 13_015_864_320,
    "llama2_70b": 68_976_648_192,
    "llama3_1b": 1_235_814_400,
    "llama3_3b": 3_212_749_824,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "llama3_405b": 405_853_388_800,
    "mistral_7b": 7_248_023_552,
    "mistral_7b_v01": 7_241_732_096,
    "mistral_nemo": 12_247_782_400,
    "mixtral_8x7b": 46_702_792_704,
    "qwen2_5_7b": 7_615_616_512,
    "qwen3_4b": 4_022_468_096,
    "qwen3_8b": 8_190_735_360,
    "smollm2_135m": 134_515_008,
    "tinyllama_1b": 1_100_048_384,
    "deepseek_v3": 671_026_404_352,
    "gpt_oss_20b": 20_914_757_184,
    "gpt_oss_120b": 116_829_156_672,
}
# In billions, as the makers round them. Of a vision model, the text part.
ROUNDED = {"gemma3_27b": 27, "gemma4_31b": 31, "glm4_5_air": 106, "mistral_small_3_1": 24, "nemotron3_nano_30b": 31.6}
ROUNDED |= {"qwen3_5_9b": 9, "qwen3_5_35b_a3b": 35}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 2.0}
LONG_ROPE |= {"original_max_position_embeddings": 128}


def preset(name):
    return model_architecture(compose(None, [f"model={name}"]).model)


def shape_of(folder, config):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return model_architecture(Model(name=str(folder)))


def test_every_preset_has_its_published_parameter_count():
    counts = {name: preset(name).parameters for name in group_choices("model")}
    assert counts == PUBLISHED | {name: pytest.approx(count * 1e9, rel=0.02) for name, count in ROUNDED.items()}


def test_a_presets_base_model_needs_no_download():
    assert model_architecture(Model(name="meta-llama/Llama-3.1-70B")).parameters == PUBLISHED["llama3_70b"]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "mistral", "tie_word_embeddings": True, "head_dim": 16},
        {"model_type": "qwen2"},
        {"model_type": "qwen3", "attention_bias": True},
        {"model_type": "mixtral", "num_local_experts": 4},
    ],
    ids=lambda config: config["model_type"],
)
def test_counts_agree_with_the_model_that_transformers_builds(tmp_path, config):
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = shape_of(tmp_path, SHAPE | config)
    parameters = dict(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).named_parameters())
    sizes = [parameter.numel() for parameter in parameters.values()]
    assert (shape.parameters, shape.largest_parameter) == (sum(sizes), max(sizes))
    assert shape.parameter_shapes == {name: tuple(parameter.shape) for name, parameter in parameters.items()}


def test_the_presets_windows():
    windows = {name: {layer.window for layer in preset(name).layers} for name in group_choices("model")}
    assert {name: found for name, found in windows.items() if found != {None}} == {
        "mistral_7b_v01": {4096},
        **{name: {1024, None} for name in ("gemma3_27b", "gemma4_31b")},
        **{name: {128, None} for name in ("gpt_oss_20b", "gpt_oss_120b")},
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", group_choices("model"))
def test_a_presets_record_is_current(name):
    shipped, fresh = (json.loads(text) for text in ((PRESET_FOLDER / f"{name}.json").read_text(), record(name)))
    for fields in (shipped, fresh):  # the reasons hold measured differences
        fields["obstacles"] = sorted(fields.get("obstacles", ()))
    assert shipped == fresh, "run `python -m docs.presets`"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, (False, False)),
        ({"attention_dropout": 0.1, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, (True, False)),
        ({"router_jitter_noise": 0.1, "rope_parameters": LONG_ROPE}, (True, True)),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, (False, True)),
    ],
)
def test_what_makes_the_result_depend_on_the_layout_is_known(tmp_path, config, expected):
    shape = shape_of(tmp_path, SHAPE | {"model_type": "mixtral"} | config)
    assert (shape.dropout, shape.length_dependent_rope) == expected


def test_adapters_are_counted_as_peft_reports_them():
    assert preset("llama2_7b").trainable_parameters(Method(name="lora", rank=8, targets="q_proj v_proj")) == 4_194_304
    assert preset("llama3_8b").trainable_parameters(Method(name="lora", rank=16)) == 41_943_040


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "is an encoder: its tokens see those after them"),
        ({"model_type": "distilbert"}, "is an encoder, or no language model"),
        ({"model_type": "t5"}, "is an encoder-decoder"),
        ({"model_type": "bart"}, "is an encoder-decoder"),
        ({"model_type": "lama"}, "type lama, which transformers 5.* does not know.*upgrade"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "its own code.*trust_remote_code=true"),
        ({"vocab_size": 9}, "has no model_type"),
        (SHAPE | {"model_type": "llama", "num_attention_heads": 0}, "cannot be built from its config.json"),
        ("{", "not a model's config"),
        ("[]", "not a model's config"),
    ],
)
def test_a_config_that_cannot_be_used_is_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        shape_of(tmp_path, config)


def test_the_stage_with_the_head_gets_fewer_layers():
    assert layers_per_stage(preset("llama3_8b"), 4) == (8, 9, 9, 6)
    assert layers_per_stage(preset("llama3_1b"), 16) == (1,) * 16
    assert sum(layers_per_stage(preset("llama3_405b"), 16)) == 126
