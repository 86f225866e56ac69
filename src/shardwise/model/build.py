"""Builds the model with no values in it. Engines lay it out first and then fill in only their own part."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.attention import activate_flash_attention_impl

from shardwise.config import Config
from shardwise.model.adapters import add_adapters
from shardwise.model.blueprint import Blueprint
from shardwise.model.matmul import tune_for_this_cpu
from shardwise.model.mixers import keep_sequences_apart, rotate_by_own_length
from shardwise.model.norm import fuse_norms
from shardwise.model.packed import PackedModel
from shardwise.model.stock import read_stock_config, stock_model
from shardwise.model.weights import ModelWeights
from shardwise.stored.describe import folder_architecture


def read_model(config: Config, folder: Path, skeleton: Path | None = None) -> tuple[Blueprint, ModelWeights]:
    architecture, trust = folder_architecture(folder, config.model, skeleton), config.model.trust_remote_code
    stored = ModelWeights(folder, architecture, trust)
    blueprint = Blueprint.of(config, architecture, read_stock_config(folder, trust, architecture))
    return replace(blueprint, four_bit=stored.four_bit), stored


def meta_model(blueprint: Blueprint) -> PackedModel:
    """Parameters are on the meta device, in the dtypes that they will be stored in."""
    with init_empty_weights():
        model = packed_model(blueprint, nullcontext())
    for parameter in model.parameters():
        if parameter.is_floating_point():
            dtype = blueprint.master_dtype if parameter.requires_grad else blueprint.compute_dtype
            parameter.data = parameter.to(dtype)
    model.tie()
    return model


def packed_model(blueprint: Blueprint, placement: AbstractContextManager) -> PackedModel:
    architecture = blueprint.architecture
    stock = stock_model(blueprint.config_to_build(), placement, without=architecture.towers)
    for name in architecture.frozen:
        stock.get_parameter(name).requires_grad_(False)
    if blueprint.config.method.adapters:
        add_adapters(stock, blueprint)
    if "fused_norm" in blueprint.fast_paths:
        fuse_norms(stock, blueprint.architecture.paths.norm)
    if "flash_attention_3" in blueprint.fast_paths:
        activate_flash_attention_impl("FA3")
    model = PackedModel(stock, blueprint)
    for path, layer in architecture.named_layers().items():
        for mixer in layer.mixers if architecture.packing != "single" else ():
            keep_sequences_apart(stock.get_submodule(f"{path}.{mixer}"))
        for block in layer.irregular:
            stock.get_submodule(f"{path}.{block}").register_forward_hook(_give_every_parameter_a_gradient)
    for module in stock.modules() if architecture.length_dependent_rope else ():
        if hasattr(module, "rope_type"):
            rotate_by_own_length(module)
    tune_for_this_cpu(model, blueprint)
    return model


def allocate(model: PackedModel, storage: torch.device, compute: torch.device) -> None:
    """Gives a meta model uninitialised memory. Its buffers, such as the rotary frequencies, are real already."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=storage)
    model.tie()
    set_buffers(model, buffers, compute)


def set_buffers(model: PackedModel, buffers: Mapping[str, Tensor], device: torch.device) -> None:
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))


def _give_every_parameter_a_gradient(block: nn.Module, inputs: Any, output: Any) -> Any:
    """Ranks reduce gradients together, so none may lack one for a part that its tokens did not reach."""
    trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return None
    first = output[0] if isinstance(output, tuple) else output
    first = first + sum(parameter.flatten()[:0].sum() for parameter in trained).to(first.dtype)  # type: ignore[union-attr]
    return (first, *output[1:]) if isinstance(output, tuple) else first
