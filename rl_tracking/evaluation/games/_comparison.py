"""How the players of a game are compared: by matches, or against the same opponents.

Common opponents come from the last checkpoint, or in a gate from the stage's holder. If more than
two sides learn and their returns have a constant sum, each takes every seat in turn against those.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._options import FITNESS
from rl_tracking.evaluation._own_objective import is_about_strength
from rl_tracking.evaluation.episodes._episode import GameKind, modules_in
from rl_tracking.evaluation.workers._batch import BorrowedOpponents, CheckpointOpponent
from rl_tracking.results import AGENTS, Metric, is_multi_agent
from rl_tracking.scores import GAME_TAG, Measurement, Objective
from rl_tracking.utils.notices import say

USE_AN_OPPONENT = (
    "Have each checkpoint meet the same opponents instead: pass opponent= (--opponent) with "
    "'random', a module id or a checkpoint to evaluate_checkpoints, promote or confirm."
)
# Each names another measure than who beats whom.
_NOT_FOR_MATCHES = ("opponent", "metric", "mode", *FITNESS)


@dataclass(frozen=True)
class Comparison:
    """Decides that, by what the caller and the score from training ask for."""

    given: Mapping[str, Any]  # The caller's keywords
    objective: Objective
    score: Measurement | None
    tags: Mapping[str, str]  # Of the checkpoint that has the score
    matches: bool | None = None  # The caller's own choice

    def __post_init__(self) -> None:
        check_matches(self.given, self.matches)

    @property
    def is_about_strength(self) -> bool:
        is_scored_so = is_about_strength(self.objective)
        return bool(
            self.matches or (is_scored_so and _other_measures(self.given) in ([], ["opponent"]))
        )

    @property
    def is_known_contest(self) -> bool:
        return GAME_TAG in self.tags

    def wants_matches(self, kind: GameKind, metric: Metric | None) -> bool:
        if self.matches is not None:
            if self.matches and kind.why_no_matches:
                raise ArgumentError(
                    f"There can be no matches: {kind.why_no_matches}. {USE_AN_OPPONENT}"
                )
            return self.matches
        is_contest = kind.is_competitive or self.is_known_contest
        # Such a learner is there to beat those opponents, and has never had the other seat.
        has_one_job = self.objective.opponents and not (self.score and self.score.era)
        return (
            is_contest
            and self.is_about_strength
            and not _other_measures(self.given)
            and not (kind.why_no_matches or _is_of_one_side(metric, kind))
            and (kind.knows_both_seats or not has_one_job)
        )

    def share_opponents(self, evaluator: Evaluator, host: int, kind: GameKind) -> bool:
        """Have all meet the `host`'s opponents, if each would meet its own. Says if they do."""
        options, label = evaluator.options, evaluator.candidates[host].label
        if options.opponent is not None or options.module is not None:
            return options.opponent is not None
        is_contest = kind.is_competitive or self.is_known_contest
        # A team's sum may be constant in random play alone.
        says_nothing = self.score is None or self.score.recency or self.score.value == 0
        sum_is_useless = is_contest or (kind.has_constant_sum and says_nothing)
        if kind.meets_untrained or (is_contest and _is_of_one_side(options.metric, kind)):
            name = f"the opponents of {label}"
            subject = None if kind.meets_untrained else options.metric
            evaluator.opponent = BorrowedOpponents(name, evaluator.files(host), subject)
        elif sum_is_useless and (options.metric is None or options.metric.is_return):
            evaluator.opponent = CheckpointOpponent(label, evaluator.files(host))
        else:
            return False
        return True


def share_task_and_opponents(evaluator: Evaluator) -> None:
    """Have all play the last checkpoint's env and opponents, wherever their own would differ."""
    tasks = {}
    for index in range(len(evaluator.candidates)):
        with suppress(CheckpointError):  # Playing says why.
            tasks[index] = evaluator.env_of(index).task
    if not tasks:
        return
    last = max(tasks)
    if len(set(tasks.values())) > 1:
        evaluator.host = last
        say(f"These checkpoints had different tasks, so all play the last one's: {tasks[last]}.")
    settings = evaluator.config_of(last)
    has_untrained = is_multi_agent(settings) and settings.get("policies_to_train") is not None
    kind = evaluator.find_game_kind(last) if has_untrained and len(tasks) > 1 else None
    if kind and kind.meets_untrained:
        Comparison({}, Objective(""), None, {}).share_opponents(evaluator, last, kind)


def _other_measures(given: Mapping[str, Any]) -> list[str]:
    return [name for name in _NOT_FOR_MATCHES if given.get(name) not in (None, {})]


def check_matches(given: Mapping[str, Any], matches: bool | None) -> None:
    """Refuse `matches=True` beside a keyword that names another measure."""
    others = _other_measures(given)
    if matches and others:
        raise ArgumentError(f"Matches count wins, so leave out {others[0]}= or matches=True.")


def _is_of_one_side(metric: Metric | None, kind: GameKind) -> bool:
    """Whether it measures one agent, or some of several trained modules."""
    if metric is None or not metric.part:
        return False
    return metric.namespace == AGENTS or bool(set(kind.trained) - set(modules_in(metric.part)))
