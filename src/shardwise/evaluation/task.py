"""What is to be scored, and what each model has done of it so far.

evaluations/HASH/       one for each base, held-out data, objective, precision and longest answer
  base/, step-N/        progress.jsonl; and a comparison's scores.json, predictions.jsonl and predictions.csv
"""

import hashlib
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from shardwise.config import Config
from shardwise.config.schema.objective import ObjectiveSettings
from shardwise.data.dataset import Dataset
from shardwise.data.store import TokenStore
from shardwise.evaluation.questions import Question, Questions, Reply
from shardwise.files import new_lines
from shardwise.run.folder import RunFolder
from shardwise.run.identity import starting_point


class Subject(BaseModel):
    """A model to score."""

    name: str = "base"  # of its folder
    step: int | None = None
    weights: Path | None = None  # a checkpoint or an export; None for the base
    is_alone: bool = False  # compared with no other, and so the base of nothing

    def __str__(self) -> str:
        if self.is_alone:
            return "the model"
        return f"step {self.step}" if self.step else "the base model" if self.name == "base" else f"the {self.name}"

    @classmethod
    def of_step(cls, step: int, weights: Path | None) -> Self:
        return cls(name=f"step-{step}", step=step, weights=weights) if step else cls(step=0)


def subjects_of(tuned: Subject | None) -> list[Subject]:
    """The base and then the tuned model, or a plain model alone."""
    return [Subject(), tuned] if tuned else [Subject(is_alone=True)]


class Work(BaseModel):
    """A line of progress.jsonl."""

    losses: dict[int, list[float]] = {}  # by example, of each sequence that it has scored
    replies: dict[str, Reply] = {}  # by the question's key


class Task(BaseModel):
    folder: Path
    base: Path
    skeleton: Path | None
    tokenizer: Path
    held_out: Path
    questions: Questions | None
    objective: ObjectiveSettings = ObjectiveSettings()
    max_length: int = 0
    is_of_adapter: bool = False  # then its base is the model without it

    @classmethod
    def of(
        cls,
        config: Config,
        base: tuple[Path, Mapping[str, str]],
        store: TokenStore,
        questions: Questions | None,
        tokenizer: Path,
        skeleton: Path | None = None,
    ) -> Self:
        """`base` has the model's fingerprints. A metric is no part of the name, so a new one reuses the answers."""
        limits, data = questions and questions.model_dump(exclude={"items"}), Dataset.held_out(config, store)
        objective = config.objective.model_dump(exclude={"name"} if config.objective.file else None)
        said = json.dumps(
            [starting_point(config, base[1]), data.fingerprint(), limits, objective, base[1].get("objective")]
        )
        folder = RunFolder.of(config).evaluations / hashlib.sha256(said.encode()).hexdigest()[:8]
        places = {"base": base[0], "skeleton": skeleton, "tokenizer": tokenizer, "held_out": store.folder}
        scoring = {"objective": config.objective, "max_length": config.data.max_length}
        return cls.model_validate({"folder": folder, "questions": questions, **places, **scoring})

    @property
    def dataset(self) -> Dataset:
        return Dataset(self.store, self.objective.spec, self.max_length)

    @property
    def store(self) -> TokenStore:
        return TokenStore(self.held_out)

    @property
    def asked(self) -> list[Question]:
        return self.questions.items if self.questions else []

    def done(self, subject: Subject) -> Work:
        done = Work()
        for line in new_lines(self._progress(subject), 0):
            with suppress(ValueError):  # torn by a kill
                work = Work.model_validate(json.loads(line))
                done.losses |= work.losses
                done.replies |= work.replies
        return done

    def add(self, subject: Subject, work: Work) -> None:
        path = self._progress(subject)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"\n{json.dumps(work.model_dump())}\n")  # on a line of its own, also after a torn one

    def left(self, subject: Subject) -> tuple[list[int], list[Question]]:
        """The examples that lack their loss, and the distinct questions that lack an answer."""
        done, asked = self.done(subject), {question.key: question for question in self.asked}
        examples = [index for index in range(len(self.store)) if index not in done.losses]
        return examples, [question for key, question in asked.items() if key not in done.replies]

    def _progress(self, subject: Subject) -> Path:
        return self.folder / subject.name / "progress.jsonl"


def forget_steps_after(run: RunFolder, step: int) -> None:
    """They will be made again, perhaps otherwise."""
    for folder in run.evaluations.glob("*/step-*"):
        if (number := folder.name.removeprefix("step-")).isdecimal() and int(number) > step:
            shutil.rmtree(folder, ignore_errors=True)
