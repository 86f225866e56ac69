"""A checkpoint becomes a Hugging Face folder, one tensor at a time."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.model_files import Values, check_written, finite, write_model
from shardwise.checkpoint.reader import read_state
from shardwise.config import Config
from shardwise.config.peft import WEIGHTS_FILE
from shardwise.errors import UserError
from shardwise.files import drafted, remove_drafts
from shardwise.model.adapters import lora_config, merged
from shardwise.model.names import StoredNames
from shardwise.model.stock import empty_model, read_stock_config
from shardwise.model.stored_adapter import file_names
from shardwise.model.tensorfiles import TensorFiles, write_tensors
from shardwise.model.weights import ModelWeights, Weights
from shardwise.run.folder import RunFolder
from shardwise.spec.architecture import Architecture
from shardwise.spec.tables import PRECISIONS
from shardwise.stored.describe import run_architecture
from shardwise.stored.portable import make_tokenizer_portable
from shardwise.stored.quantisation import warn_if_begun_without_scales

log = logging.getLogger(__name__)

_NOTABLE_LOSS = 0.05
_COMPARED_AT_ONCE = 2**22


def write_export(
    config: Config,
    source: Checkpoint | Path | None,
    skeleton: Path,
    output: Path,
    base: Path | None = None,
    merge: bool = False,
    dtype: str | None = None,
) -> None:
    """`source` may be an earlier export, or None for the model of step 0. `output` appears only when whole.

    `base` is the model that the run began from. Step 0 and a merge need it, as does one with untrained tensors.
    """
    if output == RunFolder(skeleton.parent).model:  # only the holder of the run's lock writes it
        remove_drafts(output)
    warn_if_begun_without_scales(skeleton)
    model, trust = run_architecture(skeleton, config.model), config.model.trust_remote_code
    stock = empty_model(read_stock_config(skeleton, trust, model))
    trained, is_adapter = _trained(config, model, stock, source, base), config.method.adapters and not merge
    stored_as = _dtype(dtype or ("fp32" if is_adapter else config.compute.precision))
    with drafted(output) as draft:
        shutil.copytree(skeleton, draft, copy_function=shutil.copyfile)
        draft.chmod(draft.stat().st_mode | 0o200)  # the run may be read-only
        make_tokenizer_portable(draft)
        if is_adapter:
            _write_adapter(draft, config, model, stock, stored_as, trained)
            return
        stored = ModelWeights(base, model, trust) if base and (merge or model.has_untrained_tensors) else None
        assert stored or not (merge or model.has_untrained_tensors), "the base model is needed"
        names = stored.names if stored else StoredNames(stock)
        merger = _Merge(config, model, trained, stored, stored_as) if stored and merge else None
        write_model(draft, model, names, merger.value if merger else trained, stored_as, stored)
        if merger:
            merger.warn_of_rounding()


def _trained(config: Config, model: Architecture, stock: Any, source: Checkpoint | Path | None, base: Any) -> Values:
    """The base is read only for step 0."""
    if not source:
        return Weights.at_start(config, ModelWeights(base, model, config.model.trust_remote_code)).get
    if isinstance(source, Checkpoint):
        state = read_state(source, "weights")
        return lambda name, _: state[name]
    if not config.method.adapters:
        return ModelWeights(source, model, config.model.trust_remote_code).get
    files, names = TensorFiles([source / WEIGHTS_FILE]), file_names(config.method, model, stock)
    stored = {name: written for written, name in names.items() if written in files}
    if missing := set(names.values()) - set(stored):
        raise UserError(f"The adapter in {source} lacks {min(missing)}. Restore it from a copy.")
    return lambda name, _: files[stored[name]]


def _write_adapter(
    folder: Path, config: Config, model: Architecture, stock: Any, dtype: torch.dtype, value: Values
) -> None:
    trained = model.adapter_shapes(config.method) | model.trained_tables(config.method)
    written = file_names(config.method, model, stock)
    shapes = {stored: trained[name] for stored, name in written.items()}
    tensors = (finite(name, value(name, trained[name]), dtype) for name in written.values())
    write_tensors(folder / WEIGHTS_FILE, shapes, dtype, tensors)
    settings = lora_config(config, model, stock)
    settings.inference_mode = True
    settings.save_pretrained(folder)
    (folder / "config.json").unlink()  # with it, transformers would look for a whole model here
    check_written([folder / WEIGHTS_FILE], shapes)


class _Merge:
    """Folds adapters into the base, and measures how much of their change outlasts the rounding to `dtype`."""

    def __init__(
        self, config: Config, model: Architecture, adapters: Values, base: ModelWeights, dtype: torch.dtype
    ) -> None:
        self._config, self._adapters, self._base, self._dtype = config, adapters, base, dtype
        self._adapted, self._shapes = model.adapted(config.method), model.adapter_shapes(config.method)
        self._tables = model.trained_tables(config.method)
        self._whole = self._kept = 0.0

    def value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        method, path = self._config.method, name.removesuffix(".weight")
        if name in self._tables:
            return self._adapters(name, shape)
        base = self._base.frozen(name, shape, _dtype(self._config.compute.precision), method.spec.quantised)
        if path not in self._adapted:
            return base
        halves = (f"{path}.lora_{half}.weight" for half in "AB")
        down, up = (self._adapters(half, self._shapes[half]).float() for half in halves)
        whole = merged(base.float(), down, up, method.lora_alpha / method.rank, self._adapted[path].is_transposed)
        for new, old in zip(*(each.view(-1).split(_COMPARED_AT_ONCE) for each in (whole, base)), strict=True):
            change = new - old
            self._kept += float(change @ (new.to(self._dtype).float() - old.to(self._dtype).float()))
            self._whole += float(change @ change)
        return whole

    def warn_of_rounding(self) -> None:
        if self._whole and (lost := 1 - self._kept / self._whole) > _NOTABLE_LOSS:
            name = next(name for name in PRECISIONS if _dtype(name) == self._dtype)
            fix = "" if name == "fp32" else " Export with --dtype fp32 and serve it so, or serve the adapter unmerged."
            log.warning(f"The adapter's change is so small that merging in {name} rounds {lost:.0%} of it away.{fix}")


def _dtype(precision: str) -> torch.dtype:
    return getattr(torch, PRECISIONS[precision].compute)
