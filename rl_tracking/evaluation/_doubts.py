"""Warnings that the episodes which we played may not be the user's task."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._idle_terms import warn_of_idle_terms
from rl_tracking.evaluation._own_objective import played_as
from rl_tracking.evaluation._sources import Registered
from rl_tracking.evaluation.episodes._episode import PlayedEnv
from rl_tracking.scores import actions_word
from rl_tracking.selection import Sample, gap_in_luck
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import listed, number_text

# On a trial's run, if its playoff found that our episodes do not give RLlib's numbers
DISAGREEMENT_TAG = "playoff_disagreement"
_NAME_THE_ENV = "Pass env= or env_config= (--env, --env-config) to name what is to be played."
# A version's score is the best of many, so it may be too high by this many standard errors.
_LUCK = 3
_CONFIDENCE = 0.995  # A false alarm costs only a warning here.


def warn_of_doubts(evaluator: Evaluator) -> None:
    """Warn if RLlib is known to have measured something else, unless the caller named the env."""
    warn_of_idle_terms(evaluator)
    if warn_of_own_evaluation(evaluator, evaluator.places) or _is_named(evaluator):
        return
    versions = {
        index: candidate
        for index, candidate in enumerate(evaluator.candidates)
        if isinstance(candidate, Registered) and index not in evaluator.errors
    }
    doubt = _found_by_a_playoff(list(versions.values()))
    for index, candidate in versions.items():
        doubt = doubt or _far_from_its_score(evaluator, index, candidate)
    if doubt:
        warn(f"this may not be the env that you trained on: {doubt}. {_NAME_THE_ENV}")


def warn_of_own_evaluation(evaluator: Evaluator, places: Mapping[int, PlayedEnv]) -> bool:
    """Warn of the user's code that had a say in RLlib's episodes, and none in ours."""
    if _is_named(evaluator):
        return False
    missing = sorted({name for place in places.values() for name in place.unknown_callbacks})
    if missing:
        warn(
            f"the callback {listed(missing)} cannot be imported here. If it prepares the env, put "
            "its code on PYTHONPATH."
        )
    for index, candidate in enumerate(evaluator.candidates):
        with suppress(CheckpointError):
            if evaluator.config_of(index).get("custom_evaluation_function"):
                warn(
                    f"these scores may differ from RLlib's: {candidate.label} was evaluated by a "
                    f"custom_evaluation_function, which is not run here. {_NAME_THE_ENV}"
                )
                return True
    return False


def _is_named(evaluator: Evaluator) -> bool:
    return evaluator.named_env is not None or evaluator.options.env_config is not None


def _found_by_a_playoff(versions: list[Registered]) -> str | None:
    for run_id, candidate in {each.version.run_id: each for each in versions}.items():
        with suppress(Exception):  # The run may be gone, or in another store.
            found = candidate.client.get_run(run_id).data.tags.get(DISAGREEMENT_TAG)
            if found:
                return f"when the sweep of {candidate.label} ended, {found}"
    return None


def _far_from_its_score(evaluator: Evaluator, index: int, candidate: Registered) -> str | None:
    score, options = candidate.version.evidence.trained, evaluator.options
    if not (score and score.episodes and score.source == "evaluation"):
        return None
    if evaluator.opponent or options.scenarios:
        return None
    measured = evaluator.metric_of(index), actions_word(sampled=not options.deterministic)
    episodes = evaluator.episodes[index]
    if measured != (played_as(score.objective.metric), score.actions) or len(episodes) < 2:
        return None
    if evaluator.habits_of(index).has_memory:
        return None  # RLlib's env was on other days.
    values, lengths = evaluator.values(index), np.array([each.length for each in episodes], float)
    luck = _LUCK * float(np.std(values, ddof=1)) / score.episodes**0.5
    runners = evaluator.env_of(index).runners
    theirs = Sample(
        score.value,
        score.episodes,
        low=score.value - luck,
        high=score.value + luck,
        side_by_side=runners.envs * len(runners.indices),
    )
    is_clear = abs(gap_in_luck(theirs, values, lengths, _CONFIDENCE)) > 1
    if any(each.capped for each in episodes) or not is_clear:
        return None
    ours = number_text(float(values.mean()))
    return f"{candidate.label} scores {ours} here, and RLlib gave it {number_text(score.value)}"
