"""Where each parameter's first value comes from: a checkpoint, the base model, or an adapter's initialisation."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from shardwise.errors import UserError
from shardwise.model.adapters import initial_adapter
from shardwise.model.names import Source, StoredNames
from shardwise.model.quantised import NF4, Blocks, FourBit, dequantise, from_mxfp4, quantise, scaled
from shardwise.model.stock import empty_model, read_stock_config, saved_buffers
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

_CPU = torch.device("cpu")


class ModelWeights:
    """The parameters in a Hugging Face folder, however they are stored."""

    def __init__(self, folder: Path, architecture: Architecture, trust: bool = False) -> None:
        self._folder, self._files, self._architecture = folder, TensorFiles(weight_files(folder)), architecture
        self._scheme = read_scheme(read_model_json(folder / "config.json"), str(folder))
        self.stock = empty_model(read_stock_config(folder, trust, architecture))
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
        for name, shape in (self._architecture.parameter_shapes | buffers).items():
            source = self._source(name)
            if not source or shape not in (source.shapes.get(name), source.shapes.get(source.first)):
                wrong[name] = shape
            elif name not in buffers:  # which may hold integers
                needed |= {part: self.names.stored[part] for part in source.parts}
        placed = [part for source in self.names.sources.values() for part in source.parts]
        others = {*placed, *self.names.passed_over()}
        check_tensors(self._folder, self._architecture, self._scheme, needed | self.names.as_saved(wrong), others)
        if wrong:
            raise self._lacks(next(iter(wrong)))

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if not (source := self._source(name)) or not source.shapes:
            raise self._lacks(name)
        converted = self.names.convert(source, self.unpacked)
        value = converted.get(name, converted[source.first])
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
        projection = self._architecture.projections.get(name.removesuffix(".weight"))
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
        names = [name, *(second for second, first in self._architecture.ties.items() if first == name)]
        return next((self.names.sources[each] for each in names if each in self.names.sources), None)

    def _text_buffers(self) -> Shapes:
        towers = tuple(f"{tower}." for tower in self._architecture.towers)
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


class Weights:
    def __init__(self, base: ModelWeights, seed: int, trained: Mapping[str, Tensor] | None = None) -> None:
        self._base, self._seed, self._trained = base, seed, trained or {}

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in self._trained:
            return self._trained[name]
        if ".lora_" in name:
            return initial_adapter(name, shape, self._seed)
        return self._base.get(name, shape)

    def blocks(self, name: str, share: range | None, device: torch.device) -> Blocks:
        return self._base.blocks(name, share, device)
