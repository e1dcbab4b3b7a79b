"""Internal: what is measured, which of two scores is better, which compare, and their tags.

No other package spells a score's tag or decides between two scores.
"""

from rl_tracking.scores._evidence import (
    DETAIL_TAGS,
    Evidence,
    Placing,
    Remeasurement,
    by_evidence,
    score_tags,
    sweep_top_k,
)
from rl_tracking.scores._games import (
    GAME_TAG,
    MATCH_SCORE,
    RATES,
    RATING,
    are_opposed,
    have_one_prize,
    outcome,
    outcomes_by_module,
    two_sides,
)
from rl_tracking.scores._ordering import best_scores, comparable_groups, top_k
from rl_tracking.scores._score import (
    BEST_SCORE,
    DEFAULT_MODE,
    Objective,
    Score,
    Tag,
    actions_word,
    direction,
    is_better,
    merit,
    same_metric,
    sample_text,
)
from rl_tracking.scores._task import Task, names_a_run

__all__ = [
    "BEST_SCORE",
    "DEFAULT_MODE",
    "DETAIL_TAGS",
    "GAME_TAG",
    "MATCH_SCORE",
    "RATES",
    "RATING",
    "Evidence",
    "Objective",
    "Placing",
    "Remeasurement",
    "Score",
    "Tag",
    "Task",
    "actions_word",
    "are_opposed",
    "best_scores",
    "by_evidence",
    "comparable_groups",
    "direction",
    "have_one_prize",
    "is_better",
    "merit",
    "names_a_run",
    "outcome",
    "outcomes_by_module",
    "same_metric",
    "sample_text",
    "score_tags",
    "sweep_top_k",
    "top_k",
    "two_sides",
]
