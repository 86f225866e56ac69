"""All that decides how a rank's model is built."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from transformers import PreTrainedConfig

from shardwise.config import Config
from shardwise.model.attention import ATTENTION
from shardwise.model.quantised import FourBit
from shardwise.model.stock import text_config, use_attention, use_eager_experts, without_noise
from shardwise.planner.limits import layout_of
from shardwise.spec.architecture import Architecture
from shardwise.spec.layout import Layout


@dataclass(frozen=True)
class Blueprint:
    config: Config  # for what is learned; how it is computed is in `layout`
    layout: Layout
    architecture: Architecture
    stock_config: PreTrainedConfig
    fast_paths: frozenset[str]  # those that have passed their check
    four_bit: Mapping[str, FourBit] = field(default_factory=dict)  # the weights that the base has in 4 bits already

    @classmethod
    def of(
        cls, config: Config, architecture: Architecture, stock_config: PreTrainedConfig, fast_paths: Iterable[str] = ()
    ) -> Self:
        return cls(config, layout_of(config, architecture), architecture, stock_config, frozenset(fast_paths))

    def config_to_build(self) -> PreTrainedConfig:
        """A copy, with the attention that the model runs with."""
        stock_config, model = copy.deepcopy(self.stock_config), self.architecture
        use_attention(stock_config, model.stock_attention if model.packing == "single" else ATTENTION)
        if any((each.inputs | each.outputs) % 8 for kind in model.kinds for each in kind.expert_matrices):
            use_eager_experts(stock_config)  # grouped products want rows of whole 16 bytes
        if not self.config.objective.spec.is_supervised:  # noise would blur the log-probabilities that it compares
            text_config(stock_config).update(without_noise(text_config(stock_config).to_dict()))
        return stock_config

    @property
    def compute_dtype(self) -> torch.dtype:
        return getattr(torch, self.layout.precision.compute)

    @property
    def master_dtype(self) -> torch.dtype:
        return getattr(torch, self.layout.precision.master)

    def without_masters(self) -> Self:
        """For an engine that keeps the master weights itself, beside a model that is all in the compute dtype."""
        precision = replace(self.layout.precision, master=self.layout.precision.compute)
        return replace(self, layout=replace(self.layout, precision=precision))
