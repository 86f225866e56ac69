"""The tensors in safetensors files: their names, shapes and dtypes, and parts of their values."""

import json
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from shardwise.errors import UserError
from shardwise.spec.architecture import Architecture

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # as numpy reads them; it has no bfloat16

_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    modified: int  # the file's time, so that a cached answer does not outlive it
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int  # in bytes

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start + offset)
            return file.read(self.size if size is None else size)

    def rows(self, indices: "slice | list[int]") -> "NDArray[np.float32]":
        """Of a tensor whose dtype is among `FLOATS`. Only these rows are read."""
        import numpy as np

        rows = np.asarray(np.memmap(self.path, FLOATS[self.dtype], "r", self.start, self.shape)[indices])
        return (rows.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else rows.astype(np.float32)


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks the header against the file, but does not say where a tensor lies.
        with path.open("rb") as file, safe_open(path, "np"):
            data_start = 8 + int.from_bytes(file.read(8), "little")
            header, modified = json.loads(file.read(data_start - 8)), path.stat().st_mtime_ns
    except PermissionError:
        raise UserError(f"{path} cannot be read: no permission. Ask its owner for it.") from None
    except (OSError, SafetensorError):
        raise UserError(f"{path} is missing, cut short or damaged. Download or copy the model again.") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors[name] = StoredTensor(path, modified, entry["dtype"], shape, data_start + start, end - start)
    return tensors


def weight_files(folder: Path) -> list[Path]:
    """As transformers chooses them; a folder may also hold the shards of an earlier save."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file() or not index.is_file():
        return [single]
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{index} is damaged. Download or copy the model again.") from None


def has_weights(folder: Path) -> bool:
    return all(path.is_file() for path in weight_files(folder))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    return {name: tensor for path in weight_files(folder) for name, tensor in read_header(path).items()}


def embedding_and_head(tensors: dict[str, StoredTensor], model: Architecture) -> list[StoredTensor | None]:
    names = model.paths.embedding_weight, model.paths.head_weight
    return [tensors.get(name) or tensors.get(model.stored_names.get(name, name)) for name in names]


def has_own_head(folder: Path, model: Architecture) -> bool:
    """Whether the files hold a head that differs from the embedding. Transformers then ignores the config's tie."""
    embedding, head = embedding_and_head(stored_tensors(folder) if has_weights(folder) else {}, model)
    return bool(embedding and head and _differ(head, embedding))


@cache  # equal matrices are read to the end
def _differ(one: StoredTensor, other: StoredTensor) -> bool:
    if one.shape != other.shape or not {one.dtype, other.dtype} <= FLOATS.keys():
        return True
    if len(one.shape) != 2 or not math.prod(one.shape):
        return False
    blocks = (slice(start, start + _COMPARED_ROWS) for start in range(0, one.shape[0], _COMPARED_ROWS))
    return any((one.rows(block) != other.rows(block)).any() for block in blocks)


def read_model_json(path: Path) -> dict[str, Any]:
    try:
        if not isinstance(settings := json.loads(path.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}). Download or save the model again.") from None
    return settings
