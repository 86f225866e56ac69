"""What a step asks of the devices: from the real packing of some steps, or from full examples when there is no data."""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from shardwise.config import Config
from shardwise.config.schema.learning import Train
from shardwise.data.packing import pack
from shardwise.data.steps import Steps
from shardwise.data.store import TokenData, TokenStore
from shardwise.planner.flops import Work, attended_pairs, group_work
from shardwise.planner.limits import shares_prefixes
from shardwise.spec.architecture import Architecture

_SAMPLED_STEPS = 8
_SAMPLED_EXAMPLES = 256  # fewer steps are packed when they are large
_UNSEEN_MARGIN = 1.25  # a step that was not packed may hold a larger micro-batch


@dataclass(frozen=True)
class Load:
    """An average step."""

    total: Work  # over all replicas
    busiest: Work  # replicas wait for each other, so each micro-batch counts at its largest
    micro_batches: float
    largest: Work  # the micro-batch that decides memory
    most_micro_batches: int
    longest: int  # sequence


@dataclass(frozen=True)
class Workload:
    model: Architecture
    train: Train
    max_length: int
    share: bool
    folder: Path | None  # stands for the store in caches, which the trials of a sweep then share
    store: TokenStore | None = field(compare=False)

    @classmethod
    def of(cls, config: Config, model: Architecture, tokens: TokenData | None) -> "Workload":
        store = tokens.train if tokens else None
        folder = tokens.train.folder if tokens else None
        share = shares_prefixes(config, model)
        return cls(model, config.train, config.data.max_length, share, folder, store)

    @property
    def steps(self) -> int | None:
        return Steps(len(self.store), self.train).total if self.store else self.train.steps

    @cached_property
    def longest(self) -> int:
        return int(self.store.sequence_lengths().max()) if self.store else self.max_length

    def load(self, replicas: int, budget: int) -> Load:
        return _packed(self, replicas, budget) if self.store else self._assumed(replicas, budget)

    def _assumed(self, replicas: int, budget: int) -> Load:
        length = self.max_length
        example = Work(length, length, length - 1, attended_pairs(self.model, length))
        each = math.ceil(self.train.batch_size / replicas)
        count = math.ceil(each / max(1, budget // length))
        largest = example * math.ceil(each / count)
        return Load(example * self.train.batch_size, example * each, count, largest, count, length)


@lru_cache(maxsize=1024)
def _packed(workload: Workload, replicas: int, budget: int) -> Load:
    store = workload.store
    assert store is not None
    steps = Steps(len(store), workload.train)
    sampled = min(steps.total, _SAMPLED_STEPS, math.ceil(_SAMPLED_EXAMPLES / workload.train.batch_size))
    total = busiest = largest = Work()
    counts = []
    for step in range(1, sampled + 1):
        sequences = store.sequences(steps.examples(step))
        packed = pack(sequences, min(replicas, len(sequences)), budget, workload.share)  # the others are idle
        counts.append(len(packed[0]))
        for groups in zip(*packed, strict=True):
            works = [group_work(workload.model, group, workload.share) for group in groups if group]
            total = sum(works, total)
            busiest += _widest(works)
            largest = _widest([largest, *works])
    if sampled < steps.total:
        rows = max(workload.longest, min(budget, _UNSEEN_MARGIN * largest.rows))
        largest *= rows / largest.rows
    averages = total * (1 / sampled), busiest * (1 / sampled), sum(counts) / sampled
    return Load(*averages, largest, max(counts), workload.longest)


def _widest(works: list[Work]) -> Work:
    return Work(*map(max, zip(*(vars(work).values() for work in works), strict=True)))
