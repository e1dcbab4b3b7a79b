"""The gate's episodes: challenger against holder, on fresh seeds."""

import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation._baselines import Baselines
from rl_tracking.evaluation._doubts import warn_of_doubts
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._judging import Judge, turned
from rl_tracking.evaluation._options import SEED_LIMIT, EvaluationOptions, GateTerms
from rl_tracking.evaluation._own_objective import (
    first_scored,
    gate_options,
    trained_with,
    with_limited_metrics,
)
from rl_tracking.evaluation._sources import Registered
from rl_tracking.evaluation.episodes._episode import GameKind, PlayedEnv, are_repeats
from rl_tracking.evaluation.games._comparison import Comparison
from rl_tracking.evaluation.games._tournament import Tournament, records_of
from rl_tracking.evaluation.tables._leaderboard import settings_of
from rl_tracking.evaluation.tables._publishing import measurement, new_contest
from rl_tracking.evaluation.tables._rows import span_of
from rl_tracking.evaluation.workers._batch import STOCK_BATCH_SIZE
from rl_tracking.registry import Version
from rl_tracking.results import is_multi_agent
from rl_tracking.scores import BROKEN, GATE, MATCH_SCORE, MET, Fitness, Measurement
from rl_tracking.selection import (
    PROMOTED,
    Difference,
    EpisodeScores,
    Estimate,
    Match,
    betting_estimate,
    judge,
    paired_difference,
    worst_difference,
    worst_estimate,
)
from rl_tracking.store import Client
from rl_tracking.utils.student import unseen_rate
from rl_tracking.utils.text import shortened

BASELINE_NOT_BEATEN = "baseline not beaten"
_FEWEST_FOR_LIMITS = 200  # A failure that occurs in 2% of episodes is missed in 1.8% of gates.


class GateResult(NamedTuple):
    """The verdict with its evidence, and for each version what it keeps of that."""

    verdict: str
    evidence: dict[str, Any]
    kept: Sequence[Measurement] = ()


def hold_gate(
    client: Client,
    versions: list[Version],
    env: Any,
    given: Mapping[str, Any],
    matches: bool | None,
    terms: GateTerms,
) -> GateResult:
    """Play the challenger, any holder and any baselines."""
    if given.get("require"):
        terms = replace(terms, episodes=max(terms.episodes, _FEWEST_FOR_LIMITS))
    # Above every seed that evaluation and selection can use, so the challenger gains no luck.
    seed = secrets.randbelow(SEED_LIMIT - terms.episodes) if terms.seed is None else int(terms.seed)
    version = first_scored(versions) or versions[0]
    known = version.evidence
    score = known.trained or known.headline
    comparison = Comparison(given, known.objective, score, version.tags, matches)
    candidates = [Registered(each.uri, client, each) for each in versions]
    trainings, refusal = [trained_with(each) for each in candidates], None
    try:
        options = gate_options(client, versions, given)
    except ArgumentError as error:  # In a game, matches may yet stand in for a win rate.
        trained = trainings[versions.index(version)]
        if not (comparison.is_about_strength and is_multi_agent(trained())):
            raise
        options, refusal = EvaluationOptions.of(**given), error
    options, baselines = with_limited_metrics(options, trainings), Baselines(options)

    total, holder = terms.episodes * len(versions) * len(options.env_configs), len(versions) - 1
    evaluator = Evaluator(candidates, env, options, seed=SEED_LIMIT + seed, expected_episodes=total)
    kept: list[Measurement] = []
    advantage: Estimate | None
    with evaluator:
        kind = _game_kind(evaluator, matches)
        if kind and holder and comparison.wants_matches(kind, options.metric):
            advantage, evidence = _by_matches(Tournament(evaluator, holder, kind), terms)
        elif not (kind and comparison.share_opponents(evaluator, holder, kind)) and refusal:
            raise refusal
        else:
            advantage, evidence = _by_scores(evaluator, terms)
            kept = _with_their_fitness(evaluator, baselines, terms)
        warn_of_doubts(evaluator)
    evidence["env"] = shortened(evidence["env"], 500)  # A tag has little room.
    evidence |= {"seed": seed, "margin": float(terms.margin), "confidence": float(terms.confidence)}
    if advantage is not None:
        evidence |= zip(("advantage", "advantage_low", "advantage_high"), advantage, strict=True)
    verdict = PROMOTED if advantage is None else judge(advantage, terms.margin)
    return _heeding_fitness(verdict, evidence, kept) if kept else GateResult(verdict, evidence)


