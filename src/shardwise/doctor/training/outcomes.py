"""The files by which the command, the driver and the ranks tell each other what happened."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from shardwise.config import Config
from shardwise.config.validate import read_config
from shardwise.doctor.training.cases import Case
from shardwise.files import write_atomically

SLOW_START_SECONDS = 600  # for imports from a cold file system, the references, and whatever compiles


class Outcome(BaseModel):
    """A case was not run, broke, or has differences."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    not_run: str | None = None  # why
    broke: str | None = None  # how
    differences: dict[str, float] = {}  # from the reference
    worst_tensor: str = ""
    fast_paths: list[str] = []  # in use on every rank
    warnings: list[str] = []
    seconds: float = 0.0


class Activity(BaseModel):
    """What rank 0 has begun."""

    case: str | None  # None before the first
    activity: str
    seconds: float  # after which it counts as hung


class Machine(BaseModel):
    """What one rank runs on."""

    host: str
    device: str
    software: str


class Machines(BaseModel):
    ranks: list[Machine]


class NoStart(BaseModel):
    """A launch ended before its first case."""

    cause: str
    log: str


Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class CheckFolder:
    path: Path

    @property
    def tokens(self) -> Path:
        return self.path / "tokens"

    @property
    def start_script(self) -> Path:
        """Starts the ranks once."""
        return self.path / "launch" / ("run.sh" if self.config().cluster.name == "local" else "allocation.sh")

    def config(self) -> Config:
        return read_config(self.path / "config.yaml")

    def of(self, case: Case) -> Path:
        return self.path / "cases" / case.slug

    def rank_log(self, case: Case, rank: int) -> Path:
        return self.of(case) / f"rank-{rank}.log"

    def file(self, kind: type[BaseModel], case: Case | None = None) -> Path:
        return (self.of(case) if case else self.path) / f"{kind.__name__.lower()}.json"

    def write(self, record: BaseModel, case: Case | None = None) -> None:
        write_atomically(self.file(type(record), case), record.model_dump_json())

    def read(self, kind: type[Record], case: Case | None = None) -> Record | None:
        path = self.file(kind, case)
        # Listing makes NFS forget that the file was not there a moment ago.
        return kind.model_validate_json(path.read_bytes()) if path in path.parent.iterdir() else None
