"""Which row of the user's data each example came from. Nothing here depends on the prompt, template or tokenizer."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.data.formats.pairs import Pair, Side
from shardwise.data.rows import TextBlock
from shardwise.data.store import Places, TokenSequence

# A long text is cut in two, and its tail held out. Any other row is held out whole or not at all.
WHOLE, HEAD, TAIL = range(3)


class RowEntry(NamedTuple):
    """A row that has something to train: one example, several if it is raw text, none if it was too long."""

    key: int  # the same for every copy of the row
    extent: int  # a hash of which of it has labels
    part: int
    examples: int


class RowIndex:
    """The entries of all rows, in flat arrays."""

    def __init__(self) -> None:
        self.places = Places()
        self._entries = array("q")

    def add(self, where: str, entry: RowEntry) -> None:
        self.places.add(where)
        self._entries.extend(entry)

    def column(self, name: str) -> NDArray[np.int64]:
        return np.frombuffer(self._entries, np.int64)[RowEntry._fields.index(name) :: len(RowEntry._fields)]

    def rows(self, examples: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(np.cumsum(self.column("examples")), examples, side="right")

    def shares(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """For each row that some chosen examples come from: its number, key, extent, examples, and those chosen."""
        rows, counts = np.unique(self.rows(np.flatnonzero(chosen)), return_counts=True)
        return np.stack([rows, *(self.column(name)[rows] for name in ("key", "extent", "examples")), counts], axis=1)


def rows_digest(shares: Sequence[tuple[object, NDArray[np.int64]]]) -> str:
    """Of the rows that some examples come from, in any order, and of how often each is among them.

    `shares` has those of some row indexes, each with a name. One may come several times.
    """
    names = {name: number for number, (name, _) in enumerate(shares)}
    found = np.concatenate([np.insert(table, 0, names[name], axis=1) for name, table in shares])
    rows, which = np.unique(found[:, :-1], axis=0, return_inverse=True)
    times = (np.bincount(which.ravel(), found[:, -1]) / rows[:, -1]).view(np.int64)
    table = np.stack([rows[:, 2], rows[:, 3], times], axis=1)
    return hashlib.sha256(table[np.lexsort(table.T)].tobytes()).hexdigest()[:16]


def row_key(content: Side | Pair) -> int:
    """What a row says, in any shape or format. Rows that differ only in their system prompt are copies."""
    if isinstance(content, Pair):
        return short_hash(str(list(map(row_key, content))).encode())
    if isinstance(content, TokenSequence):
        return short_hash(content.tokens.tobytes())
    if isinstance(content, TextBlock):
        return short_hash(content.text.strip().encode(errors="surrogatepass"))
    said = [
        (
            message["role"],
            message["content"].strip(),
            [_same_in_arrow(c["function"]) for c in message.get("tool_calls", ())],
        )
        for message in content.messages
        if message["role"] != "system"
    ]
    return short_hash(json.dumps(said).encode())


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def _same_in_arrow(value: Any) -> Any:
    """Arrow reorders keys, cannot tell null from missing, and turns 1 into 1.0 beside a fraction."""
    if isinstance(value, dict):
        return {str(key): _same_in_arrow(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    if isinstance(value, list):
        return [_same_in_arrow(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
