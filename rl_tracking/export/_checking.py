"""Runs the check: in the env if there is one, and else on sampled observations."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation import (
    EnvRecipe,
    Envs,
    Episode,
    EvaluationOptions,
    Playing,
    SeparateEnvs,
    play_here,
)
from rl_tracking.export._check import TOLERANCE, Check, MismatchError
from rl_tracking.export._episodes import Turns, sampled_env
from rl_tracking.policy import Inference, own_randomness
from rl_tracking.utils.notices import logger
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import error_text, printable_line

_FEWEST_EPISODES, _MOST_EPISODES, _FEWEST_STEPS = 3, 100, 300

# Plays seeds, after it has given the envs to the function
_Play = Callable[[range, Callable[[Envs], None]], Any]


class _EnvError(Exception):
    """The episode could not be played, which says nothing about the graph."""


def check_export(
    new_check: Callable[[], Check],
    reference: Inference,
    rules: EvaluationOptions,
    recipe: Callable[[], EnvRecipe] | None,
    *,
    must_use_env: bool,
) -> dict[str, Any]:
    """Check an export, and return the result for its description. A failure raises."""
    seat = partial(Playing, reference, options=rules, as_loaded=True)
    check_in = partial(_check_in, new_check, reference.multi_agent, rules.max_episode_steps)

    def in_the_env(seeds: range, watch: Callable[[Envs], None]) -> Iterator[Episode]:
        assert recipe
        return play_here(recipe(), seat, seeds, watch)

    def on_samples(seeds: range, watch: Callable[[Envs], None]) -> Iterator[Episode]:
        watch(envs := SeparateEnvs([sampled_env(reference)], lambda: None))
        return seat(envs).play(envs, seeds, slots=1)

    if recipe:
        try:
            result = check_in(in_the_env)
            return {"env": recipe().place.played_task.task.env} | result
        except _EnvError as error:
            reason = printable_line(masked(str(error)))
            if must_use_env:
                raise ArgumentError(
                    f"The export cannot be checked in this env. {reason} Give another, or "
                    "env=False (--no-env) for sampled observations."
                ) from error.__cause__
            logger.warning(
                "rl_tracking: the export is checked on sampled observations, since its env "
                "cannot be played here. %s",
                reason,
            )
    try:
        return {"env": None} | check_in(on_samples)
    except _EnvError as error:
        raise CheckpointError(
            f"the policy fails on sampled observations, so check it in its env, with "
            f"env=True (--play) ({error})"
        ) from error.__cause__


def _check_in(
    new_check: Callable[[], Check], is_multi_agent: bool, limit: int, play: _Play
) -> dict[str, Any]:
    check, cut = new_check(), 0

    def watch(envs: Envs) -> None:
        envs.listener = Turns(is_multi_agent, check.begin_episode, check.step)

    try:
        with own_randomness(), closing(play(range(_MOST_EPISODES), watch)) as episodes:
            for episode in episodes:
                cut += episode.capped
                is_enough = check.episodes >= _FEWEST_EPISODES and check.steps >= _FEWEST_STEPS
                if is_enough or check.steps >= limit:
                    break
    except MismatchError:
        raise
    except Exception as error:
        raise _EnvError(error_text(error)) from error
    if not check.steps:
        raise _EnvError("The exported agent never had a turn.")
    check.batch()
    return {
        "passed": True,
        "episodes": check.episodes,
        "cut_episodes": cut,
        "steps": check.steps,
        "largest_difference": check.largest_difference,
        "tolerance": TOLERANCE,
        "ties": check.ties,
    }
