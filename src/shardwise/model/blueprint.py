"""All that decides how a rank's model is built."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from transformers import PreTrainedConfig

from shardwise.config import Config
from shardwise.planner.limits import layout_of
from shardwise.spec.architecture import Architecture
from shardwise.spec.families import architecture_from
from shardwise.spec.layout import Layout


@dataclass(frozen=True)
class Blueprint:
    config: Config  # for what is learned; how it is computed is in `layout`
    layout: Layout
    architecture: Architecture
    stock_config: PreTrainedConfig
    fast_paths: frozenset[str]  # those that have passed their check

    @classmethod
    def of(cls, config: Config, stock_config: PreTrainedConfig, fast_paths: Iterable[str] = ()) -> Self:
        architecture = architecture_from(stock_config.to_dict(), config.model.name)
        return cls(config, layout_of(config, architecture), architecture, stock_config, frozenset(fast_paths))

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
