"""All ranks write one checkpoint together, in the background where host memory allows."""

import errno
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from shardwise.checkpoint.division import Division, holding
from shardwise.checkpoint.format import (
    FORMAT,
    Checkpoint,
    FileEntry,
    Manifest,
    commit,
    file_name,
    staging_folder,
    step_name,
)
from shardwise.engines.base import STATE_KINDS, Engine
from shardwise.engines.ranks import new_host_group
from shardwise.errors import RunError
from shardwise.hardware.machine import free_host_bytes
from shardwise.model.tensorfiles import is_finite, write_tensors
from shardwise.quota import free_bytes
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.run.metrics import sync_metrics
from shardwise.units import format_bytes

log = logging.getLogger(__name__)

ReadRegion = Callable[[str, str], Tensor]  # by kind and name

_SNAPSHOT_SHARE = 0.7  # of the host's free memory, at most, for the copy that is written in the background


class CheckpointWriter:
    def __init__(self, engine: Engine, folder: RunFolder, lock: RunLock) -> None:
        self._engine, self._ranks, self._folder, self._lock = engine, engine.ranks, folder, lock
        self._dtype = engine.blueprint.master_dtype
        self.committed_step: int | None = None  # of the latest checkpoint that it has finished
        self._staged_step: int | None = None  # of the weights that it has written alone
        self._loss_scale: float | None = None  # when the latest save began
        self._group = new_host_group()  # its own, since it is used from another thread
        regions = engine.regions()
        self._division = Division(self._ranks.gather(holding(regions)), self._ranks.rank)
        self._own = {name: regions[name] for name in self._division.own}
        self._snapshot: dict[tuple[str, str], Tensor] | None = None  # kept, since fresh memory is slow to touch
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, step: int, background: bool) -> None:
        self.wait()
        self._require_finite(step)
        self._loss_scale = self._engine.loss_scale
        if background and self._snapshot is None:
            self._snapshot = self._allocate_snapshot()
        if not background or (snapshot := self._snapshot) is None:
            self._write(step, self._read_live)
            return
        for (kind, name), copy in snapshot.items():
            copy.copy_(self._engine.read(name, kind))
        self._writing = self._thread.submit(self._write, step, lambda kind, name: snapshot[kind, name])

    def weights(self, step: int) -> Checkpoint:
        """The current weights on disk, until the next save or `release`: that step's checkpoint, or a part of one."""
        self.wait()
        if self.committed_step == step:
            return Checkpoint(self._folder.checkpoints / step_name(step))
        staging = self._weights_folder / step_name(step)
        if self._staged_step == step:
            return Checkpoint(staging)
        files, failure = self._write_files(staging, ("weights",), self._read_live)
        if self._ranks.is_main and not failure:
            try:
                self._manifest(step, files).write(staging)
            except OSError as error:
                failure = error
        self._agree(
            RunError(f"The weights of step {step} were not saved: {self._explain(failure)}") if failure else None
        )
        self._staged_step = step
        return Checkpoint(staging)

    def release(self, last_use: Callable[[], None] | None = None) -> None:
        """Of `weights`, when the other ranks have done with them. Training goes on while the main one uses them."""

        def use_and_remove() -> None:
            try:
                if last_use:
                    last_use()
            finally:
                shutil.rmtree(self._weights_folder, ignore_errors=True)

        is_needed, self._staged_step = last_use or self._staged_step, None
        if is_needed and self._ranks.is_main:
            self.wait()
            self._writing = self._thread.submit(use_and_remove)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    @property
    def _weights_folder(self) -> Path:
        return staging_folder(self._folder.checkpoints, "weights", self._lock.token)

    def _read_live(self, kind: str, name: str) -> Tensor:
        return self._engine.read(name, kind).cpu()

    def _require_finite(self, step: int) -> None:
        """Such a checkpoint would push out a good one, and be exported as a success."""
        broken = next((name for name in self._own if not is_finite(self._engine.read(name, "weights"))), None)
        message = (
            f"After step {step}, {broken} holds values that are not finite, so it was not saved. "
            "Earlier checkpoints are intact. If the base model is whole, start again with a lower optim.lr."
        )
        if self._ranks.peers.each(broken is not None).any():
            self._agree(RunError(message) if broken else None)

    def _allocate_snapshot(self) -> dict[tuple[str, str], Tensor] | None:
        needed = len(STATE_KINDS) * self._dtype.itemsize * sum(region.numel for region in self._own.values())
        on_node = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if self._ranks.maximum(needed * on_node > _SNAPSHOT_SHARE * free_host_bytes(on_node))[0]:
            return None
        return {
            (kind, name): torch.empty(region.sizes, dtype=self._dtype)
            for kind in STATE_KINDS
            for name, region in self._own.items()
        }

    def _write(self, step: int, read: ReadRegion) -> None:
        staging = staging_folder(self._folder.checkpoints, step, self._lock.token)
        files, failure = self._write_files(staging, STATE_KINDS, read)
        self._agree(self._commit(step, staging, files, failure) if self._ranks.is_main else None)
        self.committed_step = step

    def _write_files(
        self, staging: Path, kinds: Sequence[str], read: ReadRegion
    ) -> tuple[dict[str, FileEntry], OSError | None]:
        """Returns the files of all ranks, and the first failure."""
        self._agree(None if self._lock.is_ours() else RunError("Another job has taken over the run folder."))
        files: dict[str, FileEntry] = {}
        failure: OSError | None = None
        shapes = {name: region.sizes for name, region in self._own.items()}
        try:
            for kind in kinds if shapes else ():
                staging.mkdir(parents=True, exist_ok=True)
                path = staging / file_name(kind, self._ranks.rank)
                checksum = write_tensors(path, shapes, self._dtype, (read(kind, name) for name in shapes))
                files[path.name] = FileEntry(bytes=path.stat().st_size, sha256=checksum)
        except OSError as error:
            failure = error
        outcomes = self._ranks.gather((files, failure), self._group)
        failure = next((failure for _, failure in outcomes if failure), None)
        return {name: entry for written, _ in outcomes for name, entry in written.items()}, failure

    def _manifest(self, step: int, files: dict[str, FileEntry]) -> Manifest:
        return Manifest(
            format=FORMAT,
            step=step,
            dtype=str(self._dtype).removeprefix("torch."),
            tensors=self._division.shapes,
            files=files,
            cuts=self._division.cuts,
            loss_scale=self._loss_scale,
        )

    def _commit(
        self, step: int, staging: Path, files: dict[str, FileEntry], failure: OSError | None
    ) -> RunError | None:
        try:
            if failure:
                raise failure
            self._lock.verify()
            sync_metrics(self._folder.metrics_file)
            commit(staging, self._manifest(step, files), self._engine.config.checkpoint.keep)
        except OSError as error:
            shutil.rmtree(staging, ignore_errors=True)
            return RunError(f"The checkpoint of step {step} was not saved: {self._explain(error)}")
        log.info("Saved a checkpoint at step %d.", step)
        return None

    def _explain(self, error: OSError) -> str:
        kept = "Earlier checkpoints are intact, and the same command resumes from the newest."
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return f"{error}. {kept}"
        values = sum(torch.Size(shape).numel() for shape in self._division.shapes.values())
        needed, folder = format_bytes(len(STATE_KINDS) * self._dtype.itemsize * values), self._folder.path
        free = format_bytes(free_bytes(folder))
        return f"the disk or your quota is full. It needs {needed} in {folder}, where {free} is free. {kept}"

    def _agree(self, error: RunError | None) -> None:
        """One rank's error is raised on all."""
        if first := next(filter(None, self._ranks.gather(error, self._group)), None):
            raise first
