"""Parquet and Arrow files, a batch at a time."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwise.data.formats.names import TOOLS
from shardwise.data.formats.values import as_structure
from shardwise.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, RowError
from shardwise.data.sources.json_rows import DECODER
from shardwise.errors import UserError

_BATCH = 256


def read_arrow(path: Path) -> Iterator[Row]:
    number = 0
    try:
        with pa.OSFile(os.fsencode(path)) as file:
            for batch, progress in _batches(file):
                for index in range(len(batch) if batch.nbytes > MAX_ROW_CHARACTERS else 0):
                    if batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                        raise UserError(f"{path}, row {number + index + 1}: {TOO_LARGE}")
                if not number:
                    classes, kind = _class_names(batch.schema), pa.struct(batch.schema)
                size = batch.nbytes // max(1, len(batch))
                for stored in batch.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    stored |= {column: names.get(stored[column]) for column, names in classes.items()}
                    yield Row(
                        f"{path}, row {number}", _restored(stored, kind, _required_arguments(stored)), size, progress
                    )
    except RowError as error:
        raise UserError(f"{path}, from row {number + 1}: {error}") from None
    except (pa.ArrowException, OSError, KeyError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as Parquet or Arrow ({error}). Copy or export it again.") from None


def _batches(file: pa.NativeFile) -> Iterator[tuple[pa.RecordBatch, float]]:
    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        table, done = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False), 0
        for batch in table.iter_batches(_batch_size(table.metadata), use_threads=False):
            done += len(batch)
            yield batch.replace_schema_metadata(table.schema_arrow.metadata), done / table.metadata.num_rows
        return
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(file)
        batches = ((reader.get_batch(i), (i + 1) / reader.num_record_batches) for i in range(reader.num_record_batches))
    else:
        batches = ((batch, file.tell() / file.size()) for batch in pa.ipc.open_stream(file))
    for batch, progress in batches:
        for start in range(0, len(batch), _BATCH):
            yield batch.slice(start, _BATCH), progress


def _batch_size(metadata: pq.FileMetaData) -> int:
    """Rows that are too large show in the footer, before any is unpacked."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max((group.total_byte_size // group.num_rows for group in groups if group.num_rows), default=0)
    if row_bytes > 2 * MAX_ROW_CHARACTERS:  # twice, since a page's header may hold a copy of a value
        raise RowError(TOO_LARGE)
    return max(1, min(_BATCH, MAX_ROW_CHARACTERS // max(1, row_bytes)))


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """`datasets` stores a class label as a number, and its name in the schema."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    from datasets import ClassLabel, Features  # slow to import

    features = Features.from_arrow_schema(schema).items()
    return {column: dict(enumerate(feature.names)) for column, feature in features if isinstance(feature, ClassLabel)}


def _restored(value: Any, kind: pa.DataType, required: dict[str, list[str]], kept: Sequence[str] = ()) -> Any:
    """The value as it was before it was stored.

    A struct has the keys of all the others, as nulls, and pandas writes a missing value as NaN. A null is the user's
    own in a map, in JSON, and as an argument that its tool requires.
    """
    if not value:
        return value
    if isinstance(kind, pa.JsonType):
        return DECODER.decode(value)
    if isinstance(kind, pa.StructType):
        needed = required.get(str(value.get("name")), ()) if "arguments" in value else ()
        return {
            key: _restored(item, kind[key].type, required, needed) if isinstance(item, dict | list | str) else item
            for key, item in value.items()
            if (item is not None and item == item) or key in kept
        }
    if isinstance(kind, pa.MapType):
        return {key: _restored(item, kind.item_type, required) for key, item in value.items()}
    inner = getattr(kind, "value_type", None)
    if isinstance(value, list) and inner is not None and (inner.num_fields or isinstance(inner, pa.JsonType)):
        return [_restored(item, inner, required) for item in value]
    return value


def _required_arguments(row: dict[str, Any]) -> dict[str, list[str]]:
    """By the name of the tool. Whoever reads the tools later says what is wrong with them."""
    try:
        tools: Any = next((row[name] for name in TOOLS if row.get(name)), [])
        tools = [as_structure(tool, "") for tool in as_structure(tools, "")]
        functions = [tool.get("function") or tool for tool in tools]
        return {each["name"]: list((each.get("parameters") or {}).get("required") or ()) for each in functions}
    except (RowError, AttributeError, KeyError, TypeError):
        return {}
