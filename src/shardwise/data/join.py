"""Shards become a store. Memory holds one shard's index at a time, and a few numbers for each held-out example."""

import json
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwise.data.order import sampled
from shardwise.data.shard_file import Shard, token_blocks
from shardwise.data.shards import PlannedShard
from shardwise.data.sources.locate import Located
from shardwise.data.store import TokenStore
from shardwise.data.tokenise import RowStats
from shardwise.errors import UserError

Mask = NDArray[np.bool_]
Choice = Callable[[Shard], Mask]  # of a shard's examples


class Split:
    """The training or the evaluation sources, each example once."""

    def __init__(self, key: str, pieces: list[list[PlannedShard]]) -> None:
        """`pieces` has a list for each source."""
        self.key, self._pieces, self.stats = key, pieces, RowStats()
        self.sources: list[Located] = [each[0].located for each in pieces]
        self.number_names: set[str] = set()
        found = RowStats()
        for source in pieces:
            row = 0
            for piece in source:
                shard = _read(piece)
                if shard.first_row != row:  # a decompressor of another version reads ahead by another amount
                    raise _unusable(source, "were cut differently by two installations")
                row = shard.rows_left_at
                found.merge(shard.stats)
                self.stats.notes.merge(shard.notes)
                self.number_names.update(shard.numbers.names)
            found.marks.end_source()
        self.stats.merge(found)

    def shards(self) -> Iterator[Shard]:
        return (_read(piece) for source in self._pieces for piece in source)

    def taken(
        self, choice: Choice, *, weighted: bool = True, tabled: bool = False
    ) -> Iterator[tuple[int, Path, Shard, Mask]]:
        """The chosen examples of each shard, with the number of its source.

        A weight of 2.5 takes every example twice, and a fixed half of them once more.
        """
        for number, (located, pieces) in enumerate(zip(self.sources, self._pieces, strict=True)):
            whole, extra, count = 1, 0, 0
            if weighted and (weight := located.request.source.weight) != 1:
                count = sum(int(choice(_read(piece)).sum()) for piece in pieces)
                whole, extra = divmod(max(1, round(weight * count)), count) if count else (0, 0)
            for turn in range(whole + bool(extra)):
                seen = 0
                for piece in pieces:
                    chosen = choice(shard := _read(piece))
                    if turn == whole:
                        places = np.arange(seen, seen := seen + int(chosen.sum()))
                        chosen[chosen.copy()] = sampled(places, count, extra, tabled)
                    yield number, piece.path, shard, chosen


class StoreWriter:
    def __init__(self, folder: Path, split: Split) -> None:
        self._folder, self._names = folder, sorted(split.number_names)
        self._tokens = self._sequences = 0
        self._files: dict[str, int] = {}
        self.per_source = [0] * len(split.sources)
        folder.mkdir()

    def add(self, source: int, path: Path, shard: Shard, chosen: Mask) -> None:
        lengths, counts = np.frombuffer(shard.lengths, np.int64), np.frombuffer(shard.counts, np.int64)
        sequences, examples = np.repeat(chosen, counts), np.flatnonzero(chosen)
        for block in token_blocks(path, lengths, sequences):
            self._append("tokens", block[:, 0])
            self._append("labels", block[:, 1])
        self._append("sequence_ends", self._tokens + np.cumsum(lengths[sequences]))
        self._append("example_ends", self._sequences + np.cumsum(counts[chosen]))
        self._append("origins", shard.row_index.places.table(self._files)[shard.row_index.rows(examples)])
        if self._names:
            self._append("numbers", np.stack([shard.numbers.column(name)[chosen] for name in self._names], axis=1))
        self._tokens += int(lengths[sequences].sum())
        self._sequences += int(sequences.sum())
        self.per_source[source] += len(examples)

    def finish(self) -> TokenStore:
        (self._folder / "origins.json").write_text(json.dumps(list(self._files)))
        if self._names:
            (self._folder / "numbers.json").write_text(json.dumps(self._names))
        store = TokenStore(self._folder)
        store.record_extremes()
        return store

    def _append(self, name: str, values: NDArray) -> None:
        with (self._folder / f"{name}.bin").open("ab") as file:
            file.write(values.tobytes())  # `tofile` would not say why it failed


def _read(piece: PlannedShard) -> Shard:
    try:
        return Shard.read(piece.path)
    except FileNotFoundError:
        raise
    except (OSError, pickle.UnpicklingError, EOFError, ValueError, OverflowError):
        raise _unusable([piece], "were damaged on disk") from None


def _unusable(pieces: list[PlannedShard], reason: str) -> UserError:
    for piece in pieces:
        piece.path.unlink(missing_ok=True)
    return UserError(
        f"Shards of {pieces[0].located.request} {reason}, and have been removed. Repeat the command to make them again."
    )
