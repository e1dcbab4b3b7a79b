"""The gate's episodes: challenger against holder, on fresh seeds."""

import secrets
from collections.abc import Sequence
from typing import Any

from rl_tracking._student import unseen_rate
from rl_tracking._text import shortened
from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._jobs import settings_of
from rl_tracking.evaluation._options import SEED_LIMIT, EvaluationOptions
from rl_tracking.evaluation._sources import Registered
from rl_tracking.registry import Version
from rl_tracking.scores import merit
from rl_tracking.selection import (
    PROMOTED,
    EpisodeScores,
    betting_estimate,
    estimate,
    judge,
    paired_difference,
)


def contest(
    client: Any,
    versions: Sequence[Version],
    env: Any,
    options: EvaluationOptions,
    *,
    episodes: int,
    seed: int | None,
    margin: float,
    confidence: float,
    bounds: tuple[float, float] | None,
) -> tuple[str, dict[str, Any]]:
    """Play the challenger and then any holder, and return the verdict with its evidence."""
    # Above every seed that evaluation and selection can use, so the challenger gains no luck.
    first = SEED_LIMIT + (secrets.randbelow(SEED_LIMIT - episodes) if seed is None else int(seed))
    candidates = [Registered(version.uri, client, version) for version in versions]
    seeds, advantage = range(first, first + episodes), None
    with Evaluator(candidates, env, options, episodes * len(versions)) as evaluator:
        while (played := len(evaluator.episodes[0])) < episodes:
            # A betting test may be looked at as often as we like, and any other only once.
            more = options.batch_size * max(1, played // 50) if bounds else episodes
            scores = _play(evaluator, seeds[played : played + more], bounds)
            if len(versions) == 1:
                break
            if bounds:
                widest = bounds[1] - bounds[0]
                advantage = betting_estimate(scores[0] - scores[1], -widest, widest, confidence)
            else:
                advantage = paired_difference(scores[0], scores[1], confidence)
            if not advantage.low <= margin <= advantage.high:
                break

    settings = settings_of(evaluator)
    del settings["env_config"]  # It is part of "env", and a tag has little room.
    evidence = {
        **settings,
        "env": shortened(settings["env"], 500),
        "episodes": len(scores[0]),
        "seed": first - SEED_LIMIT,
        "margin": float(margin),
        "confidence": float(confidence),
        "challenger_mean": estimate(merit(scores[0], options.mode)).mean,
    }
    if advantage is None:
        return PROMOTED, evidence
    if bounds:
        evidence["bounds"] = list(bounds)
    else:
        evidence["unseen_rate"] = unseen_rate(episodes, confidence)
    evidence |= {
        "holder_mean": estimate(merit(scores[1], options.mode)).mean,
        "advantage": advantage.mean,
        "advantage_low": advantage.low,
        "advantage_high": advantage.high,
    }
    return judge(advantage, margin), evidence


def _play(
    evaluator: Evaluator, seeds: range, bounds: tuple[float, float] | None
) -> list[EpisodeScores]:
    """Play more seeds, and return each player's scores so far."""
    labels, metric = [each.label for each in evaluator.candidates], evaluator.options.metric
    evaluator.play(range(len(labels)), seeds)
    for index, error in sorted(evaluator.errors.items()):
        raise CheckpointError(f"{labels[index]} could not play, so nothing moved. {error}")
    if len(set(evaluator.tasks.values())) > 1:
        raise ArgumentError(
            f"The challenger plays {evaluator.envs[0]} and the holder {evaluator.envs[1]}, so "
            "nothing moved. Pass env and env_config (--env, --env-config) to compare them on one."
        )
    for label, episodes in zip(labels, evaluator.episodes, strict=True):
        for episode in episodes[-len(seeds) :]:
            if bounds and not bounds[0] <= (score := episode.score(metric)) <= bounds[1]:
                raise ArgumentError(
                    f"{label} had a {metric} of {score:g}, outside bounds={bounds}, so nothing "
                    "moved. Give the lowest and the highest score that an episode can have."
                )
    return [evaluator.scores(index) for index in range(len(labels))]
