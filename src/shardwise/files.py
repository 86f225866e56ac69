"""Paths as people write them, and files that a reader never sees half written."""

import csv
import glob
import hashlib
import io
import itertools
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwise.errors import UserError

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"-?\d+(\.\d*)?(e[-+]?\d+)?", re.ASCII)


def typed_path(path: str | Path) -> Path:
    """Absolute, with links kept. `~name` stays as it is when there is no such user; pathlib would raise."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 (never raises)


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A hidden name to write a file or a folder under. It becomes `target` only if the block ends without an error."""
    draft = target.with_name(f"{_draft_prefix(target)}{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        publish(draft, target)
    finally:
        _remove(draft)


def publish(draft: Path, target: Path, synced: Collection[str] = ()) -> None:
    """Syncs and renames, so that even after a power cut `target` is whole or absent. A folder with files stays.

    `synced` names the files that their writers have synced already.
    """
    for path in (*(path for path in draft.rglob("*") if path.name not in synced), draft):
        _sync(path)
    draft.replace(target)
    _sync(target.parent)


def drafts_of(target: Path) -> list[Path]:
    """Those that are being written, or that a killed process left. A draft may have drafts of its own."""
    prefix = glob.escape(_draft_prefix(target))
    return [*target.parent.glob(f"{prefix}*"), *target.parent.glob(f".{prefix}*")]


def remove_drafts(target: Path) -> None:
    """Only for whoever holds the lock on `target`."""
    for draft in drafts_of(target):
        _remove(draft)


def write_atomically(path: Path, text: str) -> None:
    with drafted(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_csv(path: Path, rows: Iterable[Iterable[object]], *, bom: bool = False) -> None:
    """Excel reads UTF-8 only after a byte order mark."""
    text = io.StringIO()
    text.write("\ufeff" if bom else "")
    csv.writer(text).writerows(map(spreadsheet_cell, row) for row in rows)
    write_atomically(path, text.getvalue())


def spreadsheet_cell(value: object) -> str:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text


def new_lines(path: Path, position: int) -> Iterator[bytes]:
    """The whole lines after `position`, of a file that another process is appending to."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(position)
        yield from itertools.takewhile(lambda line: line.endswith(b"\n"), file)


def read_versioned(path: Path, newest: int, what: str = "format") -> dict[str, Any]:
    """A JSON object with a `format`. One that is damaged raises ValueError."""
    try:
        fields = json.loads(path.read_bytes())
        is_newer = fields["format"] > newest
    except (KeyError, TypeError) as error:
        raise ValueError(error) from None
    if is_newer:
        raise UserError(
            f"{path} has {what} {fields['format']}, from a newer Shardwise; this one reads up to {newest}. "
            "Upgrade Shardwise."
        )
    return fields


def unused_name(path: Path) -> Path:
    """`path`, or if that is taken `path-1`, `path-2`, ..."""
    names = (path.with_name(f"{path.name}-{number}") if number else path for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


def rescue(folder: Path, own: Collection[str], refuge: Path) -> None:
    """Before a folder is deleted: moves out whatever somebody else has put there."""
    if others := [path for path in folder.iterdir() if path.name not in own]:
        refuge = unused_name(refuge)
        refuge.mkdir(parents=True)
        for path in others:
            path.rename(refuge / path.name)
        log.warning("%s is being removed, so %s has moved to %s.", folder, ", ".join(p.name for p in others), refuge)


def is_elsewhere(recorded: str | Path | None, folder: Path) -> bool:
    """Whether `recorded` is another folder that still exists, of which `folder` is then a copy."""
    try:
        return bool(recorded) and not folder.samefile(str(recorded))
    except OSError:
        return False


def _draft_prefix(target: Path) -> str:
    return f".{target.name[:50]}.partial"  # shortened, since a name has at most 255 bytes


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def digest(paths: Iterable[Path], heading: str = "") -> str:
    """Of the files' contents, after a heading."""
    whole = hashlib.sha256(heading.encode())
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]
