"""Trains one case as a worker would, and leaves the process fit for the next."""

import gc
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.attention import restore_flash_attention_impl
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.reader import newest_whole_checkpoint
from shardwise.checkpoint.writer import CheckpointWriter
from shardwise.data.store import TokenData
from shardwise.doctor.training.cases import Case
from shardwise.doctor.training.sample import SAVE_AT, STEPS
from shardwise.engines.ranks import Ranks
from shardwise.engines.zero.settings import deepspeed_settings, swap_folder
from shardwise.errors import RunError
from shardwise.planner.limits import layout_of
from shardwise.private import forget_layout, process_groups
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.stored.describe import model_architecture
from shardwise.worker.loading import load_trainer


@dataclass
class CaseRun:
    case: Case
    ranks: Ranks
    data: TokenData
    begin: Callable[[str], None]  # is told of each activity

    losses: list[float] = field(default_factory=list)  # of each step, and last of the held-out data
    norms: list[float] = field(default_factory=list)
    fast_paths: set[str] = field(default_factory=set)

    def train(self) -> Checkpoint:
        """On all ranks together. Returns the last step's checkpoint."""
        config, ranks, folder = self.case.config, self.ranks, RunFolder.of(self.case.config)
        with ExitStack() as cleanup:
            lock = RunLock(folder.path)
            if ranks.is_main:
                folder.launch.mkdir(parents=True)
                if self.case.strategy.is_deepspeed:
                    model = model_architecture(config.model)
                    settings = deepspeed_settings(config, layout_of(config, model), model)
                    (folder.launch / "deepspeed.json").write_text(json.dumps(settings))
                cleanup.enter_context(lock.held())
            lock, checkpoint = RunLock(folder.path, ranks.from_main(lock.token)), None
            for last in (SAVE_AT, STEPS) if self.case.resumes else (STEPS,):
                kept = process_groups()
                self._launch(lock, checkpoint, last, kept)
                self.begin("cleaning up")
                _clean_up(ranks, kept)
                checkpoint = newest_whole_checkpoint(folder.checkpoints, ranks)
                if not checkpoint or checkpoint.step != last:
                    raise RunError(f"The checkpoint of step {last} is missing or damaged.")
        assert checkpoint
        return checkpoint

    def _launch(self, lock: RunLock, checkpoint: Checkpoint | None, last: int, kept: list[dist.ProcessGroup]) -> None:
        self.begin("loading the checkpoint" if checkpoint else "loading the model")
        config, folder = self.case.config, RunFolder.of(self.case.config)
        trainer = load_trainer(config, self.ranks, folder, Path(config.model.name), self.data, checkpoint)
        if self.case.strategy.is_deepspeed:  # it goes on using the group that it made first
            kept[:] = process_groups()
        writer = CheckpointWriter(trainer.engine, folder, lock)
        for step in range(checkpoint.step + 1 if checkpoint else 1, last + 1):
            self.begin(f"step {step}")
            result = trainer.step(step)
            self.losses.append(result.loss)
            self.norms.append(result.grad_norm)
        if (swap := swap_folder(config)) and not any(swap.rglob("*.swp")):
            raise RunError(f"offload=nvme wrote no swap file in {swap}.")
        self.begin("saving")
        writer.save(last, background=True)
        if last == STEPS:  # beside the writing, as in a real run
            self.begin("the evaluation, beside a save")
            self.losses.append(trainer.evaluate()["loss"].mean())
        writer.wait()
        self.fast_paths = trainer.engine.model.fast_paths
        if "flash_attention_3" in self.fast_paths:  # it is switched on for the whole process
            restore_flash_attention_impl()


def _clean_up(ranks: Ranks, kept: list[dist.ProcessGroup]) -> None:
    """Each group holds threads and sockets, and under NCCL device memory."""
    unset_hf_deepspeed_config()
    forget_layout()
    torch.compiler.reset()
    if ranks.device.type == "cuda":
        torch.cuda.synchronize()
    ranks.maximum(0)
    for group in reversed(process_groups()):
        if group not in kept:
            dist.destroy_process_group(group)
    gc.collect()
