"""Means with their intervals, and the gate's rule. Each array has one entry per episode."""

import math
from typing import Any, NamedTuple

import numpy as np

from rl_tracking.utils.student import CONFIDENCE, student_margin, unseen_rate

EpisodeScores = np.ndarray[Any, np.dtype[np.float64]]

# Fewer scores than this often take two values by chance.
_FEWEST_FOR_TWO_OUTCOMES = 5
# Fewer exceptions from one usual score than this do not show what a failure can cost.
_FEWEST_EXCEPTIONS = 5
# The money is split between gamblers, who each always risk one of these shares of what they have.
_STAKES = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 0.99])
PROMOTED = "promoted"


class Estimate(NamedTuple):
    """A mean with its interval."""

    mean: float
    low: float
    high: float


def estimate(scores: EpisodeScores, confidence: float = CONFIDENCE) -> Estimate:
    """The mean and its interval, which is NaN for one episode.

    Win-or-lose scores get the exact interval of Clopper and Pearson. Other constant scores get a
    point, which is no certainty: `unseen_rate` says what they cannot rule out.
    """
    outcomes = _outcomes(scores)
    if not outcomes:
        return _continuous_estimate(scores, confidence)
    loss, win = outcomes
    _, low, high = _exact_share(scores == win, confidence)
    return Estimate(float(np.mean(scores)), loss + low * (win - loss), loss + high * (win - loss))


def estimate_again(
    fresh: EpisodeScores, earlier: EpisodeScores, worst: float, confidence: float = CONFIDENCE
) -> Estimate:
    """The mean of a winner's `fresh` scores, with an interval that also heeds its `earlier` ones.

    Those chose it, so their mean is lucky. But they may hold a rare failure that the fresh lack.
    If it nearly always scores the same, an unseen failure may score the `worst` of any policy.
    """
    (mean, low, high), every = estimate(fresh, confidence), np.concatenate([earlier, fresh])
    if len(fresh) < 2:
        return Estimate(mean, low, high)
    outcomes = _outcomes(fresh)
    if np.ptp(every) and not (outcomes and outcomes == _outcomes(every)):
        below, above = _margins(every, len(fresh), confidence)
        ends = np.clip([mean - below, mean + above], every.min(), every.max())
        low, high = min(low, float(ends[0])), max(high, float(ends[1]))
    if np.sum(every != np.median(every)) < min(_FEWEST_EXCEPTIONS, len(every) / 2):
        low = min(low, mean - unseen_rate(len(fresh), confidence) * (mean - worst))
    return Estimate(mean, low, high)


def estimate_among(
    scores: EpisodeScores, worst: float, best: float, confidence: float = CONFIDENCE
) -> Estimate:
    """`estimate`, where other episodes are known to have scored from `worst` to `best`.

    Constant scores then get no point, since their unseen episodes may score either.
    """
    mean, low, high = estimate(scores, confidence)
    if low != high or len(scores) < 2:
        return Estimate(mean, low, high)
    unseen = unseen_rate(len(scores), confidence)
    return Estimate(mean, mean - unseen * (mean - worst), mean + unseen * (best - mean))


def paired_difference(
    scores: EpisodeScores, others: EpisodeScores, confidence: float = CONFIDENCE
) -> Estimate:
    """`scores` minus `others`, over the leading episodes that both have played."""
    shared = min(len(scores), len(others))
    scores, others = scores[:shared], others[:shared]
    gaps = scores - others
    # Two steady policies also give two values, and those are no wins and losses.
    is_steady = np.ptp(scores) == np.ptp(others) == 0 and not {scores[0], others[0]} <= {0, 1}
    outcomes = _outcomes(np.concatenate([scores, others]))
    if shared < 2 or is_steady or not outcomes:
        return _continuous_estimate(gaps, confidence)
    # The exact intervals of the two kinds of split seeds, joined by Newcombe's square-and-add.
    won, lost = _exact_share(gaps > 0, confidence), _exact_share(gaps < 0, confidence)
    # They are opposed, by an amount for which each count gets two more, as in Agresti and Coull.
    up, down = ((shared * share.mean + 2) / (shared + 4) for share in (won, lost))
    opposed = math.sqrt(up * down / ((1 - up) * (1 - down)))

    def reach(first: float, second: float) -> float:
        return math.sqrt(first**2 + second**2 + 2 * opposed * first * second)

    stake, lead = outcomes[1] - outcomes[0], won.mean - lost.mean
    return Estimate(
        float(np.mean(gaps)),
        stake * (lead - reach(won.mean - won.low, lost.high - lost.mean)),
        stake * (lead + reach(won.high - won.mean, lost.mean - lost.low)),
    )


