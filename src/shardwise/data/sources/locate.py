"""A request becomes files, and those become the rows of its split."""

import glob
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from shardwise.config.schema.data import Columns, Data
from shardwise.data.formats.media import MEDIA_FILE, ONLY_TEXT
from shardwise.data.rows import Notes, Row
from shardwise.data.sources import splits
from shardwise.data.sources.outputs import sort_out
from shardwise.data.sources.read import format_by_name, is_arrow, read_rows
from shardwise.data.sources.request import Request, requests
from shardwise.data.sources.text_files import is_other_unicode
from shardwise.errors import UserError, suggest

_NOT_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?|dataset_dict|state)(\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Located:
    request: Request
    files: list[Path]
    note: str | None = None  # what was passed over
    commit: str | None = None  # of a Hub data set
    split: str | None = None  # that the files as a whole belong to
    convert: Callable[[Path], AbstractContextManager[list[Path]]] | None = None  # one file to Arrow files

    def rows(self, file: Path, columns: Columns, notes: Notes) -> Iterator[Row]:
        request = self.request
        if request.source.encoding and not self._encoding_has_effect:
            raise request.without_effect("encoding", "is Unicode, Parquet or Arrow")
        rows = self._read(file, columns, notes)
        if request.key == "path" and not request.source.split:
            return self._all_for_training(rows, splits.never_splits(columns))
        if request.key == "path" and (
            self._is_named_split or (request.source.split, self.split) == (splits.TRAIN, None)
        ):
            return self._chosen_if_marked(rows, notes, splits.never_splits(columns))
        return self._chosen(rows, notes) if self._column_splits else rows

    def _read(self, file: Path, columns: Columns, notes: Notes) -> Iterator[Row]:
        if not self.convert:
            yield from read_rows(file, columns, notes, self.request.source.encoding)
            return
        with self.convert(file) as parts:
            rows = ((number, row) for number, part in enumerate(parts) for row in read_rows(part, columns, notes))
            for count, (number, row) in enumerate(rows, 1):
                yield Row(f"{file}, row {count}", row.fields, row.size, (number + row.progress) / len(parts))

    def _all_for_training(self, rows: Iterator[Row], content: frozenset[str]) -> Iterator[Row]:
        """The usual case, in which the files are read ahead only if a value looks like the name of a split."""
        for row in rows:
            if splits.may_be_held_out(row, content) and splits.is_held_out(split := self._marks.split_of(row)):
                names = ", ".join(".".join(column) for column in self._marks.columns)
                raise UserError(
                    f"{row.where}: the column {names} marks this row as held out ({split}). "
                    f"Say which rows to train on, such as {splits.offer(self.request, self._marks.splits)}"
                )
            yield row

    def _chosen_if_marked(self, rows: Iterator[Row], notes: Notes, content: frozenset[str]) -> Iterator[Row]:
        """Where unmarked rows are wanted, a job that makes a few shards need not read the whole corpus first."""
        for row in rows:
            yield from (
                self._chosen([row], notes) if splits.may_be_marked(row, content) and self._column_splits else [row]
            )

    def _chosen(self, rows: Iterable[Row], notes: Notes) -> Iterator[Row]:
        for row in rows:
            if splits.canonical(split := self._marks.split_of(row)) in self._column_splits:
                yield self._marks.without(row)
            else:
                notes.add(f"left out of data.{self.request.key}, as the split is {split}.", row.where)

    @cached_property
    def _marks(self) -> splits.SplitColumns:
        columns = self.request.data.columns
        rows = (row for file in self.files for row in self._read(file, columns, Notes()))
        return splits.SplitColumns(rows, splits.never_splits(columns))

    @cached_property
    def _column_splits(self) -> set[str]:
        """The values of the split column whose rows are read. Empty where every row is."""
        request, wanted = self.request, self.request.source.split
        if self._is_named_split and (request.key == "eval_path" or splits.is_held_out(wanted or "")):
            return set()
        marked = self._marks.splits
        trained = {splits.canonical(split) for split in marked if not splits.is_held_out(split)}
        if not wanted:  # held-out data, of which a part may be marked for training
            is_mixed = splits.TRAIN in trained and any(map(splits.is_held_out, marked))
            return {splits.canonical(splits.choose(request, marked))} if is_mixed else set()
        if self._is_named_split and (trained or not marked):
            return trained if any(map(splits.is_held_out, marked)) else set()
        if marked:
            return {splits.canonical(splits.choose(request, marked))}
        if self.split:
            splits.choose(request, [self.split])
        if request.key == "path" and wanted == splits.TRAIN:  # as in `datasets`, unmarked rows are the training split
            return set()
        if not any(other.on_hub or locate_on_disk(other)._has_split for other in request.sharing("split")):
            raise request.without_effect("split", "has no column or file name that says which split a row is in")
        return set()

    @property
    def _is_named_split(self) -> bool:
        wanted = self.request.source.split or self.split
        return self.split is not None and splits.canonical(self.split) == splits.canonical(wanted or "")

    @property
    def _has_split(self) -> bool:
        wanted = splits.canonical(self.request.source.split or "")
        says_so = all(
            set(splits.words(file.name)) == {wanted} or splits.canonical(file.parent.name) == wanted
            for file in self.files
        )
        return self._is_named_split or says_so or bool(self._marks.splits)

    @cached_property
    def _encoding_has_effect(self) -> bool:
        on_disk = [other for other in self.request.sharing("encoding") if not other.on_hub]
        files = (file for other in on_disk for file in locate_on_disk(other).files)
        return any(
            not is_arrow(file) and not is_other_unicode(file, self.request.source.encoding or "") for file in files
        )


def locate_on_disk(request: Request) -> Located:
    path = Path(request.source.path)
    try:
        if path.is_file():
            return Located(request, [path])
        if path.is_dir():
            return _folder(request, path)
        if path.exists():
            raise UserError(f"{request} is a pipe or a device. Save the data to a file first.")
        if glob.has_magic(str(path)):
            return _glob(request, path)
        nearest = suggest(path.name, [other.name for other in path.parent.glob("*")])
    except OSError as error:
        raise UserError(f"Cannot read {request}: {error.strerror}.") from None
    if "," in str(path):
        listed = json.dumps([part.strip() for part in str(path).split(",")], ensure_ascii=False)
        nearest = f" For several files write a list: {shlex.quote(f'data.{request.key}={listed}')}"
    raise UserError(f"{request}: no such file or folder.{nearest}")


def files_on_disk(data: Data) -> list[Path]:
    return [file for request in requests(data) if not request.on_hub for file in locate_on_disk(request).files]


def _glob(request: Request, pattern: Path) -> Located:
    root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
    files = [match for match in matches if match.is_file()]
    saved = [match for match in matches if not files and _is_saved(match)]
    if saved and len(saved) == len(matches):
        kept, split = splits.choose_files(request, _in_order(root, saved), str(pattern.relative_to(root)))
        parts = [_saved(request, root / name) for name in kept]
        note = _passed_over(request, set(_in_order(root, saved)) - set(kept))
        return Located(request, [file for part in parts for file in part.files], note, split=parts[0].split or split)
    names = _in_order(root, files or [path for match in matches for path in match.rglob("*") if path.is_file()])
    if not names:
        raise UserError(f"{request} matches no file.")
    return _select(request, root, names, str(pattern.relative_to(root)), by_format=not files)


def _folder(request: Request, folder: Path) -> Located:
    if _is_saved(folder):
        return _saved(request, folder)
    return _select(request, folder, _in_order(folder, [path for path in folder.rglob("*") if path.is_file()]))


def _select(
    request: Request, root: Path, names: list[Path], pattern: str | None = None, by_format: bool = True
) -> Located:
    if by_format:
        names = [name for name in names if not any(part.startswith((".", "__MACOSX", "~$")) for part in name.parts)]
        names = [name for name in names if not _NOT_DATA.fullmatch(name.name)]
    free, inside = sort_out(root, names)
    files = free or inside
    if by_format:
        files = list(filter(format_by_name, free)) or list(filter(format_by_name, inside))
        if any(format_by_name(name) != "text" for name in files):
            files = [name for name in files if name.suffix != ".md"]  # beside tables it describes them
    if not files and any(MEDIA_FILE.search(name.name) for name in free):
        raise UserError(f"{request} holds media files, and {ONLY_TEXT}.")
    if not files:
        own = " Runs, models, reports and recipes are not read as data." if len(free) < len(names) else ""
        raise UserError(f"{request} holds no JSON, JSONL, CSV, TSV, Parquet, Arrow or text file.{own}")
    files, split = splits.choose_files(request, _without_evaluated(request, root, files), pattern)
    note = _passed_over(request, {*free, *filter(format_by_name, inside)} - set(files))
    return Located(request, [root / name for name in files], note, split=split)


def _without_evaluated(request: Request, root: Path, names: list[Path]) -> list[Path]:
    """What `data.eval_path` names inside the training folder is held out, whatever it is called."""
    if request.key != "path" or request.source.split or not request.data.eval_path:
        return names
    evaluated = [other.source.path for other in requests(request.data) if other.key == "eval_path"]
    held_out = {Path(match) for path in evaluated for match in (path, *glob.glob(path, recursive=True))}  # noqa: PTH207
    return [name for name in names if held_out.isdisjoint(root / part for part in (name, *name.parents[:-1]))] or names


def _is_saved(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def _saved(request: Request, folder: Path) -> Located:
    import datasets  # slow to import

    try:
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # `datasets` has no common class for its errors
        raise UserError(f"{request} is not a whole `save_to_disk` folder ({error}). Save it again.") from None
    split = splits.choose_stored(request, list(saved)) if isinstance(saved, datasets.DatasetDict) else None
    files = [Path(entry["filename"]) for entry in (saved[split] if split else saved).cache_files]
    return Located(request, files, split=split)


def _passed_over(request: Request, names: set[Path]) -> str | None:
    passed = sorted(map(str, names))
    listed = ", ".join(passed[:5]) + (f" and {len(passed) - 5:,} more" if passed[5:] else "")
    return f"{request} does not include {listed}. A list names files exactly." if passed else None


def _in_order(root: Path, paths: list[Path]) -> list[Path]:
    """Relative to `root`. part2 comes before part10."""

    def order(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))] + [str(path)]

    return sorted((path.relative_to(root) for path in paths), key=order)
