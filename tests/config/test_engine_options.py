"""`strategy.deepspeed`, `strategy.fsdp` and `offload.aio`, as they are typed."""

import re

import pytest

from shardwise.config import compose
from shardwise.config.schema import schema_fields
from shardwise.config.schema.options import classify
from shardwise.config.schema.refused_options import REFUSED
from shardwise.config.validate import read_config
from shardwise.errors import UnrunnableError, UserError
from shardwise.spec.options import DEEPSPEED, FSDP, OPTIONS, ZERO

NVME = "offload=nvme offload.path=/scratch"
PREFETCH = f"{ZERO}.stage3_prefetch_bucket_size"


def asked(settings, recipe=None):
    return compose(recipe, settings.split())


@pytest.mark.parametrize("name", [PREFETCH, f"{ZERO}.prefetch_bucket_size", f"{DEEPSPEED}.prefetch_bucket_size"])
@pytest.mark.parametrize("value", ["5e8", "500000000", "500_000_000", "0.5e9"])
def test_an_option_has_one_name_however_it_is_spelled(name, value):
    options = asked(f"strategy=zero3 {name}={value}").options
    assert options == {PREFETCH: 500_000_000} and type(options[PREFETCH]) is int


def test_options_survive_a_runs_config_and_can_be_dropped_from_it(tmp_path):
    config = asked(f"strategy=zero3 {NVME} {PREFETCH}=5e8 {ZERO}.overlap_comm=false offload.aio.queue_depth=32")
    (path := tmp_path / "config.yaml").write_text(config.to_yaml())
    assert read_config(path).options == config.options == asked("", str(path)).options
    assert config.learned() == asked("").learned()
    for dropped in (f"{PREFETCH}=null", f"{PREFETCH}=auto"):
        assert asked(dropped, str(path)).options.keys() == config.options.keys() - {PREFETCH}
    assert asked(f"{ZERO}=null", str(path)).options == {"offload.aio.queue_depth": 32}
    with pytest.raises(UnrunnableError, match=re.escape("strategy.deepspeed=null drops")):
        asked("strategy=ddp offload=none", str(path))
    assert asked("strategy=ddp offload=none strategy.deepspeed=null offload.aio=null", str(path)).options == {}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (f"{ZERO}.reduce_buket_size=5", f"Did you mean {ZERO}.reduce_bucket_size?"),
        (f"{DEEPSPEED}.zero.overlap_comm=true", f"Did you mean {ZERO}.overlap_comm?"),
        (f"{ZERO}.offload_param.pin_memry=true", f"Did you mean {ZERO}.offload_param.pin_memory?"),
        (f"{ZERO}.reduce_bucket_size.x=5", "no such option"),
        (f"{ZERO}.zzz=null", "no such option"),
        ("offload.aio.que_depth=4", "Did you mean offload.aio.queue_depth?"),
        (f"{DEEPSPEED}.pin_memory=true", f"{ZERO}.offload_optimizer.pin_memory or {ZERO}.offload_param.pin_memory"),
        (f"{ZERO}=3", "is a section"),
        (f"{DEEPSPEED}=ds.json", "shardwise import"),
        (f"{DEEPSPEED}.aio.block_size=4096", "offload.aio.block_size"),
        (f"{ZERO}.reduce_bucket_size=0", "a whole number from 1"),
        (f"{ZERO}.reduce_bucket_size=1.5", "a whole number"),
        (f"{ZERO}.reduce_bucket_size=true", "a whole number"),
        (f"{ZERO}.reduce_bucket_size=1e999", "a whole number"),
        (f"{ZERO}.overlap_comm=2", "true or false"),
        ("offload.aio.block_size=5000", "a multiple of 4,096"),
        (f"{DEEPSPEED}.train_batch_size=8", "train.batch_size"),
        (f"{DEEPSPEED}.gradient_clipping=1", "optim.max_grad_norm"),
        (f"{DEEPSPEED}.bf16.enabled=true", "compute.precision"),
        (f"{DEEPSPEED}.optimizer.params.lr=auto", "optim.lr"),
        (f"{ZERO}.stage=2", "Set strategy."),
        (f"{ZERO}.offload_param.device=cpu", "Set offload."),
        (f"{ZERO}.zero_quantized_gradients=true", "change what is learned"),
        (f"{ZERO}.round_robin_gradients=true", "checkpoints"),
        (f"{FSDP}.fsdp_sharding_strategy=FULL_SHARD", "Set strategy."),
        (f"{FSDP}.forward_prefetch=true", f"{FSDP}.modules_to_forward_prefetch"),
        (f"{FSDP}.reshard_after_forward=8", "fsdp_hybrid_shard"),
    ],
)
def test_a_mistake_is_named_with_its_fix(settings, said):
    with pytest.raises(UserError, match=re.escape(said)) as refused:
        asked(settings)
    assert settings.split()[-1] in str(refused.value) and not isinstance(refused.value, UnrunnableError)


def test_one_file_may_not_give_an_option_two_values(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"{PREFETCH}: 1\n{ZERO}.prefetch_bucket_size: 2")
    with pytest.raises(UserError, match=re.escape(f"Write it as {PREFETCH}, once")):
        compose(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (f"strategy=zero2 {PREFETCH}=5", "Use strategy=zero3"),
        (f"strategy=zero0 {ZERO}.reduce_bucket_size=5", "under strategy=zero0"),
        (f"strategy=zero1 compute.precision=bf16 {ZERO}.reduce_bucket_size=5", "another optimizer"),
        (f"strategy=zero2 offload=cpu_optimizer {ZERO}.contiguous_gradients=false", "always on"),
        (f"{ZERO}.reduce_scatter=false {ZERO}.use_multi_rank_bucket_allreduce=true", "with reduce_scatter=false"),
        (f"{PREFETCH}=5 {ZERO}.allgather_sequential=true", "sets it to 1"),
        (f"offload=cpu hardware=cpu {ZERO}.offload_param.pin_memory=true", "without a GPU"),
        ("strategy=zero3 offload=cpu offload.aio.queue_depth=4", "Use offload=nvme"),
        (f"{PREFETCH}=5 {FSDP}.reshard_after_forward=false", "any strategy that takes"),
        (f"strategy=zero3 {FSDP}.reshard_after_forward=false", "under strategy=zero3"),
        (f"cluster.devices=1 {FSDP}.reshard_after_forward=false", "FSDP is not used"),
        (f"parallel.pipeline=2 {FSDP}.reshard_after_backward=false", "in a pipeline"),
        (f"{FSDP}.reshard_after_forward=false {FSDP}.modules_to_backward_prefetch=2", "keeps the layers gathered"),
    ],
)
def test_an_option_with_no_effect_is_refused_so_that_a_sweep_skips_the_trial(settings, said):
    with pytest.raises(UnrunnableError, match=f"has no effect.*{said}"):
        asked(settings)


def test_a_verdict_names_only_keys_that_exist():
    known = {key.removesuffix(".name") for key, _ in schema_fields()} | OPTIONS.keys()
    assert {verdict.key.partition("=")[0] for verdict in REFUSED.values() if verdict.key} <= known
    assert classify(DEEPSPEED, "aio.thread_count").key == "offload.aio.intra_op_parallelism"
    assert classify(FSDP, "fsdp_reshard_after_forward").key == f"{FSDP}.reshard_after_forward"
