"""Whether a playoff or a gate is to compare checkpoints by matches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation.episodes._episode import GameKind
from rl_tracking.evaluation.episodes._metrics import PART_METRIC, is_about_strength, modules_in
from rl_tracking.scores import GAME_TAG, Score

USE_AN_OPPONENT = (
    "Have each checkpoint meet the same opponents instead: pass opponent= (--opponent) with "
    "'random', a module id or a checkpoint to evaluate_checkpoints, promote or confirm."
)
# Each names another measure than who beats whom.
_NOT_FOR_MATCHES = ("opponent", "metric", "mode")


@dataclass(frozen=True)
class Question:
    """What the caller and the score from training ask to have compared."""

    given: Mapping[str, Any]  # The caller's keywords
    score: Score | None
    tags: Mapping[str, str]  # Of the checkpoint that has the score
    matches: bool | None = None  # The caller's own choice

    def __post_init__(self) -> None:
        check_matches(self.given, self.matches)

    @property
    def is_about_strength(self) -> bool:
        is_scored_so = self.score is None or is_about_strength(self.score.objective)
        return bool(
            self.matches or (is_scored_so and _other_measures(self.given) in ([], ["opponent"]))
        )

    @property
    def is_known_contest(self) -> bool:
        return GAME_TAG in self.tags

    def wants_matches(self, kind: GameKind, metric: str | None) -> bool:
        if self.matches is not None:
            if self.matches and kind.why_no_matches:
                raise ArgumentError(
                    f"There can be no matches: {kind.why_no_matches}. {USE_AN_OPPONENT}"
                )
            return self.matches
        score, is_contest = self.score, kind.is_competitive or self.is_known_contest
        # Such a learner is there to beat those opponents, and has never had the other seat.
        has_one_job = score and score.has_fixed_opponents
        return (
            is_contest
            and self.is_about_strength
            and not _other_measures(self.given)
            and not (kind.why_no_matches or is_of_one_side(metric, kind))
            and (kind.knows_both_seats or not has_one_job)
        )


def _other_measures(given: Mapping[str, Any]) -> list[str]:
    return [name for name in _NOT_FOR_MATCHES if given.get(name) is not None]


def check_matches(given: Mapping[str, Any], matches: bool | None) -> None:
    """Refuse `matches=True` beside a keyword that names another measure."""
    if matches and (others := _other_measures(given)):
        raise ArgumentError(f"Matches count wins, so leave out {others[0]}= or matches=True.")


def is_of_one_side(metric: str | None, kind: GameKind) -> bool:
    """Whether it measures one agent, or some of several trained modules."""
    if not (match := PART_METRIC.fullmatch(metric or "")):
        return False
    return match[1] == "agents" or bool(set(kind.trained) - set(modules_in(match[2])))
