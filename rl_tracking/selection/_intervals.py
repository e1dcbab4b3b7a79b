"""Pure functions of episode scores. Each takes 1-D arrays with one entry per episode."""

import math
from typing import Any, NamedTuple

import numpy as np

from rl_tracking._student import CONFIDENCE, student_margin

EpisodeScores = np.ndarray[Any, np.dtype[np.float64]]

LOW_QUANTILE = 0.1


class Estimate(NamedTuple):
    """A mean with its interval."""

    mean: float
    low: float
    high: float


def estimate(scores: EpisodeScores, confidence: float = CONFIDENCE) -> Estimate:
    """The mean and its interval, which is NaN for one episode and a point for constant scores.

    Returns are usually skewed, by rare failures or rare jackpots, and Student's interval is then
    too short on the side of the tail. So each end is the wider of Student's and of Hall's, which
    corrects for skewness (P. Hall, "On the removal of skewness by transformation", 1992).
    """
    count = len(scores)
    if count < 2:
        return Estimate(float(scores[0]), math.nan, math.nan)
    if np.ptp(scores) == 0:
        return Estimate(*[float(scores[0])] * 3)
    mean, std = float(np.mean(scores)), float(np.std(scores, ddof=1))
    skewness = float(np.mean(((scores - mean) / std) ** 3))
    student = float(student_margin(count, confidence))
    below = max(student, _undo_hall(student, skewness, count))
    above = max(student, -_undo_hall(-student, skewness, count))
    return Estimate(mean, mean - below * std, mean + above * std)


def paired_difference(
    scores: EpisodeScores, others: EpisodeScores, confidence: float = CONFIDENCE
) -> Estimate:
    """`scores` minus `others`, over the leading episodes that both have played."""
    shared = min(len(scores), len(others))
    return estimate(scores[:shared] - others[:shared], confidence)


def _undo_hall(quantile: float, skewness: float, count: int) -> float:
    if abs(skewness) < 1e-6:
        return quantile
    return 3 * (float(np.cbrt(1 + skewness * (quantile - skewness / (6 * count)))) - 1) / skewness
