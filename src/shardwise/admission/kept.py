"""What autograd keeps of a computation that no formula knows, counted on tensors without values."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

_TOKENS = 256
_DTYPES = {2: torch.bfloat16, 4: torch.float32}
_GATED = 3  # the gate, its activation, and what that multiplies


def mixer_bytes(mixer: nn.Module, hidden: int, size: int) -> float:
    """For a token, where a number has `size` bytes. 0 if the mixer needs values to run."""
    module = copy.deepcopy(mixer).to(_DTYPES[size])
    return _kept_bytes(module, hidden, _DTYPES[size], module.parameters())


def mlp_tensors(blocks: Iterable[nn.Module], is_gated: bool) -> float:
    """Of the MLP's width, between its products. Stacked experts have their own way to gate."""
    modules: list[Any] = [module for block in blocks for module in block.modules()]
    if experts := next((each for each in modules if getattr(each, "has_gate", False)), None):
        return _kept_bytes(experts._apply_gate, 2, torch.float32) / 4 or _GATED
    activation = next((each for each in modules if type(each).__module__.endswith(("activation", "activations"))), None)
    return ((activation and _kept_bytes(activation, 1, torch.float32) / 4) or 1) + (_GATED - 1 if is_gated else 0)


def _kept_bytes(function: Callable, width: int, dtype: torch.dtype, weights: Iterable[Tensor] = ()) -> float:
    storages, kept = [weight.untyped_storage() for weight in weights], dict[int, Any]()

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[id(storage)] = storage
        return tensor

    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        function(torch.empty(1, _TOKENS, width, dtype=dtype, device="meta", requires_grad=True))
        return round(sum(each.nbytes() for key, each in kept.items() if key not in map(id, storages)) / _TOKENS)
    return 0