def _heeding_fitness(verdict: str, evidence: dict[str, Any], kept: list[Measurement]) -> GateResult:
    """Limits come first, then baselines, and then a holder that does not break a limit itself."""
    own, *held = (each.fitness or Fitness() for each in kept)
    if "scenarios" in evidence:
        evidence["scenario_configs"] = evidence.pop("scenarios")
    evidence |= replace(own, others=[]).to_record()
    evidence |= {"challenger_low": kept[0].low, "challenger_high": kept[0].high}
    if held and held[0].verdict == BROKEN:
        evidence["holder_breaks"], verdict = held[0].unmet_text, PROMOTED
    if not all(each.is_beaten for each in own.baselines.values()):
        verdict = BASELINE_NOT_BEATEN
    if own.verdict not in ("", MET):
        verdict = f"limit {own.verdict}"
    return GateResult(verdict, evidence, kept)


def _with_their_fitness(
    evaluator: Evaluator, baselines: Baselines, terms: GateTerms
) -> list[Measurement]:
    """Play the baselines, and measure each version. Empty if the gate asks only for a score."""
    if not evaluator.options.asks_for_fitness:
        return []
    baselines.play(evaluator, 0, terms.episodes)
    for at, name in enumerate(baselines.names):
        if error := baselines.error_of(at):
            raise CheckpointError(
                f"The baseline {name!r} could not play, so no stage moved. {error}"
            )
        assert baselines.played
        _require_bounds(baselines.played, at, f"The baseline {name!r}", terms.bounds)
    judging = Judge(evaluator, baselines, terms.confidence, _difference(terms))
    settings, measured = settings_of(evaluator), []
    contest, span = new_contest(place=None), span_of(evaluator, baselines)
    for index, place in sorted(evaluator.places.items()):
        score = turned(worst_estimate(evaluator.scores(index)), evaluator.options.mode)
        own = measurement(score, terms.episodes, settings, place.task, fitness=judging.of(index))
        measured.append(replace(own, source=GATE, contest=contest, span=span))
    return measured


def _difference(terms: GateTerms) -> Difference:
    if terms.bounds is None:
        return paired_difference
    widest = terms.bounds[1] - terms.bounds[0]
    return lambda ours, theirs, level: betting_estimate(ours - theirs, -widest, widest, level)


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
        raise CheckpointError(f"{label} could not play, so no stage moved. {error}")
    if len({place.task for place in places}) > 1:
        challenger, holder = places
        ours, theirs = (candidate.label for candidate in evaluator.candidates)
        raise ArgumentError(
            f"{ours} plays {challenger.env} and {theirs} plays {holder.env}, so no stage "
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
        raise CheckpointError(f"The match could not be played, so no stage moved. {error}")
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
    options, bounds, advantage, played = evaluator.options, terms.bounds, None, 0
    while played < terms.episodes:
        # A betting test may be looked at as often as we like, and any other only once.
        more = terms.episodes
        if bounds and not options.asks_for_fitness:
            # Ever more, since an env with a memory first plays the earlier ones again.
            more = max(options.batch_size or STOCK_BATCH_SIZE, played // 50 * 10)
        scores = _play(evaluator, range(played, min(played + more, terms.episodes)), bounds)
        played, are_all_repeats = len(scores[0]), all(map(are_repeats, evaluator.episodes))
        if len(scores) == 1:
            break
        ours, theirs = (each[:1] if bounds and are_all_repeats else each for each in scores)
        advantage = worst_difference(ours, theirs, terms.confidence, _difference(terms))
        if are_all_repeats and not bounds:  # That is all there is to know, however often it plays.
            advantage = Estimate(advantage.mean, advantage.mean, advantage.mean)
        if not advantage.low <= terms.margin <= advantage.high:
            break

    evidence = settings_of(evaluator) | {"episodes": played}
    del evidence["env_config"]  # It is part of "env".
    for name, own in zip(("challenger_mean", "holder_mean"), scores, strict=False):
        evidence[name] = turned(worst_estimate(own), options.mode).mean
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
        _require_bounds(evaluator, index, evaluator.candidates[index].label, bounds)
    return [evaluator.scores(index) for index in players]


def _require_bounds(
    evaluator: Evaluator, index: int, who: str, bounds: tuple[float, float] | None
) -> None:
    if bounds is None:
        return
    for score in evaluator.table(index, evaluator.metric_of(index)).ravel():
        if not bounds[0] <= score <= bounds[1]:
            raise ArgumentError(
                f"{who} had a {evaluator.metric} of {score:g}, outside bounds={bounds}, so nothing "
                "moved. Give the lowest and the highest score that an episode can have."
            )
