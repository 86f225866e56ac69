"""What a page needs of `metrics.jsonl`, from one pass in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwise.run.metrics import Line, stream_metrics

_LINES_AT_ONCE = 4096
_MOST_BUCKETS = 8192


class Series:
    """One field by step. Neighbours share a bucket once there are many, which keeps their least and greatest."""

    def __init__(self) -> None:
        self._width = 1  # steps a bucket
        self._table = np.empty((5, 0))  # count, sum of steps, sum of values, least, greatest

    def __bool__(self) -> bool:
        return bool(self._table.size)

    @property
    def total(self) -> float:
        return float(self._table[2].sum())

    def points(self) -> tuple[NDArray[np.float64], ...]:
        """Step, mean, least and greatest of each bucket."""
        counts, steps, values, least, greatest = self._table
        return steps / counts, values / counts, least, greatest

    def extend(self, lines: Sequence[Line], field: str) -> None:
        pairs = [(line["step"], value) for line in lines if (value := line.get(field)) is not None]
        steps, values = np.array(pairs, float).reshape(-1, 2).T
        self._table = np.hstack([self._table, [np.ones_like(steps), steps, values, values, values]])
        self._merge()
        while self._table.shape[1] > _MOST_BUCKETS:
            self._width *= 2
            self._merge()

    def _merge(self) -> None:
        starts = np.flatnonzero(np.diff(self.points()[0] // self._width, prepend=-np.inf))
        folds = (np.add, np.add, np.add, np.minimum, np.maximum)
        self._table = np.array([fold.reduceat(row, starts) for fold, row in zip(folds, self._table, strict=True)])


class History:
    def __init__(self, path: Path, fields: Iterable[str], shared: range = range(0)) -> None:
        """The slowest ranks are counted over the `shared` steps."""
        self.series = {field: Series() for field in fields}
        self.times_slowest: Counter[int] = Counter()
        self.waited_for: dict[int, float] = defaultdict(float)  # seconds, by rank
        stream = stream_metrics(path)
        while lines := list(islice(stream, _LINES_AT_ONCE)):
            for field, series in self.series.items():
                series.extend(lines, field)
            for line in lines:
                if "slowest_rank" in line and line["step"] in shared:
                    self.times_slowest[line["slowest_rank"]] += 1
                    self.waited_for[line["slowest_rank"]] += line.get("wait_seconds") or 0
