"""The worst of several scenarios, with its interval. A table has a column for each of them.

Picking the worst column is itself luck. An end of the interval that would gain from that luck is
therefore taken at a higher confidence (Bonferroni). One column gives the plain interval.
"""

from collections.abc import Callable

import numpy as np

from rl_tracking.selection._intervals import EpisodeScores, Estimate, estimate, paired_difference
from rl_tracking.utils.student import CONFIDENCE

Difference = Callable[[EpisodeScores, EpisodeScores, float], Estimate]


def columns_of(table: EpisodeScores) -> EpisodeScores:
    """A table's columns. Plain scores are one column."""
    return np.atleast_2d(table.T)


def worst_column(table: EpisodeScores) -> EpisodeScores:
    columns = columns_of(table)
    worst: EpisodeScores = columns[np.argmin(columns.sum(axis=1))]
    return worst


def _for_all(count: int, confidence: float) -> float:
    return confidence if count == 1 else 1 - (1 - confidence) / count


def worst_of(
    count: int, estimate_at: Callable[[int, float], Estimate], confidence: float = CONFIDENCE
) -> Estimate:
    """The lowest of `count` means. `estimate_at` takes a column's number and a confidence."""
    # The lowest low end is below that of the truly worst column, so it needs no correction.
    plain = [estimate_at(column, confidence) for column in range(count)]
    wide = [estimate_at(column, _for_all(count, confidence)) for column in range(count)]
    mean, low, _ = np.min(plain, axis=0).tolist()
    return Estimate(mean, low, min(each.high for each in wide))


def worst_estimate(table: EpisodeScores) -> Estimate:
    columns = columns_of(table)
    return worst_of(len(columns), lambda at, level: estimate(columns[at], level))


def worst_difference(
    table: EpisodeScores,
    other: EpisodeScores,
    confidence: float = CONFIDENCE,
    difference: Difference = paired_difference,
) -> Estimate:
    """One player's worst mean less another's, which may be in another scenario."""
    ours, theirs = columns_of(table), columns_of(other)
    level = _for_all(len(ours), confidence)
    pairs = np.array([[difference(a, b, level) for b in theirs] for a in ours])
    means, lows, highs = np.moveaxis(pairs, 2, 0)
    # Of all pairs, it is the lowest row's highest, and also the highest column's lowest.
    mean, low = means.max(axis=1).min(), lows.max(axis=1).min()
    return Estimate(float(mean), float(low), float(highs.min(axis=0).max()))
