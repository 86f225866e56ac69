"""`scores.json`: the base and the tuned model side by side."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from shardwise.config.schema.evaluation import is_loss
from shardwise.run.folder import RunFolder
from shardwise.spec.tables import LOGPROBS

SCORES = "scores.json"


class Estimate(NamedTuple):
    mean: float | None  # None if it is not finite
    interval: tuple[float, float] | None = None  # None for a single example


class Score(BaseModel):
    name: str  # `loss`, another of the objective's measures, or the metric
    set: str | None  # None for all together
    count: int  # of examples
    is_share: bool = False  # each is right or wrong
    base: Estimate
    tuned: Estimate | None = None
    change: Estimate | None = None

    @property
    def verdict(self) -> str:
        if not (self.change and self.change.interval) or self.name in LOGPROBS:
            return ""
        low, high = self.change.interval
        return "within noise" if low <= 0 <= high else "better" if (high < 0) == is_loss(self.name) else "worse"

    def shown(self, estimate: Estimate, sign: str = "") -> str:
        if estimate.mean is None:
            return "not finite"
        form = f"{sign}.1%" if self.is_share else f"{sign}.4f"
        around = " ({:{form}} to {:{form}})".format(*estimate.interval, form=form) if estimate.interval else ""
        return f"{estimate.mean:{form}}{around}"


class Comparison(BaseModel):
    step: int | None = None  # of the tuned model, where it has one
    sets: list[str]
    scores: list[Score]
    notes: list[str] = []
    predictions: Path | None = None

    @property
    def has_tuned(self) -> bool:
        return self.scores[0].tuned is not None

    def as_json(self) -> dict[str, Any]:
        tuned = self._side("tuned") | {"step": self.step} if self.has_tuned else None
        return {"base": self._side("base"), "tuned": tuned, "predictions": self.predictions and str(self.predictions)}

    def table(self) -> list[list[str]]:
        """With its heading."""
        tuned = "tuned" if self.step is None else f"step {self.step}"
        rows = [["", "examples", *(["base", tuned, "change", ""] if self.has_tuned else ["score"])]]
        for score in (score for score in self.scores if score.set is None or len(self.sets) > 1):
            row = [f"  {score.set}" if score.set else score.name, f"{score.count:,}", score.shown(score.base)]
            if score.tuned and score.change:
                row += [score.shown(score.tuned), score.shown(score.change, "+"), score.verdict]
            rows.append(row)
        return rows

    def _side(self, side: str) -> dict[str, Any]:
        def of(name: str | None) -> dict[str, Any]:
            scores = {score.name: score for score in self.scores if score.set == name}
            changes = {key: score.change._asdict() for key, score in scores.items() if score.change}
            return {
                **{key: getattr(score, side).mean for key, score in scores.items()},
                "counts": {key: score.count for key, score in scores.items()},
                "intervals": {key: getattr(score, side).interval for key, score in scores.items()},
                **({"change": changes} if side == "tuned" else {}),
            }

        return of(None) | {"sets": {name: of(name) for name in self.sets}}


def read_comparison(folder: Path) -> Comparison | None:
    with suppress(OSError, ValueError):
        found = Comparison.model_validate_json((folder / SCORES).read_bytes())
        found.predictions = found.predictions and folder / found.predictions.name  # the run may have moved
        return found
    return None


def comparisons_of(run: RunFolder) -> list[Comparison]:
    """The newest first."""
    paths = sorted(run.evaluations.glob(f"*/*/{SCORES}"), key=lambda path: -path.stat().st_mtime_ns)
    return [found for path in paths if (found := read_comparison(path.parent))]
