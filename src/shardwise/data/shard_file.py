"""A shard of the tokenised data as one file: each token beside its label, then an index, then where that begins."""

import pickle
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardwise.data.formats import marks
from shardwise.data.row_index import RowIndex
from shardwise.data.rows import Notes
from shardwise.data.store import Numbers, Places
from shardwise.data.tokenise import Chunk, RowStats

_BLOCK_TOKENS = 1 << 20


@dataclass
class Shard:
    """The index. It is all that is ever in memory of the data's rows."""

    stats: RowStats = field(default_factory=RowStats)
    row_index: RowIndex = field(default_factory=RowIndex)
    numbers: Numbers = field(default_factory=Numbers)
    lengths: array = field(default_factory=lambda: array("q"))  # of each sequence
    counts: array = field(default_factory=lambda: array("q"))  # of each example's sequences
    hash_bytes: bytearray = field(default_factory=bytearray)
    notes: Notes = field(default_factory=Notes)  # on reading the files that end here
    first_row: int = 0  # in its file
    rows_left_at: int = 0  # where the file's next shard begins; 0 at the end of a file

    @property
    def hashes(self) -> NDArray[np.int64]:
        """A row an example: the hash of all of it, and of its prompt."""
        return np.frombuffer(self.hash_bytes, np.int64).reshape(-1, 2)

    def add(self, chunk: Chunk, file: IO[bytes]) -> None:
        file.write(np.stack([np.frombuffer(each, np.int32) for each in (chunk.tokens, chunk.labels)], axis=1).tobytes())
        self.stats.merge(chunk.stats)
        self.hash_bytes += chunk.hashes
        for where, entry in chunk.entries:
            self.row_index.add(where, entry)
        for lengths, numbers in zip(chunk.lengths, chunk.numbers, strict=True):
            self.lengths.extend(lengths)
            self.counts.append(len(lengths))
            self.numbers.add(numbers)

    def finish(self, file: IO[bytes]) -> None:
        start = file.tell()
        pickle.dump(self, file, protocol=5)
        file.write(start.to_bytes(8, "little"))

    @staticmethod
    def read(path: Path) -> "Shard":
        with path.open("rb") as file:
            file.seek(-8, 2)
            file.seek(int.from_bytes(file.read(8), "little"))
            return _Unpickler(file).load()


def token_blocks(path: Path, lengths: NDArray[np.int64], chosen: NDArray[np.bool_]) -> Iterator[NDArray[np.int32]]:
    """Of the chosen sequences, with tokens in one column and labels in the other."""
    cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // _BLOCK_TOKENS)) + 1
    with path.open("rb") as file:
        for sizes, wanted in zip(np.split(lengths, cuts), np.split(chosen, cuts), strict=True):
            if not wanted.any():
                file.seek(8 * int(sizes.sum()), 1)
                continue
            block = np.frombuffer(file.read(8 * int(sizes.sum())), np.int32).reshape(-1, 2)
            yield block if wanted.all() else block[np.repeat(wanted, sizes)]


class _Unpickler(pickle.Unpickler):
    """A lab may share its cache, so nothing is built but what an index is made of."""

    _ALLOWED = frozenset(
        {("array", "array"), ("array", "_array_reconstructor"), ("collections", "Counter")}
        | {(each.__module__, each.__name__) for each in (Shard, RowStats, RowIndex, Numbers, Places, Notes)}
        | {(marks.__name__, "Marks"), (marks.__name__, "_Seen")}
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is no part of a shard")
        return super().find_class(module, name)
