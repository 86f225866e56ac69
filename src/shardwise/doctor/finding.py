"""One line of the doctor's answer."""

from typing import Literal, NamedTuple

Status = Literal["ok", "absent", "warning", "failed"]


class Finding(NamedTuple):
    status: Status  # `absent` is an optional part that these settings do not need
    topic: str
    detail: str
    fix: str = ""

    @property
    def is_problem(self) -> bool:
        return self.status in ("warning", "failed")


class CaseFinding(Finding):
    """A row of the training check's table. Its topic is the case."""


def missing(topic: str, detail: str, fix: str, needed: bool) -> Finding:
    return Finding("failed" if needed else "absent", topic, detail, fix)
