"""Where each parameter's first value comes from: a checkpoint, the base model, or an adapter's initialisation."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from shardwise.errors import UserError
from shardwise.model.adapters import initial_adapter
from shardwise.model.quantised import NF4, Blocks, FourBit, dequantise, quantise, scaled
from shardwise.model.tensorfiles import TensorFiles, is_finite
from shardwise.spec.families import architecture_from
from shardwise.stored.check import find_parts
from shardwise.stored.quantisation import FP8, four_bit_state, fp8_block, fp8_scale, read_scheme
from shardwise.stored.tensors import FLOATS, read_model_json, weight_files

_CPU = torch.device("cpu")


class ModelWeights:
    """The parameters in a Hugging Face folder, however they are stored."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, TensorFiles(weight_files(folder))
        settings = read_model_json(folder / "config.json")
        self._scheme, self._architecture = read_scheme(settings, str(folder)), architecture_from(settings, str(folder))
        self._is_four_bit = any(four_bit_state(self._files.stored, name) for name in self._files)

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        parts = find_parts(self._files.stored, name, shape, self._architecture)
        tensors = [self._floats(part) for part in parts]
        for (part, needed), tensor in zip(parts.items(), tensors, strict=True):
            if (found := tuple(tensor.shape)) != needed:
                raise UserError(f"The model in {self._folder} gives {part} the shape {found}, not {needed}.")
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors).view(shape)

    def blocks(self, name: str, share: range | None = None, device: torch.device = _CPU) -> Blocks:
        """For a `QuantisedLinear`: all its blocks, or a share. Stored 4-bit codes are taken as they are."""
        if not (state := four_bit_state(self._files.stored, name)):
            values = slice(None) if share is None else slice(share.start * NF4.block, share.stop * NF4.block)
            return quantise(self._floats(name).flatten()[values], device)
        scales = self._files[f"{name}.absmax"]
        if block := state.get("nested_blocksize"):
            factors = self._files[f"{name}.nested_absmax"].repeat_interleave(block)[: len(scales)]
            scales = self._files[f"{name}.nested_quant_map"][scales.long()] * factors + state["nested_offset"]
        whole = Blocks.of(self._files[name], scales, FourBit.of(state))
        return whole if share is None else Blocks(*(part[share.start : share.stop] for part in whole))

    def frozen(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, qlora: bool) -> Tensor:
        """As adapters were trained against it: rounded, or quantised."""
        if qlora and name.removesuffix(".weight") in self._architecture.projections and not self._is_four_bit:
            return dequantise(self.blocks(name), shape, dtype)
        return self.get(name, shape).to(dtype)

    def non_finite(self, share: slice) -> list[str]:
        """Reads that share of the tensors. 4-bit codes are passed over, since they may be stored as floats."""
        names = [name for name in list(self._files)[share] if not four_bit_state(self._files.stored, name)]
        return [name for name in names if not is_finite(self._files[name])]

    def _floats(self, name: str) -> Tensor:
        stored = self._files.stored
        if name not in stored:
            raise UserError(f"The model in {self._folder} has no {name}, which its config.json needs.")
        if state := four_bit_state(stored, name):
            return dequantise(self.blocks(name), tuple(state["shape"]), torch.float32, FourBit.of(state))
        if stored[name].dtype in FLOATS:
            return self._files[name]
        scale = fp8_scale(stored, name) if stored[name].dtype in FP8 else None
        if self._scheme and scale and (block := fp8_block(self._scheme, stored[name].shape, stored[scale].shape)):
            return scaled(self._files[name], self._files[scale], block)
        raise UserError(f"The model in {self._folder} stores {name} as {stored[name].dtype}, with no scales for it.")


class Weights:
    def __init__(self, base: Path, seed: int, trained: Mapping[str, Tensor] | None = None) -> None:
        self._base, self._seed, self._trained = ModelWeights(base), seed, trained or {}

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in self._trained:
            return self._trained[name]
        if ".lora_" in name:
            return initial_adapter(name, shape, self._seed)
        return self._base.get(name, shape)

    def blocks(self, name: str, share: range, device: torch.device) -> Blocks:
        return self._base.blocks(name, share, device)