def _outcomes(scores: EpisodeScores) -> tuple[float, float] | None:
    """The score of a loss and of a win, if there are no others."""
    low, high = float(scores.min()), float(scores.max())
    if len(scores) < 2 or not np.all((scores == low) | (scores == high)):
        return None
    if {low, high} <= {0, 1}:
        return 0.0, 1.0
    is_enough = len(scores) >= _FEWEST_FOR_TWO_OUTCOMES or (low, high) == (-1, 1)
    return (low, high) if low < high and is_enough else None


def _exact_share(hits: Any, confidence: float) -> Estimate:
    """The share of true values, with its exact interval."""
    from scipy.special import betaincinv  # The quantile of `scipy.stats.beta`, a second sooner.

    count, yes, tail = len(hits), int(np.sum(hits)), (1 - confidence) / 2
    if yes in (0, count):
        unseen = unseen_rate(count, confidence)
        return Estimate(1.0, 1 - unseen, 1.0) if yes else Estimate(0.0, 0.0, unseen)
    low, high = betaincinv([yes, yes + 1], [count - yes + 1, count - yes], [tail, 1 - tail])
    return Estimate(yes / count, float(low), float(high))


def _continuous_estimate(scores: EpisodeScores, confidence: float) -> Estimate:
    if len(scores) < 2:
        return Estimate(float(scores[0]), math.nan, math.nan)
    if np.ptp(scores) == 0:
        only = float(scores[0])
        return Estimate(only, only, only)
    mean, (below, above) = float(np.mean(scores)), _margins(scores, len(scores), confidence)
    return Estimate(mean, mean - below, mean + above)


def _margins(scores: EpisodeScores, count: int, confidence: float) -> tuple[float, float]:
    """How far the truth may lie below and above the mean of `count` scores like these.

    Returns are usually skewed, by rare failures or rare jackpots, and Student's interval is then
    too short on the side of the tail. So each end is the wider of Student's and of Hall's, which
    corrects for skewness (P. Hall, "On the removal of skewness by transformation", 1992).
    """
    std = float(np.std(scores, ddof=1))
    skewness = float(np.mean(((scores - np.mean(scores)) / std) ** 3))
    student = float(student_margin(count, confidence))
    below = max(student, _undo_hall(student, skewness, count))
    above = max(student, -_undo_hall(-student, skewness, count))
    return below * std, above * std


def _undo_hall(quantile: float, skewness: float, count: int) -> float:
    if abs(skewness) < 1e-6:
        return quantile
    return 3 * (float(np.cbrt(1 + skewness * (quantile - skewness / (6 * count)))) - 1) / skewness


def betting_estimate(scores: EpisodeScores, low: float, high: float, confidence: float) -> Estimate:
    """The mean of scores within [`low`, `high`], and an interval that holds at every look.

    It follows Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting"
    (arXiv 2010.09686). A gambler bets on each score lying above a supposed mean. If that mean is
    right, the game is fair, and the chance of ever multiplying one's money by 1/a is at most a. So
    every mean against which the gambler did that well is ruled out.
    """
    shares, tail = (scores - low) / (high - low), (1 - confidence) / 2
    return Estimate(
        float(np.mean(scores)),
        low + (high - low) * _lowest_mean(shares, tail),
        high - (high - low) * _lowest_mean(1 - shares, tail),
    )


def _lowest_mean(shares: EpisodeScores, tail: float) -> float:
    from scipy.optimize import brentq

    def surplus(mean: float) -> float:
        """The logarithm of the gamblers' most money, as a share of what rules `mean` out."""
        growth = np.cumsum(np.log1p(np.outer(shares / mean - 1, _STAKES)), axis=0)
        return float(np.logaddexp.reduce(growth, axis=1).max() + np.log(tail / len(_STAKES)))

    least, most = 1e-12, float(np.mean(shares))
    if most <= least or surplus(least) <= 0:
        return 0.0
    return most if surplus(most) >= 0 else float(brentq(surplus, least, most))


def judge(advantage: Estimate, margin: float) -> str:
    """The gate's verdict on the challenger's advantage over the holder."""
    if advantage.low > margin:
        return PROMOTED
    return "worse" if advantage.high < min(margin, 0) else "not distinguishable"
