import pytest

from shardwise.commands.plan import plan
from shardwise.config import compose
from shardwise.planner.resolve import resolve, step_down

LORA = "model=llama3_8b hardware=h100_80gb cluster.devices=1 method=lora data.max_length=4096"


def resolved(settings):
    return resolve(compose(None, settings.split()), None)


@pytest.mark.parametrize(
    ("settings", "compiles"),
    [
        (LORA, True),
        (f"{LORA} train.steps=2000", True),
        (f"{LORA} train.steps=20", False),
        (f"{LORA} train.steps=20 compute.compile=true", True),
        (f"{LORA} train.steps=2000 compute.compile=false", False),
        (f"{LORA} compute.precision=fp32", False),
        (f"{LORA} strategy=zero2", True),
        (f"{LORA} strategy=zero3", False),
        (f"{LORA} model=mixtral_8x7b cluster.devices=4", False),
        ("hardware=cpu data.max_length=64 train.steps=1000000", False),
    ],
)
def test_auto_compiles_on_a_gpu_where_it_works_and_pays(settings, compiles):
    result = resolved(settings)
    assert result.config.compute.compile is result.prediction.compiled is compiles
    assert ("compiled" in result.summary) == compiles


def test_a_short_run_is_compiled_if_it_fits_only_so():
    fixed = f"{LORA} train.steps=2 strategy=ddp compute.micro_tokens=8192 compute.gradient_checkpointing=none"
    eager = plan(None, f"{fixed} compute.compile=false".split()).candidates[0].prediction["memory_gib"]["total"]
    assert resolved(f"{fixed} hardware.memory_gib={eager * 1.2}").config.compute.compile is False
    assert resolved(f"{fixed} hardware.memory_gib={eager * 0.99}").config.compute.compile is True


def test_no_auto_is_left_after_a_step_down():
    asked = compose(None, LORA.split())
    assert step_down(asked, resolve(asked, None).config, None).config.compute.compile is True


def test_a_layout_that_cannot_be_compiled_is_planned_as_eager_whatever_is_asked():
    asked, eager = (resolved(f"{LORA} strategy=zero3 compute.compile={value}") for value in ("true", "false"))
    assert asked.prediction == eager.prediction
