"""Brings each tensor's pieces together on the one rank that writes it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines.region import Region


class Assembly:
    """Every rank derives the same plan from what all ranks hold."""

    def __init__(self, regions_by_rank: list[dict[str, Region]], rank: int, group: Any) -> None:
        self._rank, self._group = rank, group
        holders: dict[str, dict[int, Region]] = {}
        for holder, regions in enumerate(regions_by_rank):
            for name, region in regions.items():
                holders.setdefault(name, {})[holder] = region
        self.shapes = {name: next(iter(holders[name].values())).shape for name in sorted(holders)}

        self._written_by: list[list[str]] = [[] for _ in regions_by_rank]
        self._senders: dict[str, dict[Region, int]] = {}
        loads = [0] * len(regions_by_rank)
        for name in sorted(self.shapes, key=lambda name: -math.prod(self.shapes[name])):
            writer = min(holders[name], key=loads.__getitem__)
            loads[writer] += math.prod(self.shapes[name])
            self._written_by[writer].append(name)
            # Of the ranks that hold the same region, the one nearest to the writer sends it.
            farthest_first = sorted(holders[name], key=lambda holder: -abs(holder - writer))
            self._senders[name] = {holders[name][holder]: holder for holder in farthest_first}
            if sum(region.numel for region in self._senders[name]) != math.prod(self.shapes[name]):
                raise ValueError(f"The ranks' regions of {name} do not add up to the whole tensor.")

    @property
    def own_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that this rank writes, in order."""
        return {name: self.shapes[name] for name in self._written_by[self._rank]}

    @property
    def own_pieces(self) -> dict[str, Region]:
        """The regions that this rank contributes."""
        return {
            name: region
            for name, senders in self._senders.items()
            for region, by in senders.items()
            if by == self._rank
        }

    def tensors(self, piece: Callable[[str], Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
        """Yields the tensors of `own_shapes`. All ranks must run it to its end, since it also feeds the others.

        `piece(name)` gives this rank's region in host memory. In each turn every rank gets one tensor, so all write
        at the same time.
        """
        for turn in range(max(map(len, self._written_by))):
            names = {writer: names[turn] for writer, names in enumerate(self._written_by) if turn < len(names)}
            sends = [
                dist.isend(piece(name), writer, self._group)
                for writer, name in names.items()
                if writer != self._rank and self._rank in self._senders[name].values()
            ]
            whole = self._receive(names[self._rank], piece, dtype) if self._rank in names else None
            for send in filter(None, sends):
                send.wait()
            if whole is not None:
                yield whole

    def _receive(self, name: str, piece: Callable[[str], Tensor], dtype: torch.dtype) -> Tensor:
        if list(self._senders[name].values()) == [self._rank]:
            return piece(name).view(self.shapes[name])
        whole = torch.empty(self.shapes[name], dtype=dtype)
        for region, sender in self._senders[name].items():
            values = piece(name) if sender == self._rank else torch.empty(region.sizes, dtype=dtype)
            if sender != self._rank:
                dist.recv(values, sender, self._group)
            region.of(whole).copy_(values)
        return whole
