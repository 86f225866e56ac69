"""What scores an answer. Higher is better."""

import importlib.util
import math
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from shardwise.config.schema.evaluation import metric_name
from shardwise.data.rows import excerpt
from shardwise.errors import RunError, UserError, first_line, suggest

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
        self._file = setting.rpartition(":")[0]
        built_in: dict[str, Callable[..., Any]] = {"exact_match": exact_match, "number": number}
        self._function = self._imported() if self._file else built_in[setting]

    @property
    def is_users(self) -> bool:
        return bool(self._file)

    def __call__(self, answer: str, reference: str, row: dict[str, Any], where: str) -> float:
        def failure(what: str) -> MetricError:
            return MetricError(f"eval.metric={self.setting} fails on {where}: {what}.")

        value = self._run(partial(self._function, answer, reference, dict(row)), failure)
        try:
            if not isinstance(value, (str, bytes)) and math.isfinite(score := float(value)):
                return score
        except (TypeError, ValueError, OverflowError):
            pass
        raise failure(f"it returns {excerpt(value)}, and not a finite number, True or False")

    def _imported(self) -> Callable[..., Any]:
        path = Path(self._file)

        def failure(what: str) -> UserError:
            return UserError(f"eval.metric={self.setting} cannot be imported: {what}.")

        if not path.is_file():
            raise failure("there is no such file. Name it as FILE.py:NAME, from the working folder or the recipe's")
        spec = importlib.util.spec_from_file_location(f"shardwise_metric_{path.stem}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))  # for the modules beside it
        self._run(lambda: exec(compile(path.read_bytes(), path, "exec"), vars(module)), failure)
        if not callable(function := getattr(module, self.name, None)):
            names = [name for name, value in vars(module).items() if callable(value)]
            hint = suggest(self.name, names) or " "
            raise UserError(
                f"eval.metric={self.setting}: the file has no function {self.name}.{hint.rstrip()} "
                f"Write it as: def {self.name}(answer, reference, row)"
            )
        return function

    def _run(self, call: Callable[[], Any], failure: Callable[[str], Exception]) -> Any:
        try:
            with redirect_stdout(sys.stderr):  # what it prints must not end up in `--json`
                return call()
        except (Exception, SystemExit) as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._file
            ]
            said = first_line(error).rstrip(".")
            if not self._file:
                raise failure(f"{said}. Choose another metric, or mend the row") from None
            is_call = isinstance(error, TypeError) and not lines
            more = f", in its line {lines[-1]}" if lines else ". It is given answer, reference and row" * is_call
            raise failure(f"{type(error).__name__}: {said}{more}") from None
