"""Models of many types train as plain transformers does, one example at a time."""

import pytest

from shardwise.stored.describe import folder_architecture
from tests.admission.enrol import enrol
from tests.families import FAMILIES, save_family
from tests.tiny import config_of

NOT_SHARED = {"bloom": "single", "llama4_text": "single", "phi3": "packed"}
ALL_AXES = {"gemma3", "gemma3_text", "phi3", "olmo3", "granite", "qwen3_moe", "mistral3", "glm4", "deepseek_v3"}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_trains_and_exports_like_the_stock_model(tmp_path, kind):
    base = save_family(tmp_path / "base", kind)
    model = folder_architecture(base, config_of(base).model)
    assert model.packing == NOT_SHARED.get(kind, "shared"), model.packing_reason
    assert kind not in ALL_AXES or not model.obstacles.keys() & {"tensor", "context", "pipeline"}, model.obstacles

    engine, _ = enrol(base, tmp_path / "full", "compute.gradient_checkpointing=selective")
    assert model.parameters == sum(parameter.numel() for parameter in engine.model.parameters())
    targets = "method.targets=all,experts" if model.has_experts else "method.targets=all"
    engine, _ = enrol(base, tmp_path / "lora", "method=lora", targets)
    assert model.trainable_parameters(engine.config.method) == sum(each.numel() for each in engine.trained.values())
