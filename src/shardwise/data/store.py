"""Tokenised examples on disk, memory-mapped by every worker.

An example is one row of the user's data. It is usually one sequence; a conversation that had to be split by turn is
several, and a pair is two: the chosen side, then the rejected.
`labels[i]` is the token to predict *at* position i from those before it, or `NO_LABEL`.
"""

import json
import math
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.files import digest

NO_LABEL = -100

_FILES = {"tokens": np.int32, "labels": np.int32, "sequence_ends": np.int64, "example_ends": np.int64}
_SETS = "sets.json"
# Among an example's numbers, these are ours. No column is kept under a name that begins with a dot.
WEIGHT, IS_PAIR, IS_GOOD = ".weight", ".pair", ".good"
_PLACE = re.compile(r"(.*?)(?:, line ([1-9]\d*))?(?:, row ([1-9]\d*))?", re.DOTALL)


class TokenSequence(NamedTuple):
    tokens: NDArray[np.int32]
    labels: NDArray[np.int32]


Example = list[TokenSequence]


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokens, self.labels, self.sequence_ends, self.example_ends = (
            _map(folder / f"{name}.bin", dtype) for name, dtype in _FILES.items()
        )
        has_numbers = (folder / "numbers.json").is_file()
        self._names: list[str] = json.loads((folder / "numbers.json").read_bytes()) if has_numbers else []
        self._numbers = _map(folder / "numbers.bin", np.float64).reshape(len(self), -1) if has_numbers else None

    def __len__(self) -> int:
        return len(self.example_ends)

    def __getitem__(self, index: int) -> Example:
        spans = [_span(self.sequence_ends, sequence) for sequence in range(*_span(self.example_ends, index))]
        return [TokenSequence(self.tokens[start:end], self.labels[start:end]) for start, end in spans]

    def sequences(self, examples: Iterable[int]) -> list[TokenSequence]:
        return [sequence for index in examples for sequence in self[index]]

    def numbers(self, index: int) -> dict[str, float]:
        """What the example's row says of it beside its text."""
        values = () if self._numbers is None else self._numbers[index].tolist()
        return {name: value for name, value in zip(self._names, values, strict=True) if not math.isnan(value)}

    def sequence_lengths(self) -> NDArray[np.int64]:
        return np.diff(self.sequence_ends, prepend=0)

    def origin(self, index: int) -> str | None:
        """The example's place in the user's data, as "FILE, line N". None where the folder has no record of it."""
        try:
            files = json.loads((self.folder / "origins.json").read_bytes())
            file, line, row = _map(self.folder / "origins.bin", np.uint32).reshape(-1, 3)[index].tolist()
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


def write_sets(folder: Path, sources: list[str], source_of: NDArray[np.int64]) -> None:
    """`source_of` has each example's place in `sources`."""
    sets = {name: np.flatnonzero(source_of == number).tolist() for number, name in enumerate(sources)}
    (folder / _SETS).write_text(json.dumps({name: examples for name, examples in sets.items() if examples}))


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

    def column(self, name: str) -> NDArray[np.float64]:
        return np.frombuffer(self._columns.get(name, b""))

    def write(self, folder: Path, order: NDArray[np.int64]) -> None:
        if names := sorted(self._columns):
            (folder / "numbers.json").write_text(json.dumps(names))
            np.stack([self.column(name)[order] for name in names], axis=1).tofile(folder / "numbers.bin")


class Places:
    """Places in the user's data, as three numbers each: the file, and the line and the row, or 0 for none."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._numbers = array("I")

    def add(self, where: str) -> None:
        file, line, row = _PLACE.fullmatch(where).groups("0")  # type: ignore[union-attr]
        self._numbers.extend((self._files.setdefault(file, len(self._files)), int(line), int(row)))

    def write(self, folder: Path, order: NDArray[np.int64]) -> None:
        """`order` has the place of each example of the store in `folder`."""
        (folder / "origins.json").write_text(json.dumps(list(self._files)))
        np.frombuffer(self._numbers, np.uint32).reshape(-1, 3)[order].tofile(folder / "origins.bin")


@dataclass(frozen=True)
class TokenData:
    """What workers train on: `train/` and, with held-out data, `eval/` under one folder."""

    train: TokenStore
    eval: TokenStore | None

    @classmethod
    def open(cls, folder: Path) -> "TokenData":
        return cls(TokenStore(folder / "train"), TokenStore(folder / "eval") if (folder / "eval").is_dir() else None)


def _map(path: Path, dtype: type) -> NDArray:
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)


def _span(ends: NDArray[np.int64], index: int) -> tuple[int, int]:
    return int(ends[index - 1]) if index else 0, int(ends[index])
