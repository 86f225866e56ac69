"""What a step asks of the devices: from the real packing of some steps, or from full examples when there is no data."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from shardwise.config import Config
from shardwise.config.schema.learning import Train
from shardwise.data.dataset import Dataset
from shardwise.data.packing import in_order, pack_together, units_of
from shardwise.data.steps import Steps, steps_without_data
from shardwise.data.store import TokenData, TokenStore
from shardwise.planner.flops import Work, attended_pairs, group_work
from shardwise.planner.limits import keeps_examples_together, shares_prefixes
from shardwise.spec.architecture import Architecture
from shardwise.spec.tables import ObjectiveSpec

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
    late_weights: bool = False  # the labels' weights follow from their losses
    scoring_passes: int = 0  # forward only, and over as much again
    reference_passes: float = 0  # likewise, but once in a run


@dataclass(frozen=True)
class Workload:
    model: Architecture
    train: Train
    objective: ObjectiveSpec
    max_length: int
    share: bool
    folder: Path | None  # stands for the store in caches, which the trials of a sweep then share
    store: TokenStore | None = field(compare=False)
    held_out: int = 0  # examples

    @classmethod
    def of(cls, config: Config, model: Architecture, tokens: TokenData | None) -> "Workload":
        data = (tokens.train.folder, tokens.train, len(tokens.eval or ())) if tokens else (None, None, 0)
        return cls(
            model, config.train, config.objective.spec, config.data.max_length, shares_prefixes(config, model), *data
        )

    @property
    def steps(self) -> int | None:
        return self.order.total if self.store else steps_without_data(self.train, self.max_length)

    @cached_property
    def order(self) -> Steps:
        assert self.store
        return Steps.of(self.store, self.train)

    @property
    def step_examples(self) -> int:
        """A budget of tokens takes as many as fill the step."""
        if not self.train.tokens:
            return self.train.batch_size
        examples = len(self.store) / self.order.per_epoch if self.store else self.train.batch_size / self._sides
        return math.ceil(examples)

    @property
    def _sides(self) -> int:
        return 2 if self.objective.rows in ("pairs", "any") else 1

    @cached_property
    def longest(self) -> int:
        return self.store.extremes.longest if self.store else self.max_length

    @cached_property
    def dataset(self) -> Dataset:
        assert self.store
        return Dataset(self.store, self.objective, self.max_length, self.train)

    @property
    def keeps_together(self) -> bool:
        return keeps_examples_together(self.objective, self.model.packing != "single")

    @cached_property
    def largest_example(self) -> Work:
        """Of those that are kept together. Each goes through whole, whatever the budget."""
        if not (self.keeps_together and self.store):
            return Work()
        items = self.dataset.items(self.store.extremes.examples)
        return _widest([group_work(self.model, in_order(item.sequences), self.share) for item in items])

    def load(self, replicas: int, budget: int) -> Load:
        load = _packed(self, replicas, budget) if self.store else self._assumed(replicas, budget)
        mismatches = 1 if self.objective.has_mismatches else 0  # KTO's: the step's prompts, and replies like its own
        weighing = 0 if self.objective.is_supervised or self.keeps_together else 1
        examples = len(self.store) + self.held_out if self.store else self.step_examples * (self.steps or 0)
        references = (1 + mismatches) * examples if self.objective.has_reference else 0
        return replace(
            load,
            late_weights=self.keeps_together,
            scoring_passes=mismatches + weighing,
            reference_passes=references / self.step_examples,
        )

    def _assumed(self, replicas: int, budget: int) -> Load:
        length, sides = self.max_length, self._sides
        sequence = Work(length, length, length - 1, attended_pairs(self.model, length))
        unit = sides if self.keeps_together else 1  # sequences that go into one micro-batch
        units = self.step_examples * sides // unit
        each = math.ceil(units / replicas)
        count = math.ceil(each / max(1, budget // (length * unit)))
        largest = sequence * (unit * math.ceil(each / count))
        return Load(sequence * (unit * units), sequence * (unit * each), count, largest, count, length)


@lru_cache(maxsize=1024)
def _packed(workload: Workload, replicas: int, budget: int) -> Load:
    steps = workload.order
    sampled = min(steps.total, _SAMPLED_STEPS, math.ceil(_SAMPLED_EXAMPLES / workload.step_examples))
    total = busiest = largest = Work()
    counts = []
    for step in range(1, sampled + 1):
        units = units_of(
            [item.sequences for item in workload.dataset.items(steps.examples(step))], workload.keeps_together
        )
        packed = pack_together(units, min(replicas, len(units)), budget, workload.share)  # the others are idle
        counts.append(len(packed[0]))
        for groups in zip(*packed, strict=True):
            works = [group_work(workload.model, group, workload.share) for group in groups if group]
            total = sum(works, total)
            busiest += _widest(works)
            largest = _widest([largest, *works])
    if sampled < steps.total:
        rows = max(workload.longest, min(budget, _UNSEEN_MARGIN * largest.rows), largest.rows)
        largest = _widest([largest * (rows / largest.rows), workload.largest_example])
    averages = total * (1 / sampled), busiest * (1 / sampled), sum(counts) / sampled
    return Load(*averages, largest, max(counts), workload.longest)


def _widest(works: list[Work]) -> Work:
    return Work(*map(max, zip(*(vars(work).values() for work in works), strict=True)))
