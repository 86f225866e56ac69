"""Where each parameter's first value comes from: a checkpoint, the base model, an adapter, or an initialisation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from shardwise.config import Config
from shardwise.errors import UserError
from shardwise.model.adapters import initial_adapter
from shardwise.model.names import Source, StoredNames
from shardwise.model.quantised import NF4, Blocks, FourBit, dequantise, from_mxfp4, quantise, scaled
from shardwise.model.stock import empty_model, read_stock_config, saved_buffers
from shardwise.model.stored_adapter import StoredAdapter
from shardwise.model.tensorfiles import TensorFiles, is_finite
from shardwise.spec.architecture import Architecture, Shapes
from shardwise.stored.check import check_tensors
from shardwise.stored.quantisation import (
    FP8,
    four_bit_state,
    fp8_block,
    fp8_scale,
    mxfp4_parts,
    read_scheme,
    unpacked_shapes,
)
from shardwise.stored.tensors import read_model_json, weight_files
from shardwise.stored.tokenizer import vocabulary_size

_CPU = torch.device("cpu")
_SUMMED_ROWS = 4096  # at once, since they are widened


class ModelWeights:
    """The parameters in a Hugging Face folder, however they are stored."""

    def __init__(self, folder: Path, architecture: Architecture, trust: bool = False) -> None:
        self._folder, self._files, self.architecture = folder, TensorFiles(weight_files(folder)), architecture
        self._scheme = read_scheme(read_model_json(folder / "config.json"), str(folder))
        self.stock = empty_model(read_stock_config(folder, trust, architecture))
        is_resized = architecture.config_changes.get("vocab_size") not in (None, rows := vocabulary_size(folder))
        self._as_stored = architecture.with_vocab(rows) if is_resized and rows else architecture
        self.names = StoredNames(self.stock, unpacked_shapes(self._files.stored))
        # By parameter, for a model that is stored in 4 bits.
        self.four_bit = {
            name: FourBit.of(state)
            for name, source in self.names.sources.items()
            if not source.converter and (state := four_bit_state(self._files.stored, *source.parts))
        }

    def check(self) -> None:
        """Refuses files that are not the model's, from their headers."""
        buffers, needed, wrong = self._text_buffers(), Shapes(), Shapes()
        for name, shape in (self._as_stored.parameter_shapes | buffers).items():
            source = self._source(name)
            if not source or shape not in (source.shapes.get(name), source.shapes.get(source.first)):
                wrong[name] = shape
            elif name not in buffers:  # which may hold integers
                needed |= {part: self.names.stored[part] for part in source.parts}
        placed = [part for source in self.names.sources.values() for part in source.parts]
        others = {*placed, *self.names.passed_over()}
        check_tensors(self._folder, self.architecture, self._scheme, needed | self.names.as_saved(wrong), others)
        if wrong:
            raise self._lacks(next(iter(wrong)))

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if not (source := self._source(name)) or not source.shapes:
            raise self._lacks(name)
        converted = self.names.convert(source, self.unpacked)
        value = converted.get(name, converted[source.first])
        if tuple(value.shape) == self._as_stored.tables.get(name):
            value = with_rows(value, shape[0])
        if (found := tuple(value.shape)) != shape and (found, shape) != ((), (1,)):
            raise UserError(f"The model in {self._folder} gives {name} the shape {found}, not {shape}.")
        return value.contiguous().view(shape)

    def blocks(self, name: str, share: range | None = None, device: torch.device = _CPU) -> Blocks:
        """For a `QuantisedLinear`: all its blocks, or a share. Stored 4-bit codes are taken as they are."""
        if name not in self.four_bit:
            values = slice(None) if share is None else slice(share.start * NF4.block, share.stop * NF4.block)
            return quantise(self.get(name, self.names.sources[name].shapes[name]).flatten()[values], device)
        whole = self._stored_blocks(*self.names.sources[name].parts)
        return whole if share is None else Blocks(*(part[share.start : share.stop] for part in whole))

    def frozen(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, qlora: bool) -> Tensor:
        """As adapters were trained against it: rounded, or quantised."""
        projection = self.architecture.projections.get(name.removesuffix(".weight"))
        if qlora and projection and projection.is_quantisable and not self.four_bit:
            return dequantise(self.blocks(name), shape, dtype)
        return self.get(name, shape).to(dtype)

    def non_finite(self, share: slice) -> list[str]:
        """Reads that share of the tensors. 4-bit codes are passed over, since they may be stored as floats."""
        names = [name for name in list(self._files)[share] if not four_bit_state(self._files.stored, name)]
        return [name for name in names if not is_finite(self._files[name])]

    def unpacked(self, name: str) -> Tensor:
        """A tensor by its stored name: as it is, or the values that it stands for if it is quantised."""
        stored = self._files.stored
        if parts := mxfp4_parts(stored, name):
            return from_mxfp4(*(self._files[part] for part in parts))
        if state := four_bit_state(stored, name):
            return dequantise(self._stored_blocks(name), tuple(state["shape"]), torch.float32, FourBit.of(state))
        if stored[name].dtype not in FP8:
            return self._files[name]
        scale = fp8_scale(stored, name)
        if self._scheme and scale and (block := fp8_block(self._scheme, stored[name].shape, stored[scale].shape)):
            return scaled(self._files[name], self._files[scale], block)
        raise UserError(f"The model in {self._folder} stores {name} as {stored[name].dtype}, with no scales for it.")

    def plain_dtype(self, name: str) -> torch.dtype | None:
        """Of a stored tensor that is not quantised."""
        stored = self._files.stored
        is_plain = name in stored and stored[name].dtype not in FP8 and not four_bit_state(stored, name)
        return self._files[name].dtype if is_plain else None

    def _source(self, name: str) -> Source | None:
        """Of a tied pair the files may hold either."""
        names = [name, *(second for second, first in self.architecture.ties.items() if first == name)]
        return next((self.names.sources[each] for each in names if each in self.names.sources), None)

    def _text_buffers(self) -> Shapes:
        towers = tuple(f"{tower}." for tower in self.architecture.towers)
        names = [name for name in saved_buffers(self.stock) if not name.startswith(towers)]
        return {name: tuple(self.stock.get_buffer(name).shape) for name in names}

    def _stored_blocks(self, name: str) -> Blocks:
        state, scales = four_bit_state(self._files.stored, name), self._files[f"{name}.absmax"]
        assert state
        if block := state.get("nested_blocksize"):
            factors = self._files[f"{name}.nested_absmax"].repeat_interleave(block)[: len(scales)]
            scales = self._files[f"{name}.nested_quant_map"][scales.long()] * factors + state["nested_offset"]
        return Blocks.of(self._files[name], scales, FourBit.of(state))

    def _lacks(self, name: str) -> UserError:
        return UserError(f"The model in {self._folder} has no tensors that make {name}, which its config.json needs.")


