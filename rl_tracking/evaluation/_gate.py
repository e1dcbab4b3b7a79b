"""The gate's episodes: challenger against holder, on fresh seeds."""

import math
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation._doubts import warn_of_doubts
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._options import SEED_LIMIT, EvaluationOptions, GateTerms
from rl_tracking.evaluation._own_objective import first_scored, gate_options, trained_with
from rl_tracking.evaluation._sources import Registered
from rl_tracking.evaluation.episodes._episode import GameKind, PlayedEnv, are_repeats
from rl_tracking.evaluation.games._comparison import Comparison
from rl_tracking.evaluation.games._tournament import Tournament, records_of
from rl_tracking.evaluation.tables._leaderboard import settings_of
from rl_tracking.evaluation.workers._batch import STOCK_BATCH_SIZE
from rl_tracking.registry import Version
from rl_tracking.results import is_multi_agent
from rl_tracking.scores import MATCH_SCORE, merit
from rl_tracking.selection import (
    PROMOTED,
    EpisodeScores,
    Estimate,
    Match,
    betting_estimate,
    estimate,
    judge,
    paired_difference,
)
from rl_tracking.store import Client
from rl_tracking.utils.student import unseen_rate
from rl_tracking.utils.text import shortened


def hold_gate(
    client: Client,
    versions: list[Version],
    env: Any,
    given: Mapping[str, Any],
    matches: bool | None,
    terms: GateTerms,
) -> tuple[str, dict[str, Any]]:
    """Play the challenger and any holder, and return the verdict with its evidence."""
    # Above every seed that evaluation and selection can use, so the challenger gains no luck.
    seed = secrets.randbelow(SEED_LIMIT - terms.episodes) if terms.seed is None else int(terms.seed)
    version = first_scored(versions) or versions[0]
    known = version.evidence
    score = known.trained or known.headline
    comparison = Comparison(given, known.objective, score, version.tags, matches)
    refusal: ArgumentError | None = None
    advantage: Estimate | None
    try:
        options = gate_options(client, versions, given)
    except ArgumentError as error:  # In a game, matches may yet stand in for a win rate.
        if not (comparison.is_about_strength and is_multi_agent(trained_with(client, version)())):
            raise
        options, refusal = EvaluationOptions.of(**given), error

    candidates = [Registered(each.uri, client, each) for each in versions]
    total, holder = terms.episodes * len(versions), len(versions) - 1
    evaluator = Evaluator(candidates, env, options, seed=SEED_LIMIT + seed, expected_episodes=total)
    with evaluator:
        kind = _game_kind(evaluator, matches)
        if kind and holder and comparison.wants_matches(kind, options.metric):
            advantage, evidence = _by_matches(Tournament(evaluator, holder, kind), terms)
        elif not (kind and comparison.share_opponents(evaluator, holder, kind)) and refusal:
            raise refusal
        else:
            advantage, evidence = _by_scores(evaluator, terms)
        warn_of_doubts(evaluator)
    evidence["env"] = shortened(evidence["env"], 500)  # A tag has little room.
    evidence |= {"seed": seed, "margin": float(terms.margin), "confidence": float(terms.confidence)}
    if advantage is None:
        return PROMOTED, evidence
    names = "advantage", "advantage_low", "advantage_high"
    return judge(advantage, terms.margin), evidence | dict(zip(names, advantage, strict=True))


def _game_kind(evaluator: Evaluator, matches: bool | None) -> GameKind | None:
    """The kind of game that the last of them plays. None if there is only one agent."""
    with suppress(CheckpointError):  # Playing says why.
        if not (matches or is_multi_agent(evaluator.config_of(0))):
            return None
    kinds = [evaluator.find_game_kind(index) for index in range(len(evaluator.candidates))]
    _require_one_task(evaluator, [kind.played for kind in kinds if kind])
    return kinds[-1]


def _require_one_task(evaluator: Evaluator, places: Collection[PlayedEnv]) -> None:
    for index, error in sorted(evaluator.errors.items()):
        label = evaluator.candidates[index].label
        raise CheckpointError(f"{label} could not play, so nothing moved. {error}")
    if len({place.task for place in places}) > 1:
        challenger, holder = places
        raise ArgumentError(
            f"The challenger plays {challenger.env} and the holder {holder.env}, so nothing "
            "moved. Pass env and env_config (--env, --env-config) to compare them on one."
        )


