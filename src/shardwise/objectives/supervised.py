"""Supervised fine-tuning: the mean cross-entropy of the step's labels."""

import numpy as np

from shardwise.data.packing import Values
from shardwise.objectives.base import Measure, Step


class Supervised:
    def __init__(self, step: Step) -> None:
        self._step, self._given = step, step.weights[step.owners]
        self.weights = self._given * step.labels / (self._given @ step.label_counts or 1)

    def measures(self, losses: Values) -> dict[str, Measure]:
        values, sizes = (
            np.bincount(self._step.owners, self._given * each) for each in (losses, self._step.label_counts)
        )
        return {"loss": Measure(values.astype(float), sizes.astype(float))}
