"""When checkpoints are written."""

import time

from shardwise.engines.base import Engine
from shardwise.worker.checkpoint.writer import CheckpointWriter
from shardwise.worker.job import Job
from shardwise.worker.loop import Observer
from shardwise.worker.schedule import updates_until
from shardwise.worker.trainer import StepResult


class Saving(Observer):
    def __init__(self, job: Job, engine: Engine, first_step: int, total_steps: int) -> None:
        self._job, self._total_steps = job, total_steps
        self._writer = CheckpointWriter(job, engine)
        self._saved_step, self._saved_at = first_step, time.monotonic()

    def after_step(self, result: StepResult) -> None:
        self._writer.raise_if_failed()
        if result.step < self._total_steps and self._has_state(result.step) and self._is_due(result.step):
            self._writer.save(result.step, background=True)
            self._saved_step, self._saved_at = result.step, time.monotonic()

    def at_end(self, step: int) -> None:
        if step > self._saved_step and self._has_state(step):
            self._writer.save(step, background=False)
        self._writer.wait()

    def _has_state(self, step: int) -> bool:
        return updates_until(step, self._job.config.run.skip_steps) > 0

    def _is_due(self, step: int) -> bool:
        settings = self._job.config.checkpoint
        if settings.every_steps and step % settings.every_steps == 0:
            return True
        if settings.every_minutes is None:
            return False
        (seconds,) = self._job.ranks.maximum(time.monotonic() - self._saved_at)  # the ranks' clocks differ
        return seconds >= 60 * settings.every_minutes
