"""The gradient of any function of the sequences' log-probabilities is that of a weighted cross-entropy.

So an objective only weighs a step's sequences: beforehand, or once the forward pass has shown how likely they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from shardwise.data.dataset import Dataset, Item
from shardwise.data.packing import LateWeights, Values, label_count
from shardwise.errors import RunError


class ObjectiveError(RunError):
    """A user's own objective has failed on an example."""


class Measure(NamedTuple):
    """One value and one size for each example. The figure is the sum of the values over that of the sizes."""

    values: Values
    sizes: Values

    def mean(self, among: Sequence[int] | slice = slice(None)) -> float:
        return float(self.values[among].sum() / (self.sizes[among].sum() or 1))


@dataclass(frozen=True)
class Step:
    """The examples whose loss is taken together: those of a step, or all that are held out.

    Losses here are each sequence's summed cross-entropy, in the examples' order.
    """

    dataset: Dataset
    items: Sequence[Item]
    mismatch_losses: Values

    @cached_property
    def weights(self) -> Values:
        return np.array([item.weight for item in self.items])

    @cached_property
    def owners(self) -> np.ndarray:
        """Each sequence's example."""
        return np.repeat(np.arange(len(self.items)), [len(item.sequences) for item in self.items])

    @cached_property
    def label_counts(self) -> Values:
        return np.array([label_count([sequence]) for item in self.items for sequence in item.sequences], float)

    @cached_property
    def labels(self) -> int:
        return int(self.label_counts.sum())

    @cached_property
    def reference(self) -> tuple[Values, Values] | None:
        """The starting model's losses: of the sequences, and of the mismatches."""
        if (known := self.dataset.reference) is None:
            return None
        scored = [known[self.dataset.span(item.index, item.index + 1)] for item in self.items]
        return apart(self.items, np.concatenate(scored))


class Weighing(Protocol):
    """The step's gradient is that of its sequences' losses, times `weights`, summed, over its count of labels."""

    @property
    def weights(self) -> Values | LateWeights: ...

    def measures(self, losses: Values) -> dict[str, Measure]:
        """`loss`, and whatever else shows how it goes."""


Objective = Callable[[Step], Weighing]  # every rank gives it the same step, and must get the same answer


def apart(items: Sequence[Item], scored: Values) -> tuple[Values, Values]:
    """Values for all that the items have scored become those of their sequences, and those of their mismatches."""
    is_own = np.array([place < len(item.sequences) for item in items for place in range(len(item.scored))])
    return scored[is_own], scored[~is_own]


def measure(objective: Objective, dataset: Dataset, scored: Values) -> dict[str, Measure]:
    """Of held-out data, from the losses of all that it has scored."""
    items = dataset.items(range(len(dataset)))
    losses, mismatch_losses = apart(items, scored)
    return objective(Step(dataset, items, mismatch_losses)).measures(losses)
