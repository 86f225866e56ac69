"""A file's bytes become text, however it was compressed and encoded."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import IO, NamedTuple

from charset_normalizer import from_bytes
from xopen import xopen

from shardwise.data.rows import ALWAYS_UNPACKED_BYTES, MAX_EXPANSION, Notes
from shardwise.errors import UserError

_BLOCK, _SAMPLE = 1 << 20, 4096
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
# Nearly any bytes pass for Windows-1252. These are UTF-8's letters, or more accents in a row than a Western word has.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|(?:[\xc2-\xdf][\x80-\xbf]){2}|[\xc0-\xff]{5}|[\x80-\xff]{8}"
)
_NAME_IT = "set data.encoding to its character set (cp1254 for Turkish, cp1251 for Russian, shift_jis, gb18030, ...)"


class TextFile(NamedTuple):
    """Every kind of line ending reads as a newline."""

    stream: IO[str]
    progress: Callable[[], float]


@contextmanager
def open_text(path: Path, given: str | None, notes: Notes) -> Iterator[TextFile]:
    encoding, size = _encoding(path, given, notes), max(1, path.stat().st_size)
    with _open(path) as (stream, stored):
        text = io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
        yield TextFile(text, lambda: stored.tell() / size)


def first_bytes(path: Path) -> bytes:
    return next(_blocks(path, _SAMPLE), b"")


def is_other_unicode(path: Path, given: str) -> bool:
    """Whether its bytes show that `given` is not meant for this file. Other text is not valid UTF-8 by chance."""
    start, is_wide = first_bytes(path), given.startswith(("utf-16", "utf-32"))
    if start.startswith(_UTF16_MARKS):
        return not is_wide
    if given.startswith("utf-8") or b"\0" in start or _first_invalid_line(path, "utf-8"):
        return False
    return is_wide or not all(block.isascii() for block in _blocks(path))


def _encoding(path: Path, given: str | None, notes: Notes) -> str:
    """One in which all of the file is valid. So damage is found before the first row is tokenised."""
    encoding = given if given and not is_other_unicode(path, given) else _unicode_form(path)
    if given and encoding != given:
        notes.add(f"{path} is {encoding}, and was read as that, not as the {given} of data.encoding.")
    if not (line := _first_invalid_line(path, encoding)):
        return encoding
    may_be_western = encoding == "utf-8" and not given and not _first_invalid_line(path, "cp1252")
    if may_be_western and not any(map(_NOT_WESTERN.search, _blocks(path))):
        notes.add(f"{path} is not UTF-8 and was read as Windows-1252. If letters look wrong, {_NAME_IT}.")
        return "cp1252"
    raise UserError(f"{path}, line {line}: not {encoding.upper()}. Save the file as UTF-8, or {_NAME_IT}.")


def _unicode_form(path: Path) -> str:
    start = first_bytes(path)
    if start.count(0) * 100 <= len(start) and not start.startswith(_UTF16_MARKS):
        return "utf-8"
    # The sample may end inside a character. The threshold would turn away text with many symbols.
    forms = [
        form for end in (_SAMPLE, _SAMPLE - 2) for form in from_bytes(start[:end], cp_isolation=_WIDE, threshold=inf)
    ]
    best = max(forms, key=lambda form: (form.bom, sum(map(str.isascii, str(form)))), default=None)
    if best is None or (not best.bom and "\0" in str(best)):
        raise UserError(f"{path} is not a text file. Save the data as JSONL, CSV or Parquet.")
    return codecs.lookup(best.encoding).name


def _first_invalid_line(path: Path, encoding: str) -> int | None:
    line = 1
    try:
        for text in codecs.iterdecode(_blocks(path), encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, "replace").count("\n")
    except UnicodeError:  # UTF-16 without its mark
        return line
    return None


def _blocks(path: Path, size: int = _BLOCK) -> Iterator[bytes]:
    with _open(path) as (stream, stored):
        while True:
            try:
                block = stream.read(size)
            except Exception as error:  # each codec has its own class
                raise UserError(f"{path} is damaged or cut short ({error}). Copy or compress it again.") from None
            if stream.tell() > max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * stored.tell()):
                raise UserError(
                    f"{path} unpacks to more than the limit of {MAX_EXPANSION} times its size. "
                    "If that is as it should be, unpack it first."
                )
            if not block:
                return
            yield block


@contextmanager
def _open(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The uncompressed bytes, and the file that they come from."""
    try:
        # Given a file without a name, xopen goes by its content: browsers unpack a download and leave its .gz.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as stored, xopen(stored, "rb", threads=0) as stream:
            yield stream, stored
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
