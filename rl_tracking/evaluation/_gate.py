"""The gate's episodes: challenger against holder, on fresh seeds."""

import secrets
from collections.abc import Sequence
from typing import Any

from rl_tracking._text import shortened
from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._jobs import settings_of
from rl_tracking.evaluation._options import SEED_LIMIT, EvaluationOptions
from rl_tracking.evaluation._sources import Registered
from rl_tracking.registry import Version
from rl_tracking.scores import merit
from rl_tracking.selection import PROMOTED, estimate, judge, paired_difference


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
) -> tuple[str, dict[str, Any]]:
    """Play the challenger and then any holder, and return the verdict with its evidence."""
    # Above every seed that evaluation and selection can use, so the challenger gains no luck.
    first = SEED_LIMIT + (secrets.randbelow(SEED_LIMIT - episodes) if seed is None else int(seed))
    candidates = [Registered(version.uri, client, version) for version in versions]
    with Evaluator(candidates, env, options, episodes * len(versions)) as evaluator:
        scores = evaluator.play(range(len(versions)), range(first, first + episodes))
    for index, error in sorted(evaluator.errors.items()):
        raise CheckpointError(f"{versions[index].uri} could not play, so nothing moved. {error}")
    if len(set(evaluator.tasks.values())) > 1:
        raise ArgumentError(
            f"The challenger plays {evaluator.envs[0]} and the holder {evaluator.envs[1]}, so "
            "nothing moved. Pass env and env_config (--env, --env-config) to compare them on one."
        )

    settings = settings_of(evaluator)
    del settings["env_config"]  # It is part of "env", and a tag has little room.
    evidence = {
        **settings,
        "env": shortened(settings["env"], 500),
        "episodes": int(episodes),
        "seed": first - SEED_LIMIT,
        "margin": float(margin),
        "confidence": float(confidence),
        "challenger_mean": estimate(merit(scores[0], options.mode)).mean,
    }
    if len(versions) == 1:
        return PROMOTED, evidence
    advantage = paired_difference(scores[0], scores[1], confidence)
    evidence |= {
        "holder_mean": estimate(merit(scores[1], options.mode)).mean,
        "advantage": advantage.mean,
        "advantage_low": advantage.low,
        "advantage_high": advantage.high,
    }
    return judge(advantage, margin), evidence
