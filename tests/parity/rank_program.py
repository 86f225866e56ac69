"""Runs one launch's cases under torchrun: `python -m tests.parity.rank_program ROOT LAUNCH`.

Each case trains from the base model and saves twice. Then it continues from a checkpoint that it did not write.
"""

import json
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch._dynamo.utils import counters

from shardwise.checkpoint import writer as writer_module
from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.writer import CheckpointWriter
from shardwise.config import compose
from shardwise.data import packing
from shardwise.data.store import TokenData
from shardwise.engines import base as engine_base
from shardwise.engines import loss_scale
from shardwise.engines.mesh import meshes
from shardwise.engines.ranks import Ranks
from shardwise.engines.region import local
from shardwise.engines.zero.settings import deepspeed_settings, swap_folder
from shardwise.hardware.target import with_target
from shardwise.model import loss
from shardwise.planner.limits import layout_of
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.spec import tuning
from shardwise.stored.describe import model_architecture
from shardwise.worker.loading import load_trainer
from shardwise.worker.observers.reference import Reference
from tests.model.savings import SAVINGS, count_savings
from tests.parity.cases import CASES, FIRST_SCALE, GROWTH_UPDATES, OVERFLOWS_AT, SAVE_AT, STEPS


def train(config, ranks, data, folder, checkpoint=None):
    lock = RunLock(folder.path, "parity")
    if ranks.is_main:
        folder.launch.mkdir(parents=True)
        model = model_architecture(config.model)
        settings = deepspeed_settings(config, layout_of(config, model), model)
        (folder.launch / "deepspeed.json").write_text(json.dumps(settings))
        (folder.path / "lock.json").write_text(
            json.dumps({"token": "parity", "host": "", "processes": [], "job_id": None, "restarts": None})
        )
    ranks.maximum(0)
    AcceleratorState._reset_state(reset_partial_state=True)

    trainer = load_trainer(config, ranks, folder, Path(config.model.name), data, checkpoint)
    if config.objective.spec.has_reference:  # a continued case finds it in the cache
        Reference(trainer, folder, {"model": config.run.dir}, lambda: None).at_start(
            checkpoint.step if checkpoint else 0
        )
    sequence_losses = None if checkpoint else trainer.losses(range(len(data.eval)), data.eval.__getitem__).tolist()
    seen = watch(trainer.engine)
    if "modules_to_forward_prefetch" in config.strategy.fsdp:
        seen["prefetched"] = watch_prefetching(trainer.engine)
    attempts = overflow_on_one_rank(trainer.engine) if trainer.engine.loss_scale else []
    seen["attempts"] = attempts
    SAVINGS.clear()
    writer, steps = CheckpointWriter(trainer.engine, folder, lock), []
    for step in range(checkpoint.step + 1 if checkpoint else 1, STEPS + 1):
        seen["in_step"] = True
        attempts.append({"step": step, "scales": []})
        result = trainer.step(step)
        seen["in_step"] = False
        steps.append({key: getattr(result, key) for key in ("loss", "grad_norm", "tokens", "computed_tokens")})
        steps[-1]["loss_scale"] = trainer.engine.loss_scale
        if step == SAVE_AT:
            writer.save(step, background=True)
            trainer.evaluate()  # must leave no trace on the steps after it
    writer.save(STEPS, background=False)
    eval_loss = trainer.evaluate()["loss"].mean()
    described = ranks.gather(describe(trainer.engine) | seen | {"savings": dict(SAVINGS)})
    return {"steps": steps, "eval_loss": eval_loss, "sequence_losses": sequence_losses, "ranks": described}


def own_layers(engine):
    return list(engine.model.own_layers().values())


def watch(engine):
    """What can be seen only in the middle of a step."""
    seen = {
        "in_step": False,
        "scored_rows": 0,
        "rows": 0,
        "norm_calls": 0,
        "layer_calls": 0,
        "gathered_after_forward": None,
        "gathered_before_forward": False,
        "product_dtype": None,
    }
    layer = own_layers(engine)[0]
    norm = next(module for module in layer.children() if "Norm" in type(module).__name__)

    def after_layer(module, inputs, output):
        seen["layer_calls"] += 1
        seen["scored_rows"] += inputs[0].shape[1] * (seen["in_step"] and not torch.is_grad_enabled())
        is_repeat = bool(seen["attempts"] and seen["attempts"][-1]["scales"])
        seen["rows"] += inputs[0].shape[1] * torch.is_grad_enabled() * (not is_repeat)
        # Not `.weight`, which would make ZeRO-3 gather it.
        seen["gathered_after_forward"] = type(next(norm.parameters())) is torch.nn.Parameter

    def before_layer(module, inputs):
        seen["gathered_before_forward"] |= seen["in_step"] and type(next(norm.parameters())) is torch.nn.Parameter

    def before_norm(module, inputs):
        seen["norm_calls"] += 1

    def after_product(module, inputs, output):
        seen["product_dtype"] = str(output.dtype)

    if "compile" not in engine.model.fast_paths:
        if engine.loss_scale:
            layer.self_attn.o_proj.register_forward_hook(after_product)
        layer.register_forward_pre_hook(before_layer, prepend=True)
        layer.register_forward_hook(after_layer)
        norm.register_forward_pre_hook(before_norm)
    return seen


