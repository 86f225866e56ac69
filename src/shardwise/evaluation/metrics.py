"""What scores an answer. Higher is better."""

import math
import re
from decimal import Decimal
from typing import Any

from shardwise.config.schema.evaluation import METRICS, metric_name
from shardwise.data.rows import excerpt
from shardwise.errors import RunError
from shardwise.functions import UsersFunction

# A minus counts only where it cannot be a subtraction or a hyphen, and a comma only between thousands.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212][$€£]?)?(?P<digits>(\d{1,3}(,\d{3})+(?!\d)|\d+)(\.\d+)?|(?<![\w.])\.\d+)"
)


class MetricError(RunError):
    pass


def exact_match(answer: str, reference: str, row: Any) -> bool:
    return answer.strip() == reference.strip()


def number(answer: str, reference: str, row: Any) -> bool:
    if (expected := final_number(reference)) is None:
        raise ValueError(f"the reference {excerpt(reference)} has no number")
    return final_number(answer) == expected


def final_number(text: str) -> Decimal | None:
    if not (found := list(_NUMBER.finditer(text))):
        return None
    return Decimal(("-" if found[-1]["minus"] else "") + found[-1]["digits"].replace(",", ""))


class Metric:
    def __init__(self, setting: str) -> None:
        self.setting, self.name = setting, metric_name(setting)
        self._users = None if setting in METRICS else UsersFunction("eval.metric", setting, "answer, reference, row")

    @property
    def is_users(self) -> bool:
        return bool(self._users)

    def __call__(self, answer: str, reference: str, row: dict[str, Any], where: str) -> float:
        def failure(what: str) -> MetricError:
            return MetricError(f"eval.metric={self.setting} fails on {where}: {what}.")

        if not self._users:
            try:
                return float({"exact_match": exact_match, "number": number}[self.setting](answer, reference, row))
            except ValueError as error:
                raise failure(f"{error}. Choose another metric, or mend the row") from None
        value = self._users(answer, reference, dict(row), failure=failure)
        try:
            if not isinstance(value, (str, bytes)) and math.isfinite(score := float(value)):
                return score
        except (TypeError, ValueError, OverflowError):
            pass
        raise failure(f"it returns {excerpt(value)}, and not a finite number, True or False")
