"""CSV and TSV as spreadsheets save them: any usual separator, a title above the header, blank rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from shardwise.config.schema.data import Columns
from shardwise.data.formats.names import KNOWN_COLUMNS, chosen_names, normalise
from shardwise.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Notes, Row, excerpt
from shardwise.data.sources.text_files import TextFile
from shardwise.errors import UserError

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS, _SAMPLE_ROWS = 1 << 20, 50


def read_table(path: Path, file: TextFile, columns: Columns, notes: Notes) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    chosen = chosen_names(columns)
    numbered = bool(chosen) and all(name.isdigit() for name in chosen)
    sample = file.stream.read(_SAMPLE_CHARACTERS)
    separator, header_index = _layout(sample, KNOWN_COLUMNS | chosen, "\t" if ".tsv" in path.suffixes else ",")
    dialect = _dialect(path, file.stream, sample, separator, header_index)
    records = _records(path, file.stream, dialect)
    titles = [cells for _, cells in islice(records, header_index) if not cells[0].lower().startswith("sep=")]
    if titles:
        notes.add(f"{path}: {excerpt(' '.join(chain(*titles)).strip())}, above the table, was read as a title.")
    if (first := next(records, None)) is None:
        return
    header = first[1]
    if numbered and not chosen <= set(map(normalise, header)):
        if any(normalise(cell) in KNOWN_COLUMNS for cell in header):
            notes.add(f"{path}, line {first[0]} was read as a header, not as an example.")
        else:
            records = chain([first], records)
        names = [str(number) for number in range(1, len(header) + 1)]
    else:
        names = [cell.strip() or f"unnamed {number}" for number, cell in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f"{path}, line {first[0]}: two columns are named {excerpt(repeated[0])}. Rename one. "
            "If the file has no header, number the columns: data.columns.prompt=1 data.columns.response=2"
        )
    for line, cells in records:
        if cells == header and not numbered:
            continue  # files that were joined each bring their header
        if cells == ["```"] and sample.startswith("```"):
            continue  # a chat model puts its answer in a code fence
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells where the table has {len(names)} columns. "
                f"Put double quotes around text that holds {separator!r}."
            )
        if (size := sum(map(len, cells))) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {line}: {TOO_LARGE}")
        yield Row(f"{path}, line {line}", dict(zip(names, cells, strict=False)), size, file.progress())


def _layout(sample: str, known: frozenset[str], usual: str) -> tuple[str, int]:
    """The separator, and how many records lie above the header. Known column names decide, then even rows."""
    if declared := re.match(r'"?sep=(.)"?\n', sample, re.IGNORECASE):
        separators = declared[1]
    else:
        separators = usual + _SEPARATORS.replace(usual, "")
    scores = {}
    for separator in separators:
        records = _sample_records(sample, separator)
        filled = [sum(bool(cell.strip()) for cell in cells) for cells in records]
        widths = Counter(len(cells) for cells in records if len(cells) > 1)
        width, even = widths.most_common(1)[0] if widths else (1, 0)
        for index, cells in enumerate(records):
            is_table = len(cells) == width and filled[index] > 1 and even * 2 > len(records) - index
            names = sum(normalise(cell) in known for cell in cells)
            scores[separator, index] = (names, is_table, even * is_table)
            following = records[index + 1] if index + 1 < len(records) else []
            header_follows = sum(normalise(cell) in known for cell in following) > max(1, names)
            if is_table and (names or filled[index] == width) and not header_follows:
                break  # what comes after a full row is data
    return max(scores, key=lambda layout: scores[layout], default=(usual, 0))


def _sample_records(sample: str, separator: str) -> list[list[str]]:
    records = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
    return list(islice(filter(_holds_text, records), _SAMPLE_ROWS))


def _dialect(path: Path, stream: IO[str], sample: str, separator: str, header_index: int) -> dict[str, Any]:
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True}
    records = filter(_holds_text, csv.reader(io.StringIO(sample), delimiter=separator))
    header = next(islice(records, header_index, None), [])
    # `a, b` in the header means that the rows have that space too.
    dialect["skipinitialspace"] = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    stream.seek(0)
    try:
        _check_quotes(path, stream, dialect, len(header))
    except csv.Error:
        if separator == "\t":  # spreadsheets quote the cells of a TSV; scripts do not, and then a quote is only text
            dialect["quoting"] = csv.QUOTE_NONE
    stream.seek(0)
    return dialect


def _check_quotes(path: Path, stream: IO[str], dialect: dict[str, Any], width: int) -> None:
    """A quote that starts a cell, and an inch mark some rows below, would join all the rows between them."""
    separator, lines = dialect["delimiter"], []
    doubt, is_quoted, line = None, False, 1

    def remembered() -> Iterator[str]:
        for text in _lines(stream):
            lines.append(text)
            yield text

    for cells in csv.reader(remembered(), **dialect):
        if len(lines) > 1 and _look_like_rows(lines, separator, width):
            doubt = doubt or (line, lines[0].strip(), line + len(lines) - 1)
        elif len(lines) > 1 or (
            '"' in lines[0] and any(_is_escaped(cell, lines[0], separator) for cell in cells[:100])
        ):
            is_quoted = True  # what wrote this record quotes every cell that needs it
            if separator != "\t":
                return
        line += len(lines)
        lines.clear()
    if doubt and not is_quoted:
        raise UserError(
            f'{path}, line {doubt[0]}: the quote (") in {excerpt(doubt[1])} is closed on line {doubt[2]}, so these '
            "lines could be one row or several. If the quote is text, put that cell in double quotes and write "
            'the quote as "". Or save the data as JSONL.'
        )


def _look_like_rows(lines: list[str], separator: str, width: int) -> bool:
    if separator == "\t":
        rows = [lines[0].split("\t"), lines[-1].split("\t")]
    else:  # other separators are common in text, so it takes more
        rows = [re.split(f"{re.escape(separator)}(?! )", line) for line in lines if len(lines) > 2]
    # A line of code may start with a tab.
    return width > 1 and bool(rows) and all(len(cells) == width and _holds_text(cells[:-1]) for cells in rows)


def _is_escaped(cell: str, line: str, separator: str) -> bool:
    return separator in cell or ('"' in cell and '"{}"'.format(cell.replace('"', '""')) in line)


def _records(path: Path, stream: IO[str], dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line on which it starts."""
    reader, line = csv.reader(_lines(stream), **dialect), 1
    try:
        for cells in reader:
            if _holds_text(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = f'a quote is not closed ({error}). Inside a quoted cell, write " as "".'
        raise UserError(f"{path}, line {line}: {TOO_LARGE if 'limit' in str(error) else problem}") from None


def _lines(stream: IO[str]) -> Iterator[str]:
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise csv.Error("over the limit")
        yield line.lstrip("\ufeff\x1a")


def _holds_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
