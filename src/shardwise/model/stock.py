"""The stock model of a config, as transformers builds it."""

import copy
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from shardwise.private import unsaved_buffers
from shardwise.spec.architecture import Architecture
from shardwise.stored.changes import changed
from shardwise.stored.quantisation import CONFIG_KEYS
from shardwise.stored.tensors import read_model_json


def read_stock_config(folder: Path, trust: bool = False, architecture: Architecture | None = None) -> PreTrainedConfig:
    """`architecture` says whether the head is tied, and what a run changes."""
    stock_config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    if architecture and architecture.config_changes:
        settings = changed(read_model_json(folder / "config.json"), architecture.config_changes)
        stock_config = type(stock_config).from_dict(copy.deepcopy(settings))
    stock_config.trusted_code = str(folder) if trust else None
    if text_config(stock_config) is not stock_config:
        stock_config.text_config.dtype = None  # the wrapper would build its buffers in that one
    for each in (stock_config, text_config(stock_config)):
        each.return_dict, each.output_attentions, each.output_hidden_states = True, False, False
        if getattr(each, "output_router_logits", False):
            each.output_router_logits = False
        if architecture and not architecture.tied and getattr(each, "tie_word_embeddings", False):
            each.tie_word_embeddings = False
        for key in CONFIG_KEYS:  # the weights are unpacked here, not by transformers
            vars(each).pop(key, None)
    return stock_config


def text_config(stock_config: PreTrainedConfig) -> PreTrainedConfig:
    """Itself, unless it wraps a language model and towers for images or sound."""
    return getattr(stock_config, "text_config", None) or stock_config


def use_attention(stock_config: PreTrainedConfig, name: str) -> None:
    """Layers look it up at each call. The public way needs a model, and reads that model's source to see if it may."""
    stock_config._attn_implementation = name


def use_eager_experts(stock_config: PreTrainedConfig) -> None:
    stock_config._experts_implementation = "eager"


def without_noise(settings: dict[str, Any]) -> dict[str, Any]:
    """The changes to a config that turn off dropout and the like."""
    rates = {key: value for key, value in settings.items() if type(value) is float and 0 < value < 1}
    return {key: 0.0 for key in rates if re.search(r"drop|jitter|noise", key)}


def stock_class(stock_config: PreTrainedConfig) -> Any:
    """The one whose tensors the model's files hold. None if it is no language model that continues a text."""
    own = (getattr(stock_config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    if own and (folder := getattr(stock_config, "trusted_code", None)):
        return get_class_from_dynamic_module(own, folder)
    is_wrapper = text_config(stock_config) is not stock_config
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(stock_config), None) if is_wrapper else None
    return wrapper or MODEL_FOR_CAUSAL_LM_MAPPING.get(type(stock_config), None)


def stock_model(
    stock_config: PreTrainedConfig, placement: AbstractContextManager, without: Iterable[str] = ()
) -> PreTrainedModel:
    """Uninitialised; `placement` decides where its parameters live. `without` names modules to take out."""
    # Imported before `placement` is entered: DeepSpeed's would undo the decorators of classes defined inside it.
    model_class = stock_class(stock_config)
    with placement, no_init_weights():
        model = model_class(stock_config)
    for path in without:
        parent, _, child = path.rpartition(".")
        setattr(model.get_submodule(parent), child, None)
    return model


def empty_model(stock_config: PreTrainedConfig) -> PreTrainedModel:
    """Names and shapes alone, of the whole model, with its ties."""
    model = stock_model(stock_config, torch.device("meta"))
    model.tie_weights()
    return model


def decoder_in_causal_class(stock_config: PreTrainedConfig) -> str | None:
    """Its path, where `AutoModelForCausalLM` loads a wrapper's files into a class without the wrapper."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(stock_config), None)
    if text_config(stock_config) is stock_config or causal in (None, stock_class(stock_config)):
        return None
    with torch.device("meta"), no_init_weights():
        model = AutoModelForCausalLM.from_config(stock_config)
    holders = (path for path, module in model.named_modules() if model.get_input_embeddings() in module.children())
    return next(holders)


def saved_buffers(model: torch.nn.Module) -> list[str]:
    """Those that a model's files hold. It works the others out."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in unsaved_buffers(module)
    ]
