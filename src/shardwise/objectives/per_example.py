"""A loss that is a function of one example's log-probabilities. A step's loss is the mean over its examples."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.data.packing import Values
from shardwise.objectives.base import Measure, ObjectiveError, Step
from shardwise.spec.tables import LOGPROBS, REWARDS

log = logging.getLogger(__name__)

_TIE = 1e-4  # a smaller margin is rounding, which must not decide the accuracy


@dataclass(frozen=True)
class Example:
    """What a loss is given. Each tensor has a value for each sequence, the chosen before the rejected."""

    logprobs: Tensor  # of its labels, summed
    label_counts: Tensor
    row: dict[str, float]
    reference: Tensor | None

    @property
    def reference_logprobs(self) -> Tensor:
        if self.reference is None:
            raise AttributeError("reference_logprobs are computed only for an objective whose own file has that word")
        return self.reference


Loss = Callable[[Example, int], Tensor]  # also gets the example's place in the step
Rewards = Callable[[Example], Tensor]  # of each sequence


class PerExample:
    def __init__(self, step: Step, loss: Loss, rewards: Rewards) -> None:
        self._step, self._loss, self._rewards = step, loss, rewards
        self._starts = np.searchsorted(step.owners, np.arange(len(step.items) + 1))
        self._shares = step.weights * step.labels / step.weights.sum()

    def weights(self, sequences: NDArray[np.int64], losses: Values) -> Values:
        """The slope of their examples' losses. A failure gives NaN, which stops all ranks before the update."""
        places = np.unique(self._step.owners[sequences]).tolist()
        with torch.enable_grad():
            logprobs = torch.tensor(-losses, requires_grad=True)
            try:
                total = sum(self._loss(self._example(at, logprobs), at) * self._shares[at] for at in places)
            except ObjectiveError as error:
                log.error(error)
                return np.full_like(losses, np.nan)
            if not (isinstance(total, Tensor) and total.requires_grad):
                return np.zeros_like(losses)
            slopes = torch.autograd.grad(total, logprobs, materialize_grads=True)[0]
        return -slopes.numpy() if total.isfinite() else np.full_like(losses, np.nan)

    @torch.no_grad()
    def measures(self, losses: Values) -> dict[str, Measure]:
        step, logprobs = self._step, torch.tensor(-losses)
        examples = [self._example(at, logprobs) for at in range(len(step.items))]
        values = np.array([float(self._loss(example, at)) for at, example in enumerate(examples)])
        return {"loss": Measure(values * step.weights, step.weights)} | self._preferences(examples)

    def _preferences(self, examples: list[Example]) -> dict[str, Measure]:
        items, weights = self._step.items, self._step.weights
        if all(item.is_pair for item in items):
            chosen, rejected = np.array([self._rewards(example).tolist()[:2] for example in examples]).T
            logprobs = np.array([example.logprobs.tolist()[:2] for example in examples]).T
            leads = margins = chosen - rejected
            sides = [weights, weights]
        elif self._step.dataset.objective.rows == "verdicts":
            signs = np.array([1.0 if item.is_good else -1.0 for item in items])
            leads = signs * [self._rewards(example).item() for example in examples]
            logprobs = np.array([[example.logprobs.item() for example in examples]] * 2)
            sides = [weights * (signs > 0), weights * (signs < 0)]
            # Their mean is then the good replies' mean reward less the bad ones'.
            margins = leads * weights.sum() / np.where(signs > 0, sides[0].sum(), sides[1].sum())
        else:
            return {}
        wins = np.where(np.abs(leads) < _TIE, 0.5, leads > 0)
        found = zip((*REWARDS, *LOGPROBS), (wins, margins, *logprobs), (weights, weights, *sides), strict=True)
        return {name: Measure(values * sizes, sizes) for name, values, sizes in found if sizes.any()}

    def _example(self, place: int, logprobs: Tensor) -> Example:
        step, own = self._step, slice(*self._starts[place : place + 2])
        reference = torch.tensor(-step.reference[0][own]) if step.reference else None
        return Example(logprobs[own].clone(), torch.tensor(step.label_counts[own]), step.items[place].row, reference)
