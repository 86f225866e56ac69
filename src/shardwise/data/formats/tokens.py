"""Rows that are tokenised already."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.data.formats.names import EXAMPLE_NUMBERS, LABEL_MASKS, LENGTHS, OFFSETS
from shardwise.data.formats.values import as_structure, opened, plain
from shardwise.data.rows import RowError, excerpt
from shardwise.data.store import NO_LABEL, TokenSequence

Integers = NDArray[np.int64]

_PER_TOKEN = ("input_ids", "labels", "attention_mask", "position_ids", *LABEL_MASKS, *EXAMPLE_NUMBERS)
TOKEN_COLUMNS = (*_PER_TOKEN, *LENGTHS, *OFFSETS)
_HARMLESS = ("special_tokens_mask", "word_ids")


def read_tokens(fields: dict[str, Any], vocabulary: int) -> list[TokenSequence]:
    """The row's examples: several if it is packed. Labels line up with the ids, as in transformers."""
    lists = {name: integers(fields[name], name) for name in TOKEN_COLUMNS if name in fields}
    tokens = lists["input_ids"]
    for name, values in lists.items():
        if name in _PER_TOKEN and len(values) != len(tokens):
            raise RowError(f"{name} has {len(values)} values and input_ids has {len(tokens)}. They must line up.")
    _check_other_columns(fields, len(tokens))
    labels = _labels(lists, vocabulary)
    real = lists["attention_mask"] != 0 if "attention_mask" in lists else np.ones(len(tokens), bool)
    tokens, labels = tokens[real].astype(np.int32), labels[real].astype(np.int32)
    edges = [0, *_boundaries(lists, real), len(tokens)]
    examples = [TokenSequence(tokens[start:end], labels[start:end]) for start, end in pairwise(edges)]
    for example in examples:
        example.labels[:1] = NO_LABEL  # nothing comes before it to predict it from
    # Padding that no attention mask shows is no example.
    return [example for example in examples if (example.labels != NO_LABEL).any()] or examples[:1]


def _labels(lists: dict[str, Integers], vocabulary: int) -> Integers:
    """Without labels or a mask every token is trained."""
    tokens = lists["input_ids"]
    labels = lists.get("labels", tokens).copy()
    for name, ids in (("input_ids", tokens), ("labels", labels[labels != NO_LABEL])):
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            raise RowError(
                f"{name} holds {outside[0]}, outside the model's vocabulary of {vocabulary:,} tokens. "
                f"Tokenise with this model's tokenizer, and mark labels that are not trained with {NO_LABEL}."
            )
    trained = np.flatnonzero(labels[:-1] != NO_LABEL)
    if len(trained) > 3 and (labels[trained] == tokens[trained + 1]).all() and (labels != tokens)[trained].any():
        raise RowError("labels are already shifted by one token. Give labels[i] = input_ids[i]; training shifts them.")
    for name in lists.keys() & LABEL_MASKS:
        if not np.isin(lists[name], (0, 1)).all():
            raise RowError(f"{name} must hold only 0 and 1, as a token is either trained or not. Mend the column.")
        labels[lists[name] == 0] = NO_LABEL
    return labels


def _boundaries(lists: dict[str, Integers], real: NDArray[np.bool_]) -> list[int]:
    """Where each example but the first begins, counting only the tokens that are no padding."""
    found: dict[str, Integers] = {}
    for name, values in lists.items():
        if name in (*EXAMPLE_NUMBERS, "attention_mask"):
            found[name] = np.flatnonzero(np.diff(values[real])) + 1
        elif name == "position_ids":
            steps = np.diff(values[real])
            restarts = values[real][1:][steps < 1]
            if (steps > 1).any() or ((restarts > 1) & (restarts != values[real][:1])).any():
                raise RowError("position_ids skips positions, but an example's are always 0, 1, 2... Mend the column.")
            found[name] = np.flatnonzero(steps < 1) + 1
        elif name in (*LENGTHS, *OFFSETS):
            found[name] = _inner_ends(np.cumsum(values) if name in LENGTHS else values, name, real)
    # A column that shows no boundary, such as a plain attention mask, contradicts none.
    stated = [(name, starts.tolist()) for name, starts in found.items() if len(starts)]
    for (name, starts), (other, others) in pairwise(stated):
        if starts != others:
            raise RowError(f"{name} and {other} disagree on where the row's examples begin. Remove the wrong one.")
    return stated[0][1] if stated else []


def _inner_ends(ends: Integers, name: str, real: NDArray[np.bool_]) -> Integers:
    count = int(real.sum())
    if not len(ends) or (np.diff(ends, prepend=0) < 0).any() or ends[-1] not in (count, len(real)):
        raise RowError(
            f"{name} does not divide the row's {count} tokens into examples. "
            "Mend it, and show any padding with an attention_mask."
        )
    if ends[-1] != count:  # the padding is counted too
        ends = np.concatenate([[0], np.cumsum(real)])[ends]
    return np.unique(ends[(ends > 0) & (ends < count)])


def _check_other_columns(fields: dict[str, Any], length: int) -> None:
    """A number for each token, or numbers that divide the row, could be labels or boundaries."""
    for name in sorted(fields.keys() - {*TOKEN_COLUMNS, *_HARMLESS}):
        if not isinstance(values := opened(fields[name]), list) or values in ([], [length]):
            continue
        if all(isinstance(value, list) and len(value) == 2 for value in values) and len(values) < length:
            values = [value for span in values for value in span]
        if not all(isinstance(value, int | float) for value in values):
            continue
        per_token = len(values) == length and len(set(values)) > 1 and values != fields["input_ids"]
        divides = sum(values) == length or (values == sorted(values) and 0 < values[-1] <= length)
        if per_token or (divides and len(values) < length):
            raise RowError(
                f"the column {name!r} could say which tokens are trained, or where examples begin. If so, give that as "
                "labels, loss_mask, position_ids or seq_lengths. If not, list the column in data.columns.ignore."
            )


def integers(value: Any, name: str) -> Integers:
    values = as_structure(value, name)
    if isinstance(values, list) and {*map(type, values)} <= {int, bool}:
        try:
            return np.array(values, np.int64)
        except OverflowError:
            pass
    raise RowError(f"{name} must be a list of whole numbers, not {excerpt(plain(values))}.")
