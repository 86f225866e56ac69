"""Predicted peak bytes beside a trace of the real engines' training step. Needs no GPU.

    python -m benchmarks.planner_trace [GROUP ...]        the groups are in planner_cases.py

One process plays one rank, on a process group that sends nothing. Small models have real tensors. Large ones have fake
tensors, which have a size and no values; they are traced with three and four layers, and each part of the step is
extended along a line to the full depth. They also have a GPU's kernels, uncompiled.
Compiled ones run Inductor's CPU kernels, and are measured at the allocator.
It exits 1 if a prediction is off by more than 5%, or among the other families and with options 10%.
"""

import json
import os
import statistics
import sys
import tempfile
import warnings
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.profiler import profile
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.planner_cases import CASES, DEFAULTS, SHAPES, length
from benchmarks.synthetic import blueprint_of_shape, preset_shape
from benchmarks.traffic import FUSED, as_on_cuda, give_fake_memory
from shardwise.config import compose
from shardwise.data.packing import micro_batches, pack
from shardwise.data.store import NO_LABEL, TokenData, TokenSequence, write_store
from shardwise.engines.base import create_engine
from shardwise.engines.ranks import Ranks
from shardwise.engines.zero.settings import deepspeed_settings
from shardwise.hardware.target import with_target
from shardwise.model.compiled import Compiler
from shardwise.model.head import Bend
from shardwise.model.packed import PackedModel
from shardwise.planner.candidate import Candidate
from shardwise.planner.limits import layout_of
from shardwise.planner.workload import Workload
from shardwise.spec.layout import HOST_BLOCK_BYTES
from shardwise.stored.describe import architecture_from
from shardwise.units import format_bytes

TOLERANCE, FAMILIES_TOLERANCE = 0.05, 0.1  # the formulas were read off Llama's layers


class LiveBytes(TorchDispatchMode):
    """After each operation, adds up the storages that are alive. `peaks` has the most seen in each part of the step."""

    def __init__(self, has_values):
        super().__init__()
        self.has_values = has_values
        self.storages, self.peaks = weakref.WeakValueDictionary(), []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local tensors
        result = operation(*args, **kwargs or {})
        if operation.is_view or operation.namespace == "prim":
            return result
        if self.has_values and "empty" in operation.name():
            result.zero_()  # collectives leave their outputs unwritten, and a stray NaN would stop the step
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = getattr(tensor, "elem", tensor).untyped_storage()
                if (tensor.dtype, storage.nbytes()) != (torch.uint8, HOST_BLOCK_BYTES):  # offloaded activations
                    self.storages[id(storage)] = storage
        if self.peaks:  # FSDP resizes storages, so their sizes are read anew
            alive = sum(storage.nbytes() for storage in self.storages.values())
            self.peaks[-1] = max(self.peaks[-1], alive + _workspace(operation, args))
        return result

    def next_part(self, *_):
        self.peaks.append(0)


def _workspace(operation, args):
    """What FlashAttention's backward kernel allocates for itself (`mha_varlen_bwd`), which no dispatch mode sees."""
    if "varlen_attn_backward" not in operation.name():
        return 0
    _, query, key, *_ = args
    groups = query.shape[1] // key.shape[1]
    return 4 * query.numel() + (2 * groups * key.nbytes if groups > 1 else 0)


class NoWeights:
    trained = ()

    def get(self, name, shape):
        return torch.zeros(()).expand(shape)

    def blocks(self, name, share, device):
        return torch.zeros(2, dtype=torch.uint8)


def configure(settings):
    return with_target(compose(None, ["hardware=cpu", "compute.compile=false", *settings.split()]))


def predict(config, shape, tokens=None):
    workload = Workload.of(config, architecture_from(shape, ""), tokens)
    return Candidate.of(config, workload, layout_of(config, workload.model))


def trace(config, shape, fake=False, rank=0, tokens=None):
    """The peak of each part of a second step: each micro-batch's forward pass and layers backward, then the update."""
    batches, blueprint = _batches(config, shape, tokens), _blueprint(config, shape)
    with (
        _one_rank_of(config, rank) as (ranks, deepspeed_json),
        LiveBytes(not fake) as live,
        _fake_tensors() if fake else nullcontext(),
    ):
        if blueprint.layout.strategy.is_deepspeed:
            deepspeed_json.write_text(json.dumps(deepspeed_settings(config, blueprint.layout, blueprint.architecture)))
        engine = create_engine(blueprint, ranks, NoWeights(), deepspeed_json)
        if config.strategy.name == "ddp" and engine.wrapper:
            engine.wrapper.register_comm_hook(None, noop_hook)  # DDP wants a result, and this group gives none
        engine.accumulate(batches[:1], 1.0)
        engine.update(0.0)

        def at_backward(module, inputs, output):
            if output.requires_grad and torch._C._current_graph_task_id() < 0:  # not in a recomputation
                output.register_hook(live.next_part)

        for layer in engine.model.part("layers"):
            layer.register_forward_hook(at_backward)
        engine.model.register_forward_pre_hook(live.next_part)
        engine.accumulate(batches, 1.0)
        live.next_part()
        engine.update(0.0)
        return live.peaks