def overflow_on_one_rank(engine):
    """At a step's first attempt. The last entry of the returned list gets each attempt's scale."""
    attempts, update = [], engine.update

    def noting_update(lr, scale):
        attempts[-1]["scales"].append(scale)
        return update(lr, scale)

    def overflow(gradient):
        now = attempts[-1]
        return gradient * 2.0**15 * 2.0**15 if is_chosen and now["step"] in OVERFLOWS_AT and not now["scales"] else None

    def after_layer(module, inputs, output):
        if output.requires_grad:
            output.register_hook(overflow)

    # Rank 0 has work at every step. In a pipeline it is the first stage, so the others' gradients stay finite.
    engine.update, is_chosen = noting_update, engine.ranks.rank == 0
    own_layers(engine)[0].register_forward_hook(after_layer)
    return attempts


def watch_prefetching(engine):
    """The most layers whose gathers are under way at once, in each pass."""
    layers, most = own_layers(engine), {"forward": 0, "backward": 0}

    def count(direction):
        groups = [layer._get_fsdp_state()._fsdp_param_group for layer in layers]
        most[direction] = max(most[direction], sum(group._all_gather_result is not None for group in groups))

    for layer in layers:
        layer.mlp.register_forward_pre_hook(lambda *_: count("forward"))
        layer.mlp.register_full_backward_pre_hook(lambda *_: count("backward"))
    return most


def zero_tuning(engine):
    """As DeepSpeed's running optimizer has it."""
    optimizer = engine.wrapper.optimizer
    if engine.stage == 2:
        return {"bucket": optimizer.reduce_bucket_size, "overlaps": optimizer.overlap_comm}
    found = {
        "sub_groups": len(optimizer.fp16_groups),
        "always_gathered": all(parameter.numel() for parameter in engine.model.parameters()),
    }
    if optimizer.swap_optimizer:
        handles = optimizer.optimizer_swapper.aio_handle, next(engine.model.parameters()).nvme_swapper.aio_read_handle
        found["aio"] = [[h.get_block_size(), h.get_queue_depth(), h.get_intra_op_parallelism()] for h in handles]
    return found


def mesh_backends(engine):
    own = (engine.meshes.pipeline, engine.meshes.context, engine.meshes.weights) if hasattr(engine, "meshes") else ()
    groups = [group for mesh in own for group in mesh.get_all_groups() if group.size() > 1]
    return [group._get_backend(engine.ranks.device) for group in groups]


def describe(engine):
    def held(parameter):
        return parameter.partition_numel() if hasattr(parameter, "ds_id") else local(parameter).numel()

    wrapper, swap, name = getattr(engine, "wrapper", None), swap_folder(engine.config), next(iter(engine.regions()))
    offload = wrapper.zero_offload_optimizer() if hasattr(wrapper, "zero_offload_optimizer") else None
    return {
        "wrapper": type(wrapper or engine.model).__name__,
        "fast_paths": sorted(engine.model.fast_paths),
        "graphs": counters["stats"].pop("unique_graphs", 0),
        "group_minutes": [group.options._timeout.total_seconds() / 60 for group in mesh_backends(engine)],
        "zero_stage": wrapper.zero_optimization_stage() if hasattr(wrapper, "zero_optimization_stage") else None,
        "zero_offload": offload and offload.device,
        "zero_tuning": zero_tuning(engine) if getattr(engine, "stage", None) in (2, 3) else None,
        "weights": sum(map(held, engine.model.parameters())),
        "optimizer": sum(engine.read(name, "exp_avg").numel() for name in engine.regions()),
        "dtypes": sorted({str(engine.read(name, kind).dtype) for kind in ("weights", "exp_avg", "exp_avg_sq")}),
        "buffer_dtypes": sorted({str(each.dtype) for each in engine.model.buffers() if each.is_floating_point()}),
        "layers": len(own_layers(engine)),
        "swap_files": [str(path.relative_to(swap)) for path in swap.rglob("*.swp")] if swap else [],
    }


def reuse_process_groups():
    """Each gloo group polls in a thread of its own, and a launch's hundreds would starve the cases."""
    groups, new_groups = {}, dist.new_subgroups_by_enumeration

    def reused(ranks, *options):
        if str(ranks) not in groups:
            groups[str(ranks)] = new_groups(ranks, *options)
        return groups[str(ranks)]

    dist.new_subgroups_by_enumeration = reused
    meshes._group_of_one = cache(meshes._group_of_one)
    writer_module.new_host_group = cache(writer_module.new_host_group)


def main(root, launch):
    sys.modules["mlflow"] = None  # DeepSpeed would import it, which takes five times as long as DeepSpeed
    count_savings(setattr)
    reuse_process_groups()
    loss_scale.GROWTH_UPDATES, engine_base.FIRST_SCALE = GROWTH_UPDATES, FIRST_SCALE
    loss.LOSS_CHUNK_LABELS = 7  # so that ranks differ in their number of chunks
    tuning.ZERO_BUCKET, tuning.ZERO_SUB_GROUP = 2000, 4000  # as at full size, below some matrices
    ranks = None
    for case in (case for case in CASES if case.launch == launch):
        print("case", case.name, flush=True)
        config = with_target(compose(None, case.overrides(root)))
        ranks = ranks or Ranks.connect(config)
        folder, data = RunFolder.of(config), TokenData.open(root / "tokens" / case.rows)
        result = train(config, ranks, data, folder)

        writer = root / (case.donor.name if case.donor else case.reference_name)
        checkpoint = Checkpoint(writer / "checkpoints" / f"step-{SAVE_AT:08d}")
        with patch.object(packing, "FEW_REPLICAS", 1):  # the ranks divide the host's work, as thousands would
            result["continued"] = train(config, ranks, data, RunFolder(folder.path / "continued"), checkpoint)
        if ranks.is_main:
            (folder.path / "result.json").write_text(json.dumps(result))
        ranks.maximum(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
