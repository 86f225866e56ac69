"""Where a run has the weights of a step: in a checkpoint, or in one of the models that it keeps."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shardwise.checkpoint.format import PARTIAL, Checkpoint, list_checkpoints
from shardwise.errors import UserError
from shardwise.run.best import read_note
from shardwise.run.folder import RunFolder

log = logging.getLogger(__name__)


def best_step(folder: RunFolder, step: int | None = None) -> int:
    """For `--best`. `step` is what was given beside it."""
    if step is not None:
        raise UserError("--best and --step both choose the model. Give one of them.")
    if best := folder.best.read():
        return best.step
    if not folder.config().data.holds_out:
        raise UserError(f"{folder.path} has no best model, since it holds no data out. Leave --best out.")
    raise UserError(f"{folder.path} has no best/: no evaluated step's model is kept yet. Leave --best out.")


def kept_models(folder: RunFolder) -> dict[int, Path]:
    """Its Hugging Face folders, by step."""
    names = {path.name.removeprefix("step-"): path for path in folder.path.glob("exports/step-*")}
    models = {int(name): path for name, path in names.items() if name.isdecimal() and any(path.glob("*.safetensors"))}
    if best := folder.best.read():
        models[best.step] = folder.best.path
    return models | ({folder.state().step: folder.model} if folder.model.is_dir() else {})


@contextmanager
def saved_model(folder: RunFolder, step: int | None, best: bool = False) -> Iterator[tuple[int, Checkpoint | Path]]:
    """The newest whole checkpoint, or that of `step`, with its step. A kept model stands in for its step's."""
    if best:
        with _kept(folder.best.path, folder.checkpoints) as path:
            yield _best_in(path, folder), path
        return
    models = kept_models(folder)
    step = folder.state().step if step is None and folder.model.is_dir() else step
    tried: set[Checkpoint] = set()
    while True:  # listed anew each time, since a running job replaces them
        checkpoints = list_checkpoints(folder.checkpoints)
        wanted = [each for each in checkpoints if step in (None, each.step)]
        if not (checkpoint := next((each for each in wanted if each not in tried), None)):
            break
        tried.add(checkpoint)
        with _kept(checkpoint.path, folder.checkpoints) as path:
            kept = Checkpoint(path)
            try:
                damage = kept.damage(read=kept.files("weights"))
            except OSError as error:
                damage = str(error)
            if not damage:
                yield kept.step, kept
                return
        if checkpoint.path.exists():
            log.warning("Checkpoint %s is damaged: %s.", checkpoint.path, damage)
    if step is not None and step in models:
        with _kept(models[step], folder.checkpoints) as path:
            yield step, path
    elif wanted:
        raise UserError("There is no whole checkpoint to export. Restore one from a copy.")
    elif steps := sorted({each.step for each in checkpoints} | models.keys(), reverse=True):
        missing = "yet. Give --step, and choose" if step is None else f"of step {step}. Choose"
        raise UserError(f"There is no checkpoint {missing} from {', '.join(map(str, steps))}.")
    else:
        raise UserError(f"{folder.path} has no checkpoint yet. `shardwise stop` makes a running job save one.")


def _best_in(path: Path, folder: RunFolder) -> int:
    """A running job may have replaced it since it was asked for."""
    best = read_note(path)
    return best.step if best else best_step(folder)


@contextmanager
def _kept(source: Path, place: Path) -> Iterator[Path]:
    """Hard links keep the files when a running job removes them. After a kill, the next launch removes the links."""
    with ExitStack() as cleanup:
        try:
            links = cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix=PARTIAL, dir=place, ignore_cleanup_errors=True)
            )
            path = shutil.copytree(source, Path(links, source.name), copy_function=os.link)
        except OSError:  # a read-only run, or a file system without links
            path = source
        yield path
