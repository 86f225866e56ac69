"""From a config to a run folder that workers can start from. `train`, `submit` and `sweep` all go this way."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardwise import hub
from shardwise.api.base_model import check_weights, write_skeleton
from shardwise.api.preflight import check_disk, check_method
from shardwise.config import Config
from shardwise.data.prepare import PreparedData, check_sources, prepare
from shardwise.data.steps import Steps
from shardwise.errors import UserError
from shardwise.files import write_atomically
from shardwise.launchers.files import write_launch_files
from shardwise.plan.resolve import Resolved, resolve
from shardwise.plan.shape import ModelShape, model_shape
from shardwise.rundir.checkpoints import list_checkpoints
from shardwise.rundir.folder import RunFolder
from shardwise.rundir.identity import check_same_inputs, check_same_settings
from shardwise.rundir.lock import RunLock
from shardwise.rundir.metrics import read_metrics
from shardwise.rundir.state import RunState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    asked: Config  # with its `auto` values
    resolved: Resolved
    shape: ModelShape
    data: PreparedData
    weights: Path | None  # None when a dry run would have had to download them
    fingerprints: dict[str, str]
    total_steps: int
    fresh: bool
    finished: bool  # there is nothing left to do

    @property
    def config(self) -> Config:
        return self.resolved.config

    @property
    def folder(self) -> RunFolder:
        return RunFolder.of(self.asked)


def prepare_run(asked: Config, *, fresh: bool = False, dry_run: bool = False) -> PreparedRun:
    """Every check, the cheap ones first, and the tokens. The run folder is only read."""
    folder = RunFolder.of(asked)
    check_sources(asked)
    folder.check_usable()
    RunLock(folder.path).check_free()
    begun = None if fresh else _begun_run(folder)
    if begun:
        check_same_settings(begun, asked)
    shape = model_shape(asked.model)
    check_method(asked, shape)

    data = prepare(asked)
    resolved = resolve(asked, data.tokens)
    total_steps = Steps(len(data.tokens.train), asked.train).total
    finished = begun is not None and folder.is_finished(total_steps)
    if begun and begun.step and not finished and not list_checkpoints(folder.checkpoints):
        from_model = f", or train on in another run.dir with model={folder.model}" * folder.model.is_dir()
        raise UserError(
            f"{folder.path} had reached step {begun.step}, but its checkpoints are gone. "
            f"Restore them, start again with --fresh{from_model}."
        )
    if not finished:
        check_disk(resolved.config, shape, folder, total_steps)

    weights = hub.weights_on_disk(asked.model) if dry_run and not begun else hub.weights_folder(asked.model)
    fingerprints = {"data": data.fingerprint} | ({"model": hub.weights_fingerprint(weights)} if weights else {})
    if begun:
        check_same_inputs(begun, asked, fingerprints, total_steps)
    if weights:
        check_weights(asked, weights, data)
    else:
        log.warning(
            "A dry run does not download weights. "
            "Before you start run.sh by hand, run `hf download %s` and repeat this command.",
            asked.model.name,
        )
    return PreparedRun(asked, resolved, shape, data, weights, fingerprints, total_steps, fresh, finished)


@contextmanager
def written(run: PreparedRun) -> Iterator[RunLock]:
    """Writes the run folder, and holds it."""
    folder = run.folder
    if run.fresh and folder.exists():
        RunLock(folder.path).check_free()
        folder.move_aside(run.asked)
    folder.create()
    lock = RunLock(folder.path)
    with lock.held():
        state = folder.state() if folder.exists() else RunState()
        if _begun_run(folder):  # again, since another command may have begun it while this one prepared
            check_same_settings(state, run.asked)
            check_same_inputs(state, run.asked, run.fingerprints, run.total_steps)
        else:
            state.total_steps = run.total_steps
            shutil.rmtree(folder.skeleton, ignore_errors=True)
        state.learned = run.asked.learned()
        state.fingerprints |= run.fingerprints
        state.inputs = {"tokens": str(run.data.folder)} | ({"weights": str(run.weights)} if run.weights else {})
        folder.write_state(state)
        if not folder.skeleton.exists():
            write_skeleton(run.asked, run.data, folder.skeleton)
        write_layout(folder, run.resolved)
        folder.stop_file.unlink(missing_ok=True)
        yield lock


def write_layout(folder: RunFolder, resolved: Resolved) -> None:
    """All that depends on how the run is computed."""
    write_atomically(folder.config_file, resolved.config.to_yaml())
    write_launch_files(resolved.config, folder.launch)
    with folder.editing_state() as state:
        state.predicted = resolved.prediction


def _begun_run(folder: RunFolder) -> RunState | None:
    """A run that has not made a step has nothing to lose, so its settings may still change."""
    if not folder.exists():
        return None
    state, checkpoints = folder.state(), list_checkpoints(folder.checkpoints)
    for checkpoint in checkpoints:
        checkpoint.manifest()  # refuses a newer format
    return state if checkpoints or folder.model.exists() or read_metrics(folder.metrics_file, recent=True) else None
