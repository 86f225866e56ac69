"""`logs/.launch-ID/`: what the processes of the latest launch leave for whoever judges it. Each has its own file.

Only the start of a launch makes the folder, and it removes the earlier one. So a survivor of that has nowhere to write.
"""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel, Field

from shardwise.files import write_atomically
from shardwise.run.lifecycle import Exit, Reason
from shardwise.run.lock import slurm_attempt

# Whoever has opened a launch's notes names them in this, for its processes.
LAUNCH_VARIABLE = "SHARDWISE_LAUNCH"

REPORTS_PER_LIMIT = 8  # how often a stalled rank reports, and the supervisor looks, in `monitor.hang_minutes`

Note = TypeVar("Note", bound=BaseModel)


class Start(BaseModel):
    launches_before: int = 0  # in run.json
    log: str | None = None  # its name in logs/
    log_offset: int = 0  # where this launch's part begins


class Stall(BaseModel):
    """Where a rank is that has made no progress for a while. It goes by file, since collectives are what hangs."""

    rank: int
    beat: int  # changes with every report, so that an old one can be told
    seconds: float  # without progress; 0 once it goes on
    limit: float  # of those, that count as a hang
    marks: int  # points passed; all ranks pass the same ones
    collectives: int  # begun since the step began
    activity: str
    is_long: bool  # the activity may take much longer than a step
    stack: str


class Hosts(BaseModel):
    by_rank: list[str]


class Hang(BaseModel):
    """The supervisor that has found a hang tells the others to end their ranks."""

    silent_ranks: list[int]


class _Exits(BaseModel):
    at: float = Field(default_factory=time.time)
    exits: list[Exit]


@dataclass(frozen=True)
class LaunchNotes:
    path: Path

    @classmethod
    def of(cls, folder: Path, launch: str | None = None) -> Self:
        """By default, of the launch that this process is part of."""
        job_id, restarts = slurm_attempt()
        launch = launch or os.environ.get(LAUNCH_VARIABLE) or (f"{job_id}-{restarts}" if job_id else "by-hand")
        return cls(folder / "logs" / f".launch-{launch}")

    @classmethod
    def latest(cls, folder: Path) -> Self:
        return next(map(cls, folder.glob("logs/.launch-*")), None) or cls.of(folder)

    @property
    def environment(self) -> dict[str, str]:
        return {LAUNCH_VARIABLE: self.path.name.removeprefix(".launch-")}

    def open(self, launches_before: int = 0, log: Path | None = None) -> Self:
        for earlier in self.path.parent.glob(".launch-*"):
            shutil.rmtree(earlier, ignore_errors=True)
        self.path.mkdir(parents=True, exist_ok=True)
        offset = log.stat().st_size if log and log.exists() else 0
        self.write(Start(launches_before=launches_before, log=log.name if log else None, log_offset=offset))
        return self

    def open_unless_announced(self, launches_before: int) -> None:
        """Opens the notes for a run.sh that was started by hand."""
        if not self._is_announced():
            self.open(launches_before)

    def _is_announced(self) -> bool:
        """Whether they were opened for this launch. A job script of the first release does not name them."""
        is_untouched = [path.name for path in self.path.glob("*")] == ["start.json"]
        return self.path.is_dir() and (LAUNCH_VARIABLE in os.environ or is_untouched)

    def write(self, note: BaseModel, writer: str = "") -> None:
        name = "-".join(filter(None, [type(note).__name__.strip("_").lower(), writer]))
        with suppress(OSError):  # the disk may be what failed
            write_atomically(self.path / f"{name}.json", note.model_dump_json())

    def read(self, kind: type[Note]) -> list[Note]:
        notes = []
        for path in self.path.glob(f"{kind.__name__.strip('_').lower()}*.json"):
            with suppress(OSError, ValueError):
                notes.append(kind.model_validate_json(path.read_bytes()))
        return notes

    def start(self) -> Start:
        return next(iter(self.read(Start)), Start())

    def write_exits(self, writer: str, *exits: Exit) -> None:
        self.write(_Exits(exits=list(exits)), writer)

    def write_error(self, writer: str, message: str) -> None:
        """Of a process that cannot start the ranks. One that was started by hand has only its terminal to tell."""
        if self._is_announced():
            self.write_exits(writer, Exit(reason=Reason.ERROR, error=message, is_explained=True))

    def ended_nodes(self) -> int:
        """Those whose supervisor has noted how its ranks ended."""
        return len(list(self.path.glob("exits-node-*.json")))

    def exits(self) -> list[Exit]:
        """The earliest first, and then the last words of any node on which run.sh itself has failed."""
        exits = [each for note in sorted(self.read(_Exits), key=attrgetter("at")) for each in note.exits]
        with suppress(OSError):
            for path in sorted(self.path.glob("setup-*.txt"), key=lambda path: path.stat().st_mtime):
                lines = path.read_text(errors="replace").strip().splitlines()
                exits += [Exit(reason=Reason.ERROR, error=line) for line in lines[-1:]]
        return exits
