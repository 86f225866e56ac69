"""One file becomes rows. Its content decides the reader where its name could mislead."""

import re
from collections.abc import Iterator
from pathlib import Path

from shardwise.config.schema.data import Columns
from shardwise.data.formats.names import KNOWN_COLUMNS, normalise
from shardwise.data.rows import Notes, Row, TextBlock
from shardwise.data.sources.cells import CellReader
from shardwise.data.sources.delimited import read_table
from shardwise.data.sources.json_rows import read_json
from shardwise.data.sources.text_files import TextFile, first_bytes, open_text
from shardwise.errors import UserError

_FORMATS = {
    "json": (".json", ".jsonl", ".ndjson", ".jsonlines"),
    "table": (".csv", ".tsv", ".tab"),
    "arrow": (".parquet", ".pq", ".arrow", ".feather"),
    "text": (".txt", ".text", ".md"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_NOT_READ = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV",
    b"\x04\x22\x4d\x18": "is compressed with LZ4. Unpack it with `lz4 -d`",
    b"%PDF": "is a PDF. Extract its text into a .txt file",
    b"version https://git-lfs": "is only a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')
_TEXT_BLOCK = 1 << 19


def format_by_name(path: Path) -> str | None:
    suffix = Path(path.stem).suffix if path.suffix.lower() in _COMPRESSED else path.suffix
    return next((name for name, suffixes in _FORMATS.items() if suffix.lower() in suffixes), None)


def is_arrow(path: Path) -> bool:
    return format_by_name(path) == "arrow" or first_bytes(path).startswith((b"PAR1\x15", b"ARROW1\0"))


def read_rows(path: Path, columns: Columns, notes: Notes, encoding: str | None = None) -> Iterator[Row]:
    named, start, cells = format_by_name(path), first_bytes(path), CellReader(columns, notes)
    if problem := next((problem for magic, problem in _NOT_READ.items() if start.startswith(magic)), None):
        raise UserError(f"{path} {problem}.")
    if start[257:262] == b"ustar" and b"\0" in start[:257]:
        raise UserError(f"{path} is a tar archive. Unpack it with `tar xf`.")
    if is_arrow(path):
        from shardwise.data.sources.arrow import read_arrow  # pyarrow is slow to import

        yield from map(cells.of_record, read_arrow(path))
        return
    with open_text(path, encoding, notes) as file:
        beginning = file.stream.read(4096)
        file.stream.seek(0)
        if named == "json" or _JSON_START.match(beginning):
            yield from map(cells.of_record, read_json(path, file))
        elif named == "table" or columns.response or columns.chosen or (named == "text" and _has_tab_header(beginning)):
            yield from map(cells.of_table, read_table(path, file, columns, notes))
        elif named == "text":
            yield from _read_text(path, file)
        else:
            raise UserError(f"{path}: cannot tell its format. End its name in .jsonl, .csv, .tsv, .parquet or .txt.")


def _has_tab_header(beginning: str) -> bool:
    """Excel's "Unicode Text" is a TSV named .txt."""
    names = beginning.partition("\n")[0].split("\t")
    return len(names) > 1 and sum(normalise(name) in KNOWN_COLUMNS for name in names) > 0 and max(map(len, names)) < 40


def _read_text(path: Path, file: TextFile) -> Iterator[Row]:
    """The file is one document. Blocks end at a line's end where there is one."""

    def read_block() -> str:
        return file.stream.read(_TEXT_BLOCK) + file.stream.readline(_TEXT_BLOCK)

    line, block = 1, read_block()
    while block:
        following = read_block()
        yield Row(f"{path}, line {line}", {"text": TextBlock(block, ends=not following)}, len(block), file.progress())
        line, block = line + block.count("\n"), following
