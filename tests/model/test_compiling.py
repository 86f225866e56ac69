"""The parity test runs compiled layers under every engine. These are what it cannot see."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from shardwise.data.packing import micro_batch
from shardwise.data.store import TokenSequence
from shardwise.engines.native import fill
from shardwise.model import compiled
from shardwise.model.batch import Batch
from shardwise.model.build import allocate, meta_model
from shardwise.model.compare import random_like
from shardwise.model.head import Bend
from shardwise.model.recompute import enable_recomputation
from tests.runs.project import Project, assert_same_curve, steps_of
from tests.tiny import SHAPE, blueprint_of, save_model, weights_of

pytestmark = pytest.mark.slow

FUSED = {"fused_norm", "fused_adapter", "fused_loss"}


def built(folder, settings, device, fast_paths=FUSED, **shape):
    settings = ["compute.compile=true", "method.rank=3", *settings.split()]
    blueprint = blueprint_of(save_model(folder, **shape), *settings, fast_paths=fast_paths)
    model = meta_model(blueprint)
    enable_recomputation(model, blueprint)
    allocate(model, device, device)
    return model.train(), compiled.Compiler(model, blueprint.layout)


def batch_of(lengths, prefix, device):
    rows = [np.array([*range(prefix), *[50 + row] * length], np.int32) for row, length in enumerate(lengths)]
    return Batch(micro_batch([TokenSequence(row, row) for row in rows], share=True), device)


def use_backend(monkeypatch, backend):
    monkeypatch.setattr(
        compiled, "compile_whole", partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)
    )


@pytest.mark.parametrize(
    ("method", "mode", "kernel", "shape"),
    [
        ("lora", "none", "flash_attention", {}),
        ("qlora", "selective", "flash_attention", {}),
        ("full", "full", "flash_attention", {}),
        ("lora", "selective", "cascade_attention", {}),
        ("lora", "selective", "efficient_attention", {"model_type": "mistral", "sliding_window": 6}),
    ],
)
def test_a_fused_kernel_is_one_graph_for_all_layers_and_batches(tmp_path, monkeypatch, method, mode, kernel, shape):
    """On meta tensors, which FlashAttention's operator accepts."""
    use_backend(monkeypatch, "aot_eager")
    device, settings = torch.device("meta"), f"method={method} compute.gradient_checkpointing={mode}"
    model, compiler = built(tmp_path, f"{settings} compute.precision=fp32", device, {*FUSED, kernel}, **shape)
    monkeypatch.setattr(torch, "autocast", lambda *args, **options: nullcontext())  # it refuses the meta device
    model.lm_head.bend = Bend()  # which is otherwise read from values
    compiler.start()
    counters.clear()
    # At first the tokens, the longest query, the longest key and the model's width are all equal.
    for lengths, prefix in [([SHAPE["hidden_size"]], 0), ([5, 9, 2], 0), ([4, 1, 30, 7], 6), ([2], 0), ([3] * 40, 1)]:
        batch = batch_of(lengths, prefix, device)
        model(batch).backward()
        with torch.no_grad():
            model.eval()(batch)
        model.train()
    assert counters["stats"]["unique_graphs"] == 3, "a layer, and the two halves of the softmax"


@pytest.mark.parametrize("wrong", [None, "gradient of the first adapter", "softmax"])
def test_the_check_finds_a_wrong_graph_and_leaves_no_trace(tmp_path, monkeypatch, wrong):
    def backend(graph, inputs):
        def run(*args):
            args = list(args)
            if wrong == "softmax" and not torch.is_grad_enabled():
                args = [arg * 2 if isinstance(arg, torch.Tensor) and arg.ndim == 2 else arg for arg in args]
            adapters = [index for index, arg in enumerate(args) if getattr(arg, "shape", None) == (3, 32)]
            if wrong == "gradient of the first adapter" and adapters:
                args[adapters[0]] = args[adapters[0]] / 2 + args[adapters[0]].detach() / 2
            return graph(*args)

        return run

    use_backend(monkeypatch, backend)
    device = torch.device("cpu")
    model, compiler = built(tmp_path, "method=lora compute.precision=fp32 compute.gradient_checkpointing=none", device)
    fill(model, weights_of(tmp_path))
    before, batch = {name: value.clone() for name, value in model.state_dict().items()}, batch_of([5, 9], 3, device)
    with compiler.checking(nullcontext) as faults, torch.no_grad():
        loss = model(batch)
    assert [fault.startswith("it differs") for fault in faults] == ([True] if wrong else [])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    with torch.no_grad():
        assert model(batch) == loss


def test_large_keys_pass_the_check_in_bf16(tmp_path):
    """Qwen2.5's keys reach 170. Rounded elsewhere than in eager code, they would change what attention picks."""
    device = torch.device("cpu")
    settings = "method=lora compute.precision=bf16 compute.gradient_checkpointing=none"
    model, compiler = built(tmp_path, settings, device, FUSED - {"fused_loss"}, attention_bias=True)
    fill(model, weights_of(tmp_path))
    attention = model.part("layers")[0].self_attn
    for projection, size in ((attention.k_proj, 100), (attention.q_proj, 20)):
        projection.bias.data = size * random_like(projection.bias)
    with compiler.checking(nullcontext) as faults, torch.no_grad():
        model(batch_of([25, 40], 3, device))
    assert not faults


def test_a_run_takes_its_graphs_to_another_node_and_goes_on_eagerly_if_one_rank_cannot_compile(tmp_path):
    project, run = Project(tmp_path), tmp_path / "run"
    settings = ["compute.compile=true", "strategy=fsdp_full_shard", "parallel.tensor=2", "cluster.devices=2"]
    assert "left out" not in project.train(run, *settings, "run.stop_after=2")

    bare_node = [f"cluster.env.PYTHONPATH={Path(__file__).parent / 'faults'}", f"cluster.env.BARE={tmp_path / 'node'}"]
    output = project.train(run, *settings, *bare_node, "run.stop_after=4", cold=True)  # torch reads CXX on import
    assert output.count("The fast path compile is left out: on rank 1, it raises") == 1
    assert len(list((tmp_path / "node" / "fxgraph").glob("*/*/*"))) >= 3
    launches = json.loads((run / "run.json").read_text())["launches"]
    assert ["compile" in launch["fast_paths"] for launch in launches] == [True, False]
    assert [launch["predicted"]["compiled"] for launch in launches] == [True, False], "it is planned again"
    assert [launch["layout"]["compute.compile"] for launch in launches] == [True, False]

    project.train(tmp_path / "plain", "run.stop_after=4")
    assert_same_curve(steps_of(run), steps_of(tmp_path / "plain"))
