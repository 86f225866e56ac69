"""Tokenised examples on disk, which every worker reads as it needs them.

An example is one row of the user's data. It is usually one sequence; a conversation that had to be split by turn is
several, and a pair is two: the chosen side, then the rejected.
`labels[i]` is the token to predict *at* position i from those before it, or `NO_LABEL`.
"""

import json
import math
import mmap
import os
import re
import weakref
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.files import digest

NO_LABEL = -100

_FILES = {"tokens": np.int32, "labels": np.int32, "sequence_ends": np.int64, "example_ends": np.int64}
_SETS, _EXTREMES = "sets.json", "extremes.json"
_BLOCK, _LARGEST = 1 << 20, 256
_KEPT_BYTES = 64 << 20  # a smaller file may stay mapped
# Among an example's numbers, these are ours. No column is kept under a name that begins with a dot.
WEIGHT, IS_PAIR, IS_GOOD = ".weight", ".pair", ".good"
_PLACE = re.compile(r"(.*?)(?:, line ([1-9]\d*))?(?:, row ([1-9]\d*))?", re.DOTALL)


class TokenSequence(NamedTuple):
    tokens: NDArray[np.int32]
    labels: NDArray[np.int32]


Example = list[TokenSequence]


class Extremes(NamedTuple):
    """In tokens."""

    longest: int  # sequence
    largest: int  # example
    examples: list[int]  # the largest few


class Reading(NamedTuple):
    """What a run's steps depend on, beside the tokens and `train`."""

    max_length: int | None = None  # `data.max_length`, if it is known
    tabled: bool = False  # the run began when every random order was drawn whole


class TokenStore:
    def __init__(self, folder: Path, reading: Reading | None = None) -> None:
        self.folder, self.reading = folder, reading or Reading()
        self._files = {name: _File(folder / f"{name}.bin", dtype) for name, dtype in _FILES.items()}
        self.tokens, self.labels, self.sequence_ends, self.example_ends = (file.mapped for file in self._files.values())
        self._is_flat = len(self.sequence_ends) == len(self)  # each example is one sequence
        has_numbers = (folder / "numbers.json").is_file()
        self._names: list[str] = json.loads((folder / "numbers.json").read_bytes()) if has_numbers else []
        self._numbers = _File(folder / "numbers.bin", np.float64) if has_numbers else None

    def __len__(self) -> int:
        return len(self.example_ends)

    def __getitem__(self, index: int) -> Example:
        tokens, labels, sequence_ends, example_ends = self._files.values()
        index = range(len(self))[index]
        sequences = (index, index + 1) if self._is_flat else example_ends.edges(index, index + 1).tolist()
        spans = pairwise(sequence_ends.edges(*sequences).tolist())
        return [TokenSequence(tokens.read(start, end), labels.read(start, end)) for start, end in spans]

    def sequences(self, examples: Iterable[int]) -> list[TokenSequence]:
        return [sequence for index in examples for sequence in self[index]]

    def numbers(self, index: int) -> dict[str, float]:
        """What the example's row says of it beside its text."""
        width = len(self._names)
        values = () if self._numbers is None else self._numbers.read(index * width, (index + 1) * width).tolist()
        return {name: value for name, value in zip(self._names, values, strict=True) if not math.isnan(value)}

    def length_blocks(self) -> Iterator[NDArray[np.int64]]:
        end = 0
        for ends in blocks(self.folder / "sequence_ends.bin", np.int64):
            yield np.diff(ends, prepend=end)
            end = ends[-1]

    def starts(self, examples: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many tokens come before each."""
        sequences = examples if self._is_flat else self.example_ends[examples - 1]
        return np.where(examples > 0, self.sequence_ends[sequences - 1], 0)

    def holding(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """The example that each of some tokens lies in."""
        sequences = np.searchsorted(self.sequence_ends, tokens, side="right")
        return sequences if self._is_flat else np.searchsorted(self.example_ends, sequences, side="right")

    def release(self) -> None:
        """What `starts` and `holding` have mapped no longer counts as this process's memory."""
        for file in self._files.values():
            file.release()

    @cached_property
    def extremes(self) -> Extremes:
        """Recorded when the store is made, so that starting a run reads nothing as long as the store."""
        try:
            return Extremes(*json.loads((self.folder / _EXTREMES).read_bytes()))
        except FileNotFoundError:
            pass
        best = np.empty((0, 2), np.int64)
        for start in range(0, len(self), _BLOCK):
            examples = np.arange(start, min(start + _BLOCK, len(self)))
            sizes = np.diff(self._read_starts(start, start + len(examples)))
            best = np.concatenate([best, np.stack([sizes, examples], axis=1)[sizes > _least(best)]])
            best = best[np.argsort(-best[:, 0], kind="stable")[:_LARGEST]]
        longest = max((int(block.max()) for block in self.length_blocks()), default=0)
        return Extremes(longest, int(best[:, 0].max(initial=0)), best[:, 1].tolist())

    def _read_starts(self, first: int, end: int) -> NDArray[np.int64]:
        sequences = self._files["example_ends"].edges(first, end)
        return self._files["sequence_ends"].edges(sequences[0], sequences[-1])[sequences - sequences[0]]

    def record_extremes(self) -> None:
        (self.folder / _EXTREMES).write_text(json.dumps(self.extremes))

    def origin(self, index: int) -> str | None:
        """The example's place in the user's data, as "FILE, line N". None where the folder has no record of it."""
        try:
            files = json.loads((self.folder / "origins.json").read_bytes())
            file, line, row = _File(self.folder / "origins.bin", np.uint32).read(3 * index, 3 * index + 3).tolist()
        except FileNotFoundError:
            return None
        return files[file] + (f", line {line}" if line else "") + (f", row {row}" if row else "")

    def place(self, index: int) -> str:
        """For a message."""
        return self.origin(index) or f"example {index + 1}"

    def sets(self) -> dict[str, list[int]]:
        """Of held-out data: each source's examples, by its name. A folder with no record of them is one set."""
        try:
            return json.loads((self.folder / _SETS).read_bytes())
        except FileNotFoundError:
            return {"held_out": list(range(len(self)))}

    def fingerprint(self) -> str:
        """Depends on the tokens, labels and numbers alone, not on where they came from."""
        files = (*_FILES, "numbers") if self._names else _FILES
        return digest((self.folder / f"{name}.bin" for name in files), heading="".join(self._names))


def write_store(folder: Path, examples: Iterable[Example]) -> TokenStore:
    folder.mkdir(parents=True, exist_ok=True)
    sequence_ends, example_ends, written = [], [], 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "labels.bin").open("wb") as labels:
        for example in examples:
            for sequence in example:
                tokens.write(np.asarray(sequence.tokens, np.int32).tobytes())
                labels.write(np.asarray(sequence.labels, np.int32).tobytes())
                written += len(sequence.tokens)
                sequence_ends.append(written)
            example_ends.append(len(sequence_ends))
    np.asarray(sequence_ends, np.int64).tofile(folder / "sequence_ends.bin")
    np.asarray(example_ends, np.int64).tofile(folder / "example_ends.bin")
    return TokenStore(folder)


