"""The data is tokenised a shard at a time, so that a stop loses little and several jobs can share the work.

A shard is some small files, or a part of a large one. Each appears whole or not at all, and is the same whoever makes
it, so nothing is locked.
"""

import logging
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from shardwise.data.cache import CacheEntry, short_name
from shardwise.data.rows import Notes, Row
from shardwise.data.shard_file import Shard
from shardwise.data.sources.locate import Located
from shardwise.data.tokenise import Tokeniser
from shardwise.errors import UserError
from shardwise.files import drafted, remove_drafts

log = logging.getLogger(__name__)

SIZE_VARIABLE = "SHARDWISE_SHARD_BYTES"
_SHARD_BYTES = 64 << 20  # of the files as stored
_SECONDS_BETWEEN_LINES = 10  # of progress, in a log
# In characters: from what length a text gives its tail to the held-out share, among many rows and among few.
BOOK, PAGE = 100_000, 1_000


class FileRange(NamedTuple):
    files: slice  # of a source's
    size: int
    part: int = 0
    parts: int = 1


def shard_bytes() -> int:
    value = os.environ.get(SIZE_VARIABLE) or str(_SHARD_BYTES)
    if not (value.isdecimal() and int(value)):
        raise UserError(f"{SIZE_VARIABLE}={value} is not a number of bytes. Set one such as {_SHARD_BYTES}.")
    return int(value)


def file_ranges(sizes: Sequence[int]) -> list[FileRange]:
    """The shards of a source whose files have these sizes."""
    found: list[FileRange] = []
    most = shard_bytes()
    for index, size in enumerate(sizes):
        if found and found[-1].parts == 1 and found[-1].size + size <= most:
            found[-1] = FileRange(slice(found[-1].files.start, index + 1), found[-1].size + size)
        else:
            parts = max(1, math.ceil(size / most))
            found += [FileRange(slice(index, index + 1), size // parts, part, parts) for part in range(parts)]
    return found


class PlannedShard(NamedTuple):
    """What a shard is made from, and where it is written."""

    located: Located
    span: FileRange
    tail_from: float
    path: Path


class Shards:
    def __init__(self, entry: CacheEntry) -> None:
        self._entry, self._reader = entry, _Reader(entry)

    @cached_property
    def tokeniser(self) -> Tokeniser:
        return Tokeniser(self._entry.config, self._entry.model_folder)

    def of(self, located: Located, tail_from: float = BOOK) -> list[PlannedShard]:
        """A source's shards. Where a share of the rows is held out, texts of `tail_from` characters give their tail."""
        entry, request = self._entry, located.request
        if request.key != "path" or not entry.config.data.eval_fraction or entry.first_release:
            tail_from = math.inf
        # Which rows are in a split depends on the values in all files.
        others = short_name(entry.named(located.files)) if request.source.split or request.key != "path" else None
        pieces = []
        for span in file_ranges([file.stat().st_size for file in located.files]):
            files = entry.named(located.files[span.files])
            name = short_name([request.key, request.index, files, span.part, span.parts, tail_from, others])
            pieces.append(PlannedShard(located, span, tail_from, entry.shards_folder / f"{name}.shard"))
        return pieces

    def make(self, pieces: Sequence[PlannedShard]) -> None:
        """Those that are missing."""
        missing = [piece for piece in pieces if not piece.path.exists()]
        if missing and len(missing) < len(pieces):
            log.info("%d of %d shards are there already.", len(pieces) - len(missing), len(pieces))
        with _Progress(sum(piece.span.size for piece in missing)) as progress:
            try:
                for piece in missing:
                    if not piece.path.exists():  # another command may be at the same data
                        self._write(piece, progress)
                    progress.finish(piece.span.size)
            finally:
                self._reader.close()

    def _write(self, piece: PlannedShard, progress: "_Progress") -> None:
        shard, self.tokeniser.tail_from = Shard(), piece.tail_from
        piece.path.parent.mkdir(exist_ok=True)
        try:
            with drafted(piece.path) as draft, draft.open("wb") as file:
                for chunk in self.tokeniser.chunks(self._reader.rows(piece, shard)):
                    shard.add(chunk, file)
                    progress.reach(chunk.progress, chunk.stats.kept)
                shard.finish(file)
        except FileNotFoundError:
            if not piece.path.exists():  # or another has finished it first, and removed this draft
                raise
        remove_drafts(piece.path)


class _Reader:
    """Goes on where the last shard ended. To begin inside a file, it reads the rows before and drops them.

    That takes a small share of the time to tokenise them, and is right for every format, compressed or not.
    """

    def __init__(self, entry: CacheEntry) -> None:
        self._columns = entry.config.data.columns
        self._at: tuple[int, Path, int] | None = None  # the source, its file, and the part that comes next
        self._rows: Iterator[Row] = iter(())

    def rows(self, piece: PlannedShard, shard: Shard) -> Iterator[Row]:
        """With their progress in bytes of the shard."""
        located, (files, _, part, parts), done = piece.located, piece.span, 0
        for file in located.files[files]:
            size, is_last = file.stat().st_size, part == parts - 1
            if not self._at or self._at[:2] != (id(located), file) or self._at[2] > part:
                self._open(located, file)
            self._at = id(located), file, part + 1
            for _ in self._until(part / parts):
                pass
            shard.first_row = self._count
            for row in self._until(math.inf if is_last else (part + 1) / parts):
                yield row._replace(progress=done + (row.progress - part / parts) * size)
            shard.rows_left_at = 0 if is_last else self._count
            if is_last:
                shard.notes.merge(self._notes)
            if is_last and not self._count:
                shard.notes.add(f"{file} holds no rows.")
            done += size

    def close(self) -> None:
        self._at, self._rows = None, iter(())  # which ends the generator, and so closes its file

    def _open(self, located: Located, file: Path) -> None:
        self._notes, self._count = Notes(), 0
        self._rows = located.rows(file, self._columns, self._notes)
        self._next = next(self._rows, None)

    def _until(self, share: float) -> Iterator[Row]:
        while self._next is not None and self._next.progress < share:
            yield self._next
            self._next, self._count = next(self._rows, None), self._count + 1


class _Progress(tqdm):
    """A bar on a terminal, and a line now and then in a log."""

    monitor_interval = 0  # no thread, since the process forks

    def __init__(self, total_bytes: int) -> None:
        layout = "Tokenising {percentage:3.0f}% |{bar}| {desc}, {remaining} left"
        super().__init__(total=max(1, total_bytes), bar_format=layout, disable=None, leave=False, delay=1)
        self._total_bytes, self._last_line = max(1, total_bytes), time.monotonic()
        self._finished_bytes = self._examples = 0

    def reach(self, bytes_of_shard: float, more_examples: int) -> None:
        done, self._examples = self._finished_bytes + bytes_of_shard, self._examples + more_examples
        if sys.stderr.isatty():
            self.set_description_str(f"{self._examples:,} examples", refresh=False)
            self.update(min(done, self._total_bytes) - self.n)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info(f"Tokenising: {done / self._total_bytes:.0%}, {self._examples:,} examples")

    def finish(self, shard_bytes: int) -> None:
        self._finished_bytes += shard_bytes
