"""What is measured on held-out data, and what follows from it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from shardwise.config.schema.types import Lines, Section, own_function
from shardwise.spec.tables import LOGPROBS, REWARDS

METRICS = ("exact_match", "number")
LOSS = "eval_loss"

# These stand beside a metric's name, in `evaluate --json` or in metrics.jsonl.
_TAKEN_NAMES = ("loss", "sets", "counts", "intervals", "change", "step", "seconds", *REWARDS, *LOGPROBS)


def _metric(text: str) -> str:
    if text in METRICS:
        return text
    if (name := metric_name(setting := own_function(text, METRICS))) in _TAKEN_NAMES:
        raise ValueError(f"the scores already have a field called {name}. Rename the function")
    return setting


def _count(value: Any) -> Any:
    if value != "all" and not str(value).isdecimal():
        raise ValueError("give a number of prompts, or all")
    return value


class Eval(Section):
    every_steps: int | None = Field(
        None, ge=1, description="Evaluate every N steps, and at both ends. Default: 4 to 10 times in a run."
    )
    generate: Annotated[int | Literal["all"], BeforeValidator(_count)] | None = Field(
        None, description="How many held-out prompts to answer, or `all`. Default: all if a metric is named, or none."
    )
    metric: Annotated[str, AfterValidator(_metric)] | None = Field(
        None, description="What scores an answer: `exact_match`, the default; `number`; or your own `FILE.py:NAME`."
    )
    max_new_tokens: int | None = Field(
        None, ge=1, description="The longest answer. Default: twice the longest reference, or more."
    )
    select: str = Field(
        LOSS,
        description="What makes a step the best: `eval_loss`, `reward_accuracy`, `reward_margin`, the metric's name, "
        "or `NAME/SET`.",
    )
    patience: int | None = Field(
        None, ge=1, description="Early stopping: end the run after this many evaluations with no gain."
    )
    prompts: Lines = Field([], description="Prompts that the base and the tuned model answer when the run ends.")

    @property
    def selected(self) -> str:
        """`select`, as the field of an evaluation's line in metrics.jsonl."""
        is_bare = self.select.partition("/")[0] in ("loss", *REWARDS, *METRICS, (self.metric or "").rpartition(":")[2])
        return f"eval_{self.select}" if is_bare else self.select

    @property
    def selects_by_answers(self) -> bool:
        return self.selected.partition("/")[0].removeprefix("eval_") not in ("loss", *REWARDS)

    @property
    def used_metric(self) -> str | None:
        """None where no answers are generated."""
        implied = self.selected.partition("/")[0].removeprefix("eval_")
        named = self.metric or (implied if implied in METRICS else None)
        return None if self.generate == 0 else named or (METRICS[0] if self.generate else None)

    @property
    def metric_file(self) -> str | None:
        return (self.metric or "").rpartition(":")[0] or None

    def problem(self, has_rewards: bool) -> str | None:
        """Why these settings do not work together."""
        names = ["loss", *(REWARDS if has_rewards else ()), *filter(None, [metric_name(self.used_metric or "")])]
        measured = [f"eval_{name}" for name in names]
        if self.selected.partition("/")[0] not in measured:
            more = "" if self.used_metric else ", or name a metric with eval.metric, and leave eval.generate above 0"
            return f"eval.select={self.select} is not measured. Choose {' or '.join(measured)}{more}."
        if self.max_new_tokens and not self.used_metric and self.generate != 0:
            return "eval.max_new_tokens limits the answers to held-out prompts. Ask for some: eval.generate=all."
        return None


def metric_name(metric: str) -> str:
    return metric.rpartition(":")[2]


def is_loss(field: str) -> bool:
    """Lower is better for these, and higher for any metric."""
    return field.partition("/")[0] in (LOSS, "loss")
