"""Before a playoff overrules RLlib: do our episodes give what RLlib's gave for the same weights?

A schedule picks the checkpoints. A top score is partly luck, and would disagree with any replay.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rl_tracking.evaluation import (
    EvaluationOptions,
    Evaluator,
    Fetched,
    own_options,
    runner_settings,
)
from rl_tracking.playoff._clock import Clock
from rl_tracking.playoff._shortlist import Reference
from rl_tracking.policy import read_settings
from rl_tracking.results import is_multi_agent
from rl_tracking.selection import (
    EpisodeScores,
    OutOfTimeError,
    first_disagreeing,
    has_a_stretch_like,
    replayed_gap,
)
from rl_tracking.utils.text import number_text

_SHARED_OPTIONS = ("episode_metrics", "max_episode_steps", "batch_size")
_ROOM_FOR_A_SECOND = 150  # Episodes that there must be time for


def disagreement(
    references: Sequence[Reference],
    options: EvaluationOptions,
    clock: Clock,
    seed: int,
    by_run_name: Callable[[str], str],
) -> str | None:
    """Both numbers, in words, if RLlib's and ours clearly differ. The latest weights go first."""
    latest_first, words = references[::-1], {}

    def gap_of(number: int) -> float:
        reference = latest_first[number]
        label = by_run_name(reference.checkpoint.label)
        gap, words[number] = _replay(reference, label, options, clock, seed)
        return gap

    def has_time() -> bool:
        return clock.affordable() >= _ROOM_FOR_A_SECOND

    found = first_disagreeing([each.sample for each in latest_first], gap_of, has_time)
    return None if found is None else words[found]


def _replay(
    reference: Reference, label: str, playoffs: EvaluationOptions, clock: Clock, seed: int
) -> tuple[float, str]:
    """Our `replayed_gap` to RLlib, and both numbers. 0 if there is none, or we cannot tell."""
    stored, score = read_settings(reference.folder), reference.score
    of_training = score.source != "evaluation"
    options = _as_rllib_played(reference, stored, playoffs)
    if options is None:
        return 0, ""
    entrant = Fetched(label, reference.folder)
    evaluator = Evaluator(
        [entrant],
        None,
        options,
        seed=seed,
        scheduler=clock.scheduler,
        resumable=False,
        of_training=of_training,
    )
    episodes = evaluator.episodes[0]

    def play_up_to(count: int) -> tuple[EpisodeScores, EpisodeScores]:
        try:
            if count > len(episodes):
                evaluator.play([0], range(len(episodes), count), clock.deadline)
        except OutOfTimeError:
            if not episodes:
                raise
        clock.note_cost()
        if evaluator.errors or any(each.capped for each in episodes):
            return np.zeros(0), np.zeros(0)
        return evaluator.values(0), np.array([each.length for each in episodes], float)

    def search_up_to(count: int) -> tuple[EpisodeScores, EpisodeScores]:
        return play_up_to(int(min(count, len(episodes) + clock.affordable() / 2)))

    with evaluator:
        runners = evaluator.env_of(0).runners
        theirs = replace(reference.sample, side_by_side=runners.envs * len(runners.indices))
        gap = replayed_gap(theirs, play_up_to)
        if not gap:
            return 0, ""
        ours = number_text(float(evaluator.values(0).mean()))
        if evaluator.habits_of(0).may_remember and has_a_stretch_like(theirs, search_up_to):
            return 0, ""
    return gap, (
        f"RLlib gave {entrant.label} a {evaluator.metric} of {number_text(score.value)}, and our "
        f"replay of those weights gave {ours}"
    )


def _as_rllib_played(
    reference: Reference, stored: Mapping[str, Any], playoffs: EvaluationOptions
) -> EvaluationOptions | None:
    """The options that measure what RLlib did, if there are any."""
    objective, of_training = reference.score.objective, reference.score.source != "evaluation"
    if "module_episode_returns_mean" in objective.metric:  # A sum over agents, and ours a mean
        return None
    given = {name: getattr(playoffs, name) for name in _SHARED_OPTIONS} | {
        "deterministic": not runner_settings(stored, of_training=of_training).get("explore", True),
        "module": "training" if of_training and is_multi_agent(stored) else None,
        "opening_moves": 0,
        "step_timeout": playoffs.step_timeout,
        "progress": False,
    }
    return own_options(objective, lambda: stored, given)
