"""`best/`: the model of the best evaluated step. It says itself which step that is, so a kill cannot part the two."""

import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from shardwise.config.schema.evaluation import is_loss
from shardwise.files import drafted, remove_drafts, rescue, write_atomically

_NOTE = "evaluation.json"


class Best(BaseModel):
    step: int
    select: str  # the field of `scores` that counts
    scores: dict[str, float | None]  # as in that step's line of metrics.jsonl

    @property
    def score(self) -> float | None:
        return self.scores.get(self.select)

    @property
    def badness(self) -> float:
        return badness(self.select, self.score)


def badness(field: str, score: float | None) -> float:
    """Sorts scores of any kind, the best first and a missing one last."""
    if score is None or not math.isfinite(score):
        return math.inf
    return score if is_loss(field) else -score


def read_note(model: Path) -> Best | None:
    with suppress(OSError, ValueError):
        return Best.model_validate_json((model / _NOTE).read_bytes())
    return None


class BestFolder:
    """A new model is written whole as `.best-next`, and is the best from then on. Only then does the old one go."""

    def __init__(self, run: Path) -> None:
        self._place, self._next, self._old = (run / name for name in ("best", ".best-next", ".best-old"))

    @property
    def path(self) -> Path:
        return self._next if self._next.is_dir() else self._place

    def read(self) -> Best | None:
        return read_note(self._next) or read_note(self._place)

    def replace(self, best: Best, write_model: Callable[[Path], None]) -> None:
        with drafted(self._next) as draft:
            write_model(draft)
            (draft / _NOTE).write_text(best.model_dump_json(indent=2) + "\n")
        self.tidy()

    def rewrite_note(self, best: Best) -> None:
        write_atomically(self.path / _NOTE, best.model_dump_json(indent=2) + "\n")

    def tidy(self) -> None:
        """Completes a replacement. Only for the holder of the run's lock."""
        remove_drafts(self._next)
        shutil.rmtree(self._old, ignore_errors=True)
        if not self._next.is_dir():
            return
        if self._place.exists():
            own = [path.name for path in self._next.iterdir()] if (self._place / _NOTE).exists() else []
            rescue(self._place, own, self._place.with_name("exports") / "kept-best")
            self._place.rename(self._old)
        self._next.rename(self._place)
        shutil.rmtree(self._old, ignore_errors=True)
