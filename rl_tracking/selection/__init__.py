"""Internal: choosing by episode scores. It is pure, and plays no episode."""

from rl_tracking.selection._agreement import (
    Sample,
    clear_gap,
    first_disagreeing,
    has_a_stretch_like,
    replayed_gap,
)
from rl_tracking.selection._betting import betting_estimate
from rl_tracking.selection._budgets import SMALLEST_BUDGET, Budget, budget_for_all
from rl_tracking.selection._elimination import OutOfTimeError, Standings, eliminate
from rl_tracking.selection._gate import PROMOTED, judge
from rl_tracking.selection._intervals import (
    LOW_QUANTILE,
    EpisodeScores,
    Estimate,
    estimate,
    paired_difference,
)
from rl_tracking.selection._match_elimination import DEFAULT_MATCH_BUDGET, eliminate_by_matches
from rl_tracking.selection._ratings import DEFAULT_GAMES, Match, Pair, fit_ratings, schedule

__all__ = [
    "DEFAULT_GAMES",
    "DEFAULT_MATCH_BUDGET",
    "LOW_QUANTILE",
    "PROMOTED",
    "SMALLEST_BUDGET",
    "Budget",
    "EpisodeScores",
    "Estimate",
    "Match",
    "OutOfTimeError",
    "Pair",
    "Sample",
    "Standings",
    "betting_estimate",
    "budget_for_all",
    "clear_gap",
    "eliminate",
    "eliminate_by_matches",
    "estimate",
    "first_disagreeing",
    "fit_ratings",
    "has_a_stretch_like",
    "judge",
    "paired_difference",
    "replayed_gap",
    "schedule",
]
