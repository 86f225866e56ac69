from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.config.schema.learning import Train
from shardwise.data.packing import (
    MAX_EXPANSION,
    computed_tokens,
    label_count,
    micro_batch,
    micro_batches,
    pack,
    without_tails,
)
from shardwise.data.steps import Steps
from shardwise.data.store import NO_LABEL, TokenSequence, write_store

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@st.composite
def sequences(draw):
    """Few different tokens, so that prefixes, copies and sequences inside others are common."""
    tokens = draw(st.sampled_from([[], [1] * 6, [1, 1, 300]])) + draw(
        st.lists(st.integers(0, 2), min_size=2, max_size=9)
    )
    labels = [token if draw(st.booleans()) else NO_LABEL for token in tokens]
    return TokenSequence(np.array(tokens, np.int32), np.array(labels, np.int32))


steps = st.lists(sequences(), max_size=14)
layouts = {"replicas": st.integers(1, 5), "budget": st.integers(1, 60), "share": st.booleans()}


def predictions(batch):
    """Each label with the tokens that its row attends to, rebuilt from the micro-batch alone."""
    rows = np.arange(len(batch.tokens)) if batch.key_rows is None else batch.key_rows
    history = {}
    for keys, own in zip(np.split(rows, batch.key_ends[:-1]), np.diff(batch.query_ends, prepend=0), strict=True):
        for position in range(len(keys) - own, len(keys)):
            assert batch.positions[keys[position]] == position
            history[keys[position]] = tuple(batch.tokens[keys[: position + 1]])
    assert list(history) == list(range(len(batch.tokens)))
    return [
        (history[row], label) for row, label in zip(batch.label_rows, batch.labels, strict=True) if label != NO_LABEL
    ]


@seeded
@given(step=steps, **layouts)
def test_every_sequence_is_packed_once_within_the_budget(step, replicas, budget, share):
    packed = pack(step, replicas, budget, share)
    groups = [group for replica in packed for group in replica]
    assert len(packed) == replicas
    assert len({len(replica) for replica in packed}) == 1
    assert Counter(id(sequence) for group in groups for sequence in group) == Counter(map(id, step))
    for group in filter(None, groups):
        batch = micro_batch(group, share)
        assert len(batch.tokens) == computed_tokens(group, share)
        assert len(group) == 1 or (len(batch.tokens) <= budget and batch.key_ends[-1] <= MAX_EXPANSION * budget)


@seeded
@given(step=steps, **layouts)
def test_every_layout_predicts_the_same_labels_from_the_same_tokens(step, replicas, budget, share):
    expected = Counter(
        (tuple(tokens[:index]), labels[index])
        for tokens, labels in step
        for index in range(1, len(tokens))
        if labels[index] != NO_LABEL
    )
    batches = [
        batch for replica in pack(step, replicas, budget, share) for batch in micro_batches(replica, share, step)
    ]
    assert Counter(found for batch in batches for found in predictions(batch)) == expected
    assert label_count(step) == expected.total()


@seeded
@given(step=st.lists(sequences(), min_size=1, max_size=14))
def test_cutting_the_tails_never_costs_a_shared_prefix(step):
    [[group]] = pack(step, 1, 10_000, share=True)
    assert computed_tokens(without_tails(group, share=True), share=True) <= computed_tokens(group, share=True)


def test_nothing_after_the_last_label_is_computed():
    tokens = np.arange(9, dtype=np.int32)
    step = [TokenSequence(tokens, np.where((tokens == 4) | (tokens == 5), tokens, NO_LABEL))]
    [batch] = micro_batches([step], True, step)
    assert (batch.tokens.tolist(), batch.labels.tolist()) == ([0, 1, 2, 3, 4], [4, 5])


@seeded
@given(step=st.lists(sequences(), min_size=1, max_size=14))
def test_each_distinct_prefix_is_computed_once(step):
    [[group]] = pack(step, 1, 10_000, share=True)
    prefixes = {tuple(tokens[:end]) for tokens, _ in step for end in range(1, len(tokens) + 1)}
    assert computed_tokens(group, share=True) == len(prefixes)


@seeded
@given(count=st.integers(1, 60), batch=st.integers(1, 20), seed=st.integers(0, 2**32 - 1), shuffle=st.booleans())
def test_each_epoch_has_every_example_once_wherever_the_run_starts(count, batch, seed, shuffle):
    train = Train(batch_size=batch, epochs=3, seed=seed, shuffle=shuffle)
    plan = Steps(count, train)
    taken = [plan.examples(step) for step in range(1, plan.total + 1)]
    flat = [index for step in taken for index in step]
    epochs = [flat[start : start + count] for start in range(0, len(flat), count)]
    assert [sorted(epoch) if shuffle else epoch for epoch in epochs] == [list(range(count))] * 3
    assert all(len(step) == batch for number, step in enumerate(taken, 1) if number % plan.per_epoch)
    assert [Steps(count, train).examples(step) for step in range(plan.total, 0, -1)] == taken[::-1]
    assert not shuffle or count < 20 or epochs[0] != epochs[1]


@settings(seeded, max_examples=30)
@given(examples=st.lists(st.lists(sequences(), min_size=1, max_size=3), max_size=5))
def test_the_store_gives_back_what_was_written(tmp_path_factory, examples):
    def listed(example):
        return [(tokens.tolist(), labels.tolist()) for tokens, labels in example]

    store = write_store(tmp_path_factory.mktemp("store"), examples)
    assert [listed(store[index]) for index in range(len(store))] == list(map(listed, examples))
