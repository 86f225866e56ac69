"""95% intervals, for the chance in which examples were held out. They do not cover another seed of training."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from shardwise.evaluation.scores import Estimate

Values = NDArray[np.float64]

_Z = NormalDist().inv_cdf(0.975)
_T_OF_FEW = {1: 12.706, 2: 4.303, 3: 3.182}  # by degrees of freedom, where the series below is off


def mean_of(sums: Values, sizes: Values, least: float = -math.inf) -> Estimate:
    """Of examples that each add `sums` over `sizes` tokens. The example is the unit: its tokens go together."""
    count, mean = len(sums), float(sums.sum() / sizes.sum())
    if not math.isfinite(mean):
        return Estimate(None)
    if count < 2:
        return Estimate(mean)
    error = float(np.std((sums - mean * sizes) / sizes.mean(), ddof=1)) / math.sqrt(count)
    return Estimate(mean, _around(mean, _student(count - 1) * error, least))


def share_of(right: Values, weights: Values | None = None) -> Estimate:
    """Wilson's interval, which holds at 0% and 100% too. With ties, which count as a half, it errs on the wide side."""
    count, share = _effective_count(right, weights), float(np.average(right, weights=weights))
    scale = 1 + _Z**2 / count
    reach = _Z * math.sqrt(share * (1 - share) / count + (_Z / count / 2) ** 2) / scale
    low, high = _around((share + _Z**2 / count / 2) / scale, reach)
    return Estimate(share, (low if share > 0 else 0, high if share < 1 else 1))


def change_in_share(before: Values, after: Values, weights: Values | None = None) -> Estimate:
    """On the same examples, after Agresti and Min (Statistics in Medicine, 2005)."""
    change, square = (float(np.average((after - before) ** power, weights=weights)) for power in (1, 2))
    count = _effective_count(before, weights)
    padded = count + 2  # they add half an example to each of the four outcomes
    reach = _Z * math.sqrt(count * square + 1 - (count * change) ** 2 / padded) / padded
    return Estimate(change, _around(count * change / padded, reach, -1, 1))


def _effective_count(values: Values, weights: Values | None) -> float:
    """Kish's: how many examples of equal weight would tell as much."""
    return len(values) if weights is None else float(weights.sum() ** 2 / (weights @ weights))


def _around(centre: float, reach: float, least: float = -math.inf, most: float = math.inf) -> tuple[float, float]:
    return max(least, centre - reach), min(most, centre + reach)


def _student(freedom: int) -> float:
    """Abramowitz and Stegun, 26.7.5."""
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _T_OF_FEW.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
