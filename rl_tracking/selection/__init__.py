"""Internal: choosing by episode scores. It is pure, and plays no episode."""

from rl_tracking.selection._betting import betting_estimate
from rl_tracking.selection._gate import PROMOTED, judge
from rl_tracking.selection._halving import select, split_budget
from rl_tracking.selection._intervals import (
    LOW_QUANTILE,
    EpisodeScores,
    Estimate,
    estimate,
    estimate_again,
    paired_difference,
)
from rl_tracking.selection._playoff import (
    DEFAULT_BUDGET,
    SMALLEST_BUDGET,
    OutOfTimeError,
    Standings,
    play_off,
)

__all__ = [
    "DEFAULT_BUDGET",
    "LOW_QUANTILE",
    "PROMOTED",
    "SMALLEST_BUDGET",
    "EpisodeScores",
    "Estimate",
    "OutOfTimeError",
    "Standings",
    "betting_estimate",
    "estimate",
    "estimate_again",
    "judge",
    "paired_difference",
    "play_off",
    "select",
    "split_budget",
]
