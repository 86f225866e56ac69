"""Files become a folder of prepared data: `train/`, `eval/`, `tokenizer/` and a summary."""

import hashlib
import logging
import math
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from shardwise.config import Config
from shardwise.config.schema.data import Data
from shardwise.data import selection
from shardwise.data.formats.detect import RAW_TEXT, READY_TOKENS
from shardwise.data.formats.pairs import TEXT_PAIRS, TOKEN_PAIRS
from shardwise.data.labels import MAX_SEQUENCES
from shardwise.data.ledger import WHOLE, Ledger
from shardwise.data.rows import Row, counted
from shardwise.data.sources.locate import Located
from shardwise.data.sources.request import short_names
from shardwise.data.store import IS_GOOD, NO_LABEL, Example, Numbers, TokenData, TokenStore, write_sets, write_store
from shardwise.data.summary import Summary, captions, preview
from shardwise.data.template import stable_template
from shardwise.data.tokenise import Tally, Tokeniser
from shardwise.data.unused import unused_setting
from shardwise.errors import UserError
from shardwise.stored.tokenizer import has_tokenizer, tokenizer_home

log = logging.getLogger(__name__)


PREVIEWED = 5
_MOST_DROPPED = 0.1
_SECONDS_BETWEEN_LINES = 10  # of progress, in a log
# In characters: from what length a text gives its tail to the held-out share, among many rows and among few.
_BOOK, _PAGE = 100_000, 1_000


@dataclass
class _Split:
    """The training or the evaluation sources, each example once."""

    key: str
    sources: list[Located]
    tally: Tally = field(default_factory=Tally)
    ends: list[int] = field(default_factory=list)  # of each source's examples
    hash_bytes: bytearray = field(default_factory=bytearray)
    ledger: Ledger = field(default_factory=Ledger)
    numbers: Numbers = field(default_factory=Numbers)

    @property
    def hashes(self) -> selection.Hashes:
        return np.frombuffer(self.hash_bytes, np.int64).reshape(-1, 2)

    def mix(self, available: NDArray[np.bool_]) -> list[NDArray[np.int64]]:
        parts = np.split(np.arange(len(available)), self.ends[:-1])
        weights = [located.request.source.weight for located in self.sources]
        return [selection.repeat(part[available[part]], weight) for part, weight in zip(parts, weights, strict=True)]


