"""Builds the model with no values in it. Engines lay it out first and then fill in only their own part."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch.nn.attention import activate_flash_attention_impl
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from shardwise.model.adapters import add_adapters
from shardwise.model.blueprint import Blueprint
from shardwise.model.matmul import tune_for_this_cpu
from shardwise.model.norm import fuse_norms
from shardwise.model.packed import ATTENTION, PackedModel
from shardwise.model.quantised import FourBit
from shardwise.spec.architecture import HEAD, Shapes
from shardwise.stored.quantisation import CONFIG_KEYS, four_bit_state
from shardwise.stored.tensors import has_own_head, has_weights, read_model_json, stored_tensors


def read_stock_config(
    folder: Path, skeleton: Path | None = None, attention: str | None = ATTENTION
) -> PreTrainedConfig:
    """Of the model as it is built here. Its weights decide the tie, unless a run's `skeleton` has recorded it."""
    stock_config = AutoConfig.from_pretrained(folder, trust_remote_code=False, attn_implementation=attention)
    if skeleton and skeleton.is_dir():
        stock_config.tie_word_embeddings = bool(read_model_json(skeleton / "config.json").get("tie_word_embeddings"))
    elif stock_config.tie_word_embeddings and has_own_head(folder, stock_config.model_type):
        stock_config.tie_word_embeddings = False
    for key in CONFIG_KEYS:  # the weights are unpacked here, not by transformers
        vars(stock_config).pop(key, None)
    if has_weights(folder):
        tensors = stored_tensors(folder)
        states = {name: four_bit_state(tensors, name) for name in tensors}
        stock_config.four_bit_weights = {name: list(FourBit.of(state)) for name, state in states.items() if state}
    return stock_config


def parameter_shapes(stock_config: PreTrainedConfig) -> Shapes:
    """Of the stock model. A tied head goes by the embedding's name."""
    parameters = dict(stock_model(stock_config, init_empty_weights()).named_parameters())
    tied = {HEAD} if stock_config.tie_word_embeddings else set()
    return {name: tuple(parameter.shape) for name, parameter in parameters.items() if name not in tied}


def stock_model(stock_config: PreTrainedConfig, placement: AbstractContextManager) -> PreTrainedModel:
    """Uninitialised; `placement` decides where its parameters live."""
    # Imported before `placement` is entered: DeepSpeed's would undo the decorators of classes defined inside it.
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(stock_config)]
    with placement, no_init_weights():
        return model_class(stock_config)


def meta_model(blueprint: Blueprint) -> PackedModel:
    """Parameters are on the meta device, in the dtypes that they will be stored in."""
    with init_empty_weights():
        model = packed_model(stock_model(blueprint.stock_config, nullcontext()), blueprint)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            dtype = blueprint.master_dtype if parameter.requires_grad else blueprint.compute_dtype
            parameter.data = parameter.to(dtype)
    model.tie()
    return model


def packed_model(stock: PreTrainedModel, blueprint: Blueprint) -> PackedModel:
    if blueprint.config.method.adapters:
        add_adapters(stock, blueprint)
    if "fused_norm" in blueprint.fast_paths:
        fuse_norms(stock, blueprint.architecture.paths.norm)
    if "flash_attention_3" in blueprint.fast_paths:
        activate_flash_attention_impl("FA3")
    model = PackedModel(stock, blueprint)
    tune_for_this_cpu(model, blueprint)
    return model


def allocate(model: PackedModel, storage: torch.device, compute: torch.device) -> None:
    """Gives a meta model uninitialised memory. Its buffers, the rotary frequencies, are real already."""
    buffers = dict(model.named_buffers())
    model.to_empty(device=storage)
    model.tie()
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(compute))
