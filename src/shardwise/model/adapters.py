"""LoRA, through peft."""

import zlib
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.config import Config
from shardwise.model.batch import own_part
from shardwise.model.blueprint import Blueprint
from shardwise.model.quantised import NF4, QuantisedLinear
from shardwise.spec.architecture import Architecture, Projection
from shardwise.spec.tables import MethodSettings


def lora_config(config: Config, architecture: Architecture, stock: nn.Module, whole: bool = True) -> Any:
    """peft finds its targets by the ends of their paths, so each is as short as it can be without catching another.

    Unless it is `whole`, it leaves the experts and the tables to us.
    """
    from peft import LoraConfig
    from peft.utils.constants import DUMMY_TARGET_MODULES

    method = config.method
    matrices = {each for kind in architecture.kinds for each in kind.adapted_experts(method)}
    adapted = {path: each for path, each in architecture.adapted(method).items() if each not in matrices}
    others = [path for path, _ in stock.named_modules() if path not in adapted]
    # In a mixture, peft takes the MLP's names to mean the experts too.
    taken = {path.rpartition(".")[2] for path in others if path.startswith(architecture.paths.layers)}
    taken |= {each.name for each in adapted.values() if each.block == "mlp" and architecture.has_experts}
    targets = list(dict.fromkeys(each.path if each.name in taken else each.name for each in adapted.values()))
    ends = tuple(f".{target}" for target in targets)
    trained = architecture.trained_tables(method) if whole else {}
    tables = {
        name.split(".")[-2] for name in (*trained, *architecture.ties) if architecture.ties.get(name, name) in trained
    }
    return LoraConfig(
        r=method.rank,
        lora_alpha=method.lora_alpha,
        lora_dropout=method.dropout,
        target_modules=targets or (DUMMY_TARGET_MODULES if tables and not matrices else []),
        exclude_modules=[path for path in others if path.endswith(ends)] or None,
        target_parameters=sorted({each.path for each in matrices}) if whole and matrices else None,
        modules_to_save=sorted(tables) or None,
        ensure_weight_tying=bool(tables) and architecture.tied,
        fan_in_fan_out=any(each.is_transposed for each in adapted.values()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=config.model.name,
        revision=config.model.revision,
    )


def peft_names(architecture: Architecture, method: MethodSettings) -> dict[str, str]:
    """Each adapter weight's name in peft's files. It wraps the experts' module once for each of its matrices."""
    names = {name: name for name in architecture.adapter_shapes(method)}
    for at, layer in architecture.named_layers().items():
        matrices = {each.path for each in layer.adapted_experts(method)}
        wrapped = [path for path in layer.shapes if path in matrices]
        for (index, path), half in product(enumerate(wrapped), ("lora_A.weight", "lora_B.weight")):
            owner = path.rpartition(".")[0]
            outer = [later for later in wrapped[index + 1 :] if later.rpartition(".")[0] == owner]
            names[f"{at}.{path}.{half}"] = f"{at}.{owner}.{'base_layer.' * len(outer)}{half}"
    return {name: f"base_model.model.{stored}" for name, stored in names.items()}


def plain_name(name: str) -> str:
    """Of a parameter in a model with adapters: as the base model's files and our checkpoints have it."""
    return name.replace(".base_layer.", ".").replace(".default.", ".").replace(":", ".")


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float, is_transposed: bool) -> Tensor:
    """A matrix, or each expert's, with its adapter added."""
    if weight.ndim == 3:
        down, up = down.view(len(weight), -1, down.shape[1]), up.view(len(up), -1, len(weight)).permute(2, 0, 1)
    factors = (down.mT, up.mT) if is_transposed else (up, down)
    return (torch.baddbmm if weight.ndim == 3 else torch.addmm)(weight, *factors, alpha=scale)


def add_adapters(model: Any, blueprint: Blueprint) -> None:
    from peft import inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    method, settings = blueprint.config.method, lora_config(blueprint.config, blueprint.architecture, model, False)
    model.requires_grad_(False)
    if settings.target_modules:
        inject_adapter_in_model(settings, model)
    for path, layer in blueprint.architecture.named_layers().items():
        for matrix in layer.adapted_experts(method):
            owner = model.get_submodule(f"{path}.{matrix.path}".rpartition(".")[0])
            _adapt_experts(owner, matrix, method.rank * layer.experts, method.lora_alpha / method.rank)
    _train_tables(model, blueprint)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only cast it back
            if "fused_adapter" in blueprint.fast_paths:
                fuse_adapter(module)
    if blueprint.config.method.spec.quantised:
        _quantise_linears(model, blueprint)


def _train_tables(model: Any, blueprint: Blueprint) -> None:
    architecture, dtype = blueprint.architecture, blueprint.compute_dtype
    trained = architecture.trained_tables(blueprint.config.method)
    for name in (*trained, *(second for second, first in architecture.ties.items() if first in trained)):
        model.get_parameter(name).requires_grad_(True)
    if architecture.paths.embedding_weight in trained:  # its master weights are wider than the frozen layers'
        model.get_submodule(architecture.paths.embedding).register_forward_hook(lambda _, __, rows: rows.to(dtype))


def _adapt_experts(experts: nn.Module, matrix: Projection, rank: int, scale: float) -> None:
    """peft does the same sum, but swaps the module's class and parameters at each call, which no engine allows."""
    down, up = (f"{matrix.name}:lora_{half}:weight" for half in "AB")  # a parameter's own name cannot have a dot
    experts.register_parameter(down, nn.Parameter(torch.empty(rank, matrix.inputs)))
    experts.register_parameter(up, nn.Parameter(torch.empty(matrix.outputs, rank)))
    inner = experts.forward

    def forward(*args: Any, **options: Any) -> Any:
        parts = (getattr(experts, name) for name in (matrix.name, down, up))
        vars(experts)[matrix.name] = merged(*parts, scale, matrix.is_transposed)  # type: ignore[call-arg]
        try:
            return inner(*args, **options)
        finally:
            del vars(experts)[matrix.name]

    experts.forward = forward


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
    stored, fused = blueprint.four_bit, "fused_dequantise" in blueprint.fast_paths
    for path, projection in blueprint.architecture.projections.items():
        if projection.is_quantisable and (form := stored.get(f"{path}.weight") if stored else NF4):
            linear = f"{path}.base_layer" if hasattr(model.get_submodule(path), "base_layer") else path
            settings = blueprint.compute_dtype, form, fused, projection.is_transposed
            model.set_submodule(linear, QuantisedLinear(model.get_submodule(linear), *settings))
