"""An interval for the mean of bounded scores, which holds however often one looks at it.

It follows Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting"
(arXiv 2010.09686). A gambler bets on each score lying above a supposed mean. If that mean is right,
the game is fair, and the chance of ever multiplying one's money by 1/a is at most a. So every mean
against which the gambler did that well is ruled out.
"""

import numpy as np

from rl_tracking.selection._intervals import EpisodeScores, Estimate

# The money is split between gamblers, who each always risk one of these shares of what they have.
_STAKES = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 0.99])


def betting_estimate(scores: EpisodeScores, low: float, high: float, confidence: float) -> Estimate:
    """The mean of scores that cannot leave [`low`, `high`], and its interval."""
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
