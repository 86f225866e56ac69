"""An `Architecture` from an empty model, which has the sizes, and from what its twin was seen to do."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardwise.admission.layers import describe_layer
from shardwise.admission.parts import find_paths, find_towers, layer_kinds, unnumbered
from shardwise.admission.twin import Twin
from shardwise.admission.watch import Behaviour
from shardwise.model.names import StoredNames, left_out_patterns
from shardwise.model.stock import saved_buffers, text_config
from shardwise.spec.architecture import Architecture, Layer, ModulePaths

_SCALED_ROPES = ("linear", "dynamic", "yarn")  # other kinds, such as Llama 3's, state the length after scaling


def describe(stock: PreTrainedModel, twin: Twin | None, seen: Behaviour | None) -> Architecture:
    """Without a twin, every parameter is taken to learn, and every linear layer to be one."""
    paths, text = find_paths(stock), text_config(stock.config)
    paths, towers = replace(paths, norm=_last_norm(stock, paths, seen)), find_towers(stock, paths)
    layers = _layers(stock, paths, twin, seen)
    kinds = tuple(dict.fromkeys(layers))

    absent = tuple(f"{tower}." for tower in towers)
    named = {
        name: value for name, value in stock.named_parameters(remove_duplicate=False) if not name.startswith(absent)
    }
    first_names = {value: name for name, value in sorted(named.items(), key=lambda item: _precedence(item[0], paths))}
    ties = {name: first_names[value] for name, value in named.items() if first_names[value] != name}
    outside = {
        name: tuple(value.shape) or (1,)
        for name, value in named.items()
        if name not in ties and not name.startswith(f"{paths.layers}.")
    }
    learning = seen and {unnumbered(name) for name in seen.learning}
    frozen = tuple(name for name in outside if learning and unnumbered(name) not in learning)

    names, embedding = StoredNames(stock), stock.get_submodule(paths.embedding)
    tables = [name for name in (paths.embedding_weight, paths.head_weight) if name in names.sources]
    stored_names = {name: part for name in tables if (part := next(iter(names.sources[name].parts))) != name}
    positions, ropes = _stated_positions(text), list(_ropes(getattr(text, "rope_parameters", None) or {}))
    untrained = towers, frozen, saved_buffers(stock), left_out_patterns(stock), *(kind.frozen for kind in kinds)
    return Architecture(
        model_type=stock.config.model_type,
        vocab=len(named.get(paths.head_weight, embedding.weight)),
        hidden=layers[0].hidden,
        kinds=kinds,
        order=tuple(map(kinds.index, layers)),
        outside=outside,
        paths=paths,
        ties=ties,
        frozen_outside=frozen,
        stored_names=stored_names,
        towers=towers,
        has_untrained_tensors=any(untrained),
        length_dependent_rope=any(re.search("dynamic|longrope", rope.get("rope_type", "")) for rope in ropes),
        positions=positions and max([positions, *(_scaled_positions(positions, rope) for rope in ropes)]),
        has_position_table=bool(positions and not ropes and _has_table(stock, paths, positions)),
    )


def _layers(stock: PreTrainedModel, paths: ModulePaths, twin: Twin | None, seen: Behaviour | None) -> list[Layer]:
    """Each goes by the twin's layer of its number, or else of its kind."""
    kinds, described = layer_kinds(stock, paths), dict[Any, Layer]()
    depth = len(twin.stock.get_submodule(paths.layers)) if twin else len(kinds)
    layers = []
    for number, layer in enumerate(stock.get_submodule(paths.layers)):
        alike = number if depth == len(kinds) else kinds.index(kinds[number])
        key = kinds[number], tuple((name, value.shape) for name, value in layer.named_parameters())
        if key not in described:
            described[key] = describe_layer(stock, paths, number, twin, seen, alike)
        layers.append(described[key])
    return layers


def _precedence(name: str, paths: ModulePaths) -> tuple[bool, bool]:
    """Of a shared parameter's names, the last in this order is the one that it goes by."""
    return not name.startswith(f"{paths.head}."), name == paths.embedding_weight


def _last_norm(stock: PreTrainedModel, paths: ModulePaths, seen: Behaviour | None) -> str:
    calls = list(seen.calls if seen else ())
    after_layers = calls[max((at for at, path in enumerate(calls) if path.startswith(f"{paths.layers}.")), default=0) :]
    beside = [path for path in after_layers if path.rpartition(".")[0] == paths.layers.rpartition(".")[0]]
    return next((path for path in reversed(beside) if "Norm" in type(stock.get_submodule(path)).__name__), "")


def _stated_positions(text: Any) -> int | None:
    positions = getattr(text, "max_position_embeddings", None)
    return positions if isinstance(positions, int) and positions > 0 else None


def _ropes(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One, or one for each type of layer."""
    if nested := [value for value in settings.values() if isinstance(value, dict)]:
        yield from nested
    elif settings:
        yield settings


def _scaled_positions(stated: int, rope: dict[str, Any]) -> int:
    if rope.get("rope_type") not in _SCALED_ROPES:
        return stated
    return int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1))


def _has_table(stock: PreTrainedModel, paths: ModulePaths, positions: int) -> bool:
    """With a row for each position, and perhaps a few for padding."""
    tokens = stock.get_submodule(paths.embedding)
    tables = [each.weight for each in stock.modules() if isinstance(each, nn.Embedding) and each is not tokens]
    return any(table.ndim == 2 and 0 <= len(table) - positions <= 2 for table in (*tables, *stock.buffers()))
