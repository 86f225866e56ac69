"""A model's twin: its class and its kinds of layer, but small, and with random weights."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedConfig, PreTrainedModel

from shardwise.admission import shrink
from shardwise.admission.parts import find_paths, find_towers, layer_kinds
from shardwise.data.store import TokenSequence
from shardwise.errors import first_line
from shardwise.model.compare import TOLERANCES, difference
from shardwise.model.stock import empty_model, saved_buffers, stock_model, text_config, use_attention, use_eager_experts

_MOST_PARAMETERS = 150_000_000
_ROUNDING, _STEADY, _MOST_HALVINGS = 1e-7, TOLERANCES[torch.float32] / 10, 4
_PREFIX, _ENDINGS = 11, (18, 2, 10)  # tokens


class NoTwinError(Exception):
    """No small config of the kind runs."""


class Twin:
    trained: Mapping[str, Tensor] = MappingProxyType({})  # as an engine asks its `Weights`; a twin has no checkpoint

    def __init__(self, stock_config: PreTrainedConfig) -> None:
        """Raises whatever the stock code does."""
        self.config, self.empty = stock_config, empty_model(stock_config)
        self.paths = find_paths(self.empty)
        towers = find_towers(self.empty, self.paths)
        size = sum(value.numel() for name, value in self.empty.named_parameters() if not name.startswith(towers))
        if size > _MOST_PARAMETERS:
            raise NoTwinError(f"it still has {size:,} parameters")
        self.stock = _random_model(stock_config, towers)
        self._has_dynamic_rope = any("dynamic" in str(getattr(each, "rope_type", "")) for each in self.stock.modules())
        self.sequences = _sequences(stock_config)
        with torch.no_grad():
            if not self.logits(self.sequences[0].tokens).isfinite().all():
                raise NoTwinError("its logits are not finite")

    def logits(self, tokens: np.ndarray) -> Tensor:
        if self._has_dynamic_rope:  # which keeps a longer sequence's frequencies until a short one comes
            self.stock(input_ids=torch.from_numpy(tokens[:1]).long()[None], use_cache=False)
        return self.stock(input_ids=torch.from_numpy(tokens).long()[None], use_cache=False).logits[0].float()

    def loss(self, sequence: TokenSequence) -> Tensor:
        labels = torch.from_numpy(sequence.labels[1:]).long()
        return cross_entropy(self.logits(sequence.tokens)[:-1], labels, reduction="sum")

    @cached_property
    def is_noisy(self) -> bool:
        """In training."""
        self.stock.train()
        with torch.no_grad():
            return not torch.equal(*(self.logits(self.sequences[0].tokens) for _ in range(2)))

    @cached_property
    def expected(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Each sequence's loss, and the gradients of their sum."""
        return self._run()

    def _run(self) -> tuple[Tensor, dict[str, Tensor]]:
        self.stock.train(not self.is_noisy).zero_grad()
        losses = torch.stack([self.loss(sequence) for sequence in self.sequences])
        losses.sum().backward()
        named = self.stock.named_parameters(remove_duplicate=False)
        gradients = {name: value.grad for name, value in named if value.grad is not None}
        self.stock.zero_grad()
        return losses.detach(), gradients

    def steady(self) -> None:
        """Large random weights show a fault best, but with some the gradients are all magnified rounding."""
        for _ in range(_MOST_HALVINGS):
            before = self._run()
            with torch.no_grad():
                for parameter in self.stock.parameters():
                    parameter.mul_(1 + _ROUNDING * torch.randn_like(parameter))
            if difference([list(self.expected[1].values())], [list(before[1].values())]) < _STEADY:
                return
            del self.expected
            with torch.no_grad():
                for parameter in self.stock.parameters():
                    parameter.mul_(0.5 if parameter.ndim == 1 else 0.8)

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """As an engine asks for its weights."""
        return self._state[name].view(shape)

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        return self.stock.state_dict()


def find_twin(real: PreTrainedModel) -> tuple[Twin, bool]:
    """Also whether the model itself is noisy, which its twin is spared where a setting allows."""
    problem = "it has no layers"
    for settings in _shallow_settings(real):
        try:
            twin = Twin(shrink.config_of(real.config, settings))
        except Exception as error:  # a guess that is wrong can fail in any way
            problem = first_line(error)
            continue
        is_noisy, quiet = twin.is_noisy, shrink.quiet_and_capped(settings)
        lengths = shrink.lengths(quiet)
        for keys in [lengths, *([key] for key in lengths), []]:
            with suppress(Exception):
                shorter = shrink.shortened(quiet, keys)
                if shorter != settings:
                    twin, settings = Twin(shrink.config_of(real.config, shorter)), shorter
                quiet = shorter
                if keys == lengths:
                    break
        twin.steady()
        return twin, is_noisy
    if sum(parameter.numel() for parameter in real.parameters()) <= _MOST_PARAMETERS:
        Twin(real.config)  # if the model itself does not run, that is the thing to say
    raise NoTwinError(problem)


def _shallow_settings(real: PreTrainedModel) -> Iterator[shrink.Settings]:
    """With as few layers as hold one of each kind, and then with all."""
    paths, text = find_paths(real), text_config(real.config)
    kinds = layer_kinds(real, paths)
    depth = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    narrow = list(shrink.narrow_settings(real.config))
    for settings in narrow:
        with suppress(Exception):
            shallow = shrink.with_depth(settings, text, depth)
            if (
                depth < len(kinds)
                and layer_kinds(empty_model(shrink.config_of(real.config, shallow)), paths) == kinds[:depth]
            ):
                yield shallow
        yield settings


def _random_model(stock_config: PreTrainedConfig, towers: tuple[str, ...]) -> PreTrainedModel:
    """Eager throughout. Constants, such as biases and saved buffers, are moved off their defaults."""
    stock_config = copy.deepcopy(stock_config)
    use_attention(stock_config, "eager")
    use_eager_experts(stock_config)
    stock = stock_model(stock_config, init_empty_weights(), without=towers)
    for module in stock.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(empty.shape), empty.requires_grad))
    torch.manual_seed(0)
    stock.initialize_weights()
    stock.tie_weights()
    with torch.no_grad():
        vectors = [buffer for buffer in map(stock.get_buffer, saved_buffers(stock)) if buffer.ndim < 2]  # not masks
        for tensor in (*stock.parameters(), *vectors):
            if tensor.ndim > 1 and min(tensor.shape[-2:]) > 1:
                tensor.normal_(std=max(tensor.shape[-2:]) ** -0.5)
            elif tensor.is_floating_point():
                tensor.add_(0.1 * torch.randn_like(tensor))
    return stock.eval()


def _sequences(stock_config: PreTrainedConfig) -> list[TokenSequence]:
    """They begin alike, and have no token that the config gives a meaning."""
    settings = stock_config.to_dict() | text_config(stock_config).to_dict()
    special = [value for key, value in settings.items() if re.search(r"(token_id|_index)$", key) and type(value) is int]
    ordinary, random = np.setdiff1d(np.arange(text_config(stock_config).vocab_size), special), np.random.RandomState(0)
    prefix = random.choice(ordinary, _PREFIX)
    rows = (np.concatenate([prefix, random.choice(ordinary, length)]).astype(np.int32) for length in _ENDINGS)
    return [TokenSequence(row, row) for row in rows]
