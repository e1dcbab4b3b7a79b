"""Tests over seeds: whether one configuration's lead over another is more than luck."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from rl_tracking.utils.student import CONFIDENCE

LEVEL = round(1 - CONFIDENCE, 6)
_POWER = 0.8
_MOST_SEEDS = 1000  # More are no advice.
Seeds = Sequence[float]  # One configuration's score on each of its seeds


def are_equal(values: Sequence[float]) -> bool:
    """Whether values differ by rounding at most."""
    return math.isclose(min(values), max(values), rel_tol=1e-12)


@dataclass(frozen=True)
class Lead:
    """A difference of two scores, with its standard error and that error's degrees of freedom."""

    value: float
    error: float = math.nan  # NaN if a side has one seed
    freedom: float = math.inf
    alone: "Lead | None" = None  # By Welch's test of the pair, which it must pass too

    @classmethod
    def of(cls, value: float, variances: Any, freedoms: Any, alone: "Lead | None" = None) -> "Lead":
        """From the independent parts of its variance."""
        return cls(value, math.sqrt(sum(variances)), _freedom_of_sum(variances, freedoms), alone)

    def p_value(self, comparisons: int = 1) -> float:
        """Two-sided, and multiplied by the number of comparisons that it was picked from."""
        from scipy.special import stdtr  # `scipy.stats` takes a second to import.

        if math.isnan(self.error):
            return math.nan
        if not self.error:
            return float(not self.value)
        p = min(1, 2 * comparisons * float(stdtr(self.freedom, -abs(self.value) / self.error)))
        return max(p, self.alone.p_value()) if self.alone else p

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """It holds the true lead with 95% confidence, in all of the comparisons at once."""
        reach = float(self.error * _quantile(self.freedom, 1 - LEVEL / 2 / comparisons))
        if self.alone:
            reach = max(reach, self.alone.interval()[1] - self.value)
        return self.value - reach, self.value + reach

    def seeds_to_show(self, margin: float, seeds: int, comparisons: int = 1) -> int | None:
        """How many seeds, in place of `seeds`, would show in 4 of 5 tries that it beats the margin.

        That is if the lead and the spread stay as they are. None if no sane number would.
        """
        if not (self.value > margin and self.error > 0):
            return None
        counts = np.arange(seeds + 1, _MOST_SEEDS + 1)
        freedom = self.freedom * (counts - 1) / (seeds - 1)
        errors = _quantile(freedom, 1 - LEVEL / 2 / comparisons) + _quantile(freedom, _POWER)
        enough = counts[errors * self.error * np.sqrt(seeds / counts) <= self.value - margin]
        return int(enough[0]) if len(enough) else None


def _quantile(freedom: Any, share: float) -> Any:
    from scipy.special import stdtrit

    return stdtrit(np.minimum(freedom, 1e9), share)


def _freedom_of_sum(variances: Any, freedoms: Any) -> float:
    """Satterthwaite's rule."""
    total = sum(variances)
    return float(1 / ((np.array(variances) / total) ** 2 / freedoms).sum()) if total else math.inf


def pairs_among(count: int) -> int:
    """The comparisons to allow for when the best of `count` is tested against each of the others.

    Any of them might have come out best, so all pairs count.
    """
    return max(1, math.comb(count, 2))


def leads(first: Seeds, others: Sequence[Seeds]) -> list[Lead]:
    """The lead of `first` over each of the others.

    None counts as steadier than all are on average. Among many, a few seeds often agree by chance,
    above all where a seed either learns or fails. The average also lends a pair its freedom,
    without which a few seeds could show nothing among many configurations.
    """
    every, mean = [first, *others], fmean(first)
    values = [0 if are_equal([mean, other]) else mean - other for other in map(fmean, others)]
    if len(first) < 2:
        return [Lead(value) for value in values]
    counts = np.array([len(each) for each in every])
    variances = np.array([0 if are_equal(each) else np.var(each, ddof=1) for each in every])
    freedoms, most = np.maximum(counts - 1, 1), (counts - 1).sum()
    shares = (counts - 1) * variances / most
    average = shares.sum()
    # All the freedom is too much if spreads differ, and Satterthwaite's too little for few seeds.
    freedom = math.sqrt(most * min(most, _freedom_of_sum(shares, freedoms)))

    def lead(value: float, pair: list[int]) -> Lead:
        if min(counts[pair]) < 2:
            return Lead(value)
        alone = Lead.of(value, variances[pair] / counts[pair], freedoms[pair])
        excess = np.maximum(variances[pair] - average, 0) / counts[pair]
        parts = [(average / counts[pair]).sum(), *excess]
        return Lead.of(value, parts, [freedom, *freedoms[pair]], alone)

    return [lead(value, [0, other]) for other, value in enumerate(values, 1)]
