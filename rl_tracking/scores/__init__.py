"""Internal: task, objective, measurement and evidence, their tags, and the one ranking.

No other package spells a score's tag or decides between two scores.
"""

from rl_tracking.results import RATES  # TEMPORARY
from rl_tracking.scores._evidence import (
    DETAIL_TAGS,
    EVAL_TAGS,
    PLAYOFF,
    PUBLISHED,
    Evidence,
    contest_of,
    is_relative,
    score_tags,
)
from rl_tracking.scores._games import (
    GAME_TAG,
    MATCH_SCORE,
    RATING,
    TRAINED_TAG,
    are_opposed,
    have_one_prize,
    outcome,
    outcomes_by_module,
    two_sides,
)
from rl_tracking.scores._measurement import (
    BEST_SCORE,
    DEFAULT_MODE,
    Contest,
    Measurement,
    Objective,
    Tag,
    actions_word,
    direction,
    merit,
    same_metric,
    sample_text,
)
from rl_tracking.scores._ranking import (
    Basis,
    beats,
    best_scores,
    challenge,
    comparable_groups,
    is_better,
    playoff_tags,
    ranked,
    ranked_groups,
    sweep_top_k,
    top_k,
)
from rl_tracking.scores._task import Task, names_a_run
from rl_tracking.scores._temporary import Placing, Remeasurement

Score = Measurement  # TEMPORARY

__all__ = [
    "BEST_SCORE",
    "DEFAULT_MODE",
    "DETAIL_TAGS",
    "EVAL_TAGS",
    "GAME_TAG",
    "MATCH_SCORE",
    "PLAYOFF",
    "PUBLISHED",
    "RATES",
    "RATING",
    "TRAINED_TAG",
    "Basis",
    "Contest",
    "Evidence",
    "Measurement",
    "Objective",
    "Placing",
    "Remeasurement",
    "Score",
    "Tag",
    "Task",
    "actions_word",
    "are_opposed",
    "beats",
    "best_scores",
    "challenge",
    "comparable_groups",
    "contest_of",
    "direction",
    "have_one_prize",
    "is_better",
    "is_relative",
    "merit",
    "names_a_run",
    "outcome",
    "outcomes_by_module",
    "playoff_tags",
    "ranked",
    "ranked_groups",
    "same_metric",
    "sample_text",
    "score_tags",
    "sweep_top_k",
    "top_k",
    "two_sides",
]
