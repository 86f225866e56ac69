"""Files become a folder of prepared data: `train/`, `eval/`, `tokenizer/` and a summary."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.config.schema.data import Data
from shardwise.data import selection
from shardwise.data.cache import CacheEntry
from shardwise.data.counting import distinct, value_counts
from shardwise.data.formats.detect import RAW_TEXT, READY_TOKENS
from shardwise.data.formats.pairs import TEXT_PAIRS, TOKEN_PAIRS
from shardwise.data.join import Choice, Mask, Split, StoreWriter
from shardwise.data.labels import MAX_SEQUENCES
from shardwise.data.row_index import TAIL, WHOLE, rows_digest
from shardwise.data.rows import counted
from shardwise.data.shard_file import Shard
from shardwise.data.shards import BOOK, PAGE, Shards
from shardwise.data.sources.request import short_names
from shardwise.data.store import IS_GOOD, NO_LABEL, TokenStore, blocks, write_sets
from shardwise.data.summary import Summary, captions, preview
from shardwise.data.template import stable_template
from shardwise.data.unused import unused_setting
from shardwise.errors import UserError
from shardwise.stored.tokenizer import has_tokenizer, tokenizer_home

log = logging.getLogger(__name__)

PREVIEWED = 5
_MOST_DROPPED = 0.1
_ALL_ALIKE = "data.eval_fraction needs at least two different examples. Set data.eval_fraction=0."


def build(entry: CacheEntry, folder: Path) -> Summary:
    """A run of the first release cannot change its settings, so what would refuse a new one only warns.

    Held-out sources that come alone take the place of the training data.
    """
    data, shards = entry.config.data, Shards(entry)
    train, held_out = _splits(entry, shards, folder)
    splits = [split for split in (train, held_out) if split.sources]
    if (warnings := _doubts(splits, data)) and not entry.first_release:
        raise UserError(warnings[0])
    warnings += [note for split in splits for note in split.stats.notes.sentences() + split.stats.marks.notes()]
    if data.system and not any(("system", "") in split.stats.used for split in splits):
        warnings.append("data.system is for rows without a system prompt, and every conversation has its own.")
    longest = max(train.stats.longest, held_out.stats.longest)
    warnings += [warning for split in splits for warning in _judge(split, data, longest)]

    held: Choice = _none
    held_too_long = 0
    if data.eval_fraction:
        held, held_too_long = (_held_out_tokens if entry.first_release else _held_out_rows)(train, data, folder)
    eval_store, eval_rows, eval_hashes = None, None, [np.empty((0, 2), np.int64)]
    if data.eval_fraction or held_out.sources:
        split, choice = (train, held) if data.eval_fraction else (held_out, _all)
        eval_store, eval_rows = _write_held_out(split, choice, folder / "eval", entry)
        eval_hashes += [shard.hashes[choice(shard)] for shard in split.shards()]
    overlap = selection.Overlap(np.concatenate(eval_hashes))
    store, per_source, repeated, good = _write_training(train, lambda shard: ~held(shard), folder, overlap, entry)
    same, same_prompt = overlap.counts()

    has_one = has_tokenizer(tokenizer_home(entry.config.model, entry.model_folder))
    if (tokenizer := shards.tokeniser.tokenizer if has_one else None) is not None:
        if tokenizer.chat_template or train.stats.shapes.keys() - {RAW_TEXT, READY_TOKENS, TEXT_PAIRS, TOKEN_PAIRS}:
            tokenizer.chat_template = stable_template(tokenizer, data.template_args)
        _save(tokenizer, folder / "tokenizer")
    fingerprints = [each.fingerprint() for each in (store, eval_store) if each is not None]
    eos = [] if tokenizer is None or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    shown = range(min(PREVIEWED, len(store)))
    return Summary(
        examples=len(store),
        sequences=len(store.sequence_ends),
        tokens=len(store.tokens),
        label_tokens=sum(int((block != NO_LABEL).sum()) for block in blocks(store.folder / "labels.bin", np.int32)),
        dropped=train.stats.dropped_as_too_long + train.stats.skipped,
        too_long=train.stats.too_long,
        truncated=train.stats.too_long - train.stats.dropped_as_too_long,
        longest=train.stats.longest,
        duplicates=repeated,
        eval_examples=len(eval_store or ()),
        eval_dropped=held_out.stats.dropped_as_too_long + held_out.stats.skipped + held_too_long,
        eval_overlap=same,
        shapes=train.stats.shapes,
        sources=[(each.request.source.path, count) for each, count in zip(train.sources, per_source, strict=True)],
        fingerprint=hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16],
        end_token_ids=list(dict.fromkeys([*sorted(train.stats.end_ids), *eos, *shards.tokeniser.end_ids])),
        special_tokens=_special_tokens(store.folder / "tokens.bin", tokenizer),
        warnings=warnings + selection.describe_repeats(repeated, same, same_prompt),
        preview=[preview(store[index], tokenizer) for index in shown],
        captions=[captions(store.numbers(index)) for index in shown],
        good_examples=good if IS_GOOD in train.number_names else None,
        train_fingerprint=fingerprints[0],
        eval_rows=eval_rows,
    )


def _splits(entry: CacheEntry, shards: Shards, scratch: Path) -> tuple[Split, Split]:
    """Whole rows are held out where there are enough of them. A book, or one of a few texts, gives its tail."""
    key, fraction = entry.sources[0].request.key, entry.config.data.eval_fraction

    def splits(tail_from: float) -> tuple[Split, Split]:
        pieces = [shards.of(located, tail_from) for located in entry.sources]
        shards.make([piece for source in pieces for piece in source])
        scratch.mkdir(parents=True, exist_ok=True)  # only now, or after hours with no write it would look abandoned
        if (count := sum(map(len, pieces))) > len(pieces):
            log.info("Joining %d shards.", count)
        trained = sum(located.request.key == key for located in entry.sources)
        return Split(key, pieces[:trained]), Split("eval_path", pieces[trained:])

    train, held_out = splits(BOOK)
    if fraction and not entry.first_release and RAW_TEXT in train.stats.shapes and not _count_parts(train)[TAIL]:
        rows = distinct((shard.row_index.column("key") for shard in train.shards()), scratch)
        if rows * fraction < 1:
            return splits(PAGE if rows > 1 else 0)
    return train, held_out


def _count_parts(split: Split) -> list[int]:
    counts = (np.bincount(shard.row_index.column("part"), minlength=TAIL + 1) for shard in split.shards())
    return np.sum(list(counts), axis=0).tolist()


def _all(shard: Shard) -> Mask:
    return np.ones(len(shard.counts), bool)


def _none(shard: Shard) -> Mask:
    return np.zeros(len(shard.counts), bool)


def _write_held_out(split: Split, choice: Choice, folder: Path, entry: CacheEntry) -> tuple[TokenStore, str]:
    """With a digest of its rows. A share of the training data does not take the weights of its sources."""
    writer, shares = StoreWriter(folder, split), []
    for source, path, shard, chosen in split.taken(choice, weighted=split.key == "eval_path", tabled=entry.tabled):
        writer.add(source, path, shard, chosen)
        shares.append((path, shard.row_index.shares(chosen)))
    write_sets(folder, short_names([located.request for located in split.sources]), writer.per_source)
    return writer.finish(), rows_digest(shares)


def _write_training(
    split: Split, choice: Choice, folder: Path, overlap: selection.Overlap, entry: CacheEntry
) -> tuple[TokenStore, list[int], int, int]:
    """With its examples from each source, its duplicates and its good examples. A weight makes no duplicates."""
    writer, seen = StoreWriter(folder / "train", split), set()
    once = good = 0

    def hashes() -> Iterator[NDArray[np.int64]]:
        nonlocal once, good
        for source, path, shard, chosen in split.taken(choice, tabled=entry.tabled):
            writer.add(source, path, shard, chosen)
            good += int(np.nansum(shard.numbers.column(IS_GOOD)[chosen]))
            if path not in seen:
                seen.add(path)
                once += int(chosen.sum())
                overlap.add(shard.hashes[chosen])
                yield shard.hashes[chosen, 0]

    different = distinct(hashes(), folder)
    if split.key == "eval_path":
        write_sets(folder / "train", short_names([located.request for located in split.sources]), writer.per_source)
    return writer.finish(), writer.per_source, once - different, good


def _doubts(splits: list[Split], data: Data) -> list[str]:
    """What could make the labels other than the user meant."""
    found = [split.stats.marks.problem(data.columns.label) for split in splits]
    if any(split.stats.shapes for split in splits):
        found.insert(0, unused_setting(data, {each for split in splits for each in split.stats.used}))
    return list(filter(None, found))


def _held_out_tokens(train: Split, data: Data, scratch: Path) -> tuple[Choice, int]:
    """As the first release chose."""
    counts = value_counts((shard.hashes[:, 0] for shard in train.shards()), scratch)
    keys = selection.held_out_keys(counts, max(1, round(data.eval_fraction * train.stats.kept)))
    if not len(keys):
        raise UserError(_ALL_ALIKE)
    return lambda shard: selection.among(shard.hashes[:, 0], keys), 0


def _held_out_rows(train: Split, data: Data, scratch: Path) -> tuple[Choice, int]:
    """Which examples are held out, and how many more would be but are too long.

    Rows that are too long take part, so that the length, which depends on the tokenizer, moves no other row.
    """
    parts, keys = _count_parts(train), np.empty(0, np.int64)
    if (share := data.eval_fraction * parts[WHOLE]) >= 0.5 or not parts[TAIL]:
        whole = (shard.row_index.column("key")[shard.row_index.column("part") == WHOLE] for shard in train.shards())
        keys = selection.held_out_keys(value_counts(whole, scratch), max(1, round(share)))
    if not len(keys) and not parts[TAIL]:
        raise UserError(_ALL_ALIKE)

    def rows(shard: Shard) -> Mask:
        part = shard.row_index.column("part")
        return (part == TAIL) | ((part == WHOLE) & selection.among(shard.row_index.column("key"), keys))

    examples = np.concatenate([shard.row_index.column("examples")[rows(shard)] for shard in train.shards()])
    if examples.sum() in (0, train.stats.kept):
        effect = "leaves for training" if examples.any() else "holds out"
        fix = (
            f"data.max_length={train.stats.longest} keeps them" if train.stats.dropped_as_too_long else "Add more data"
        )
        raise UserError(f"Every row that data.eval_fraction {effect} is dropped. {fix}.")
    return lambda shard: np.repeat(rows(shard), shard.row_index.column("examples")), int((examples == 0).sum())


def _judge(split: Split, data: Data, longest: int) -> list[str]:
    """Stops where too much would be lost; otherwise says what was."""
    stats, kind = split.stats, "training" if split.key == "path" else "evaluation"
    total = stats.kept + stats.dropped_as_too_long + stats.skipped
    found = (
        f"{stats.too_long:,} of {counted(total, f'{kind} example')} {'is' if stats.too_long == 1 else 'are'} longer "
        f"than data.max_length={data.max_length} (first: {stats.first_too_long})."
    )
    keep = f"data.max_length={longest} keeps them all"
    if stats.too_many_turns:
        keep = (
            f"data.max_length cannot keep a row past this chat template's limit of {MAX_SEQUENCES} replies, so split it"
        )
    if stats.too_long and (data.overflow == "error" or not stats.kept):
        emptied = " Cut to that length, none has a label left." if data.overflow == "truncate" else ""
        raise UserError(f"{found}{emptied} {keep}.")
    if data.overflow is None and stats.dropped_as_too_long > _MOST_DROPPED * total:
        raise UserError(f"{found} {keep}; data.overflow=drop or data.overflow=truncate goes on without.")
    if not stats.kept:
        named = ", ".join(str(located.request) for located in split.sources)
        raise UserError(" ".join([f"{named} has nothing to train on.", *stats.notes.sentences()]))
    if not stats.too_long:
        return []
    if data.overflow == "truncate":
        return [
            f"{found} Truncated: {stats.too_long - stats.dropped_as_too_long:,}; "
            f"dropped with no label left: {stats.dropped_as_too_long:,}. {keep}."
        ]
    return [f"{found} They are dropped; {keep}."]


def _save(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # what fails in Rust has no class, and its number only in its text
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise


def _special_tokens(path: Path, tokenizer: Any) -> dict[int, str]:
    if tokenizer is None:
        return {}
    used = {int(token) for block in blocks(path, np.int32) for token in np.flatnonzero(np.bincount(block))}
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if index in used}
