"""What a number of episodes can show. Leaderboards, cards and learning curves share it."""

from typing import Any

CONFIDENCE = 0.95


def student_margin(count: Any, confidence: float = CONFIDENCE) -> Any:
    """Half the width of the interval for the mean of `count` values, in standard deviations."""
    from scipy.special import stdtrit  # The quantile of `scipy.stats.t`, a second sooner.

    return stdtrit(count - 1, (1 + confidence) / 2) / count**0.5


def unseen_rate(count: float, confidence: float = CONFIDENCE) -> float:
    """How often an outcome may occur although none of `count` episodes had it."""
    return float(1 - ((1 - confidence) / 2) ** (1 / count))


def what_is_unseen(count: float, confidence: float = CONFIDENCE) -> str:
    """The same as a part of a sentence."""
    percent = 100 * unseen_rate(count, confidence)
    return f"cannot rule out a failure in up to {percent:.2g}% of episodes"
