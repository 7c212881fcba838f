"""Bootstrap resampling of a metric (Koehn 2004), from per-sentence statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.metrics.metric import Metric

SAMPLES = 1000
SEED = 12345  # sacrebleu's, so that both draw the same samples
LEVEL = 0.05


class Bootstrap:
    """Several systems on one test set, all scored on the same resamples."""

    def __init__(self, statistics: Sequence[NDArray[Any]], metric: Metric) -> None:
        self._merit = metric.merit
        systems = np.stack(statistics, 1).astype(np.float64)  # [sentences, systems, columns]
        count, rng = len(systems), np.random.default_rng(SEED)
        flat, block = systems.reshape(count, -1), max(1, min(SAMPLES, 4_000_000 // count))
        sums = []
        for start in range(0, SAMPLES, block):
            draws = rng.integers(count, size=(min(block, SAMPLES - start), count))
            sums.append(np.array([np.bincount(draw, minlength=count) for draw in draws], np.float64) @ flat)
        self.samples = metric.from_statistics(np.concatenate(sums).reshape(SAMPLES, *systems.shape[1:])).T
        self.scores = metric.from_statistics(systems.sum(0))

    def interval(self, system: int) -> tuple[float, float]:
        """The middle 95% of the resampled scores."""
        ordered, tail = np.sort(self.samples[system]), SAMPLES // 40
        return float(ordered[tail]), float(ordered[-tail - 1])

    def loss(self, system: int, other: int) -> tuple[float, float]:
        """How much worse `system` scores than `other`: at least and at most, each with 95% confidence."""
        ordered = np.sort(self._merit(self.samples[other]) - self._merit(self.samples[system]))
        tail = round(SAMPLES * LEVEL)
        return float(ordered[tail - 1]), float(ordered[-tail])

    def p_value(self, first: int, second: int) -> float:
        """The paired test, as sacrebleu defines it, except that equal scores give 1: it calls those different."""
        observed = abs(self.scores[first] - self.scores[second])
        if observed == 0:
            return 1.0
        gaps = np.abs(self.samples[first] - self.samples[second])
        return float((np.sum(gaps - gaps.mean() > observed) + 1) / (SAMPLES + 1))
