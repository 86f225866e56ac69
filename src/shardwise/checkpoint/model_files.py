"""A whole model's safetensors files, in transformers' layout: what was trained, and what its base had beside that."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from shardwise.errors import RunError
from shardwise.model.names import RECOMPUTED, Source, StoredNames
from shardwise.model.tensorfiles import TensorFiles, is_finite, write_tensors
from shardwise.model.weights import ModelWeights
from shardwise.spec.architecture import Architecture, Shapes
from shardwise.stored.portable import plain_config, write_json
from shardwise.stored.tensors import read_model_json, weight_files

SHARD_BYTES = 5 * 10**9

Values = Callable[[str, tuple[int, ...]], Tensor]  # a parameter, from its name and shape


@dataclass(frozen=True)
class _Group:
    """Tensors that are made together."""

    shapes: Shapes
    dtype: torch.dtype
    make: Callable[[], dict[str, Tensor]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values())) * self.dtype.itemsize


def write_model(
    folder: Path, model: Architecture, names: StoredNames, value: Values, dtype: torch.dtype, base: ModelWeights | None
) -> None:
    groups = {next(iter(group.shapes)): group for group in _groups(model, names, value, dtype, base)}
    split = split_state_dict_into_shards_factory(
        groups,
        get_storage_size=lambda group: group.size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    stored: Shapes = {}
    weight_map: dict[str, str] = {}
    for file, firsts in split.filename_to_tensors.items():
        own = sorted((groups[first] for first in firsts), key=lambda group: -group.dtype.itemsize)  # keeps each aligned
        shapes = {name: shape for group in own for name, shape in group.shapes.items()}
        tensors = (tensor for group in own for tensor in map(group.make().pop, group.shapes))
        write_tensors(
            folder / file, shapes, dtype, tensors, {name: group.dtype for group in own for name in group.shapes}
        )
        stored |= shapes
        weight_map |= dict.fromkeys(shapes, file)
    if split.is_sharded:
        index = {"metadata": {"total_size": sum(group.size for group in groups.values())}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)

    dtypes = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))  # the second for old releases
    settings = plain_config(read_model_json(folder / "config.json"))
    if text := settings.get("text_config"):
        text |= {key: name for key, name in dtypes.items() if key in text}
    write_json(folder / "config.json", settings | dtypes)
    check_written(weight_files(folder), stored)


def _groups(
    model: Architecture, names: StoredNames, value: Values, dtype: torch.dtype, base: ModelWeights | None
) -> Iterator[_Group]:
    frozen = model.frozen
    trained = {name: shape for name, shape in model.parameter_shapes.items() if name not in frozen}

    def shapes(source: Source) -> Shapes:
        """The tables may have grown."""
        return {name: model.tables.get(model.ties.get(name, name), shape) for name, shape in source.shapes.items()}

    def make(source: Source, dtype: torch.dtype) -> dict[str, Tensor]:
        values = {}
        for name, shape in shapes(source).items():
            first = model.ties.get(name, name)
            values[name] = value(first, trained[first]) if first in trained or not base else base.get(name, shape)
        return names.revert(
            source, {name: finite(name, each.view(shapes(source)[name]), dtype) for name, each in values.items()}
        )

    untouched = [name for name in names.passed_over() if not RECOMPUTED.search(name)]
    for source in {source.first: source for source in names.sources.values()}.values():
        if model.ties.get(source.first) in names.sources:
            continue
        if any(model.ties.get(name, name) in trained for name in source.shapes):
            empty = names.revert(
                source, {name: torch.empty(shape, device="meta") for name, shape in shapes(source).items()}
            )
            own = torch.float32 if names.stays_in_fp32(source.first) else dtype
            yield _Group({name: tuple(each.shape) for name, each in empty.items()}, own, partial(make, source, own))
        else:
            untouched += source.parts
    for name in untouched:
        assert base
        copy = partial(lambda name: {name: base.unpacked(name)}, name)
        yield _Group({name: names.stored[name]}, base.plain_dtype(name) or dtype, copy)


def finite(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if is_finite(rounded := tensor.to(dtype)):
        return rounded
    if is_finite(tensor):
        raise RunError(f"{name} has values too large for {dtype}, so nothing was exported. Use --dtype fp32.")
    raise RunError(
        f"{name} has values that are not finite, so nothing was exported. "
        "If the base model is whole, export an earlier --step, or train again with a lower optim.lr."
    )


def check_written(files: list[Path], expected: Shapes) -> None:
    found = TensorFiles(files).shapes
    if wrong := [name for name in expected | found if found.get(name) != expected.get(name)]:
        raise RunError(f"The export gives {wrong[0]} the shape {found.get(wrong[0])}, not {expected.get(wrong[0])}.")
