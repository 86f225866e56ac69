"""What a run keeps on disk."""

import math
from dataclasses import dataclass
from typing import Self

from shardwise.config import Config
from shardwise.data.steps import Steps
from shardwise.data.store import TokenStore
from shardwise.spec.tables import CHECKPOINT_TENSORS, FP32_BYTES, PRECISIONS


@dataclass(frozen=True)
class Disk:
    """In bytes."""

    checkpoint: float
    keep: int
    model: float
    has_best: bool
    exports: int  # of `checkpoint.export_every_epochs`

    @classmethod
    def of(cls, config: Config, checkpoint: float, store: TokenStore | None) -> Self:
        """Without the data, only a run that is set in epochs has its exports counted."""
        precision, every = PRECISIONS[config.compute.precision], config.checkpoint.export_every_epochs
        stored_as = FP32_BYTES if config.method.adapters else precision.compute_bytes
        exports = 0
        if every and store:
            steps = Steps.of(store, config.train)
            exports = steps.periods(steps.total, every)
        elif every and not (config.train.steps or config.train.tokens):
            exports = math.floor(round(config.train.epochs / every, 6))
        model = checkpoint / CHECKPOINT_TENSORS / precision.master_bytes * stored_as
        return cls(checkpoint, config.checkpoint.keep, model, config.data.holds_out, exports)

    @property
    def models(self) -> int:
        return 1 + self.has_best + self.exports

    @property
    def peak(self) -> float:
        """A new checkpoint is written before an old one goes. A new best/ and its weights need less than that."""
        return (self.keep + 1) * self.checkpoint + self.models * self.model
