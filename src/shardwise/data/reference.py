"""The reference's losses on disk, in pieces that are the same whatever the layout, the seed and the batch size."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from shardwise.data.dataset import Dataset
from shardwise.data.packing import Values
from shardwise.files import drafted, remove_drafts

_MOST_PIECES, _LEAST_EXAMPLES = 256, 16


class Pieces:
    """Of one data set. Each is in the run's `own` folder, and in one that is `shared` with other runs if it can be."""

    def __init__(self, dataset: Dataset, own: Path, shared: Path | None = None) -> None:
        self._dataset, self._own, self._shared = dataset, own, shared
        self.size = max(_LEAST_EXAMPLES, math.ceil(len(dataset) / _MOST_PIECES))
        self.all = [range(len(dataset))[start : start + self.size] for start in range(0, len(dataset), self.size)]

    def has(self, piece: range) -> bool:
        """One that another run has computed is copied."""
        if self._read(self._own, piece) is not None:
            return True
        if self._shared and (found := self._read(self._shared, piece)) is not None:
            self._write(self._own, piece, found)
            return True
        return False

    def read(self) -> Values:
        return np.concatenate([self._read(self._own, piece) for piece in self.all])

    def add(self, pieces: list[range], losses: Values) -> None:
        for piece, own in zip(pieces, np.split(losses, np.cumsum(list(map(self._count, pieces)))), strict=False):
            self._write(self._own, piece, own)
            with suppress(OSError):
                if self._shared:
                    self._write(self._shared, piece, own)

    @contextmanager
    def claimed(self, left: list[range], most: int) -> Iterator[list[range]]:
        """The next ones to compute; what is there is taken out of `left`. Those that others are at come last."""
        with ExitStack() as locks:
            taken: list[range] = []
            for piece in list(left):
                if self.has(piece):
                    left.remove(piece)
                elif self._lock(piece, locks):
                    taken.append(piece)
                if len(taken) == most:
                    break
            yield taken or left[:most]

    def _lock(self, piece: range, locks: ExitStack) -> bool:
        """Whether no other run is at it."""
        try:
            if self._shared:
                self._shared.mkdir(parents=True, exist_ok=True)
                locks.enter_context(FileLock(self._shared / f"{piece.start}.lock", timeout=0))
        except (OSError, NotImplementedError) as error:
            return not isinstance(error, Timeout)
        return True

    def _count(self, piece: range) -> int:
        span = self._dataset.span(piece.start, piece.stop)
        return span.stop - span.start

    def _read(self, folder: Path, piece: range) -> Values | None:
        with suppress(OSError, ValueError):
            if len(losses := np.frombuffer((folder / f"{piece.start}.bin").read_bytes())) == self._count(piece):
                return losses
        return None

    @staticmethod
    def _write(folder: Path, piece: range, losses: Values) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with drafted(path := folder / f"{piece.start}.bin") as draft:
            losses.tofile(draft)
        remove_drafts(path)  # a killed launch's, or that of a run which need not finish it now
