"""Safetensors files, read and written one tensor at a time."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from shardwise.stored.tensors import read_header

_DTYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
}


class TensorFiles(Mapping[str, Tensor]):
    """Tensors are memory-mapped, and each on its own: only the pages that are used are read, and none outlives it."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.stored = {name: tensor for path in paths for name, tensor in read_header(path).items()}
        self.shapes = {name: tensor.shape for name, tensor in self.stored.items()}

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self.stored[name].path, "pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def is_finite(tensor: Tensor) -> bool:
    """Judged by the extremes, which takes no memory. Torch cannot compare 8-bit floats, so those are widened."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(map(math.isfinite, torch.aminmax(tensor.bfloat16() if tensor.itemsize == 1 else tensor)))


def write_tensors(
    path: Path,
    shapes: Mapping[str, tuple[int, ...]],
    dtype: torch.dtype,
    tensors: Iterable[Tensor],
    other_dtypes: Mapping[str, torch.dtype] | None = None,
) -> str:
    """Writes `tensors`, which come in the order of `shapes`, and returns the file's SHA-256.

    The safetensors library would need all of them in memory at once.
    """
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    offset, dtypes = 0, dict.fromkeys(shapes, dtype) | dict(other_dtypes or {})
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * dtypes[name].itemsize
        header[name] = {"dtype": _DTYPE_NAMES[dtypes[name]], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(start)
    with path.open("wb") as file:
        file.write(start)
        for (name, shape), tensor in zip(shapes.items(), tensors, strict=True):
            if tuple(tensor.shape) != shape:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {shape}")
            raw = tensor.to(dtypes[name]).contiguous().view(-1).view(torch.uint8).numpy().data
            digest.update(raw)
            file.write(raw)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
