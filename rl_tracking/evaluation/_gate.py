"""Challenger against holder on fresh seeds, and the rule that decides between them."""

import secrets
from collections.abc import Sequence
from typing import Any

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation._jobs import settings_of
from rl_tracking.evaluation._settings import SEED_LIMIT, Options
from rl_tracking.evaluation._sources import Registered
from rl_tracking.evaluation._statistics import Estimate, estimate, paired_difference
from rl_tracking.evaluation._tournament import Tournament
from rl_tracking.registry._versions import Version
from rl_tracking.results._names import shortened

PROMOTED = "promoted"


def judge(advantage: Estimate, margin: float) -> str:
    if advantage.low > margin:
        return PROMOTED
    return "worse" if advantage.high < min(margin, 0) else "not distinguishable"


def contest(
    client: Any,
    versions: Sequence[Version],
    env: Any,
    options: Options,
    *,
    episodes: int,
    seed: int | None,
    margin: float,
    confidence: float,
) -> tuple[str, dict[str, Any]]:
    """The verdict and its evidence. `versions` is the challenger, then the holder if any."""
    # Above every seed that evaluation and selection can use, so the challenger gains no luck.
    first = SEED_LIMIT + (secrets.randbelow(SEED_LIMIT - episodes) if seed is None else int(seed))
    candidates = [Registered(version.uri, client, version) for version in versions]
    with Tournament(candidates, env, options, episodes * len(versions)) as tournament:
        scores = tournament.play(range(len(versions)), range(first, first + episodes))
    for index, error in sorted(tournament.errors.items()):
        raise CheckpointError(f"{versions[index].uri} could not play, so nothing moved. {error}")
    if len(set(tournament.envs.values())) > 1:
        raise ArgumentError(
            f"The challenger plays {tournament.envs[0]} and the holder {tournament.envs[1]}, so "
            "nothing moved. Pass env and env_config (--env, --env-config) to compare them on one."
        )

    settings = settings_of(tournament)
    del settings["env_config"]  # It is part of "env", and a tag has little room.
    evidence = {
        **settings,
        "env": shortened(settings["env"], 500),
        "episodes": int(episodes),
        "seed": first - SEED_LIMIT,
        "margin": float(margin),
        "confidence": float(confidence),
        "challenger_mean": estimate(options.sign * scores[0]).mean,
    }
    if len(versions) == 1:
        return PROMOTED, evidence
    advantage = paired_difference(scores[0], scores[1], confidence)
    evidence |= {
        "holder_mean": estimate(options.sign * scores[1]).mean,
        "advantage": advantage.mean,
        "advantage_low": advantage.low,
        "advantage_high": advantage.high,
    }
    return judge(advantage, margin), evidence
