"""LoRA, through peft."""

import zlib
from typing import Any

import torch
from torch import Tensor

from shardwise.config import Config
from shardwise.model.batch import own_part
from shardwise.model.blueprint import Blueprint
from shardwise.model.quantised import NF4, FourBit, QuantisedLinear
from shardwise.spec.architecture import Architecture


def lora_config(config: Config, architecture: Architecture) -> Any:
    from peft import LoraConfig

    method = config.method
    return LoraConfig(
        r=method.rank,
        lora_alpha=method.lora_alpha,
        lora_dropout=method.dropout,
        target_modules=[projection.name for projection in architecture.layer.adapted(method)],
        task_type="CAUSAL_LM",
        base_model_name_or_path=config.model.name,
        revision=config.model.revision,
    )


def add_adapters(model: Any, blueprint: Blueprint) -> None:
    from peft import inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    inject_adapter_in_model(lora_config(blueprint.config, blueprint.architecture), model)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only cast it back
            if "fused_adapter" in blueprint.fast_paths:
                fuse_adapter(module)
    if blueprint.config.method.spec.quantised:
        _quantise_linears(model, blueprint)


def fuse_adapter(layer: Any) -> None:
    layer.lora_variant["default"] = _AddedInTheProduct()


class _AddedInTheProduct:
    """A variant, in peft's sense, of plain LoRA. peft's own writes the second product, scales it, and then adds it."""

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        low = module.lora_A[active_adapter](module.lora_dropout[active_adapter](x))
        up, scale = own_part(module.lora_B[active_adapter].weight), module.scaling[active_adapter]
        return torch.addmm(result.flatten(0, -2), low.flatten(0, -2), up.T, alpha=scale).view(result.shape)


def initial_adapter(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """As peft would draw it, but from the name, so that it cannot depend on the device or the layout."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def _quantise_linears(model: Any, blueprint: Blueprint) -> None:
    """A base that is stored in 4 bits keeps its own format, and the layers that it left unquantised."""
    stored, fused = getattr(model.config, "four_bit_weights", None), "fused_dequantise" in blueprint.fast_paths
    for path in blueprint.architecture.projections:
        if form := stored.get(f"{path}.weight") if stored else NF4:
            linear = f"{path}.base_layer" if hasattr(model.get_submodule(path), "base_layer") else path
            quantised = QuantisedLinear(model.get_submodule(linear), blueprint.compute_dtype, FourBit(*form), fused)
            model.set_submodule(linear, quantised)