def write_sets(folder: Path, sources: list[str], counts: list[int]) -> None:
    """The store has that many examples of each source, in turn."""
    examples = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    sets = {name: each.tolist() for name, each in zip(sources, examples, strict=True) if len(each)}
    (folder / _SETS).write_text(json.dumps(sets))


def blocks(path: Path, dtype: type) -> Iterator[NDArray]:
    """A file from end to end. Through a map, all of it would count as this process's memory."""
    with path.open("rb") as file:
        while block := file.read(8 * _BLOCK):
            yield np.frombuffer(block, dtype)


class Numbers:
    """Each example's numbers, by name. A missing one is NaN."""

    def __init__(self) -> None:
        self._columns: dict[str, array] = {}
        self._count = 0

    def add(self, numbers: dict[str, float]) -> None:
        for name in numbers.keys() - self._columns.keys():
            self._columns[name] = array("d", [math.nan]) * self._count
        for name, column in self._columns.items():
            column.append(numbers.get(name, math.nan))
        self._count += 1

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def column(self, name: str) -> NDArray[np.float64]:
        return np.frombuffer(self._columns[name]) if name in self._columns else np.full(self._count, math.nan)


class Places:
    """Places in the user's data, as three numbers each: the file, and the line and the row, or 0 for none."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._numbers = array("I")

    def add(self, where: str) -> None:
        file, line, row = _PLACE.fullmatch(where).groups("0")  # type: ignore[union-attr]
        self._numbers.extend((self._files.setdefault(file, len(self._files)), int(line), int(row)))

    def table(self, files: dict[str, int]) -> NDArray[np.uint32]:
        """With the numbers that the files have in `files`, to which new ones are added."""
        table = np.frombuffer(self._numbers, np.uint32).reshape(-1, 3).copy()
        table[:, 0] = np.array([files.setdefault(file, len(files)) for file in self._files], np.uint32)[table[:, 0]]
        return table


@dataclass(frozen=True)
class TokenData:
    """What workers train on: `train/` and, with held-out data, `eval/` under one folder."""

    train: TokenStore
    eval: TokenStore | None

    @classmethod
    def open(cls, folder: Path, reading: Reading | None = None) -> "TokenData":
        held_out = TokenStore(folder / "eval") if (folder / "eval").is_dir() else None
        return cls(TokenStore(folder / "train", reading), held_out)


class _File:
    """An array on disk. Examples are read, not mapped: a map reads far ahead, and each page stays in the process."""

    def __init__(self, path: Path, dtype: type) -> None:
        self._descriptor, self._dtype = os.open(path, os.O_RDONLY), np.dtype(dtype)
        weakref.finalize(self, os.close, self._descriptor)
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if path.stat().st_size else None
        if self._map:
            self._map.madvise(mmap.MADV_RANDOM)
        self.mapped: NDArray = np.frombuffer(self._map or b"", dtype)

    def read(self, start: int, end: int) -> NDArray:
        size = self._dtype.itemsize
        return np.frombuffer(os.pread(self._descriptor, (end - start) * size, start * size), self._dtype)

    def edges(self, first: int, end: int) -> NDArray[np.int64]:
        """Of a file of ends: where those items begin, and where the last one ends."""
        return self.read(first - 1, end) if first else np.append(0, self.read(0, end))

    def release(self) -> None:
        if self._map and len(self._map) > _KEPT_BYTES:
            self._map.madvise(mmap.MADV_DONTNEED)


def _least(best: NDArray[np.int64]) -> int:
    return int(best[-1, 0]) if len(best) == _LARGEST else 0
