"""Student's interval, which the leaderboard and the learning curves share."""

from typing import Any

CONFIDENCE = 0.95


def student_margin(count: Any, confidence: float = CONFIDENCE) -> Any:
    """Half the width of the interval for the mean of `count` values, in standard deviations."""
    from scipy.special import stdtrit  # The quantile of `scipy.stats.t`, a second sooner.

    return stdtrit(count - 1, (1 + confidence) / 2) / count**0.5