def _by_matches(tournament: Tournament, terms: GateTerms) -> tuple[Estimate, dict[str, Any]]:
    if not -1 < terms.margin < 1:
        raise ArgumentError(
            f"In this game the two play each other, and margin={terms.margin:g} would be in wins "
            "less losses per game. Give one between -1 and 1, or pass matches=False."
        )
    tournament.play([Match(0, 1, math.ceil(terms.episodes / 2))])
    for error in [*tournament.evaluator.errors.values(), *tournament.failures.values()]:
        raise CheckpointError(f"The match could not be played, so nothing moved. {error}")
    points = np.array([pair.points for pair in tournament.pairs()])
    if terms.bounds:
        advantage = betting_estimate(2 * points - 1, -1, 1, terms.confidence)
    else:
        mean, low, high = paired_difference(points, 1 - points, terms.confidence)
        advantage = Estimate(mean, max(low, -1.0), min(high, 1.0))
    record = records_of(tournament.meetings)[0][1]
    means = {"challenger_mean": record.score, "holder_mean": 1 - record.score}
    measured = {"metric": MATCH_SCORE, "episodes": record.games, **vars(record), **means}
    return advantage, tournament.settings() | measured


def _by_scores(evaluator: Evaluator, terms: GateTerms) -> tuple[Estimate | None, dict[str, Any]]:
    options, bounds, advantage = evaluator.options, terms.bounds, None
    while len(evaluator.episodes[0]) < terms.episodes:
        played = len(evaluator.episodes[0])
        # A betting test may be looked at as often as we like, and any other only once.
        more = terms.episodes
        if bounds:  # Ever more, since an env with a memory first plays the earlier ones again.
            more = max(options.batch_size or STOCK_BATCH_SIZE, played // 50 * 10)
        scores = _play(evaluator, range(played, min(played + more, terms.episodes)), bounds)
        are_all_repeats = all(map(are_repeats, evaluator.episodes))
        if len(scores) == 1:
            break
        gaps = scores[0] - scores[1]
        if bounds:
            widest, counted = bounds[1] - bounds[0], gaps[:1] if are_all_repeats else gaps
            advantage = betting_estimate(counted, -widest, widest, terms.confidence)
        elif are_all_repeats:  # Then that is all there is to know, however often it is played.
            gap = float(gaps.mean())
            advantage = Estimate(gap, gap, gap)
        else:
            advantage = paired_difference(scores[0], scores[1], terms.confidence)
        if not advantage.low <= terms.margin <= advantage.high:
            break

    evidence = settings_of(evaluator) | {"episodes": len(scores[0])}
    del evidence["env_config"]  # It is part of "env".
    for name, own in zip(("challenger_mean", "holder_mean"), scores, strict=False):
        evidence[name] = estimate(merit(own, options.mode)).mean
    if are_all_repeats:
        evidence["seeds_had_no_effect"] = True
    if advantage and bounds:
        evidence["bounds"] = list(bounds)
    elif advantage and not are_all_repeats:
        evidence["unseen_rate"] = unseen_rate(terms.episodes, terms.confidence)
    return advantage, evidence


def _play(
    evaluator: Evaluator, numbers: range, bounds: tuple[float, float] | None
) -> list[EpisodeScores]:
    """Play more episodes, and return each player's scores so far."""
    players = range(len(evaluator.candidates))
    evaluator.play(players, numbers)
    _require_one_task(evaluator, evaluator.places.values())
    for index in players:
        for score in evaluator.values(index)[-len(numbers) :]:
            if bounds and not bounds[0] <= score <= bounds[1]:
                raise ArgumentError(
                    f"{evaluator.candidates[index].label} had a {evaluator.metric} of {score:g}, "
                    f"outside bounds={bounds}, so nothing moved. Give the lowest and the highest "
                    "score that an episode can have."
                )
    return [evaluator.scores(index) for index in players]
