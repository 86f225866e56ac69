"""Which stored tensors make up which parameters, by transformers' own conversions. They are not public."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from shardwise.model.stock import text_config
from shardwise.spec.architecture import Shapes

RECOMPUTED = re.compile(r"rotary_emb\.inv_freq|(^|\.)position_ids$")  # old saves have them, and transformers skips them


@dataclass
class Source:
    """Stored tensors that are converted together, such as the matrices of a layer's experts."""

    first: str  # of the parameters that they make
    converter: Any  # None for one tensor that is taken as it is
    parts: dict[str, str | None] = field(default_factory=dict)  # each with the converter's pattern that it matches
    shapes: Shapes = field(default_factory=dict)  # of the parameters; empty if the parts do not go together


class StoredNames:
    def __init__(self, stock: PreTrainedModel, stored: Shapes | None = None) -> None:
        """`stock` is an empty model. `stored` is what the files hold: by default, what `save_pretrained` writes."""
        self._stock, state = stock, stock.state_dict()
        self.stored = stored = stored or self.as_saved({name: tuple(value.shape) for name, value in state.items()})
        conversions = get_model_conversion_mapping(stock)
        self._renamings = renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

        sources: dict[str, Source] = {}
        self.unplaced: list[str] = []
        for part in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(part, renamings, converters, stock.base_model_prefix, state)
            if name not in state and part in state:
                name, pattern = part, None
            if name not in state or (name in sources and not (pattern and sources[name].converter)):
                self.unplaced.append(part)
            else:
                sources.setdefault(name, Source(name, by_pattern.get(pattern))).parts[part] = pattern
        self._used = [each for each in conversions if each.was_used()]

        self.sources: dict[str, Source] = {}  # by each parameter or buffer that they make
        for source in sources.values():
            with suppress(RuntimeError, ValueError, LookupError):
                source.shapes = _shapes(self.convert(source, lambda part: torch.empty(stored[part], device="meta")))
            self.sources |= dict.fromkeys(source.shapes or [source.first], source)

    def convert(self, source: Source, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if not source.converter:
            return {source.first: read(next(iter(source.parts)))}
        converter = copy.deepcopy(source.converter)
        for part, pattern in source.parts.items():
            converter.add_tensor(source.first, part, pattern, read(part))
        converted = converter.convert(source.first, model=self._stock, config=self._stock.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def revert(self, source: Source, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The way back from `convert`."""
        if not source.converter:
            return {next(iter(source.parts)): values[source.first]}
        self._stock._weight_conversions = self._used  # as `from_pretrained` leaves them for `save_pretrained`
        try:
            return revert_weight_conversion(self._stock, dict(values))
        finally:
            del self._stock._weight_conversions

    def as_saved(self, shapes: Shapes) -> Shapes:
        """What `save_pretrained` would make of these parameters."""
        empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        return _shapes(revert_weight_conversion(self._stock, empty))

    def for_peft(self, module: str) -> str | None:
        """The name under which peft, which renames an adapter's modules as if they were stored ones, finds this one."""
        source = self.sources.get(f"{module}.weight")
        stored = [part.removesuffix(".weight") for part in source.parts] if source else []
        for name in (module, *stored[:1]):
            if (
                not source
                or rename_source_key(f"{name}.lora_A.weight", self._renamings, [])[0] == f"{module}.lora_A.weight"
            ):
                return name
        return None

    def stays_in_fp32(self, name: str) -> bool:
        """Whatever dtype transformers loads the rest in, as some routers do."""
        return any(re.search(pattern, name) for pattern in self._stock._keep_in_fp32_modules_strict or ())

    def passed_over(self) -> list[str]:
        """Of the tensors that have no place in the model, those that it is known to come with."""
        patterns = [RECOMPUTED.pattern, *left_out_patterns(self._stock)]
        return [name for name in self.unplaced if any(re.search(pattern, name) for pattern in patterns)]


def left_out_patterns(stock: PreTrainedModel) -> list[str]:
    """What a model's files may hold beside it, such as the layers that predict further tokens."""
    text = text_config(stock.config)
    further = getattr(text, "num_mtp_layers", None) or getattr(text, "num_nextn_predict_layers", None) or 0
    numbers = [text.num_hidden_layers + layer for layer in range(further)]
    declared: Iterable[str] = stock._keys_to_ignore_on_load_unexpected or ()
    return [*declared, *(rf"\.layers\.{number}\." for number in numbers)]


def _shapes(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
