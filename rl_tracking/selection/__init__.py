"""Internal: choosing by episode scores. It is pure, and plays no episode."""

from rl_tracking.selection._agreement import (
    Sample,
    deviation_from_range,
    first_disagreeing,
    gap_in_luck,
    has_a_stretch_like,
    replayed_gap,
)
from rl_tracking.selection._by_matches import eliminate_by_matches
from rl_tracking.selection._by_scores import ScoreStandings, eliminate
from rl_tracking.selection._elimination import (
    SMALLEST_BUDGET,
    Budget,
    OutOfTimeError,
    budget_for_all,
)
from rl_tracking.selection._intervals import (
    PROMOTED,
    EpisodeScores,
    Estimate,
    betting_estimate,
    estimate,
    judge,
    paired_difference,
)
from rl_tracking.selection._limits import Limits, LimitTest, mildest_failure
from rl_tracking.selection._ratings import DEFAULT_GAMES, Match, Pair, fit_ratings, schedule
from rl_tracking.selection._scenarios import (
    Difference,
    worst_column,
    worst_difference,
    worst_estimate,
)

__all__ = [
    "DEFAULT_GAMES",
    "PROMOTED",
    "SMALLEST_BUDGET",
    "Budget",
    "Difference",
    "EpisodeScores",
    "Estimate",
    "LimitTest",
    "Limits",
    "Match",
    "OutOfTimeError",
    "Pair",
    "Sample",
    "ScoreStandings",
    "betting_estimate",
    "budget_for_all",
    "deviation_from_range",
    "eliminate",
    "eliminate_by_matches",
    "estimate",
    "first_disagreeing",
    "fit_ratings",
    "gap_in_luck",
    "has_a_stretch_like",
    "judge",
    "mildest_failure",
    "paired_difference",
    "replayed_gap",
    "schedule",
    "worst_column",
    "worst_difference",
    "worst_estimate",
]
