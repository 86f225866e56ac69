"""What is known about prepared data without opening its tokens or its tokenizer."""

from itertools import groupby
from typing import Any

from pydantic import BaseModel

from shardwise.data.store import IS_GOOD, IS_PAIR, NO_LABEL, WEIGHT, Example, TokenSequence


class Span(BaseModel):
    text: str
    trained: bool


class Summary(BaseModel):
    """Counts are of the training data, after mixing, unless their name says otherwise."""

    examples: int
    sequences: int
    tokens: int
    label_tokens: int
    dropped: int
    too_long: int
    truncated: int
    longest: int  # before any was dropped or cut
    duplicates: int
    eval_examples: int
    eval_dropped: int
    eval_overlap: int
    shapes: dict[str, int]
    sources: list[tuple[str, int]]  # each with its examples in an epoch
    fingerprint: str
    end_token_ids: list[int]
    special_tokens: dict[int, str]  # those that the training data holds
    warnings: list[str]
    preview: list[list[list[Span]]]  # examples, their sequences, their spans
    # None in a folder that was written before these were recorded.
    train_fingerprint: str | None = None
    eval_rows: str | None = None  # equal where evaluation losses are over the same rows; None without any
    captions: list[list[str]] = []  # of the previewed examples' sequences, where the row says what they are
    good_examples: int | None = None  # where each is good or bad


def preview(example: Example, tokenizer: Any) -> list[list[Span]]:
    return [_spans(sequence, tokenizer) for sequence in example]


def captions(numbers: dict[str, float]) -> list[str]:
    verdict = [] if IS_GOOD not in numbers else ["good" if numbers[IS_GOOD] else "bad"]
    sides = ["chosen", "rejected"] if IS_PAIR in numbers else verdict
    if WEIGHT in numbers:
        return [f"{side}, weight {numbers[WEIGHT]:g}".lstrip(", ") for side in sides or [""]]
    return sides


def _spans(sequence: TokenSequence, tokenizer: Any) -> list[Span]:
    tokens, spans, end, shown = sequence.tokens.tolist(), [], 0, 0
    for trained, run in groupby((sequence.labels != NO_LABEL).tolist()):
        start, end = end, end + len(list(run))
        if tokenizer is None:
            text = " ".join(map(str, tokens[start:end]))
            spans.append(
                Span(text=text if trained else " " * (start > 0) + text + " " * (end < len(tokens)), trained=trained)
            )
            continue
        # A span decoded alone could lose its leading space, or begin inside a character.
        text = tokenizer.decode(tokens[:end], skip_special_tokens=False, clean_up_tokenization_spaces=False)
        text = text if end == len(tokens) else text.rstrip("\ufffd")
        spans.append(Span(text=text[shown:], trained=trained))
        shown = len(text)
    return spans
