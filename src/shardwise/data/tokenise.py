"""Rows become examples, a chunk at a time, on every core that this process may use."""

import hashlib
import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.config import Config
from shardwise.data.labels import ChatLabeller, NothingToTrain, TextLabeller
from shardwise.data.model_files import configured_end_ids, has_tokenizer, load_tokenizer, read_model_json
from shardwise.data.rows import TOO_DEEP, Notes, Row, RowError, TextBlock
from shardwise.data.shapes.convert import Content, convert
from shardwise.data.shapes.messages import Conversation
from shardwise.data.store import NO_LABEL, Example, TokenSequence
from shardwise.errors import RunError, UserError

_CHUNK_CHARACTERS = 200_000
_SERIAL_CHUNKS = 4  # less than this is done before processes would have started
_MAX_PROCESSES = 16


@dataclass
class Tally:
    """What became of some rows."""

    kept: int = 0
    skipped: int = 0  # nothing to train
    too_long: int = 0
    lost: int = 0  # too long, and dropped
    longest: int = 0
    first_too_long: str = ""
    shapes: Counter[str] = field(default_factory=Counter)
    end_ids: set[int] = field(default_factory=set)
    notes: Notes = field(default_factory=Notes)

    def merge(self, other: "Tally") -> None:
        self.kept += other.kept
        self.skipped += other.skipped
        self.too_long += other.too_long
        self.lost += other.lost
        self.longest = max(self.longest, other.longest)
        self.first_too_long = self.first_too_long or other.first_too_long
        self.shapes += other.shapes
        self.end_ids |= other.end_ids
        self.notes.merge(other.notes)


@dataclass
class Chunk:
    """Examples as flat bytes, which pass between processes far faster than many small arrays."""

    progress: float
    tally: Tally = field(default_factory=Tally)
    tokens: bytearray = field(default_factory=bytearray)
    labels: bytearray = field(default_factory=bytearray)
    lengths: list[list[int]] = field(default_factory=list)
    hashes: bytearray = field(default_factory=bytearray)  # two int64 an example: of all of it, and of its prompt

    def add(self, example: Example) -> None:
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
        self.tally.kept += 1

    def examples(self) -> Iterator[Example]:
        tokens, labels, end = np.frombuffer(self.tokens, np.int32), np.frombuffer(self.labels, np.int32), 0
        for lengths in self.lengths:
            example = []
            for length in lengths:
                start, end = end, end + length
                example.append(TokenSequence(tokens[start:end], labels[start:end]))
            yield example


class Tokeniser:
    """Loads the model's tokenizer only when a row needs it."""

    def __init__(self, config: Config, model_folder: Path) -> None:
        self._config, self._data, self.model_folder = config, config.data, model_folder
        settings = read_model_json(model_folder / "config.json")
        self._vocabulary = (settings.get("text_config") or settings).get("vocab_size") or 2**31

    @cached_property
    def tokenizer(self) -> Any:
        if not has_tokenizer(self.model_folder):
            raise UserError(
                f"model.name={self._config.model.name} has no tokenizer, so it can train only on rows of input_ids. "
                "Save its tokenizer into that folder."
            )
        return load_tokenizer(self.model_folder, self._config.model.chat_template)

    @cached_property
    def _chat(self) -> ChatLabeller:
        return ChatLabeller(self.tokenizer, self._data, configured_end_ids(self.model_folder))

    @cached_property
    def _text(self) -> TextLabeller:
        return TextLabeller(self.tokenizer, self._data)

    def chunks(self, rows: Iterable[Row]) -> Iterator[Chunk]:
        """In the order of the rows, whatever the number of processes."""
        batches = _batches(rows)
        # These also load the tokenizer, which the processes then inherit.
        yield from map(self.tokenise, islice(batches, _SERIAL_CHUNKS))
        processes = _process_count()
        if processes == 1:
            yield from map(self.tokenise, batches)
        elif first := next(batches, None):
            yield from _in_parallel(self, chain([first], batches), processes)

    def tokenise(self, rows: list[Row]) -> Chunk:
        chunk = Chunk(rows[-1].progress)
        for row in rows:
            notes: set[str] = set()
            try:
                for shape, content in convert(row.fields, self._data, self._vocabulary, notes):
                    chunk.tally.shapes[shape] += 1
                    try:
                        for example in self._examples(content, chunk.tally, notes):
                            self._fit(example, row.where, chunk)
                    except NothingToTrain as reason:
                        chunk.tally.skipped += 1
                        notes.add(f"dropped, as {reason}.")
            except (RowError, RecursionError) as error:
                raise UserError(f"{row.where}: {error if isinstance(error, RowError) else TOO_DEEP}") from None
            for note in sorted(notes):
                chunk.tally.notes.add(note, row.where)
        if chunk.tokens and (highest := np.frombuffer(chunk.tokens, np.int32).max()) >= self._vocabulary:
            raise UserError(
                f"The tokenizer gives token {highest}, but model.name={self._config.model.name} has embeddings for "
                f"only {self._vocabulary:,}. Call resize_token_embeddings on the model, and save it again."
            )
        return chunk

    def _examples(self, content: Content, tally: Tally, notes: set[str]) -> list[Example]:
        if isinstance(content, Conversation):
            example = self._chat.label(content, notes)
            tally.end_ids |= self._chat.end_ids
            return [example]
        examples = self._text.label(content) if isinstance(content, TextBlock) else [[content]]
        if examples := [example for example in examples if _has_label(example[0])]:
            return examples
        raise NothingToTrain("no token has a label")

    def _fit(self, example: Example, where: str, chunk: Chunk) -> None:
        limit, tally = self._data.max_length, chunk.tally
        length = max(len(sequence.tokens) for sequence in example)
        tally.longest = max(tally.longest, length)
        if length > limit:
            tally.too_long += 1
            tally.first_too_long = tally.first_too_long or where
            cut = [TokenSequence(tokens[:limit], labels[:limit]) for tokens, labels in example]
            example = list(filter(_has_label, cut)) if self._data.overflow == "truncate" else []
        if example:
            chunk.add(example)
        else:
            tally.lost += 1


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
