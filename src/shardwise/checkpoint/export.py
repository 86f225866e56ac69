"""A Hugging Face folder from any checkpoint, or from a finished run's `model/`."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from shardwise.checkpoint.format import PARTIAL, Checkpoint, list_checkpoints
from shardwise.config import Config
from shardwise.errors import RunError, UserError
from shardwise.files import typed_path
from shardwise.run.folder import RunFolder
from shardwise.run.lifecycle import FINISHED
from shardwise.run.record import held_record
from shardwise.stored import hub
from shardwise.stored.describe import folder_architecture
from shardwise.stored.tensors import read_model_json

log = logging.getLogger(__name__)


def export(
    run: str | Path,
    *,
    merge: bool = False,
    step: int | None = None,
    output: Path | None = None,
    dtype: Literal["bf16", "fp16", "fp32"] | None = None,
) -> Path:
    """Returns the folder. That of a run's last step is its `model/`, and writing it finishes the run."""
    folder = RunFolder.existing(run)
    config, state = folder.config(), folder.state()
    merge = merge and config.method.adapters
    is_plain = not (output or merge or dtype)
    if is_plain and step in (None, state.step) and folder.model.is_dir():
        return _written_earlier(folder.model)
    chosen = _usable_output(folder, output) if output else None

    with _source(folder, step) as source:
        step = source.step if isinstance(source, Checkpoint) else state.step
        is_result = is_plain and step >= state.total_steps
        default = Path(f"{folder.export(step, merge)}-{dtype}") if dtype else folder.export(step, merge)
        target = chosen or (folder.model if is_result else default)
        if not chosen and _is_taken(target):
            return _written_earlier(target)
        if not (folder.skeleton / "config.json").is_file():
            raise UserError(f"{folder.skeleton} is missing. Restore it from a copy.")
        is_whole = not config.method.adapters
        needs_base = merge or (is_whole and folder_architecture(folder.skeleton, config.model).has_untrained_tensors)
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
    parts = (folder.checkpoints, folder.model, folder.skeleton, folder.launch, folder.logs, folder.stop_file)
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


@contextmanager
def _source(folder: RunFolder, step: int | None) -> Iterator[Checkpoint | Path]:
    """The newest whole checkpoint, or that of `step`. `model/` stands in for the last step's."""
    last = folder.state().step if folder.model.is_dir() else None
    has_model = last is not None and step in (None, last)
    tried: set[Checkpoint] = set()
    while True:  # listed anew each time, since a running job replaces them
        checkpoints = list_checkpoints(folder.checkpoints)
        wanted = [each for each in checkpoints if (last if has_model else step) in (None, each.step)]
        if not (checkpoint := next((each for each in wanted if each not in tried), None)):
            break
        tried.add(checkpoint)
        with _kept(checkpoint) as kept:
            try:
                damage = kept.damage(read=kept.files("weights"))
            except OSError as error:
                damage = str(error)
            if not damage:
                yield kept
                return
        if checkpoint.path.exists():
            log.warning("Checkpoint %s is damaged: %s.", checkpoint.path, damage)
    if has_model:
        yield folder.model
    elif wanted:
        raise UserError("There is no whole checkpoint to export. Restore one from a copy.")
    elif steps := sorted({each.step for each in checkpoints} | ({last} if last else set()), reverse=True):
        raise UserError(f"There is no checkpoint of step {step}. Choose from {', '.join(map(str, steps))}.")
    else:
        raise UserError(f"{folder.path} has no checkpoint yet. `shardwise stop` makes a running job save one.")


@contextmanager
def _kept(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """Hard links keep the files when a running job prunes them. After a kill, the next launch removes the links."""
    with ExitStack() as cleanup:
        try:
            links = cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix=PARTIAL, dir=checkpoint.path.parent, ignore_cleanup_errors=True)
            )
            path = shutil.copytree(checkpoint.path, Path(links, checkpoint.path.name), copy_function=os.link)
        except OSError:  # a read-only run, or a file system without links
            path = checkpoint.path
        yield Checkpoint(path)
