"""A step's sequences become micro-batches with no padding, balanced over the replicas.

In sorted order, the longest prefix that a sequence shares with any earlier one is the one it shares with its
neighbour. So a micro-batch is a sorted run of sequences, each adding only the tokens after that prefix.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from shardwise.data.dealing import Numbers, deal, sketch, sketch_order
from shardwise.data.peers import ALONE, Peers, as_table
from shardwise.data.store import NO_LABEL, Example, TokenSequence

# Attention sees every sequence's keys and values in full. This bounds them, as a multiple of the token budget.
MAX_EXPANSION = 4
# Up to here a step is sorted by its very tokens, which every rank must then read. Beyond, by sketches of them.
FEW_REPLICAS = 8

Group = list[TokenSequence]
Values = NDArray[np.float64]  # one for each of a step's sequences
# Their weights, once a forward pass has shown the summed cross-entropy of some. It is told the numbers of those.
LateWeights = Callable[[NDArray[np.int64], Values], Values]


@dataclass(frozen=True)
class MicroBatch:
    """A row is one computed token. Sequence i owns rows `query_ends[i - 1]:query_ends[i]`: its last tokens."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    query_ends: NDArray[np.int32]
    key_ends: NDArray[np.int32]
    key_rows: NDArray[np.int64] | None  # the row of each token of each sequence; None when nothing is shared
    label_rows: NDArray[np.int64]  # the row that predicts each label; a shared row may predict several
    labels: NDArray[np.int64]
    label_sequences: NDArray[np.int64]  # each label's sequence, by its number in the step
    label_weights: NDArray[np.float32]
    step_sequences: int = 1
    first_row: int = 0  # of the whole micro-batch, where a rank has only some
    late_weights: Callable[[Values], Values] | None = None  # times `label_weights`, from the sequences' losses

    def weighted(self, weights: Values | LateWeights) -> "MicroBatch":
        if callable(weights):
            own = np.unique(self.label_sequences[self.labels != NO_LABEL])
            return replace(self, late_weights=partial(weights, own))
        return replace(self, label_weights=self.label_weights * weights.astype(np.float32)[self.label_sequences])


def pack(sequences: Sequence[TokenSequence], replicas: int, budget: int, share: bool) -> list[list[Group]]:
    """For each replica, the same number of groups, some perhaps empty. A sequence over the budget goes alone."""
    return pack_together([[sequence] for sequence in sequences], replicas, budget, share)


def pack_together(examples: Sequence[Example], replicas: int, budget: int, share: bool) -> list[list[Group]]:
    """The same, but an example's sequences stay in one group."""
    if replicas <= FEW_REPLICAS:
        costs = _Costs(examples := _in_order(examples), share)
        owners = deal(np.array(costs.lengths, np.int64), np.array(costs.shared, np.int64), replicas)
    else:
        table = as_table([description(example, share) for example in examples], np.int32, 1)
        owners = deal_described(table, examples.__getitem__, replicas, share, ALONE)
    dealt: list[list[Example]] = [[] for _ in range(replicas)]
    for example, owner in zip(examples, owners.tolist(), strict=True):
        dealt[owner].append(example)
    return cut(dealt, budget, share)


def description(example: Example, share: bool) -> list[int]:
    """Its length, and then its sketch."""
    example = in_order(example)
    return [computed_tokens(example, share), *(sketch(example[0].tokens) if share else ())]


def deal_described(
    table: NDArray[np.int32], example: Callable[[int], Example], replicas: int, share: bool, peers: Peers
) -> Numbers:
    """The replica of each example that has a row of `description`. Each peer compares some neighbours."""
    order, with_previous = sketch_order(table[:, 1:]), np.zeros(len(table), np.int64)
    if share and len(table) > 1:
        own = peers.own(len(table) - 1)
        neighbours = [in_order(example(row)) for row in order[own.start : own.stop + 1].tolist()]
        with_previous[own.start + 1 : own.stop + 1] = _with_previous(neighbours, share)[1:]
        with_previous = peers.sum(with_previous)
    owners = np.empty_like(order)
    owners[order] = deal(table[order, 0].astype(np.int64), with_previous, replicas)
    return owners


def cut(
    dealt: Sequence[Sequence[Example]], budget: int, share: bool, most: Callable[[int], int] = lambda count: count
) -> list[list[Group]]:
    """Some replicas' examples into groups. From the number that these need, `most` gives the number for all."""
    costs = [_Costs(_in_order(own), share) for own in dealt]
    count = most(max(1, *(len(cost.split(budget)) for cost in costs)))
    packed = []
    for cost in costs:
        groups = [in_order(list(chain(*run))) for run in cost.split_evenly(count, budget)]
        # Sharded replicas wait for each other at every micro-batch, so line up the large ones.
        groups.sort(key=lambda group: -computed_tokens(group, share))
        packed.append(groups + [[] for _ in range(count - len(groups))])
    return packed


def units_of(examples: Sequence[Example], together: bool) -> Sequence[Example]:
    """For `pack_together`. Apart, a sequence with no label need not run."""
    return examples if together else [[each] for example in examples for each in example if label_count([each])]


def in_order(sequences: Group) -> Group:
    return sorted(sequences, key=_sort_key) if len(sequences) > 1 else sequences


def token_count(group: Group) -> int:
    """What it would take without sharing."""
    return computed_tokens(group, share=False)


