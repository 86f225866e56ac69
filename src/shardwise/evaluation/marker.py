"""From the models' losses and answers to their scores, and the file of predictions."""

import json
import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from shardwise.evaluation.intervals import Values, change_in_share, mean_of, share_of
from shardwise.evaluation.metrics import Metric
from shardwise.evaluation.questions import Reply
from shardwise.evaluation.scores import SCORES, Comparison, Score
from shardwise.evaluation.task import Subject, Task, subjects_of
from shardwise.files import write_atomically, write_csv
from shardwise.objectives import create_objective
from shardwise.objectives.base import Measure, measure
from shardwise.run.metrics import Line
from shardwise.spec.tables import REWARDS


class Marker:
    """Applies the metric to a task's answers, once for each model."""

    def __init__(self, task: Task, metric: Metric | None) -> None:
        self._task, self._metric = task, metric
        self._marks: dict[str, Values] = {}

    def fields(self, subject: Subject) -> Line:
        """The metric, as an evaluation's line in metrics.jsonl has it."""
        assert self._metric
        marks, field, groups = self._marked(subject), f"eval_{self._metric.name}", dict(self._groups())
        by_set = {f"{field}/{name}": float(marks[at].mean()) for name, at in groups.items() if name}
        return {field: float(marks.mean())} | (by_set if len(self._task.store.sets()) > 1 else {})

    def compare(self, tuned: Subject | None) -> Comparison:
        """Also writes it, with the predictions, into the tuned model's folder."""
        task, subjects = self._task, subjects_of(tuned)
        store, folder = task.store, task.folder / subjects[-1].name
        measured = self._measures(subjects)
        result = Comparison(step=tuned and tuned.step, sets=list(store.sets()), scores=[])
        for key, (name, at) in product(measured[0], [(None, list(range(len(store)))), *store.sets().items()]):
            if at := [index for index in at if measured[0][key].sizes[index]]:
                values = [each[key].values[at] for each in measured]
                result.scores.append(_score(key, name, values, measured[0][key].sizes[at], is_share=key == REWARDS[0]))
        if self._metric:
            marks = [self._marked(subject) for subject in subjects]
            is_share = bool(np.isin(marks, (0, 1)).all())
            for name, at in self._groups():
                values = [each[at] for each in marks]
                result.scores.append(_score(self._metric.name, name, values, np.ones(len(at)), is_share))
            result.predictions = self._write_predictions(subjects, folder)
            result.notes = list(self._notes(subjects))
        write_atomically(folder / SCORES, result.model_dump_json(indent=2) + "\n")
        return result

    def _measures(self, subjects: list[Subject]) -> list[dict[str, Measure]]:
        """The first is the base, and so the reference."""
        dataset, objective = self._task.dataset, create_objective(self._task.objective)
        done = (self._task.done(subject).losses for subject in subjects)
        scored = [np.concatenate([losses[at] for at in range(len(dataset))]) for losses in done]
        dataset.reference = scored[0] if dataset.objective.has_reference else None
        return [measure(objective, dataset, each) for each in scored]

    def _replies(self, subject: Subject) -> list[Reply]:
        replies = self._task.done(subject).replies
        return [replies[question.key] for question in self._task.asked]

    def _marked(self, subject: Subject) -> Values:
        assert self._metric
        if subject.name not in self._marks:
            pairs = zip(self._replies(subject), self._task.asked, strict=True)
            self._marks[subject.name] = np.array([self._metric(a.text, q.reference, q.row, q.where) for a, q in pairs])
        return self._marks[subject.name]

    def _groups(self) -> Iterator[tuple[str | None, list[int]]]:
        sets = [question.set for question in self._task.asked]
        for name in (None, *dict.fromkeys(sets)):
            yield name, [at for at, each in enumerate(sets) if name in (None, each)]

    def _notes(self, subjects: list[Subject]) -> Iterator[str]:
        assert self._task.questions
        for whose, subject in zip((str(subjects[0]), "the tuned model"), subjects, strict=False):
            if count := sum(reply.is_cut_short for reply in self._replies(subject)):
                yield (
                    f"{count:,} of {whose}'s {len(self._task.asked):,} answers had not ended after "
                    f"eval.max_new_tokens={self._task.questions.max_new_tokens}, and are scored as they stand."
                )

    def _write_predictions(self, subjects: list[Subject], folder: Path) -> Path:
        rows = [each.model_dump(exclude={"tokens", "row"}) for each in self._task.asked]
        for prefix, subject in zip(("", "base_"), reversed(subjects), strict=False):
            replies = self._replies(subject)
            reasons = any(reply.reasoning for reply in replies)
            for row, reply, mark in zip(rows, replies, self._marked(subject).tolist(), strict=True):
                row |= {f"{prefix}reasoning": reply.reasoning} if reasons else {}
                row |= {f"{prefix}answer": reply.text, f"{prefix}score": mark}
        write_csv(folder / "predictions.csv", [rows[0], *(row.values() for row in rows)], bom=True)
        write_atomically(folder / "predictions.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        return folder / "predictions.jsonl"


def _score(name: str, set_name: str | None, values: list[Values], sizes: Values, is_share: bool) -> Score:
    """`values` are the base model's, and then the tuned one's if there is one."""
    if is_share:
        shares = [each / sizes for each in values]
        estimates = [share_of(each, sizes) for each in shares]
        change = change_in_share(shares[0], shares[-1], sizes)
    else:
        least = 0 if name == "loss" and np.min(values) >= 0 else -math.inf  # a user's own loss may be negative
        estimates = [mean_of(each, sizes, least) for each in values]
        change = mean_of(values[-1] - values[0], sizes)
    score = Score(name=name, set=set_name, count=len(sizes), is_share=is_share, base=estimates[0])
    if len(values) > 1:
        score.tuned, score.change = estimates[1], change
    return score
