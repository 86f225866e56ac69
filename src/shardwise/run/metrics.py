"""`metrics.jsonl`: a line a step, and a line an evaluation. A number that is not finite is null.

The file grows without limit, so only `read_metrics` ever holds all of it.
"""

import json
import math
import os
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from shardwise.files import drafted

Line = dict[str, Any]

_BLOCK_BYTES = 64 * 1024
_RECENT_LINES = 200
_MOST_SECONDS = 1e13  # a timedelta holds little more
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # older runs hold a bare NaN or Infinity


def read_metrics(path: Path, recent: bool = False, only: bytes = b"") -> list[Line]:
    """`recent` reads just the last 200 lines; `only`, just those with a word."""
    return last_lines(path, _RECENT_LINES, only) if recent else list(stream_metrics(path, only))


def stream_metrics(path: Path, only: bytes = b"") -> Iterator[Line]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from parse_lines(text for text in file if only in text)


def last_lines(path: Path, count: int, only: bytes = b"") -> list[Line]:
    return list(islice(parse_lines(_backwards(path, only)), count))[::-1]


def last_steps(path: Path, count: int = _RECENT_LINES) -> list[Line]:
    """Of those that were not skipped."""
    return last_lines(path, count, b'"loss"')


def last_evaluation(path: Path) -> Line | None:
    return next(iter(last_lines(path, 1, b'"eval_loss"')), None)


def read_evaluations(path: Path) -> list[Line]:
    return read_metrics(path, only=b'"eval_loss"')


def parse_lines(texts: Iterable[bytes]) -> Iterator[Line]:
    """Leaves out a torn line."""
    for text in texts:
        try:
            line = _DECODER.decode(text.decode())
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            yield line


def _backwards(path: Path, only: bytes) -> Iterator[bytes]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        end, torn = file.seek(0, os.SEEK_END), b""
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            block = file.read(end - start) + torn[:_BLOCK_BYTES]  # what is longer is no line of ours
            torn, _, whole = block.partition(b"\n") if start else (b"", b"", block)
            if only in whole:
                yield from (text for text in reversed(whole.split(b"\n")) if only in text)
            end = start


def step_lines(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if "loss" in line]


def seconds_left(steps: Sequence[Line], total_steps: int) -> float | None:
    if not (seconds := [line["seconds"] for line in steps[-50:] if line.get("seconds") is not None]):
        return None
    return min(statistics.median(seconds) * (total_steps - steps[-1]["step"]), _MOST_SECONDS)


def rewind_metrics(path: Path, step: int) -> None:
    """Forgets the steps after a checkpoint, which will be done again. Without one the settings may have changed."""
    _rewrite(path, (line for line in stream_metrics(path) if step and line["step"] <= step))


def add_scores(path: Path, by_step: Mapping[int, Line]) -> None:
    """To the lines of those steps' evaluations."""
    lines = stream_metrics(path)
    _rewrite(path, (line | by_step.get(line["step"], {}) if "eval_loss" in line else line for line in lines))


def _rewrite(path: Path, lines: Iterable[Line]) -> None:
    with drafted(path) as draft, draft.open("w") as file:
        file.writelines(map(_as_text, lines))


def append_metrics(path: Path, line: Line) -> None:
    with path.open("a") as file:
        file.write(_as_text(line))


def sync_metrics(path: Path) -> None:
    """A checkpoint must not reach the disk before the lines of its steps."""
    with path.open("a") as file:
        os.fsync(file.fileno())


def _as_text(line: Line) -> str:
    unwritable = [key for key, value in line.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps(line | dict.fromkeys(unwritable)) + "\n"
