"""Finding a stock model's parts by what they are, whatever they are called."""

import re
from collections.abc import Hashable

from torch import nn
from transformers import PreTrainedModel

from shardwise.model.stock import text_config
from shardwise.spec.architecture import ModulePaths


def find_paths(stock: PreTrainedModel) -> ModulePaths:
    """All but the last norm, which shows only when the model runs."""
    names = {module: name for name, module in stock.named_modules()}
    embedding = names[stock.get_input_embeddings()]
    is_wrapper = text_config(stock.config) is not stock.config
    inside = _model_around(stock, embedding) if is_wrapper else ""
    lists = [each for each in stock.get_submodule(inside).modules() if isinstance(each, nn.ModuleList)]
    layers = names[max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))]
    return ModulePaths(
        _model_around(stock, layers), embedding, layers, "", names.get(stock.get_output_embeddings(), "")
    )


def find_towers(stock: PreTrainedModel, paths: ModulePaths) -> tuple[str, ...]:
    """Whatever a wrapper has beside its language model and head."""
    if text_config(stock.config) is stock.config:
        return ()
    kept = (f"{paths.decoder}.", f"{paths.head}.")
    on_the_way = {path[: match.start()] for path in kept for match in re.finditer(r"\.", path[:-1])} | {""}
    children = (
        f"{path}.{name}".lstrip(".") for path in on_the_way for name, _ in stock.get_submodule(path).named_children()
    )
    return tuple(sorted(name for name in children if name not in on_the_way and f"{name}." not in kept))


def layer_kinds(stock: PreTrainedModel, paths: ModulePaths) -> list[Hashable]:
    """For each layer, all that can be said of it without a size."""
    layers = stock.get_submodule(paths.layers)
    settings = sorted(text_config(stock.config).to_dict().items())
    by_layer = [each for _, each in settings if isinstance(each, list) and len(each) == len(layers)]
    kinds = [each for each in by_layer if all(isinstance(value, str | bool) for value in each)]

    def switches(module: nn.Module) -> Hashable:
        public = {name: value for name, value in vars(module).items() if name != "training" and name[0] != "_"}
        return frozenset(
            (name, value if isinstance(value, str | bool) else bool(value))
            for name, value in public.items()
            if isinstance(value, str | bool | int | None) and not re.search(r"idx|index|layer_(id|number)", name)
        )

    return [
        (
            tuple(kind[number] for kind in kinds),
            frozenset((unnumbered(name), type(each).__name__, switches(each)) for name, each in layer.named_modules()),
        )
        for number, layer in enumerate(layers)
    ]


def unnumbered(path: str) -> str:
    """A twin has fewer of whatever is numbered."""
    return re.sub(r"(^|\.)\d+(?=\.|$)", r"\1*", path)


def blocks_of(layer: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Its children, and those of the lists among them."""
    blocks: dict[str, nn.Module] = {}
    for name, child in layer.named_children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        blocks |= blocks_of(child, f"{prefix}{name}.") if is_list else {f"{prefix}{name}": child}
    return blocks


def _model_around(stock: PreTrainedModel, path: str) -> str:
    """The innermost model that holds a module."""
    while path := path.rpartition(".")[0]:
        if isinstance(stock.get_submodule(path), PreTrainedModel):
            break
    return path
