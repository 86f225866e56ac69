"""Rows become examples, a chunk at a time, on every core that this process may use."""

import hashlib
import math
import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.config import Config
from shardwise.data.formats.convert import Content, LeftOut, convert
from shardwise.data.formats.marks import Marks
from shardwise.data.formats.messages import Conversation
from shardwise.data.formats.pairs import Pair, Side
from shardwise.data.formats.screening import Findings
from shardwise.data.labels import ChatLabeller, NothingToTrain, TextLabeller
from shardwise.data.row_index import HEAD, TAIL, WHOLE, RowEntry, row_key, short_hash
from shardwise.data.rows import TOO_DEEP, Notes, Row, RowError, TextBlock
from shardwise.data.selection import head_and_tail
from shardwise.data.store import IS_GOOD, IS_PAIR, NO_LABEL, Example, TokenSequence
from shardwise.errors import RunError, UserError
from shardwise.stored.changes import token_rows
from shardwise.stored.tokenizer import configured_end_ids, tokenizer_of

_CHUNK_CHARACTERS = 200_000
_SERIAL_CHUNKS = 4  # less than this is done before processes would have started
_MAX_PROCESSES = 16
_IDENTICAL = "the sides are identical"


@dataclass
class RowStats:
    """What became of some rows."""

    kept: int = 0
    skipped: int = 0  # nothing to train
    too_long: int = 0
    dropped_as_too_long: int = 0
    longest: int = 0
    first_too_long: str = ""
    too_many_turns: bool = False  # in some row, which no length would then keep
    shapes: Counter[str] = field(default_factory=Counter)
    end_ids: set[int] = field(default_factory=set)
    notes: Notes = field(default_factory=Notes)
    marks: Marks = field(default_factory=Marks)
    used: set[tuple[str, str]] = field(default_factory=set)

    def merge(self, other: "RowStats") -> None:
        self.kept += other.kept
        self.skipped += other.skipped
        self.too_long += other.too_long
        self.dropped_as_too_long += other.dropped_as_too_long
        self.longest = max(self.longest, other.longest)
        self.first_too_long = self.first_too_long or other.first_too_long
        self.too_many_turns |= other.too_many_turns
        self.shapes += other.shapes
        self.end_ids |= other.end_ids
        self.notes.merge(other.notes)
        self.marks.merge(other.marks)
        self.used |= other.used


@dataclass
class Chunk:
    """Examples as flat bytes, which pass between processes far faster than many small arrays."""

    progress: float
    stats: RowStats = field(default_factory=RowStats)
    tokens: bytearray = field(default_factory=bytearray)
    labels: bytearray = field(default_factory=bytearray)
    lengths: list[list[int]] = field(default_factory=list)
    hashes: bytearray = field(default_factory=bytearray)  # two int64 an example: of all of it, and of its prompt
    entries: list[tuple[str, RowEntry]] = field(default_factory=list)
    numbers: list[dict[str, float]] = field(default_factory=list)

    def add(self, example: Example, numbers: dict[str, float]) -> None:
        self.numbers.append(numbers)
        digest = hashlib.blake2b(digest_size=8)
        for sequence in example:
            tokens, labels = sequence.tokens.tobytes(), sequence.labels.tobytes()
            self.tokens += tokens
            self.labels += labels
            digest.update(tokens + labels)
        first = example[0]
        asked = int((first.labels != NO_LABEL).argmax())
        prompt = hashlib.blake2b(first.tokens[:asked].tobytes(), digest_size=8) if asked > 1 else digest
        self.hashes += digest.digest() + prompt.digest()
        self.lengths.append([len(sequence.tokens) for sequence in example])
        self.stats.kept += 1


