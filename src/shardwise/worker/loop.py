"""The training loop. It knows nothing of the strategy, and all that happens between steps is an observer."""

from collections.abc import Callable, Sequence

from shardwise.engines.base import NotFiniteError
from shardwise.run.lifecycle import Reason
from shardwise.worker.trainer import StepResult, Trainer


class Observer:
    """Called on every rank, in the same order, so an observer may use collectives."""

    @property
    def ending(self) -> Reason | None:
        """Why the launch must make no further step."""
        return None

    def at_start(self, step: int) -> None:
        """With the state after `step`. A launch may have saved it, and been killed before all had seen it."""

    def before_step(self, step: int) -> None:
        pass

    def after_step(self, result: StepResult) -> None:
        pass

    def at_end(self, step: int) -> None:
        """After the last step of this launch, whether the run is finished, stopping, or cannot make the next."""


def train(
    trainer: Trainer, done: int, observers: Sequence[Observer], stop_reason: Callable[[int], Reason | None]
) -> Reason:
    """Continues after step `done`. Returns why the launch ends."""

    def ending() -> Reason | None:
        asked = next((observer.ending for observer in observers if observer.ending), None)
        return asked or (Reason.FINISHED if done >= trainer.steps.total else stop_reason(done))

    for observer in observers:
        observer.at_start(done)
        if observer.ending:
            break
    while not (reason := ending()):
        for observer in observers:
            observer.before_step(done + 1)
        try:
            result = trainer.step(done + 1)
        except NotFiniteError:  # the state is still that of step `done`, and worth saving
            _end(observers, done)
            raise
        for observer in observers:
            observer.after_step(result)
        done += 1
    _end(observers, done)
    return reason


def _end(observers: Sequence[Observer], step: int) -> None:
    for observer in observers:
        observer.at_end(step)
