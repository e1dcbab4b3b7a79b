"""Internal: choosing by the scores of episodes or of seeds. It is pure, and plays no episode."""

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
from rl_tracking.selection._seeds import LEVEL, Lead, are_equal, leads, pairs_among
from rl_tracking.selection._suites import Bootstrap

__all__ = [
    "DEFAULT_GAMES",
    "LEVEL",
    "PROMOTED",
    "SMALLEST_BUDGET",
    "Bootstrap",
    "Budget",
    "Difference",
    "EpisodeScores",
    "Estimate",
    "Lead",
    "LimitTest",
    "Limits",
    "Match",
    "OutOfTimeError",
    "Pair",
    "Sample",
    "ScoreStandings",
    "are_equal",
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
    "leads",
    "mildest_failure",
    "paired_difference",
    "pairs_among",
    "replayed_gap",
    "schedule",
    "worst_column",
    "worst_difference",
    "worst_estimate",
]
