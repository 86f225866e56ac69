"""A Hugging Face folder from any checkpoint, or from a finished run's `model/`."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Literal

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.saved import best_step, saved_model
from shardwise.config import Config
from shardwise.errors import RunError, UserError
from shardwise.files import typed_path
from shardwise.run.folder import RunFolder
from shardwise.run.identity import file_fingerprints
from shardwise.run.lifecycle import FINISHED
from shardwise.run.record import held_record
from shardwise.stored import hub
from shardwise.stored.describe import run_architecture
from shardwise.stored.tensors import read_model_json

log = logging.getLogger(__name__)


def export(
    run: str | Path,
    *,
    merge: bool = False,
    step: int | None = None,
    best: bool = False,
    output: Path | None = None,
    dtype: Literal["bf16", "fp16", "fp32"] | None = None,
) -> Path:
    """Returns the folder. That of a run's last step is its `model/`, and writing it finishes the run."""
    folder = RunFolder.existing(run)
    config, state = folder.config(), folder.state()
    merge = merge and config.method.adapters
    is_plain = not (output or merge or dtype)
    if best:
        step = best_step(folder, step)
    if is_plain and best:
        return folder.best.path
    if is_plain and step in (None, state.step) and folder.model.is_dir():
        return _written_earlier(folder.model)
    chosen = _usable_output(folder, output) if output else None

    with saved_model(folder, step, best) as (step, source):
        is_result = is_plain and step >= state.step and folder.is_last_step(step, state.total_steps, config.eval)
        default = Path(f"{folder.export(step, merge)}-{dtype}") if dtype else folder.export(step, merge)
        target = chosen or (folder.model if is_result else default)
        if not chosen and _is_taken(target):
            return _written_earlier(target)
        if not (folder.skeleton / "config.json").is_file():
            raise UserError(f"{folder.skeleton} is missing. Restore it from a copy.")
        is_whole = not config.method.adapters
        needs_base = merge or (is_whole and run_architecture(folder.skeleton, config.model).has_untrained_tensors)
        base = base_weights(folder, config) if needs_base else None
        if Path(config.model.name).is_absolute() and (moved_to := state.inputs.get("weights")):
            config = config.replace({"model.name": moved_to})  # an adapter names its base

        from shardwise.checkpoint.huggingface import write_export

        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if is_result:
                with held_record(folder) as record:
                    write_export(config, source, folder.skeleton, target, base)
                    record.ended(FINISHED)
            else:
                write_export(config, source, folder.skeleton, target, base, merge, dtype)
        except (OSError, UserError) as error:
            if not chosen and _is_taken(target) and not is_result:  # another export of the same step was quicker
                return target
            if isinstance(source, Checkpoint) and not source.path.exists():
                raise RunError(f"The run removed its checkpoint of step {step} during the export. Try again.") from None
            if isinstance(error, UserError):
                raise
            raise RunError(f"Could not write {target}: {error.strerror or error}. Try another --output.") from None
    return output or target


def check_start(folder: RunFolder, config: Config) -> None:
    """Whether the adapter that the run began from, if any, is still that one."""
    if config.model.adapter and file_fingerprints(config)["adapter"] != folder.state().fingerprints.get("adapter"):
        raise UserError(
            f"The adapter in {config.model.adapter} has changed since the run began. Put the original back."
        )


def base_weights(folder: RunFolder, config: Config) -> Path:
    """The model that the run began from, checked against its fingerprint."""
    state, model = folder.state(), config.model
    base = Path(state.inputs.get("weights", ""))
    if not (base.is_absolute() and base.is_dir()):
        if Path(model.name).is_absolute() and not Path(model.name).is_dir():
            raise UserError(
                f"The base model is no longer in {base if base.is_absolute() else model.name}: no such folder. "
                f"If it has moved, repeat the train command with model=NEW_PATH run.dir={folder.path}, "
                "which records the new place."
            )
        if base.parent.name == "snapshots":  # it has left the Hub's cache, and the branch may have moved on
            model = model.model_copy(update={"revision": base.name})
        base = hub.weights_folder(model)
    if hub.weights_fingerprint(base) != state.fingerprints.get("model"):
        raise UserError(f"The base model in {base} has changed since the run began. Put the original back.")
    return base


def _written_earlier(export: Path) -> Path:
    path = export / "tokenizer_config.json"
    if path.is_file() and "backend" in read_model_json(path):
        log.warning(f"Transformers 4 may not load the tokenizer in {export}. An export with --output loads there.")
    return export


def _usable_output(folder: RunFolder, output: Path) -> Path:
    """Where links lead. It is a new or an empty folder, so nothing is ever overwritten."""
    target = Path(os.path.realpath(typed_path(output)))
    parts = [folder.checkpoints, folder.model, folder.best.path, folder.evaluations]
    parts += [folder.skeleton, folder.launch, folder.logs, folder.stop_file]
    if part := next((part for part in parts if target.is_relative_to(part.resolve())), None):
        raise UserError(f"--output {output} would write into the run's own {part.name}. Choose another --output.")
    try:
        if _is_taken(target):
            raise UserError(f"{output} exists already. Choose another --output.")
        if target == Path.cwd() or target.is_mount():  # the finished export is renamed into its place
            raise UserError(f"--output {output} is in use as a folder. Name a new one, such as {output / 'model'}.")
        parent = next(path for path in target.parents if os.path.lexists(path))
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise UserError(f"--output {output} cannot be written: {error.strerror}. Choose another folder.") from None
    return target


def _is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)
