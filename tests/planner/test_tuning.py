"""What the planner makes of the engines' own options."""

import pytest

from shardwise.config import compose
from shardwise.errors import UnrunnableError, UserError
from shardwise.hardware import installed
from shardwise.planner import advice
from shardwise.planner.resolve import DoesNotFitError, rank, resolve, step_down

NODE = "model=llama3_8b hardware=a100_80gb train.batch_size=64"
FIXED = f"{NODE} compute.micro_tokens=4096 compute.gradient_checkpointing=full"
NVME = "zero3 offload=nvme offload.path=/scratch"
LAYER, EMBEDDING, BUCKET = 218_112_000, 128_256 * 4096, 50_000_000  # elements


def asked(settings):
    return compose(None, settings.replace("zero.", "strategy.deepspeed.").replace("fsdp.", "strategy.fsdp.").split())


def predicted(settings):
    (candidate,) = rank(asked(f"{FIXED} strategy={settings}"), None).candidates
    return candidate


@pytest.mark.parametrize(
    ("strategy", "options", "phase", "more"),
    [
        ("zero2", "zero.reduce_bucket_size=5e8", "top layer", 2 * 9 * BUCKET),
        ("zero2", "zero.overlap_comm=true", "top layer", 2 * BUCKET),
        ("zero3", "zero.reduce_bucket_size=5e8", "optimizer", 4 * 9 * BUCKET),
        ("zero3", "zero.sub_group_size=1e9", "optimizer", 4 * 9e8),
        ("zero3", "zero.prefetch_bucket_size=5e8", "loss", 0),
        ("zero3", "zero.prefetch_bucket_size=0", "top layer", -2 * 2 * EMBEDDING),  # by default it fills the limit
        ("zero3", "zero.max_live_parameters=3e9", "top layer", 2 * (3e9 - 2 * EMBEDDING)),
        ("zero3", "zero.max_reuse_distance=2e9", "loss", 2 * (1e9 - EMBEDDING)),
        ("zero3", "zero.param_persistence_threshold=1e8", "optimizer", 2 * (32 * LAYER + 4096)),
        ("zero3", "zero.param_persistence_threshold=1e8 zero.model_persistence_threshold=1e9", "optimizer", 2e9),
        ("fsdp_full_shard", "fsdp.reshard_after_forward=false", "loss", 2 * 32 * LAYER),
        ("fsdp_full_shard", "fsdp.reshard_after_backward=false", "bottom layer", 2 * 31 * LAYER),
        ("fsdp_full_shard", "fsdp.modules_to_forward_prefetch=3", "loss", 2 * 2 * LAYER),
        ("fsdp_full_shard", "fsdp.modules_to_backward_prefetch=3", "top layer", 2 * 2 * LAYER),
    ],
)
def test_an_option_changes_the_devices_memory(strategy, options, phase, more):
    plain, tuned = (predicted(each).memory.phases[phase].total for each in (strategy, f"{strategy} {options}"))
    assert tuned - plain == pytest.approx(more)


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ("zero.offload_param.buffer_count=20", 2 * 4 * EMBEDDING),
        ("zero.buffer_size=1e8", 2 * 16 * (8e8 - EMBEDDING)),
        ("zero.offload_optimizer.buffer_count=6", 4 * 2 * EMBEDDING),
        ("zero.max_in_cpu=1e8", 2 * 8e8),
    ],
)
def test_swap_buffers_change_the_hosts_memory(options, more):
    assert predicted(f"{NVME} {options}").memory.host - predicted(NVME).memory.host == pytest.approx(more)


def test_what_is_smaller_than_a_block_stays_in_the_hosts_memory():
    """With blocks of 64 MiB that is the whole state of the layers, at 18 bytes a parameter, but not the tables'."""
    plain, large_blocks = (predicted(f"{NVME} offload.aio.block_size={size}").memory.host for size in (4096, 2**26))
    assert plain == predicted(NVME).memory.host
    assert large_blocks - plain == pytest.approx(18 * 32 * LAYER, rel=0.001)


def test_options_change_the_speed():
    unresharded = predicted("fsdp_full_shard fsdp.reshard_after_forward=false")
    assert unresharded.seconds == predicted("fsdp_shard_grad_op").seconds < predicted("fsdp_full_shard").seconds
    assert predicted("zero2 zero.overlap_comm=true").seconds < predicted("zero2").seconds


@pytest.mark.parametrize(
    ("option", "refused", "limit"),
    [
        ("buffer_size", 1e6, EMBEDDING // 8),
        ("param_persistence_threshold", 1e7, 4194296),
        ("max_reuse_distance", 1e9, 0),
    ],
)
def test_what_would_break_swapping_is_refused(option, refused, limit):
    with pytest.raises(UnrunnableError, match=f" {limit}, or null"):
        predicted(f"{NVME} zero.{option}={refused}")
    assert predicted(f"{NVME} zero.{option}={limit}")


def test_auto_and_a_step_down_stay_where_the_options_have_an_effect():
    config = asked(f"{NODE} zero.reduce_bucket_size=1e8")
    ranking = rank(config, None)
    assert {each.layout.strategy.name for each in ranking.candidates} == {"zero2", "zero3"}
    assert "strategy.deepspeed" in advice.warnings(ranking.config, ranking.candidates)[0]
    plans = [resolve(config, None)]
    while leaner := step_down(config, plans[-1].config, None):
        plans.append(leaner)
    assert plans[-1].layout.strategy.name == "zero3" and len(plans) > 1
    assert all(plan.config.options == config.options for plan in plans)


def test_where_no_strategy_takes_them_the_reason_is_given(monkeypatch):
    with pytest.raises(UserError, match="strategy=zero3 cannot do method=qlora"):
        rank(asked(f"{NODE} method=qlora zero.sub_group_size=1e8"), None)
    monkeypatch.setattr(installed, "has_deepspeed", lambda: False)
    with pytest.raises(UserError, match=r"strategy\.deepspeed needs DeepSpeed"):
        rank(asked(f"{NODE} zero.sub_group_size=2e8"), None)


def test_dropping_the_options_is_a_remedy():
    with pytest.raises(DoesNotFitError, match=r"\n  strategy\.deepspeed=null\n"):
        resolve(asked(f"{NODE} strategy=zero2 zero.reduce_bucket_size=5e10"), None)