class Tokeniser:
    """Loads the model's tokenizer only when a row needs it."""

    def __init__(self, config: Config, model_folder: Path) -> None:
        self._config, self._data, self.model_folder = config, config.data, model_folder
        self._vocabulary = token_rows(config.model, model_folder)[0] or 2**31
        self.end_ids = configured_end_ids(model_folder, config.model.adapter)
        self._kind = config.objective.spec.rows
        self._serial_chunks = _SERIAL_CHUNKS
        self.tail_from = math.inf  # a text of this many characters has its tail held out

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_of(self._config.model, self.model_folder)

    @cached_property
    def _chat(self) -> ChatLabeller:
        return ChatLabeller(self.tokenizer, self._data, self.end_ids)

    @cached_property
    def _text(self) -> TextLabeller:
        ends = list(self.end_ids)
        with suppress(UserError):  # raw text needs no working template
            ends += [index for index, t in self.tokenizer.added_tokens_decoder.items() if t.content == self._chat.end]
        return TextLabeller(self.tokenizer, self._data, ends)

    def chunks(self, rows: Iterable[Row]) -> Iterator[Chunk]:
        """In the order of the rows, whatever the number of processes."""
        batches = _batches(rows)
        # These also load the tokenizer, which the processes then inherit.
        yield from map(self.tokenise, islice(batches, self._serial_chunks))
        processes = _process_count()
        if processes == 1:
            yield from map(self.tokenise, batches)
        elif first := next(batches, None):
            self._serial_chunks = 1
            yield from _in_parallel(self, chain([first], batches), processes)

    def tokenise(self, rows: list[Row]) -> Chunk:
        chunk = Chunk(rows[-1].progress)
        for row in rows:
            found = Findings(row.where, chunk.stats.marks, chunk.stats.used)
            try:
                for shape, content, numbers in convert(row.fields, self._data, self._kind, self._vocabulary, found):
                    chunk.stats.shapes[shape] += 1
                    for part, piece in self._parts(content):
                        try:
                            self._add(piece, numbers, part, chunk, found)
                        except NothingToTrain as reason:
                            chunk.stats.skipped += 1
                            found.notes.add(f"dropped, as {reason}.")
            except (RowError, RecursionError) as error:
                raise UserError(f"{row.where}: {error if isinstance(error, RowError) else TOO_DEEP}") from None
            for note in sorted(found.notes):
                chunk.stats.notes.add(note, row.where)
        if chunk.tokens and (highest := np.frombuffer(chunk.tokens, np.int32).max()) >= self._vocabulary:
            raise UserError(
                f"The tokenizer gives token {highest}, but model.name={self._config.model.name} has embeddings for "
                f"only {self._vocabulary:,}. Call resize_token_embeddings on the model, and save it again."
            )
        return chunk

    def _parts(self, content: Content) -> Iterable[tuple[int, Content]]:
        if isinstance(content, TextBlock) and len(content.text) >= self.tail_from:
            return zip((HEAD, TAIL), head_and_tail(content, self._data.eval_fraction), strict=True)
        return [(WHOLE, content)]

    def _add(self, content: Content, numbers: dict[str, float], part: int, chunk: Chunk, found: Findings) -> None:
        if isinstance(content, LeftOut):
            raise NothingToTrain(content.reason)
        if IS_GOOD in numbers and isinstance(content, Conversation):  # the verdict is on the last reply
            content.untrained.update(range(len(content.messages) - 1))
        extent, kept = self._extent(content) + str(numbers or "").encode(), chunk.stats.kept
        for whole in self._examples(content, chunk.stats, found.notes):
            example = self._fit(whole, isinstance(content, Pair), found, chunk.stats)
            if example and not isinstance(content, Pair):
                chunk.add(example, numbers)
            elif example and self._kind != "verdicts":
                chunk.add(example, numbers | {IS_PAIR: 1})
            elif example:
                chunk.add(example[:1], numbers | {IS_GOOD: True})
                chunk.add(example[1:], numbers | {IS_GOOD: False})
            if example is not whole:
                extent += b"cut" + b"".join(labels[labels != NO_LABEL].tobytes() for _, labels in example)
        chunk.entries.append(
            (found.where, RowEntry(row_key(content), short_hash(extent), part, chunk.stats.kept - kept))
        )

    def _extent(self, content: Content) -> bytes:
        """Which of a row has labels, unless it is truncated."""
        if isinstance(content, Pair):
            return b"".join(map(self._extent, content))
        if not isinstance(content, Conversation):
            return content.labels.tobytes() if isinstance(content, TokenSequence) else b""
        replies = (index for index, message in enumerate(content.messages) if message["role"] == "assistant")
        trained = [number for number, index in enumerate(replies) if index not in content.untrained]
        return str({"all": "all", "replies": trained, "last_reply": trained[-1:]}[self._data.train_on]).encode()

    def _examples(self, content: Side | Pair, stats: RowStats, notes: set[str]) -> list[Example]:
        if isinstance(content, Pair):
            return [self._pair(content, stats, notes)]
        if isinstance(content, Conversation):
            example = self._chat.label(content, notes)
            stats.end_ids |= self._chat.end_ids
            stats.too_many_turns |= self._chat.met_too_many_turns
            return [example]
        if isinstance(content, TextBlock):
            examples = self._text.label(content)
            stats.end_ids |= self._text.end_ids
        else:
            examples = [[content]]
        if examples := [example for example in examples if _has_label(example[0])]:
            return examples
        raise NothingToTrain("no token has a label")

    def _pair(self, pair: Pair, stats: RowStats, notes: set[str]) -> Example:
        chosen, rejected = pair
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            _check_one_prompt(chosen, rejected)
        try:
            if isinstance(chosen, TextBlock) and isinstance(rejected, TextBlock):
                sides = self._text.label_pair(chosen, rejected)
            else:
                sides = [sequence for side in pair for sequence in self._examples(side, stats, notes)[0]]
        except NothingToTrain as reason:
            raise NothingToTrain(f"a side is empty ({reason})") from None
        if len(sides) > len(pair):
            raise NothingToTrain("a side has several replies, and this chat template needs a sequence for each")
        if _are_identical(sides):
            raise NothingToTrain(_IDENTICAL)
        if not all(map(_has_label, sides)):
            raise NothingToTrain("a side is empty")
        return sides

    def _fit(self, example: Example, is_pair: bool, found: Findings, stats: RowStats) -> Example:
        """The example itself, or what is left of it."""
        limit = self._data.max_length
        length = max(len(sequence.tokens) for sequence in example)
        stats.longest = max(stats.longest, length)
        if length > limit:
            stats.too_long += 1
            stats.first_too_long = stats.first_too_long or found.where
            cut = [TokenSequence(tokens[:limit], labels[:limit]) for tokens, labels in example]
            example = list(filter(_has_label, cut)) if self._data.overflow == "truncate" else []
            if is_pair and example and (len(example) == 1 or _are_identical(example)):
                effect = "leaves a side empty" if len(example) == 1 else "makes the sides identical"
                found.notes.add(f"dropped, as truncation {effect}.")
                example = []
            stats.dropped_as_too_long += not example
        return example