def build(
    config: Config, sources: list[Located], model_folder: Path, folder: Path, first_release: bool = False
) -> Summary:
    """`first_release` is for a run that it began, whose held-out examples are chosen by their tokens.

    Such a run cannot change its settings, so what would refuse a new one only warns.
    Held-out sources that come alone take the place of the training data.
    """
    data, tokeniser, key = config.data, Tokeniser(config, model_folder), sources[0].request.key
    if data.eval_fraction and not first_release:
        train = _tokenise_for_holding_out(sources, data, tokeniser, folder / "train")
    else:
        train = _tokenise(key, sources, data, tokeniser, folder / "train")
    held_out = _tokenise("eval_path", sources[len(train.sources) :], data, tokeniser, folder / "eval")
    sides = [side for side in (train, held_out) if side.sources]
    if (warnings := _doubts(sides, data)) and not first_release:
        raise UserError(warnings[0])
    warnings += [note for side in sides for note in side.tally.notes.sentences() + side.tally.marks.notes()]
    if data.system and not any(("system", "") in side.tally.used for side in sides):
        warnings.append("data.system is for rows without a system prompt, and every conversation has its own.")
    longest = max(train.tally.longest, held_out.tally.longest)
    warnings += [warning for side in sides for warning in _judge(side, data, longest)]

    held, held_too_long = np.zeros(train.tally.kept, bool), 0
    if data.eval_fraction and first_release:
        held = selection.hold_out(train.hashes[:, 0], data.eval_fraction)
    elif data.eval_fraction:
        held, held_too_long = _held_out_rows(train, data)
    evaluated, eval_order = train, np.flatnonzero(held)
    if held.any():
        _copy(folder / "train", eval_order, folder / "eval")
    elif held_out.sources:
        evaluated, eval_order = held_out, np.concatenate(held_out.mix(np.ones(held_out.tally.kept, bool)))
        _keep(folder / "eval", eval_order)
    mixed = train.mix(~held)
    _keep(folder / "train", order := np.concatenate(mixed))
    for name, side, examples in (("train", train, order), ("eval", evaluated, eval_order)):
        if len(examples):
            side.ledger.places.write(folder / name, side.ledger.rows(examples))
            side.numbers.write(folder / name, examples)
        if len(examples) and (name == "eval" or key == "eval_path"):
            names = short_names([located.request for located in side.sources])
            write_sets(folder / name, names, np.searchsorted(side.ends, examples, side="right"))

    trained_hashes = train.hashes[np.unique(order)]
    repeated = selection.duplicates(trained_hashes)
    same, same_prompt = selection.overlap(trained_hashes, train.hashes[held] if held.any() else held_out.hashes)
    tokenizer = tokeniser.tokenizer if has_tokenizer(tokenizer_home(config.model, model_folder)) else None
    if tokenizer is not None:
        if tokenizer.chat_template or train.tally.shapes.keys() - {RAW_TEXT, READY_TOKENS, TEXT_PAIRS, TOKEN_PAIRS}:
            tokenizer.chat_template = stable_template(tokenizer, data.template_args)
        tokenizer.save_pretrained(folder / "tokenizer")
    tokens = TokenData.open(folder)
    fingerprints = [store.fingerprint() for store in (tokens.train, tokens.eval) if store is not None]
    eos = [] if tokenizer is None or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    shown, verdicts = range(min(PREVIEWED, len(tokens.train))), train.numbers.column(IS_GOOD)
    return Summary(
        examples=len(tokens.train),
        sequences=len(tokens.train.sequence_ends),
        tokens=len(tokens.train.tokens),
        label_tokens=sum(int((block != NO_LABEL).sum()) for block in _blocks(folder / "train" / "labels.bin")),
        dropped=train.tally.dropped_as_too_long + train.tally.skipped,
        too_long=train.tally.too_long,
        truncated=train.tally.too_long - train.tally.dropped_as_too_long,
        longest=train.tally.longest,
        duplicates=repeated,
        eval_examples=len(tokens.eval or ()),
        eval_dropped=held_out.tally.dropped_as_too_long + held_out.tally.skipped + held_too_long,
        eval_overlap=same,
        shapes=train.tally.shapes,
        sources=[(located.request.source.path, len(part)) for located, part in zip(train.sources, mixed, strict=True)],
        fingerprint=hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16],
        end_token_ids=list(dict.fromkeys([*sorted(train.tally.end_ids), *eos, *tokeniser.end_ids])),
        special_tokens=_special_tokens(folder / "train" / "tokens.bin", tokenizer),
        warnings=warnings + selection.describe_repeats(repeated, same, same_prompt),
        preview=[preview(tokens.train[index], tokenizer) for index in shown],
        captions=[captions(tokens.train.numbers(index)) for index in shown],
        good_examples=int(verdicts[order].sum()) if len(verdicts) else None,
        train_fingerprint=fingerprints[0],
        eval_rows=evaluated.ledger.digest(eval_order) if len(eval_order) else None,
    )


def _tokenise(key: str, sources: list[Located], data: Data, tokeniser: Tokeniser, folder: Path) -> _Split:
    side = _Split(key, [located for located in sources if located.request.key == key])
    if side.sources:
        write_store(folder, _examples(side, data, tokeniser))
    return side


def _tokenise_for_holding_out(sources: list[Located], data: Data, tokeniser: Tokeniser, folder: Path) -> _Split:
    """Whole rows are held out where there are enough of them. A book, or one of a few texts, gives its tail."""
    tokeniser.tail_from = _BOOK
    side = _tokenise("path", sources, data, tokeniser, folder)
    rows = len(np.unique(side.ledger.column("key")))
    if RAW_TEXT in side.tally.shapes and (side.ledger.column("part") == WHOLE).all() and rows * data.eval_fraction < 1:
        tokeniser.tail_from = _PAGE if rows > 1 else 0
        side = _tokenise("path", sources, data, tokeniser, folder)
    tokeniser.tail_from = math.inf
    return side


def _doubts(sides: list[_Split], data: Data) -> list[str]:
    """What could make the labels other than the user meant."""
    found = [side.tally.marks.problem(data.columns.label) for side in sides]
    if any(side.tally.shapes for side in sides):
        found.insert(0, unused_setting(data, {each for side in sides for each in side.tally.used}))
    return list(filter(None, found))


def _held_out_rows(train: _Split, data: Data) -> tuple[NDArray[np.bool_], int]:
    """Whether each example is held out, and how many more would be but are too long."""
    rows, examples = selection.hold_out_rows(train.ledger, data.eval_fraction), train.ledger.column("examples")
    held = np.repeat(rows, examples)
    if held.all() or not held.any():
        side = "leaves for training" if held.any() else "holds out"
        fix = (
            f"data.max_length={train.tally.longest} keeps them" if train.tally.dropped_as_too_long else "Add more data"
        )
        raise UserError(f"Every row that data.eval_fraction {side} is dropped. {fix}.")
    return held, int((examples[rows] == 0).sum())


