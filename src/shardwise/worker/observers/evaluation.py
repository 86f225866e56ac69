"""Scores on held-out data during training, the best model by them, and the end of a run that no longer improves."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardwise.config import Config
from shardwise.errors import RunError, UserError
from shardwise.evaluation.marker import Marker
from shardwise.evaluation.metrics import Metric
from shardwise.evaluation.scorer import Scorer, ScoringError
from shardwise.evaluation.task import Subject, Task
from shardwise.objectives.base import ObjectiveError
from shardwise.run.best import Best
from shardwise.run.lifecycle import Reason
from shardwise.run.metrics import Line, read_evaluations
from shardwise.worker.connect import Worker
from shardwise.worker.loop import Observer
from shardwise.worker.observers.exporting import Exporter
from shardwise.worker.observers.measuring import Measuring
from shardwise.worker.stopping import StoppedError
from shardwise.worker.trainer import StepResult, Trainer

log = logging.getLogger(__name__)


def interval(config: Config, total_steps: int, held_out_examples: int, mean_step: float = 0) -> int:
    """By default 10 evaluations; down to 4 where they would take more than about a sixth of the time."""
    affordable = 2 * held_out_examples / (mean_step if config.train.tokens else config.train.batch_size)
    return config.eval.every_steps or math.ceil(min(max(total_steps / 10, affordable), total_steps / 4))


class Answering:
    """The metric of a model that is on disk."""

    def __init__(self, worker: Worker, task: Task, between_rounds: Callable[[], None]) -> None:
        self._worker, self._task = worker, task
        self._scorer = Scorer(worker.config, worker.ranks, task, between_rounds)

    def __call__(self, subject: Subject) -> Line:
        self._scorer.score(subject, losses=False)
        outcome: Line | str = {}
        if self._worker.ranks.is_main:
            try:
                outcome = Marker(self._task, Metric(str(self._worker.config.eval.used_metric))).fields(subject)
            except (RunError, UserError) as error:
                outcome = str(error)
        if isinstance(outcome := self._worker.ranks.from_main(outcome), str):
            raise ScoringError(outcome)
        return outcome


class Evaluation(Observer):
    """It comes after `Saving`, so that whatever goes wrong here, the steps are saved first."""

    def __init__(
        self,
        worker: Worker,
        trainer: Trainer,
        measuring: Measuring,
        exporter: Exporter,
        on_progress: Callable[[], None],
        answering: Answering | None,
        rung: int | None,
    ) -> None:
        """`answering` is there when `eval.select` needs it."""
        assert trainer.data.eval
        self._worker, self._trainer, self._measuring, self._exporter = worker, trainer, measuring, exporter
        self._on_progress, self._answering, self._rung = on_progress, answering, rung
        self._store, self._settings = trainer.data.eval, worker.config.eval
        mean_step = len(trainer.train) / trainer.steps.per_epoch  # in examples
        self._every = interval(worker.config, trainer.steps.total, len(self._store), mean_step)
        self._best: Best | None = None
        self._is_kept = False  # it is in best/, or on its way there
        self._ending: Reason | None = None
        self._failure: RunError | None = None

    @property
    def ending(self) -> Reason | None:
        return self._ending

    def at_start(self, step: int) -> None:
        folder, ranks = self._worker.folder, self._worker.ranks
        lines, kept = ranks.from_main(
            (read_evaluations(folder.metrics_file), folder.best.read()) if ranks.is_main else None
        )
        with self._ending_the_launch_on_failure():
            if kept:
                self._best, self._is_kept = self._rescored(kept), True
                if ranks.is_main and self._best != kept:
                    folder.best.rewrite_note(self._best)
            elif [line["step"] for line in lines if line["step"] < step] == [0]:  # the base needs no keeping until then
                self._best = self._rescored(self._as_best(lines[0]))
            if lines and lines[-1]["step"] == step:
                self._judge(lines[-1])
            elif self._is_due(step) or step == self._rung:
                self._evaluate(step)

    def after_step(self, result: StepResult) -> None:
        if self._is_due(result.step) or result.step == self._rung:
            with self._ending_the_launch_on_failure():
                self._evaluate(result.step)

    def at_end(self, step: int) -> None:
        if self._failure:
            saved = f" Step {step} is saved, and the same command resumes from it." if step else ""
            raise RunError(f"{self._failure}{saved}")

    def _is_due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._trainer.steps.total

    def _evaluate(self, step: int) -> None:
        sets, measures = self._store.sets(), self._trainer.evaluate(self._on_progress, untrained=not step)
        line: Line = {"step": step} | {f"eval_{name}": each.mean() for name, each in measures.items()}
        for name, each in measures.items() if len(sets) > 1 else ():
            line |= {f"eval_{name}/{own}": each.mean(among) for own, among in sets.items() if each.sizes[among].any()}
        if self._answering:
            line |= self._answering(Subject.of_step(step, self._exporter.weights(step).path if step else None))
        self._measuring.write(line | ({} if self._is_due(step) else {"rung": True}))
        others = "".join(f", {key.removeprefix('eval_')} {value:.4f}" for key, value in list(line.items())[2:])
        log.info("Evaluation loss %s: %.4f%s", f"after step {step}" if step else "at step 0", line["eval_loss"], others)
        self._judge(line)

    def _judge(self, line: Line) -> None:
        step, candidate, ranks = line["step"], self._as_best(line), self._worker.ranks
        if candidate.badness < (self._best.badness if self._best else math.inf):
            self._best, self._is_kept = candidate, False
        if not (best := self._best) or not step:
            return
        if not self._is_kept:
            self._exporter.keep_best(best)
            self._is_kept = True
        if not self._settings.patience or step == self._trainer.steps.total:
            return
        if ranks.maximum(ranks.is_main and self._worker.folder.is_out_of_patience(best.step, step, self._settings))[0]:
            said = f"eval.patience={self._settings.patience} ends the run at step {step}"
            log.info("%s: no evaluation since step %d has had a better %s.", said, best.step, best.select)
            self._ending = Reason.FINISHED

    def _as_best(self, line: Line) -> Best:
        scores = {key: value for key, value in line.items() if key.startswith("eval_")}
        return Best(step=line["step"], select=self._settings.selected, scores=scores)

    def _rescored(self, best: Best) -> Best:
        """By today's settings. Answers are kept, so this costs little unless those have changed."""
        metric = self._answering(Subject.of_step(best.step, self._worker.folder.best.path)) if self._answering else {}
        return self._as_best({"step": best.step, **best.scores, **metric})

    @contextmanager
    def _ending_the_launch_on_failure(self) -> Iterator[None]:
        try:
            yield
        except StoppedError as stopped:
            self._ending = stopped.reason
        except (ScoringError, ObjectiveError) as error:
            self._ending, self._failure = Reason.ERROR, error
        self._exporter.release()
