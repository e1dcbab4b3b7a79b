"""Two kinds of score cannot rank by their value: a constant one, and one against new opponents."""

import math
from collections.abc import Mapping
from dataclasses import replace

from rl_tracking.results import (
    OUR_SCORES,
    PAYLOAD,
    Metric,
    Result,
    module_ids,
    module_returns,
    returns_cancel,
    trained_modules,
)
from rl_tracking.scores import Score
from rl_tracking.tracking._state import RankingState
from rl_tracking.tracking._trial import TrialInfo, TrialState, iteration_of
from rl_tracking.utils.notices import Notices

_FEWEST_FOR_CONSTANT = 3
# Sparse rewards often begin with a few ties, which are no reason to warn.
_FEWEST_TO_WARN_EARLY = 20
# One that first plays after so many episodes is new, and no rare draw from a fixed pool.
_EPISODES_OF_A_POOL = 30


def against_opponents(
    score: Score, result: Result, trial: TrialInfo, state: TrialState, notices: Notices
) -> Score:
    """The score with the untrained modules that its trial has met, and how often those changed."""
    prefix = "evaluation/" if score.source == "evaluation" else ""
    metric = Metric.logged(score.objective.metric)
    is_of_episodes = metric.is_of_episodes or metric.name in (*OUR_SCORES, "win_rate")
    if not is_of_episodes or trial.config.get("policies_to_train") is None:
        return score
    played = module_returns(result, prefix)[1]
    payload = result.get(PAYLOAD)
    weights = payload.get("opponents", {}) if isinstance(payload, Mapping) else {}
    frozen = played.keys() - trained_modules(trial.config_at(result), played)
    met = {name: str(weights.get(name, state.opponents.get(name, ""))) for name in sorted(frozen)}
    declared = set(module_ids(trial.config))
    is_late = state.scored_episodes >= _EPISODES_OF_A_POOL
    changed = [
        name
        for name, mark in met.items()
        if (state.opponents[name] not in ("", mark) if name in state.opponents else is_late)
        or (name not in state.opponents and name not in declared)
    ]
    if changed and state.scored_episodes:
        state.era += 1
        notices.warn(
            f"The opponents behind {score.objective.metric!r} have changed ({changed[0]!r} is new, "
            "or has new weights), so earlier scores do not compare with later ones. Checkpoints "
            "that met later opponents rank first. For a score that compares, give "
            "evaluation_config a policy_mapping_fn with a fixed opponent.",
            "opponents changed",
        )
    state.opponents |= met
    state.scored_episodes += score.episodes or 1
    opponents = ", ".join(sorted(state.opponents.keys() & declared))
    return replace(score, era=state.era, objective=replace(score.objective, opponents=opponents))


def unless_constant(score: Score, result: Result, ranking: RankingState, notices: Notices) -> Score:
    """The score, marked so that the newest leads if it tells nothing apart."""
    metric, best = score.objective.metric, ranking.best
    parsed = Metric.logged(metric)
    if parsed.is_return and returns_cancel(result, parsed.phase, score.value):
        score = replace(score, value=0.0)
        notices.warn(
            "The agents' returns cancel, so their sum is 0 whoever is stronger. The newest "
            "checkpoints are kept while that lasts. Matches tell them apart: those of the "
            "playoff, or of `rl-tracking rate`.",
            "constant",
        )
    elif ranking.equal_scores >= 0 and (best is None or math.isclose(score.value, best)):
        score = replace(score, value=score.value if best is None else best)
        ranking.equal_scores += 1
        if ranking.equal_scores < _FEWEST_FOR_CONSTANT:
            return score
        if ranking.equal_scores >= _FEWEST_TO_WARN_EARLY:
            warn_if_constant(metric, ranking, notices)
    else:
        ranking.equal_scores = -1
        return score
    return replace(score, recency=iteration_of(result) or max(1, ranking.equal_scores))


def warn_if_constant(metric: str, ranking: RankingState, notices: Notices) -> None:
    if ranking.equal_scores >= _FEWEST_FOR_CONSTANT:
        notices.warn(
            f"The score is constant: {metric!r} has been {ranking.best:g} in every result, so "
            "the newest checkpoints are kept. If it cannot change, pass another metric.",
            "constant",
        )