def computed_tokens(group: Group, share: bool) -> int:
    return sum(len(sequence.tokens) for sequence in group) - sum(shared_lengths(group, share))


def label_count(sequences: Sequence[TokenSequence]) -> int:
    return sum(int(np.count_nonzero(sequence.labels[1:] != NO_LABEL)) for sequence in sequences)


def shared_lengths(group: Group, share: bool) -> list[int]:
    """How many leading tokens each sequence has in common with the one before it.

    Two that are the very same array, with other labels, are one sequence to any model.
    """

    def shared(before: TokenSequence, after: TokenSequence) -> int:
        if after.tokens is before.tokens and after.labels is not before.labels:
            return len(after.tokens)
        return common_prefix(before.tokens, after.tokens) if share else 0

    return [0] * bool(group) + [shared(*neighbours) for neighbours in pairwise(group)]


def without_tails(group: Group, share: bool) -> Group:
    """Each sequence's tokens end at the last that predicts a label or that the next shares. Its labels stay whole.

    Only where prefixes are shared, since that too relies on a token's result not depending on what follows it.
    """
    if not share or not group:
        return group

    def cut_short(sequence: TokenSequence, shared: int) -> TokenSequence:
        last_label = np.flatnonzero(sequence.labels != NO_LABEL).max(initial=2)  # a model is never given one token
        return sequence._replace(tokens=sequence.tokens[: max(last_label, shared)])

    return list(map(cut_short, group, [*shared_lengths(group, share)[1:], 0]))


def micro_batches(groups: Sequence[Group], share: bool, step: Sequence[TokenSequence]) -> list[MicroBatch]:
    """Of some of the groups that `pack` made of `step`."""
    numbers = {id(sequence): number for number, sequence in enumerate(step)}
    batches = (
        micro_batch(without_tails(group, share), share, [numbers[id(sequence)] for sequence in group])
        for group in groups
    )
    return [replace(batch, step_sequences=len(step)) for batch in batches]


def micro_batch(group: Group, share: bool, numbers: Sequence[int] = ()) -> MicroBatch:
    """An empty group becomes two tokens and no label, so that an idle replica takes the same path as a busy one."""
    if not group:
        idle = micro_batch([TokenSequence(np.zeros(2, np.int32), np.zeros(2, np.int32))], share=False)
        idle.labels[:], idle.label_weights[:] = NO_LABEL, 0
        return idle
    tokens, positions, key_rows, label_rows, labels = [], [], [], [], []
    rows, used = np.empty(0, np.int64), 0
    for sequence, shared in zip(group, shared_lengths(group, share), strict=True):
        if new := len(sequence.tokens) - shared:
            rows = np.concatenate([rows[:shared], np.arange(used, used + new)])
            used += new
            tokens.append(sequence.tokens[shared:])
            positions.append(np.arange(shared, shared + new))
            key_rows.append(rows)
        predicting = np.flatnonzero(sequence.labels[1:] != NO_LABEL)
        label_rows.append(rows[predicting])
        labels.append(sequence.labels[predicting + 1])
    key_ends = np.cumsum([len(part) for part in key_rows], dtype=np.int32)
    return MicroBatch(
        tokens=np.concatenate(tokens, dtype=np.int64),
        positions=np.concatenate(positions),
        query_ends=np.cumsum([len(part) for part in tokens], dtype=np.int32),
        key_ends=key_ends,
        key_rows=np.concatenate(key_rows) if key_ends[-1] > used else None,
        label_rows=np.concatenate(label_rows),
        labels=np.concatenate(labels, dtype=np.int64),
        label_sequences=np.repeat(np.array(numbers or [0] * len(group), np.int64), list(map(len, labels))),
        label_weights=np.ones(sum(map(len, labels)), np.float32),
    )


def common_prefix(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _sort_key(sequence: TokenSequence) -> bytes:
    return sequence.tokens.astype(">u4").tobytes()


def _in_order(examples: Sequence[Example]) -> list[Example]:
    return sorted(map(in_order, examples), key=lambda example: _sort_key(example[0]))


def _with_previous(examples: Sequence[Example], share: bool) -> list[int]:
    return [0] * bool(examples) + [shared_lengths([a[-1], b[0]], share)[1] for a, b in pairwise(examples)]


class _Costs:
    """Cuts a sorted list of examples into runs."""

    def __init__(self, ordered: list[Example], share: bool) -> None:
        self.ordered = ordered
        self.keys = [token_count(example) for example in ordered]
        self.lengths = [computed_tokens(example, share) for example in ordered]
        self.shared = _with_previous(ordered, share)

    def split(self, budget: int, max_keys: int | None = None) -> list[list[Example]]:
        max_keys = max_keys or MAX_EXPANSION * budget
        runs: list[list[Example]] = []
        computed = keys = 0
        for example, length, own_keys, shared in zip(self.ordered, self.lengths, self.keys, self.shared, strict=True):
            computed, keys = computed + length - shared, keys + own_keys
            if not runs or computed > budget or keys > max_keys:
                runs.append([])
                computed, keys = length, own_keys
            runs[-1].append(example)
        return runs

    def split_evenly(self, count: int, budget: int) -> list[list[Example]]:
        """At most `count` runs, the largest as small as can be."""
        max_keys = MAX_EXPANSION * budget
        least = bisect_left(range(budget), True, key=lambda size: len(self.split(size, max_keys)) <= count)
        return self.split(least, max_keys)
