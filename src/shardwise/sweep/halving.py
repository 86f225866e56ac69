"""Successive halving: which trials go on, and how far. It is worked out anew from their folders each time."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from shardwise.config.schema.evaluation import LOSS
from shardwise.run.best import badness
from shardwise.run.folder import RunFolder
from shardwise.run.lifecycle import Reason
from shardwise.run.metrics import Line, read_evaluations


@dataclass(frozen=True)
class Progress:
    """How far a trial has come."""

    total_steps: int
    step: int = 0  # that it has stopped at, or saved
    is_finished: bool = False
    evaluations: list[Line] = field(default_factory=list)

    @classmethod
    def of(cls, folder: RunFolder, total_steps: int, is_finished: bool) -> "Progress":
        if not folder.has_begun():
            return cls(total_steps)
        state, step = folder.state(), folder.saved_step()
        if state.state == "stopped" and state.launches and state.launches[-1].reason == Reason.STOP_AFTER:
            step = max([step, *(each for each in state.skipped_steps if each == state.rung)])  # nothing to save yet
        return cls(total_steps, step, is_finished, read_evaluations(folder.metrics_file))

    def has_reached(self, rung: int) -> bool:
        return self.is_finished or (self.step >= rung and any(line["step"] >= rung for line in self.evaluations))

    def badness_at(self, rung: int, select: str) -> tuple[float, float]:
        """The best score by then. Early on many have the base's, or none right, so the latest loss breaks a tie."""
        end = next((at for at, line in enumerate(self.evaluations, 1) if line["step"] >= rung), None)
        lines = self.evaluations[:end] or [{}]
        return min(badness(select, line.get(select)) for line in lines), badness(LOSS, lines[-1].get(LOSS))


@dataclass
class Standings:
    waiting: dict[str, int | None] = field(default_factory=dict)  # with the rung to train to; None for the end
    cut: dict[str, int] = field(default_factory=dict)  # with the rung


def standings(trials: Mapping[str, Progress], factor: int, select: str, failed: Collection[str] = ()) -> Standings:
    """The place of a trial that has failed goes to the next best."""
    levels, result = rung_count(len(trials), factor), Standings()
    alive = [name for name in trials if name not in failed]
    for level in range(levels):
        rungs = {name: max(1, trials[name].total_steps // factor ** (levels - level)) for name in alive}
        if waiting := [name for name in alive if not trials[name].has_reached(rungs[name])]:
            result.waiting = {name: rungs[name] for name in waiting}
            return result
        scores = {name: trials[name].badness_at(rungs[name], select) for name in alive}
        ranked = sorted(alive, key=scores.__getitem__)
        places = math.ceil(len(trials) / factor ** (level + 1))
        alive = [name for name in alive if name in ranked[:places]]
        result.cut |= {
            name: rungs[name]
            for name in ranked[places:]
            if trials[name].step <= rungs[name] and not trials[name].is_finished
        }
    result.waiting = {name: None for name in alive if not trials[name].is_finished}
    return result


def rung_count(trials: int, factor: int) -> int:
    return max(1, next(power for power in range(trials + 1) if factor ** (power + 1) > trials)) if trials > 1 else 0
