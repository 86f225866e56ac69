"""The models that a run keeps while it trains: `best/`, and those of `checkpoint.export_every_epochs`."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.huggingface import write_export
from shardwise.checkpoint.writer import CheckpointWriter
from shardwise.errors import RunError
from shardwise.files import remove_drafts
from shardwise.run.best import Best
from shardwise.worker.connect import Worker
from shardwise.worker.loop import Observer
from shardwise.worker.trainer import StepResult, Trainer

log = logging.getLogger(__name__)


class Exporter(Observer):
    """All ranks write the weights, and the main one makes a Hugging Face folder of them while training goes on.

    The next checkpoint waits for that. So a run never continues from a step later than one whose model it lacks.
    """

    def __init__(self, worker: Worker, trainer: Trainer, writer: CheckpointWriter, base: Path) -> None:
        self._worker, self._steps, self._writer, self._base = worker, trainer.steps, writer, base
        self.weights, self.release = writer.weights, writer.release
        self._best_step = self._recorded_step = None if (best := worker.folder.best.read()) is None else best.step

    def at_start(self, step: int) -> None:
        self._export_if_due(step)

    def after_step(self, result: StepResult) -> None:
        self._record()
        self._export_if_due(result.step)

    def at_end(self, step: int) -> None:
        self._writer.wait()
        self._record()

    def keep_best(self, best: Best) -> None:
        """It is of the current step, or of step 0."""

        def replace(source: Checkpoint | None) -> None:
            self._worker.folder.best.replace(best, partial(self._write, source))
            self._best_step = best.step

        self._in_the_background(replace, best.step, self._worker.folder.path / "best")

    def _export_if_due(self, step: int) -> None:
        every, target, ranks = (
            self._worker.config.checkpoint.export_every_epochs,
            self._worker.folder.export(step),
            self._worker.ranks,
        )
        if not (every and self._steps.ends_period(step, every)) or ranks.maximum(ranks.is_main and target.exists())[0]:
            return

        def export(source: Checkpoint | None) -> None:
            target.parent.mkdir(exist_ok=True)
            remove_drafts(target)
            self._write(source, target)
            log.info("The model of step %d is in %s.", step, target)

        self._in_the_background(export, step, target)

    def _in_the_background(self, write: Callable[[Checkpoint | None], None], step: int, target: Path) -> None:
        source = self.weights(step) if step else None

        def explained() -> None:
            try:
                write(source)
            except OSError as error:
                raise RunError(
                    f"The model of step {step} was not written to {target}: {error.strerror or error}. "
                    "The checkpoints are intact, and the same command resumes from the newest."
                ) from None

        self.release(explained)

    def _write(self, source: Checkpoint | None, target: Path) -> None:
        write_export(self._worker.config, source, self._worker.folder.skeleton, target, self._base)
        self._worker.lock.verify()

    def _record(self) -> None:
        """Here and not by the thread that writes, so that run.json has one writer."""
        if self._worker.ranks.is_main and (step := self._best_step) != self._recorded_step:
            self._worker.record.kept_best(step)
            self._recorded_step = step