def _check_one_prompt(chosen: Conversation, rejected: Conversation) -> None:
    if chosen.messages == rejected.messages:
        raise NothingToTrain(_IDENTICAL)
    parting = next(
        (turns for turns in zip(chosen.messages, rejected.messages, strict=False) if turns[0] != turns[1]), None
    )
    if parting is None:
        raise NothingToTrain("a side is empty")
    if any(turn["role"] != "assistant" for turn in parting):
        raise NothingToTrain("the sides answer different prompts")


def _are_identical(sides: Example) -> bool:
    return np.array_equal(sides[0].tokens, sides[1].tokens)


def _has_label(sequence: TokenSequence) -> bool:
    return bool((sequence.labels != NO_LABEL).any())


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row.size + 50
        if size >= _CHUNK_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _process_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return min(cores, _MAX_PROCESSES)


def _in_parallel(tokeniser: Tokeniser, batches: Iterator[list[Row]], processes: int) -> Iterator[Chunk]:
    """Only a few chunks are in flight, so memory does not grow with the data."""
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_process, (tokeniser,))
    pending: deque[Future[Chunk]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_tokenise_in_process, batch))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except RecursionError:
        raise UserError(f"Near {batch[0].where}: {TOO_DEEP}") from None
    except BrokenProcessPool:
        raise RunError("A tokenising process was killed, most likely for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_inherited: list[Tokeniser] = []


def _start_process(tokeniser: Tokeniser) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops the pool
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _inherited.append(tokeniser)


def _exit_with_parent() -> None:
    """An orphan would wait for work for ever, and keep the cache's lock that it inherited."""
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _tokenise_in_process(rows: list[Row]) -> Chunk:
    return _inherited[0].tokenise(rows)