def _examples(side: _Split, data: Data, tokeniser: Tokeniser) -> Iterator[Example]:
    total = sum(file.stat().st_size for located in side.sources for file in located.files)
    done, notes = 0, side.tally.notes

    def rows(located: Located) -> Iterator[Row]:
        nonlocal done
        for file in located.files:
            size, row = file.stat().st_size, None
            for row in located.rows(file, data.columns, notes):
                yield Row(row.where, row.fields, row.size, done + row.progress * size)
            if row is None:
                notes.add(f"{file} holds no rows.")
            done += size

    with _Progress(total) as progress:
        for located in side.sources:
            for chunk in tokeniser.chunks(rows(located)):
                side.tally.merge(chunk.tally)
                side.hash_bytes += chunk.hashes
                for where, entry in chunk.entries:
                    side.ledger.add(where, entry)
                for numbers in chunk.numbers:
                    side.numbers.add(numbers)
                progress.reach(chunk.progress, side.tally.kept)
                yield from chunk.examples()
            side.ends.append(side.tally.kept)
            side.tally.marks.end_source()


def _judge(side: _Split, data: Data, longest: int) -> list[str]:
    """Stops where too much would be lost; otherwise says what was."""
    tally, kind = side.tally, "training" if side.key == "path" else "evaluation"
    total = tally.kept + tally.dropped_as_too_long + tally.skipped
    found = (
        f"{tally.too_long:,} of {counted(total, f'{kind} example')} {'is' if tally.too_long == 1 else 'are'} longer "
        f"than data.max_length={data.max_length} (first: {tally.first_too_long})."
    )
    keep = f"data.max_length={longest} keeps them all"
    if tally.too_many_turns:
        keep = (
            f"data.max_length cannot keep a row past this chat template's limit of {MAX_SEQUENCES} replies, so split it"
        )
    if tally.too_long and (data.overflow == "error" or not tally.kept):
        emptied = " Cut to that length, none has a label left." if data.overflow == "truncate" else ""
        raise UserError(f"{found}{emptied} {keep}.")
    if data.overflow is None and tally.dropped_as_too_long > _MOST_DROPPED * total:
        raise UserError(f"{found} {keep}; data.overflow=drop or data.overflow=truncate goes on without.")
    if not tally.kept:
        named = ", ".join(str(located.request) for located in side.sources)
        raise UserError(" ".join([f"{named} has nothing to train on.", *tally.notes.sentences()]))
    if not tally.too_long:
        return []
    if data.overflow == "truncate":
        return [
            f"{found} Truncated: {tally.too_long - tally.dropped_as_too_long:,}; "
            f"dropped with no label left: {tally.dropped_as_too_long:,}. {keep}."
        ]
    return [f"{found} They are dropped; {keep}."]


def _keep(folder: Path, order: NDArray[np.int64]) -> None:
    if not np.array_equal(order, np.arange(len(TokenStore(folder)))):
        everything = folder.rename(folder.with_name("everything"))
        _copy(everything, order, folder)
        shutil.rmtree(everything)


def _copy(source: Path, order: NDArray[np.int64], target: Path) -> None:
    def examples() -> Iterator[Example]:
        for part in np.array_split(order, len(order) // 10_000 + 1):
            store = TokenStore(source)  # mapped anew, so that the pages read so far leave this process's memory
            yield from (store[index] for index in part.tolist())

    write_store(target, examples())


def _blocks(path: Path) -> Iterator[NDArray[np.int32]]:
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            yield np.frombuffer(block, np.int32)


def _special_tokens(path: Path, tokenizer: Any) -> dict[int, str]:
    if tokenizer is None:
        return {}
    used = {int(token) for block in _blocks(path) for token in np.flatnonzero(np.bincount(block))}
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if index in used}


class _Progress(tqdm):
    """A bar on a terminal, and a line now and then in a log."""

    monitor_interval = 0  # no thread, since the process forks

    def __init__(self, total_bytes: int) -> None:
        layout = "Tokenising {percentage:3.0f}% |{bar}| {desc}, {remaining} left"
        super().__init__(total=max(1, total_bytes), bar_format=layout, disable=None, leave=False, delay=1)
        self._total_bytes, self._last_line = max(1, total_bytes), time.monotonic()

    def reach(self, done_bytes: float, examples: int) -> None:
        if sys.stderr.isatty():
            self.set_description_str(f"{examples:,} examples", refresh=False)
            self.update(done_bytes - self.n)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info(f"Tokenising: {done_bytes / self._total_bytes:.0%}, {examples:,} examples")
