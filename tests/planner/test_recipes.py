"""Each recipe that names its hardware fits it, and trains a tiny model."""

import json

import pytest

from shardwise.config import compose
from shardwise.config.groups import group_choices
from shardwise.config.recipes import read_recipe
from shardwise.planner.resolve import resolve
from tests.processes import shardwise
from tests.tiny import save_model, save_rows, token_rows

RECIPES = [
    name for name in group_choices("") if not name.startswith(("demo", "tutorial")) and not read_recipe(name).sweep({})
]


@pytest.mark.parametrize("name", RECIPES)
def test_it_fits_its_hardware(name):
    assert "hardware" in read_recipe(name).written({})
    prediction = resolve(compose(name), None).prediction
    assert prediction.fits
    assert prediction.busy_share == 1


def test_the_recipes_that_step_up_need_to():
    plain = ["hardware.must_fit=false", "compute.offload_activations=false", "compute.mlp_tiles=1"]
    for name, lesser in [
        ("zero2", "strategy=ddp"),
        ("zero3", "strategy=zero2"),
        ("lora_24gb", "method=full"),
        ("qlora_70b", "method=lora"),
        ("cpu_offload", "offload=none"),
        ("nvme_offload", "offload=cpu"),
        ("long_context", "parallel.context=1"),
        ("llama405b", "parallel.tensor=1"),
    ]:
        assert not resolve(compose(name, [lesser, *plain]), None).prediction.fits, name


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.system if "nvme" in name else pytest.mark.slow) for name in RECIPES]
)
def test_it_trains(tmp_path, name):
    model, rows = save_model(tmp_path / "model"), save_rows(tmp_path / "rows.jsonl", token_rows(16))
    tiny = f"model.name={model} data.path={rows} data.max_length=64 train.steps=2 offload.path={tmp_path}"
    degrees = [f"parallel.{axis}=2" for axis, degree in compose(name).parallel.degrees.items() if degree > 1]
    here = ["hardware=cpu", "cluster.nodes=1", "cluster.devices=2", f"run.dir={tmp_path / 'run'}"]
    shardwise("train", name, *tiny.split(), *here, *degrees)

    state = json.loads((tmp_path / "run/run.json").read_text())
    assert (state["state"], state["step"]) == ("finished", 2)
    assert any(tmp_path.glob("run/model/*.safetensors"))
    (launch,) = state["launches"]
    assert launch["predicted"]["tokens_per_s_per_device"] > 0 and launch["measured"]
