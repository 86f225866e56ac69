"""Shardwise's list of the engines' options is held to the installed libraries' own schemas."""

import copy
import dataclasses
import inspect
from typing import get_args

import pytest
from pydantic import BaseModel

from shardwise.config import compose
from shardwise.config.schema.options import classify
from shardwise.engines.zero.settings import deepspeed_settings, with_options
from shardwise.spec.layout import Layout
from shardwise.spec.options import AIO, DEEPSPEED, FSDP, OPTIONS, ZERO
from shardwise.spec.tables import STRATEGIES
from shardwise.spec.tuning import FsdpTuning
from shardwise.stored.describe import model_architecture


def fields_of(model, prefix=""):
    for name, field in model.model_fields.items():
        inner = [each for each in get_args(field.annotation) if isinstance(each, type) and issubclass(each, BaseModel)]
        if inner and name.startswith("offload_"):
            yield from fields_of(inner[0], f"{name}.")
        else:
            yield prefix + name, field


def names_under(prefix):
    return {key.removeprefix(f"{prefix}.") for key in OPTIONS if key.startswith(prefix)}


def test_every_option_of_zero_is_classed_with_its_type_and_under_both_names():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    tunable = set()
    for name, field in fields_of(DeepSpeedZeroConfig):
        (verdict,) = {classify(DEEPSPEED, f"zero_optimization.{each}") for each in (name, field.alias or name)}
        assert verdict.kind != "unknown", name
        if verdict.kind == "tunable":
            tunable.add(field.alias or name)
            assert field.annotation in ((int,) if OPTIONS[verdict.key].numbers else (bool, bool | None)), name
    assert tunable == names_under(ZERO)


def test_every_key_that_deepspeed_reads_is_classed():
    from deepspeed.runtime.config import DeepSpeedConfig
    from deepspeed.runtime.swap_tensor.aio_config import AIO_DEFAULT_DICT

    asked = set()

    class Watched(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def keys(self):
            return self

        def __copy__(self):
            return self

    DeepSpeedConfig(Watched(train_batch_size=1))
    assert {"aio", "zero_optimization", "gradient_clipping"} < asked
    assert {key for key in asked if classify(DEEPSPEED, key).kind == "unknown"} == {"zero_optimization"}
    assert AIO_DEFAULT_DICT.keys() == names_under(AIO) | {"use_gds"}
    for name in names_under(AIO):
        assert type(AIO_DEFAULT_DICT[name]) is (int if OPTIONS[f"{AIO}.{name}"].numbers else bool)


@pytest.mark.parametrize("end", [0, -1])
def test_deepspeed_takes_each_option_at_its_bounds(end):
    from deepspeed.runtime.config import DeepSpeedConfig

    values = {key: (option.numbers or (False, True))[end] for key, option in OPTIONS.items() if "fsdp" not in key}
    config = compose(None, ["model=llama3_8b", "offload=nvme", "offload.path=/scratch"]).replace(values)
    layout = Layout(STRATEGIES["zero3"], offload="nvme")
    parsed = DeepSpeedConfig(deepspeed_settings(config, layout, model_architecture(config.model)))
    for key, value in values.items():
        *sections, name = key.removeprefix(f"{ZERO}.").removeprefix("stage3_").split(".")
        section = vars(getattr(parsed.zero_config, sections[0]) if len(sections) == 1 else parsed.zero_config)
        assert (parsed.aio_config if key.startswith(AIO) else section)[name] == value, key


def test_options_are_laid_over_a_json():
    settings = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}
    before, nvme = copy.deepcopy(settings), ["offload=nvme", "offload.path=/scratch"]
    assert with_options(settings, compose(None, nvme)) == before
    config = compose(None, [*nvme, "strategy.deepspeed.max_in_cpu=1e9", "offload.aio.thread_count=2"])
    assert with_options(settings, config) == before | {
        "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "max_in_cpu": 10**9}},
        "aio": {"intra_op_parallelism": 2},
    }
    assert settings == before


def test_every_option_of_fsdp_is_classed():
    from accelerate import FullyShardedDataParallelPlugin
    from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

    names = {name.removeprefix("set_") for name in vars(FSDPModule) if name.startswith("set_")}
    names |= inspect.signature(fully_shard).parameters.keys() - {"module"}
    names |= {field.name for policy in (CPUOffloadPolicy, MixedPrecisionPolicy) for field in dataclasses.fields(policy)}
    assert names_under(FSDP) == FsdpTuning.__dataclass_fields__.keys() <= names
    names |= FullyShardedDataParallelPlugin.__dataclass_fields__.keys()
    assert [name for name in names if classify(FSDP, name).kind == "unknown"] == []
