"""The textbook's figures, and the published runs."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import planner_published as published
from benchmarks.planner_fit import fit
from shardwise.commands.plan import plan
from shardwise.config import compose
from shardwise.data.store import NO_LABEL, TokenSequence
from shardwise.planner.device import Device, DeviceGroup, group_across_nodes
from shardwise.planner.flops import attended_pairs, group_work, needed_flops
from shardwise.planner.resolve import resolve
from tests.tiny import architecture_of

SMALL = {"vocab_size": 100, "hidden_size": 8, "intermediate_size": 16, "head_dim": 4}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
STATE = ("weights", "gradients", "optimizer")


def predicted(settings):
    result = plan(None, f"model=mistral_7b hardware=h100_80gb {settings}".split())
    return result.candidates[0].prediction | {"parameters": result.parameters}


def bytes_a_parameter(settings):
    prediction = predicted(settings)
    return [prediction["memory_gib"][part] * 2**30 / prediction["parameters"] for part in STATE]


@pytest.mark.parametrize(("stage", "gigabytes"), [(1, 31.4), (2, 16.6), (3, 1.88)])
def test_table_1_of_the_zero_paper(stage, gigabytes):
    """For 7.5B parameters on 64 devices. Its gradients have 2 bytes, and ours 4."""
    weights, gradients, optimizer = bytes_a_parameter(f"strategy=zero{stage} cluster.nodes=8")
    assert 7.5 * (weights + gradients / 2 + optimizer) == pytest.approx(gigabytes, rel=0.003)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("strategy=ddp compute.precision=pure_bf16", [2, 2, 4]),
        ("strategy=ddp", [4, 4, 8]),
        ("strategy=zero0", [4, 4, 8]),
        ("strategy=fsdp_no_shard", [4, 4, 8]),
        # DeepSpeed's gradients are fp32 here, where the paper's have 2 bytes.
        ("strategy=zero1", [2, 4, 12 / 8]),
        ("strategy=zero2", [2, 4 / 8, 12 / 8]),
        ("strategy=zero3", [2 / 8, 4 / 8, 12 / 8]),
        ("strategy=fsdp_full_shard", [4 / 8, 4 / 8, 8 / 8]),
        ("strategy=fsdp_hybrid_shard cluster.nodes=4", [4 / 8, 4 / 8, 8 / 8]),
        ("strategy=fsdp_full_shard cluster.nodes=2 parallel.tensor=2 parallel.context=2", [4 / 16, 4 / 16, 8 / 16]),
        ("strategy=zero3 offload=cpu_optimizer", [2 / 8, 0, 0]),
        ("strategy=fsdp_full_shard offload=cpu", [0, 0, 0]),
    ],
)
def test_the_state_on_a_device(settings, expected):
    assert bytes_a_parameter(settings) == pytest.approx(expected, rel=1e-4)


def test_what_is_offloaded_turns_up_on_the_host_or_its_disk():
    plain, state = predicted("strategy=fsdp_full_shard"), 7_248_023_552 / 2**30
    assert predicted("strategy=fsdp_full_shard offload=cpu")["host_gib"] - plain["host_gib"] == pytest.approx(
        16 * state
    )
    assert predicted("strategy=zero3 offload=nvme offload.path=/scratch")["nvme_gib"] == pytest.approx(18 * state)
    assert plain["checkpoint_gib"] == pytest.approx(12 * state)


def test_the_unfused_optimizers_step_can_be_the_peak():
    settings = "cluster.devices=1 strategy=ddp compute.precision=pure_bf16 compute.gradient_checkpointing=full"
    unfused = predicted(f"{settings} compute.fused_optimizer=false")
    assert unfused["peak_phase"] == "optimizer"
    assert unfused["memory_gib"]["peak_allocated"] * 2**30 == pytest.approx(10 * unfused["parameters"])


def test_collectives_follow_alpha_and_beta():
    group = DeviceGroup(size=1024, beta=50e9)
    assert group.all_gather(1e9) == pytest.approx(1e-6 * math.log2(1024) + 1e9 / 50e9, rel=1e-3)
    assert group.all_reduce(1e9) == 2 * group.all_gather(1e9)
    assert DeviceGroup(1, 50e9).all_reduce(1e9) == 0


def test_groups_that_cross_nodes_share_the_nodes_network():
    device = Device(0, None, 1, 1, link=300, pcie=1, network=80, nvme=1)
    assert group_across_nodes(device, per_node=8, size=8).beta == 300
    assert group_across_nodes(device, per_node=8, size=16).beta == 80
    assert group_across_nodes(device, per_node=8, size=2, stride=8).beta == 10


@pytest.mark.parametrize(("schedule", "idle"), [("1f1b", 3 / 15), ("gpipe", 3 / 15), ("layerwise", 3 / 4)])
def test_the_pipelines_bubble(schedule, idle):
    layout = f"cluster.devices=4 strategy=fsdp_no_shard parallel.pipeline=4 parallel.schedule={schedule}"
    seconds = predicted(f"{layout} train.batch_size=12 compute.micro_tokens=2048")["step_seconds"]
    assert seconds["bubble"] / (seconds["total"] - seconds["optimizer"]) == pytest.approx(idle)


def test_a_pipeline_that_keeps_its_weights_sends_them_once_a_step():
    layout = "strategy=fsdp_shard_grad_op parallel.pipeline=4 compute.micro_tokens=2048"
    few, many = (predicted(f"{layout} train.batch_size={size}")["step_seconds"]["network"] for size in (8, 64))
    assert 0 < few == many


def test_the_published_405b_layout_fits_and_is_predicted_within_a_fifth():
    """Table 4 of arXiv:2407.21783."""
    layout = "cluster.nodes=1024 parallel.tensor=8 parallel.pipeline=16 data.max_length=8192 train.batch_size=2048"
    best = plan(None, f"model=llama3_405b hardware=h100_80gb {layout} compute.compile=false".split()).candidates[0]
    assert best.prediction["fits"] and best.config.replicas == 64
    assert best.config.parallel.schedule == "interleaved"
    assert best.predicted.mfu * best.config.hardware.peak_tflops == pytest.approx(430, rel=0.2)


def test_the_tokens_said_to_hide_the_network_do_so():
    layout = "cluster.nodes=4 hardware.network_gb_s=50 strategy=fsdp_full_shard compute.gradient_checkpointing=none"
    result = plan(None, f"model=mistral_7b hardware=h100_80gb {layout} train.batch_size=32".split())
    tokens = result.candidates[0].prediction["tokens_to_hide_network"]
    assert "network between nodes: it waits for" in result.limit
    assert f"{tokens:,} tokens a device" in result.limit

    def at(examples):
        size = f"train.batch_size={32 * examples} compute.micro_tokens={2048 * examples}"
        return predicted(f"{layout} {size}")["tokens_to_hide_network"]

    assert at(int(0.8 * tokens / 2048)) is not None
    assert at(math.ceil(1.2 * tokens / 2048)) is None


def test_flops_count_shared_tokens_once_and_the_head_for_labels_only():
    shape = architecture_of("mistral", **SMALL)
    first, second = np.array([1, 2, 3, 4, 5], np.int32), np.array([1, 2, 3, 9], np.int32)
    group = [TokenSequence(tokens, np.where(tokens > 3, tokens, NO_LABEL)) for tokens in (first, second)]
    layer, rows, pairs, labels = 8 * (8 + 4 + 4 + 8) + 3 * 8 * 16, 4, 10, 3  # no last token predicts a label
    flops = needed_flops(shape, compose().method, group_work(shape, group, share=True))
    assert flops == 2 * (6 * layer * rows + 12 * 8 * pairs) + 6 * 800 * labels


def test_a_window_limits_the_pairs():
    shape = architecture_of("mistral", **SMALL, sliding_window=3)
    assert attended_pairs(shape, 5) == 1 + 2 + 3 + 3 + 3


def test_published_runs_are_predicted():
    """docs/planner.md has the figures. These limits keep a change of the formulas from making them worse."""
    runs = published.published_runs()
    memory = [run.memory_error for run in runs if run.gib and not run.is_left_out]
    speed = [run.speed_error for run in published.fitted_runs()]
    for errors, count, median, ninetieth in ((memory, 27, 0.062, 0.24), (speed, 39, 0.096, 0.32)):
        assert len(errors) == count and published.median_size(errors) <= median
        assert sorted(map(abs, errors))[-(count // 10) - 1] <= ninetieth
    assert [run.predicted.fits for run in runs if run.went_out_of_memory] == [False] * 14


def test_runs_that_were_added_afterwards_are_predicted_but_for_what_fsdp1_keeps():
    runs = [run for run in published.published_runs() if run.gib and run.is_left_out]
    errors = [run.memory_error + (run.fsdp1_gib / run.gib if run.is_lora_under_fsdp1 else 0) for run in runs]
    assert errors == pytest.approx([0] * 23, abs=0.06)


def test_a_source_has_no_part_in_its_own_fit():
    runs = [SimpleNamespace(source=source) for source in "aab"]
    trials = [("suits a", [0, 0, 0.5]), ("suits b", [0.5, -0.5, 0])]
    assert [fit(runs, trials, without)[0] for without in (None, "a", "b")] == ["suits a", "suits b", "suits a"]


def planned(*settings):
    fixed = "model=llama3_8b hardware=h100_80gb cluster.devices=8 strategy=fsdp_full_shard data.max_length=1024"
    fixed += " train.steps=10 compute.micro_tokens=2048 compute.gradient_checkpointing=none compute.compile=false"
    return resolve(compose(None, [*fixed.split(), *settings]), None).prediction


def test_an_objectives_passes_are_counted():
    """A pair of full length is two examples."""
    sft, simpo, dpo = (
        planned("train.batch_size=64"),
        *(planned("train.batch_size=32", f"objective={name}") for name in ("simpo", "dpo")),
    )
    kto, step = planned("train.batch_size=64", "objective=kto"), sft.step_seconds
    assert simpo.memory_gib == dpo.memory_gib == sft.memory_gib, "there is no second model"
    assert dpo.step_seconds["arithmetic"] == step["arithmetic"]
    assert 0 == step["recomputation"] < dpo.step_seconds["recomputation"] < 0.03 * step["total"], "some of the logits"
    assert (simpo.reference_hours, simpo.step_seconds["scoring"], dpo.step_seconds["scoring"]) == (0, 0, 0)
    assert 0.25 * sft.hours < dpo.reference_hours < 0.45 * sft.hours
    assert dpo.hours == pytest.approx(simpo.hours + dpo.reference_hours)
    assert kto.step_seconds["scoring"] * 10 == pytest.approx(dpo.reference_hours * 3600)
    assert kto.reference_hours == pytest.approx(2 * dpo.reference_hours)


def test_a_pair_is_planned_whole_and_trained_tables_with_their_state():
    alone, paired = (planned("compute.micro_tokens=1024", *more).memory_gib for more in ([], ["objective=dpo"]))
    assert paired["activations"] == pytest.approx(2 * alone["activations"], rel=0.01)
    plain, tables = (planned("method=lora", *more).memory_gib for more in ([], ["method.targets=all,lm_head"]))
    assert (tables["optimizer"] - plain["optimizer"]) * 2**30 == pytest.approx(128256 * 4096 * 8 / 8)
