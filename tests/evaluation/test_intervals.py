"""An interval holds the true value in about 95 of 100 samples."""

import numpy as np
import pytest

from shardwise.evaluation.intervals import change_in_share, mean_of, share_of
from shardwise.evaluation.marker import _score
from shardwise.evaluation.scores import Score


def coverage(estimate, truth):
    random = np.random.RandomState(0)
    intervals = [estimate(random).interval for _ in range(2000)]
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize(("count", "share"), [(16, 0.5), (50, 0.1), (200, 0.97)])
def test_a_share(count, share):
    assert 0.92 < coverage(lambda random: share_of(1.0 * (random.rand(count) < share)), share) < 0.98


def test_none_and_all_right_are_not_taken_for_certain():
    assert share_of(np.zeros(10)) == (0, (0, pytest.approx(0.2775, abs=1e-4)))
    assert share_of(np.ones(10)) == (1, (pytest.approx(0.7225, abs=1e-4), 1))


def test_an_accuracy_with_ties_and_weights_is_never_certain():
    weights = np.tile([1.0, 5.0], 30)
    assert 0.92 < coverage(lambda random: share_of(1.0 * (random.rand(60) < 0.7), weights), 0.7) < 0.98
    score = _score("reward_accuracy", None, [0.5 * weights, weights], weights, is_share=True)
    assert (score.base.mean, score.tuned.mean, score.change.mean) == (0.5, 1, 0.5)
    assert score.tuned.interval[0] < share_of(np.ones(60)).interval[0] < 0.95 and score.change.interval[0] < 0.45


@pytest.mark.parametrize("gain", [0, 0.2])
def test_a_change_on_the_same_examples(gain):
    def estimate(random):
        hardness = random.rand(100)
        return change_in_share(1.0 * (hardness < 0.5), 1.0 * ((hardness + 0.1) % 1 < 0.5 + gain))

    assert 0.93 < coverage(estimate, gain) < 0.98


@pytest.mark.parametrize("count", [2, 4, 6, 100])
def test_a_mean_of_few_or_many(count):
    assert 0.93 < coverage(lambda random: mean_of(3 + random.randn(count), np.ones(count)), 3) < 0.97


def test_the_tokens_of_one_example_count_as_one_draw():
    def estimate(random):
        sizes = random.randint(1, 200, 100).astype(float)
        return mean_of(sizes * (2 + random.randn(100)), sizes)

    assert 0.93 < coverage(estimate, 2) < 0.97


def test_one_example_has_no_interval_and_an_infinite_loss_no_mean():
    assert mean_of(np.array([6.0]), np.array([3.0])) == (2, None)
    assert mean_of(np.array([np.inf, 1]), np.ones(2)) == (None, None)


def test_a_cross_entropy_stays_above_zero_but_not_its_change_or_a_users_loss():
    losses, sizes = np.array([0.0, 0.0, 0.0, 1.0]), np.ones(4)
    score = _score("loss", None, [losses, 2 * losses], sizes, is_share=False)
    assert score.base.interval[0] == score.tuned.interval[0] == 0 > score.change.interval[0]
    assert _score("loss", None, [losses - 0.1], sizes, is_share=False).base == mean_of(losses - 0.1, sizes)


@pytest.mark.parametrize(
    ("name", "interval", "verdict"),
    [
        *[("loss", (-2, -1), "better"), ("loss", (1, 2), "worse"), ("loss", (-1, 2), "within noise")],
        *[("number", (1, 2), "better"), ("number", (-2, -1), "worse"), ("number", None, "")],
    ],
)
def test_verdicts(name, interval, verdict):
    assert Score(name=name, set=None, count=9, base=(0, None), change=(1, interval)).verdict == verdict
