"""The stock model, to be run forward only, with its layers wherever there is room for them.

A layer that fits on no device is brought to the first each time it runs: from the host's memory, or its files.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn
from transformers import GenerationConfig

from shardwise.errors import UserError
from shardwise.model.adapters import add_adapters, plain_name
from shardwise.model.blueprint import Blueprint
from shardwise.model.packed import tie
from shardwise.model.stock import saved_buffers, stock_model, use_attention
from shardwise.model.weights import Weights
from shardwise.spec.tables import BEYOND_FP16

_HOST = torch.device("cpu")
_CACHES = ["past_key_values", "cache_params"]  # each layer keeps its part of these on its own device


@dataclass(frozen=True)
class Room:
    """Bytes that weights may take."""

    devices: Sequence[tuple[torch.device, float]]
    host: float = 0


def empty_for_inference(blueprint: Blueprint, with_adapters: bool) -> Any:
    """On the meta device, but for the buffers."""
    architecture, stock_config = blueprint.architecture, blueprint.config_to_build()
    use_attention(stock_config, architecture.stock_attention)
    with init_empty_weights():
        model = stock_model(stock_config, nullcontext(), without=architecture.towers)
        if with_adapters:
            add_adapters(model, blueprint)
    for parameter in model.requires_grad_(False).parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.to(blueprint.compute_dtype)
    model.generation_config = GenerationConfig()  # its values would fill in whatever a call leaves unset
    tie(model, blueprint.architecture.ties)
    if blueprint.layout.precision.is_scaled:
        model.register_forward_hook(_refuse_an_overflow)
    return model.eval()


def _refuse_an_overflow(model: nn.Module, inputs: Any, output: Any) -> None:
    """Answers would be made of whichever token comes first."""
    if not output.logits.max().isfinite():
        raise UserError(f"The model's logits are not finite. {BEYOND_FP16}")


def weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def load_for_inference(model: Any, blueprint: Blueprint, weights: Weights, room: Room) -> int:
    """Fills an empty model. Returns how many of its layers found no place on a device."""
    architecture, first = blueprint.architecture, room.devices[0][0]
    for name in saved_buffers(model):
        model.get_buffer(name).copy_(weights.get(name, tuple(model.get_buffer(name).shape)))
    layers = {path: model.get_submodule(path) for path in architecture.named_layers()}
    inside = tuple(f"{path}." for path in layers)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        set_module_tensor_to_device(model, name, first, buffer, clear_cache=False)
    outside = _Values(model, "", weights, first)
    for name in [name for name in outside if not name.startswith(inside) and name not in architecture.ties]:
        set_module_tensor_to_device(model, name, first, outside[name], clear_cache=False)
    tie(model, architecture.ties)

    free, on_host, offloaded = [size for _, size in room.devices], room.host, 0
    free[0] -= weight_bytes(model) - sum(map(weight_bytes, layers.values()))
    for path, layer in layers.items():
        size = weight_bytes(layer)
        if (place := next((index for index, left in enumerate(free) if left >= size), None)) is None:
            values: Mapping[str, Tensor] = _Values(layer, f"{path}.", weights, first)
            if (on_host := on_host - size) >= 0:
                values = {name: value.to(_HOST) for name, value in values.items()}
            _run_on(layer, first, offload=True, weights_map=values)
            offloaded += 1
            continue
        free[place] -= size
        device = room.devices[place][0]
        for name, value in _Values(layer, f"{path}.", weights, device).items():
            set_module_tensor_to_device(layer, name, device, value, clear_cache=False)
        if device != first:
            _run_on(layer, device, io_same_device=True)
    return offloaded


def _run_on(layer: nn.Module, device: torch.device, **options: Any) -> None:
    add_hook_to_module(layer, AlignDevicesHook(device, place_submodules=True, skip_keys=_CACHES, **options))


class _Values(Mapping[str, Tensor]):
    """A module's parameters, each read when it is asked for."""

    def __init__(self, module: nn.Module, prefix: str, weights: Weights, device: torch.device) -> None:
        self._kinds = {name: (tuple(each.shape), each.dtype) for name, each in module.named_parameters()}
        self._prefix, self._weights, self._device = prefix, weights, device
        self._quantised: dict[str, Tensor] = {}  # the codes and the scales of one layer, which are made together

    def __getitem__(self, name: str) -> Tensor:
        shape, dtype = self._kinds[name]
        if dtype.is_floating_point:
            return self._weights.get(plain_name(self._prefix + name), shape).to(dtype)
        if name not in self._quantised:
            linear = name.rpartition(".")[0]
            codes, scales = self._weights.blocks(plain_name(f"{self._prefix}{linear}.weight"), None, self._device)
            self._quantised = {f"{linear}.weight": codes, f"{linear}.scales": scales}
        return self._quantised.pop(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)
