"""What is learned from an example."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from shardwise.config.schema.types import Section, own_function
from shardwise.spec.tables import OBJECTIVES, USERS_OBJECTIVE, ObjectiveSpec


def _name(text: str) -> str:
    return text if text in OBJECTIVES else own_function(text, OBJECTIVES)


class ObjectiveSettings(Section):
    name: Annotated[str, AfterValidator(_name)] = Field(
        "sft", description="`sft`, `dpo`, `orpo`, `simpo`, `kto`, or your own loss as `FILE.py:NAME`."
    )
    beta: float = Field(0.1, gt=0, description="Scales the rewards; for `orpo`, the weight of the odds ratio.")
    loss: Literal["sigmoid", "hinge", "ipo", "apo_zero", "sigmoid_norm"] = Field(
        "sigmoid", description="The variant of `dpo`."
    )
    sft_weight: float = Field(
        0.0, ge=0, description="For `dpo` and `simpo`: adds this much of the chosen replies' cross-entropy."
    )
    gamma: float = Field(0.5, ge=0, description="The margin that `simpo` aims for.")

    @property
    def file(self) -> str | None:
        """Of a user's own."""
        return self.name.rpartition(":")[0] or None

    @cached_property
    def spec(self) -> ObjectiveSpec:
        """A user's own costs a reference pass only if its file speaks of one. An edit during a launch is not seen."""
        if not self.file:
            return OBJECTIVES[self.name]
        with suppress(OSError):  # importing it says what is wrong
            return replace(USERS_OBJECTIVE, has_reference=b"reference_logprobs" in Path(self.file).read_bytes())
        return USERS_OBJECTIVE

    def problem(self) -> str | None:
        for key, value in self.model_dump(exclude_defaults=True, exclude={"name"}).items():
            if key not in self.spec.keys:
                heeding = " or ".join(name for name, row in OBJECTIVES.items() if key in row.keys)
                return f"objective.{key}={value} has no effect on objective={self.name}. It is for {heeding}."
        return None