@dataclass(frozen=True)
class Weights:
    base: ModelWeights
    seed: int
    trained: Mapping[str, Tensor] = field(default_factory=dict)
    adapter: StoredAdapter | None = None
    new_tokens: Sequence[int] = ()

    @classmethod
    def at_start(cls, config: Config, base: ModelWeights) -> Self:
        """Of the model that a run starts from."""
        model, folder = base.architecture, config.model.adapter
        adapter = StoredAdapter(Path(folder), config.method, model, base.stock) if folder else None
        return cls(base, config.train.seed, adapter=adapter, new_tokens=model.new_tokens)

    @classmethod
    def exported(cls, config: Config, base: ModelWeights, folder: Path) -> Self:
        """Of a model or an adapter that a run has written."""
        if config.method.adapters:
            adapter = StoredAdapter(folder, config.method, base.architecture, base.stock)
            return cls(base, config.train.seed, adapter=adapter)
        return cls(ModelWeights(folder, base.architecture, config.model.trust_remote_code), config.train.seed)

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in self.trained:
            return self.trained[name]
        if ".lora_" in name:
            fresh = initial_adapter(name, shape, self.seed)
            return self.adapter.half(name, fresh) if self.adapter else fresh
        value = self.base.get(name, shape)
        value = self.adapter.applied(name, value) if self.adapter else value
        if name not in self.base.architecture.tables:
            return value
        value = with_rows(value, shape[0])
        if self.new_tokens:
            value = value.clone()
            value[list(self.new_tokens)] = _mean_row(value[: min(self.new_tokens)])
        return value

    def blocks(self, name: str, share: range | None, device: torch.device) -> Blocks:
        return self.base.blocks(name, share, device)


def with_rows(table: Tensor, rows: int) -> Tensor:
    """Cut to that many, or grown by its mean."""
    if rows <= len(table):
        return table[:rows]
    return torch.cat([table, _mean_row(table).expand(rows - len(table), *table.shape[1:])])


def _mean_row(table: Tensor) -> Tensor:
    return (sum(part.double().sum(0) for part in table.split(_SUMMED_ROWS)) / torch.tensor(len(table))).to(table.dtype)
