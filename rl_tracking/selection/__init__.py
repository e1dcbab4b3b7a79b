"""Internal: choosing by episode scores. It is pure, and plays no episode."""

from rl_tracking.selection._gate import PROMOTED, judge
from rl_tracking.selection._halving import select, split_budget
from rl_tracking.selection._intervals import (
    LOW_QUANTILE,
    EpisodeScores,
    estimate,
    paired_difference,
)

__all__ = [
    "LOW_QUANTILE",
    "PROMOTED",
    "EpisodeScores",
    "estimate",
    "judge",
    "paired_difference",
    "select",
    "split_budget",
]
