"""A checkpoint becomes a Hugging Face folder, one tensor at a time."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.reader import read_state
from shardwise.config import Config
from shardwise.errors import RunError
from shardwise.files import drafted, remove_drafts
from shardwise.model.adapters import lora_config
from shardwise.model.build import parameter_shapes, read_stock_config
from shardwise.model.tensorfiles import TensorFiles, is_finite, write_tensors
from shardwise.model.weights import ModelWeights
from shardwise.run.folder import RunFolder
from shardwise.spec.architecture import Architecture, Shapes
from shardwise.spec.families import architecture_from
from shardwise.spec.tables import PRECISIONS
from shardwise.stored.portable import make_tokenizer_portable, plain_config, write_json
from shardwise.stored.quantisation import warn_if_begun_without_scales
from shardwise.stored.tensors import read_model_json, weight_files

log = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ADAPTER_FILE, _ADAPTER_PREFIX = "adapter_model.safetensors", "base_model.model."
_NOTABLE_LOSS = 0.05

Values = Callable[[str, tuple[int, ...]], Tensor]  # a parameter, from its name and shape


def write_export(
    config: Config,
    source: Checkpoint | Path,
    skeleton: Path,
    output: Path,
    merge_into: Path | None = None,
    dtype: str | None = None,
) -> None:
    """`source` may be an earlier export, and `merge_into` is the base model. `output` appears only when whole."""
    if output == RunFolder(skeleton.parent).model:  # only the holder of the run's lock writes it
        remove_drafts(output)
    warn_if_begun_without_scales(skeleton)
    trained, is_adapter = _trained(config, source), config.method.adapters and not merge_into
    stored_as = _DTYPES[dtype] if dtype else torch.float32 if is_adapter else _compute_dtype(config)
    with drafted(output) as draft:
        shutil.copytree(skeleton, draft, copy_function=shutil.copyfile)
        draft.chmod(draft.stat().st_mode | 0o200)  # the run may be read-only
        make_tokenizer_portable(draft)
        if is_adapter:
            _write_adapter(draft, config, stored_as, trained)
        elif config.method.adapters and merge_into:
            merge = _Merge(config, trained, merge_into, stored_as)
            _write_model(draft, stored_as, merge.value)
            merge.warn_of_rounding()
        else:
            _write_model(draft, stored_as, trained)


def _trained(config: Config, source: Checkpoint | Path) -> Values:
    if not isinstance(source, Path):
        state = read_state(source, "weights")
        return lambda name, _: state[name]
    if not config.method.adapters:
        return ModelWeights(source).get
    adapters = TensorFiles([source / _ADAPTER_FILE])
    return lambda name, _: adapters[_ADAPTER_PREFIX + name]


def _write_model(folder: Path, dtype: torch.dtype, value: Values) -> None:
    shapes, stored_parts = parameter_shapes(read_stock_config(folder)), _architecture(folder).stored_parts

    def tensors(names: list[str]) -> Iterator[Tensor]:
        for name in names:
            parts, whole = stored_parts(name, shapes[name]), _finite(name, value(name, shapes[name]), dtype)
            yield from [whole] if len(parts) == 1 else whole.view(len(parts), *next(iter(parts.values())))

    sizes = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    split = split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    stored: Shapes = {}
    weight_map: dict[str, str] = {}
    for file, names in split.filename_to_tensors.items():
        parts = {part: shape for name in names for part, shape in stored_parts(name, shapes[name]).items()}
        write_tensors(folder / file, parts, dtype, tensors(names))
        stored |= parts
        weight_map |= dict.fromkeys(parts, file)
    if split.is_sharded:
        index = {"metadata": {"total_size": sum(map(math.prod, stored.values())) * dtype.itemsize}}
        write_json(folder / "model.safetensors.index.json", index | {"weight_map": weight_map})

    dtypes = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))  # the second for old releases
    write_json(folder / "config.json", plain_config(read_model_json(folder / "config.json")) | dtypes)
    _check(weight_files(folder), stored)


def _write_adapter(folder: Path, config: Config, dtype: torch.dtype, value: Values) -> None:
    architecture = _architecture(folder)
    trained = architecture.adapter_shapes(config.method)
    shapes = {_ADAPTER_PREFIX + name: shape for name, shape in trained.items()}
    tensors = (_finite(name, value(name, shape), dtype) for name, shape in trained.items())
    write_tensors(folder / _ADAPTER_FILE, shapes, dtype, tensors)
    settings = lora_config(config, architecture)
    settings.inference_mode = True
    settings.save_pretrained(folder)
    (folder / "config.json").unlink()  # with it, transformers would look for a whole model here
    _check([folder / _ADAPTER_FILE], shapes)


class _Merge:
    """Folds adapters into the base, and measures how much of their change outlasts the rounding to `dtype`."""

    def __init__(self, config: Config, adapters: Values, base: Path, dtype: torch.dtype) -> None:
        self._config, self._adapters, self._base, self._dtype = config, adapters, ModelWeights(base), dtype
        self._whole = self._kept = 0.0

    def value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        method = self._config.method
        base = self._base.frozen(name, shape, _compute_dtype(self._config), method.spec.quantised)
        if not name.endswith(tuple(f".{target}.weight" for target in method.targets)):
            return base
        module, scale = name.removesuffix(".weight"), method.lora_alpha / method.rank
        down = self._adapters(f"{module}.lora_A.weight", (method.rank, shape[1])).float()
        up = self._adapters(f"{module}.lora_B.weight", (shape[0], method.rank)).float()
        merged = torch.addmm(base.float(), up, down, alpha=scale)
        # Inner products with the change, scale * up @ down, which need not be formed.
        rounded_change = merged.to(self._dtype, copy=True).float().sub_(base.to(self._dtype))
        self._kept += scale * float((rounded_change @ down.T * up).sum())
        self._whole += scale**2 * float(((up.T @ up) * (down @ down.T)).sum())
        return merged

    def warn_of_rounding(self) -> None:
        if self._whole and (lost := 1 - self._kept / self._whole) > _NOTABLE_LOSS:
            name = next(name for name, dtype in _DTYPES.items() if dtype == self._dtype)
            fix = "" if name == "fp32" else " Export with --dtype fp32 and serve it so, or serve the adapter unmerged."
            log.warning(f"The adapter's change is so small that merging in {name} rounds {lost:.0%} of it away.{fix}")


def _finite(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if is_finite(rounded := tensor.to(dtype)):
        return rounded
    if is_finite(tensor):
        raise RunError(f"{name} has values too large for {dtype}, so nothing was exported. Use --dtype fp32.")
    raise RunError(
        f"{name} has values that are not finite, so nothing was exported. "
        "If the base model is whole, export an earlier --step, or train again with a lower optim.lr."
    )


def _check(files: list[Path], expected: Shapes) -> None:
    found = TensorFiles(files).shapes
    if wrong := [name for name in expected | found if found.get(name) != expected.get(name)]:
        raise RunError(f"The export gives {wrong[0]} the shape {found.get(wrong[0])}, not {expected.get(wrong[0])}.")


def _architecture(folder: Path) -> Architecture:
    return architecture_from(read_model_json(folder / "config.json"), str(folder))


def _compute_dtype(config: Config) -> torch.dtype:
    return getattr(torch, PRECISIONS[config.compute.precision].compute)
