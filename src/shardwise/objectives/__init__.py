"""What is learned from an example. The loop and the engines know only the interface here, which needs no torch.

The gradient of any function of the sequences' log-probabilities is that of a weighted cross-entropy. So an objective
only weighs a step's sequences, and they are then packed and spread over the devices like any others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwise.data.packing import label_count
from shardwise.data.store import Example

# Runs the step's sequences forward, on all ranks together, and gives each one's summed cross-entropy.
SequenceLosses = Callable[[], NDArray[np.float64]]


@dataclass(frozen=True)
class Weighing:
    """The step's gradient is that of its sequences' cross-entropies, times `weights`, summed, over `divisor`."""

    weights: NDArray[np.float64]  # one for each sequence, in the examples' order
    divisor: float
    summed_loss: float | None = None  # to report, over `divisor`, where that is not the weighted sum itself


class Objective(Protocol):
    def weigh(self, examples: Sequence[Example], losses: SequenceLosses) -> Weighing:
        """Every rank gets the same arguments, and must give the same answer. Calling `losses` costs a forward pass."""


class Supervised:
    """Supervised fine-tuning: the mean cross-entropy of the step's labels."""

    def weigh(self, examples: Sequence[Example], losses: SequenceLosses) -> Weighing:
        sequences = [sequence for example in examples for sequence in example]
        return Weighing(np.ones(len(sequences)), divisor=label_count(sequences))