def compiled_peak(config, shape):
    """Compiled code bypasses the dispatcher, so the profiler lists the allocations of a second step."""
    batches = _batches(config, shape)
    with _one_rank_of(config, 0) as (ranks, _):
        engine = create_engine(_blueprint(config, shape), ranks, NoWeights(), None)
        Compiler(engine.model, engine.layout).start()
        engine.train_step(batches, 1, 0.0)
        with profile(profile_memory=True) as profiler:
            engine.train_step(batches, 1, 0.0)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    state = tree_leaves([list(engine.model.parameters()), list(engine.optimizer.state.values())])
    return sum(tensor.nbytes for tensor in state) + max(accumulate(event.nbytes() for event in events))


def _batches(config, shape, tokens=None):
    full = np.arange(config.data.max_length, dtype=np.int32) % shape["vocab_size"]
    examples = range(config.train.batch_size)
    sequences = tokens.train.sequences(examples) if tokens else [TokenSequence(full, full) for _ in examples]
    groups = pack(sequences, config.replicas, config.compute.micro_tokens, share=bool(tokens))[0]
    return micro_batches(groups, bool(tokens), sequences)


def _fast_paths(config):
    asked = {name for name in ("fused_loss", "fused_optimizer", "offload_activations") if getattr(config.compute, name)}
    kernels = ("cascade_attention",) if config.hardware.is_cpu else ("flash_attention", "fused_head_gradient")
    return {*FUSED, "fused_dequantise", *asked, *kernels}


def traced_peak(config, shape, tokens):
    stages = config.parallel.degrees["pipeline"]
    first_ranks = range(0, config.parallel.devices_per_replica, config.parallel.devices_per_replica // stages)
    return max(max(trace(config, shape, rank=rank, tokens=tokens)) for rank in first_ranks)


def extended_peak(config, shape):
    three, four = (trace(config, shape | {"num_hidden_layers": layers}, fake=True) for layers in (3, 4))
    # The parts at either end of the last micro-batch are the same parts at any depth.
    ends = [*zip(three[-5:-2], four[-6:-3], strict=True), *zip(three[-3:], four[-3:], strict=True)]
    return max(high + (high - low) * (shape["num_hidden_layers"] - 4) for low, high in ends)


@contextmanager
def _one_rank_of(config, rank):
    from accelerate.state import AcceleratorState

    world = {"WORLD_SIZE": config.world_size, "RANK": rank, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": config.world_size}
    variables = {name: str(value) for name, value in world.items()} | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    dist.init_process_group("fake", rank=rank, world_size=config.world_size, store=FakeStore())
    try:
        # Fake tensors have no gradient norm. This one makes the step clip.
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(os.environ, variables),
            patch("shardwise.engines.native.NativeEngine._gradient_norm", return_value=2.0),
        ):
            yield Ranks(rank, config.world_size, torch.device("cpu"), None), Path(folder) / "deepspeed.json"
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        if groups := sys.modules.get("deepspeed.utils.groups"):
            groups._WORLD_GROUP = None
        _clear_sharding_prop_cache()  # it remembers meshes, whose groups are about to go
        dist.destroy_process_group()


@contextmanager
def _fake_tensors():
    """From the moment at which the model gets its memory; the device mesh needs real ones."""

    def to_empty(model, device):
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        give_fake_memory(model)
        model.lm_head.bend = Bend()  # which is otherwise read from values

    with ExitStack() as stack, patch.object(PackedModel, "to_empty", to_empty), as_on_cuda():
        yield


def _blueprint(config, shape):
    return blueprint_of_shape(config, shape, _fast_paths(config) - architecture_from(shape, "").obstacles.keys())


def _shared_prompt_data(folder):
    """Eight short labelled answers to one prompt."""
    rows = [np.array([*range(100), *[200 + ending] * (10 + 2 * ending)], np.int32) for ending in range(8)]
    examples = [[TokenSequence(row, np.where(row < 200, NO_LABEL, row))] for row in rows]
    return TokenData(write_store(Path(folder), examples), None)


def error_of(model, settings):
    config = configure(f"{DEFAULTS} {length(256)} {settings} {'' if model in SHAPES else 'hardware=h100_80gb'}")
    shape = SHAPES.get(model) or preset_shape(model)
    with tempfile.TemporaryDirectory() as folder:
        tokens = _shared_prompt_data(folder) if model == "shared prompt" else None
        if config.compute.compile:
            traced = compiled_peak(config, shape)
        else:
            traced = traced_peak(config, shape, tokens) if model in SHAPES else extended_peak(config, shape)
        error = predict(config, shape, tokens).memory.peak / traced - 1
    print(f"{error:+6.1%} of {format_bytes(traced):>9}  {model}: {settings}", flush=True)
    return error


def main(groups):
    if unknown := set(groups) - set(CASES):
        sys.exit(f"There is no group {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed gives one for every collective
    is_off = False
    for group in (name for name in CASES if name in groups):
        errors = [error_of(*case) for case in CASES[group]]
        spread = f"from {min(errors):+.1%} to {max(errors):+.1%}, median {statistics.median(errors):+.1%}"
        print(f"{group}: {len(errors)} cases, predicted over traced {spread}\n")
        is_off |= max(map(abs, errors)) > (FAMILIES_TOLERANCE if group in ("families", "options") else TOLERANCE)
    sys.exit(is_off)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
