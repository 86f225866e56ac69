"""Builds the engine and loads it. All ranks use the same fast paths: those that pass their check on every one."""

import logging
import os
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.reader import read_state, read_weights
from shardwise.config import Config
from shardwise.data.packing import MicroBatch
from shardwise.data.store import TokenData
from shardwise.engines.base import MOMENTS, Engine, create_engine
from shardwise.engines.ranks import Ranks
from shardwise.files import drafted
from shardwise.model.blueprint import Blueprint
from shardwise.model.build import read_model
from shardwise.model.compiled import Compiler
from shardwise.model.fast_paths import find_faults
from shardwise.model.weights import ModelWeights
from shardwise.planner.limits import layout_dependence
from shardwise.run.folder import RunFolder
from shardwise.spec.layout import Layout
from shardwise.spec.tables import overflows_fp16
from shardwise.worker.packing_check import check_packing
from shardwise.worker.trainer import Trainer, updates_until

log = logging.getLogger(__name__)


def load_trainer(
    config: Config, ranks: Ranks, folder: RunFolder, base: Path, data: TokenData, checkpoint: Checkpoint | None
) -> Trainer:
    blueprint, stored = read_model(config, base, folder.skeleton)
    if inexact := layout_dependence(config, blueprint.architecture):
        log.warning("This run uses %s, so its result depends a little on the layout.", " and ".join(inexact))
    if blueprint.layout.precision.is_scaled and overflows_fp16(kind := blueprint.architecture.model_type):
        log.warning("Models of type %s are known to overflow in fp16. compute.precision=fp32 is safe.", kind)
    if not checkpoint:
        _warn_of_broken_weights(ranks, base, stored)
    blueprint = with_checked_kernels(blueprint, ranks)

    weights = read_weights(config, stored, checkpoint)
    engine = create_engine(blueprint, ranks, weights, folder.launch / "deepspeed.json")
    if checkpoint:
        updates = updates_until(checkpoint.step, config.run.skip_steps)
        engine.restore_optimizer({kind: read_state(checkpoint, kind) for kind in MOMENTS}, updates)
        manifest = checkpoint.manifest()
        engine.restore_loss_scale(manifest.loss_scale if manifest else None, updates)
    check_packing(engine, data.train, None if checkpoint or config.model.adapter else base)
    trainer = Trainer(engine, data)
    if engine.layout.compiled:
        compile_if_it_agrees(engine, trainer.first_micro_batch(checkpoint.step + 1 if checkpoint else 1), folder)
    return trainer


def with_checked_kernels(blueprint: Blueprint, ranks: Ranks) -> Blueprint:
    return replace(blueprint, fast_paths=frozenset(_agreed(find_faults(blueprint, ranks.device), ranks)))


def layout_in_use(engine: Engine) -> Layout:
    """The planned one, less the fast paths that have failed their check."""
    used = engine.model.fast_paths
    return replace(
        engine.layout,
        compiled="compile" in used,
        fused_loss="fused_loss" in used,
        fused_optimizer="fused_optimizer" in used,
        offload_activations="offload_activations" in used,
    )


def compile_if_it_agrees(engine: Engine, batch: MicroBatch, folder: RunFolder) -> None:
    """torch's cache is on the node, and a requeued job gets another. So the run keeps what it needs of it."""
    layout, ranks, started = engine.layout, engine.ranks, time.perf_counter()
    log.info("Compiling, and comparing the result with the first micro-batch's eager one.")
    cache = folder.launch / "compiled" / f"{os.environ.get('LOCAL_RANK', '0')}.bin"  # a graph names its device
    with suppress(Exception):  # none yet, or another torch's
        torch.compiler.load_cache_artifacts(cache.read_bytes())

    compiler = Compiler(engine.model, layout)
    engine.model.train()
    # First alone, since a rank that cannot compile would leave the others waiting in a layer's collectives.
    has_collectives = layout.tensor * layout.context > 1
    for company in (engine.alone, nullcontext) if has_collectives else (nullcontext,):
        with compiler.checking(company) as faults, torch.no_grad():
            engine.losses([batch])
        if not _agreed({"compile": next(iter(faults), None)}, ranks):
            return
    compiler.start()
    engine.model.fast_paths.add("compile")
    log.info("Compiled in %.0f s.", time.perf_counter() - started)
    if ranks.rank < layout.devices and (saved := torch.compiler.save_cache_artifacts()):
        with suppress(OSError):
            cache.parent.mkdir(exist_ok=True)
            with drafted(cache) as draft:
                draft.write_bytes(saved[0])


def _agreed(faults: Mapping[str, str | None], ranks: Ranks) -> set[str]:
    """One warning for each that is left out."""
    by_rank, passed = ranks.gather(faults), set()
    for name in sorted({name for each in by_rank for name in each}):
        found = [each.get(name, "the device does not have it") for each in by_rank]
        if not (failed := [rank for rank, fault in enumerate(found) if fault]):
            passed.add(name)
        elif ranks.is_main:
            where = "" if len(failed) == ranks.size else f"on rank {failed[0]}, "
            log.warning(
                "The fast path %s is left out: %s%s. The result is the same without it, but the run may be slower "
                "and need more memory than planned.",
                *(name, where, found[failed[0]].rstrip(".")),
            )
    return passed


def _warn_of_broken_weights(ranks: Ranks, base: Path, stored: ModelWeights) -> None:
    shares = ranks.gather(stored.non_finite(slice(ranks.rank, None, ranks.size)))
    if broken := [name for share in shares for name in share]:
        log.warning(
            f"The model in {base} has values that are not finite in {', '.join(broken[:3])}. "
            "A step that uses them fails, and so does saving them. Use a whole copy of the model."
        )
