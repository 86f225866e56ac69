"""`order.json`: what one `shardwise evaluate` asks its ranks for."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from shardwise.evaluation.marker import Marker
from shardwise.evaluation.metrics import Metric
from shardwise.evaluation.scores import Comparison
from shardwise.evaluation.task import Subject, Task, subjects_of
from shardwise.files import drafted, write_atomically

_NAME, _PINNED = "order.json", "weights"


class Order(BaseModel):
    task: Task
    tuned: Subject | None
    metric: str | None
    job_id: str | None = None
    job_name: str | None = None
    slurm_cluster: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _NAME).read_bytes())

    @property
    def subjects(self) -> list[Subject]:
        return subjects_of(self.tuned)

    @property
    def folder(self) -> Path:
        return self.task.folder / self.subjects[-1].name

    @property
    def is_done(self) -> bool:
        return not any(any(self.task.left(subject)) for subject in self.subjects)

    def write(self) -> None:
        write_atomically(self.folder / _NAME, self.model_dump_json())

    def pin(self) -> None:
        """A run that trains on removes its checkpoints, so hard links keep these weights until they are scored."""
        assert self.tuned and self.tuned.weights
        source, pinned = self.tuned.weights, self.folder / _PINNED / self.tuned.weights.name
        with suppress(OSError):
            if not pinned.exists():
                pinned.parent.mkdir(exist_ok=True)
                with drafted(pinned) as draft:
                    shutil.copytree(source, draft, copy_function=os.link, ignore=shutil.ignore_patterns("exp_avg*"))
        self.tuned.weights = pinned if pinned.exists() else source

    def conclude(self) -> Comparison:
        shutil.rmtree(self.folder / _PINNED, ignore_errors=True)
        return Marker(self.task, Metric(self.metric) if self.metric else None).compare(self.tuned)


def pinned_weights(evaluations: Path, step: int) -> Path | None:
    """What an evaluation that was stopped has kept of that step."""
    return next(evaluations.glob(f"*/step-{step}/{_PINNED}/[!.]*"), None)
