"""A row of the user's data, the limits on it, and what is said about it."""

from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16_000_000
MAX_MESSAGES = 2_000
MAX_DEPTH = 64
MAX_PYTHON_VALUES = 200_000  # in a cell in Python's notation, whose parser takes about 1 KiB for each
MAX_EXPANSION, ALWAYS_UNPACKED_BYTES = 200, 256 << 20  # of a compressed file

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."


class Row(NamedTuple):
    where: str  # as "FILE, line N"; no other row has the same
    fields: dict[str, Any]
    size: int  # in characters, roughly
    progress: float  # the share of its file that has been read


class RowError(Exception):
    """What is wrong with one row, and the fix. Whoever knows the row's place adds it."""


class TextBlock(NamedTuple):
    """Raw text. A large file comes as several blocks, and only its last is followed by the end token."""

    text: str
    ends: bool = True


class WrittenNumber(float):
    """A number that remembers its spelling, so that the answer 3.10 is not taught as 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WrittenNumber, (self.text,)


class Notes:
    """Warnings, each said once: with the number of rows it concerns and the first of them."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[int, str]] = {}

    def add(self, note: str, where: str = "", count: int = 1) -> None:
        before, first = self._found.get(note, (0, where))
        self._found[note] = before + count, first

    def merge(self, other: "Notes") -> None:
        for note, (count, where) in other._found.items():
            self.add(note, where, count)

    def sentences(self) -> list[str]:
        return [
            f"{counted(count, 'row')} ({'first: ' * (count > 1)}{where}): {note}" if where else note
            for note, (count, where) in self._found.items()
        ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def excerpt(value: Any, length: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= length else f"{text[:length]}..."
