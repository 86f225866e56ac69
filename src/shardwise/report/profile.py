"""`profile/`: for each rank, a trace and its summary."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from shardwise.files import write_atomically
from shardwise.run.folder import RunFolder


class Operator(BaseModel):
    name: str
    calls: int
    seconds: float  # its own, without the operators that it calls


class RankProfile(BaseModel):
    launch: int
    rank: int
    steps: tuple[int, int]
    seconds: float  # inside those steps
    collective_seconds: float  # of those, with a collective under way
    operators: list[Operator]

    def write(self, folder: RunFolder) -> None:
        write_atomically(folder.path / "profile" / f"rank-{self.rank}.summary.json", self.model_dump_json(indent=2))


def trace_file(folder: RunFolder, rank: int) -> Path:
    return folder.path / "profile" / f"rank-{rank}.trace.json.gz"


def read_profiles(folder: RunFolder) -> list[RankProfile]:
    """Of the latest launch that was profiled, by rank."""
    found = []
    for path in folder.path.glob("profile/rank-*.summary.json"):
        with suppress(OSError, ValueError):
            found.append(RankProfile.model_validate_json(path.read_bytes()))
    latest = max((profile.launch for profile in found), default=0)
    return sorted((profile for profile in found if profile.launch == latest), key=lambda profile: profile.rank)
