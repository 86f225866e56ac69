"""`trackers/NAME.json`: how far a tracker has followed a run."""

import hashlib
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from shardwise.files import write_atomically
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import Line


class Bookmark(BaseModel):
    """Lets the next launch continue the same curve, without the steps that it does again."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    sent: tuple[int, bool] | None = None  # the last line's step, and whether it was an evaluation
    outcome: str | None = None  # what the tracker was last told of the run; older runs have neither this nor the next
    server: str | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        with suppress(FileNotFoundError):
            return cls.model_validate_json(path.read_bytes())
        return None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json())

    def lacks(self, line: Line) -> bool:
        return self.sent is None or place_of(line) > self.sent


def bookmark_file(folder: RunFolder, tracker: str) -> Path:
    return folder.path / "trackers" / f"{tracker}.json"


def place_of(line: Line) -> tuple[int, bool]:
    return line["step"], "eval_loss" in line


def server_of(tracker: str, env: Mapping[str, str]) -> str:
    """A hash, since an address may hold a password. It is empty where none is set."""
    uri = env.get("MLFLOW_TRACKING_URI") if tracker == "mlflow" else None
    return hashlib.sha256(uri.encode()).hexdigest()[:8] if uri else ""
