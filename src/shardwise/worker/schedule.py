"""The learning rate and the count of updates, as functions of the step alone."""

import math
from collections.abc import Collection

from shardwise.config.schema.learning import Optim


def learning_rate(optim: Optim, step: int, total_steps: int) -> float:
    """Steps count from 1. The decay would reach 0 one step after the last, so no step is wasted."""
    warmup = math.ceil(round(optim.warmup_ratio * total_steps, 6)) if optim.warmup_steps is None else optim.warmup_steps
    if step <= warmup:
        return optim.lr * step / warmup
    progress = (step - warmup - 1) / (total_steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optim.lr * factors[optim.schedule]


def updates_until(step: int, skipped: Collection[int] | None) -> int:
    """Adam's own count of steps."""
    return step - sum(each <= step for each in skipped or ())
