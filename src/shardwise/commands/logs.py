"""A run's logs as one text, across its launches and jobs."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from shardwise.commands.status import run_status
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock

_POLL_SECONDS = 0.5
# Between two questions to SLURM: while run.json says that the run goes on, and once it says otherwise.
_QUEUE_SECONDS, _ENDING_SECONDS = 30, 2
_BLOCK_BYTES = 2**20
_GOING = ("queued", "running")


def read_logs(run: str | Path, follow: bool = False) -> Iterator[tuple[Path, bytes]]:
    """Each log in pieces, the oldest first. With `follow`, until the run and its job have ended."""
    folder, asked = RunFolder.existing(run, or_script=True), -math.inf
    positions: dict[Path, int] = {}
    while follow:
        yield from _new_pieces(folder, positions)
        if time.monotonic() - asked > (_QUEUE_SECONDS if folder.state().state in _GOING else _ENDING_SECONDS):
            follow, asked = _goes_on(folder), time.monotonic()
        time.sleep(_POLL_SECONDS if follow else 0)
    yield from _new_pieces(folder, positions)


def _goes_on(folder: RunFolder) -> bool:
    """A finished run may still be scoring its model."""
    status = run_status(folder)
    if status.job:
        return status.state in _GOING or not status.job.has_ended
    return status.state in _GOING or RunLock(folder.path).holder() is not None


def _new_pieces(folder: RunFolder, positions: dict[Path, int]) -> Iterator[tuple[Path, bytes]]:
    with suppress(FileNotFoundError):  # `--fresh` is moving the folder
        for path in sorted(folder.logs.glob("*.log"), key=lambda path: path.stat().st_mtime):
            with path.open("rb") as file:  # on NFS, only opening a file shows what other nodes have added
                file.seek(positions.get(path, 0))
                for piece in iter(partial(file.read, _BLOCK_BYTES), b""):
                    positions[path] = file.tell()
                    yield path, piece
