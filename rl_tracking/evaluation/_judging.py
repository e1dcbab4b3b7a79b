"""From played episodes to a candidate's fitness: its scenarios, its limits and the baselines."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from rl_tracking.evaluation._baselines import Baselines
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation.episodes._episode import are_repeats
from rl_tracking.rllib import info_key_of
from rl_tracking.scores import (
    UNDECIDED,
    BaselineResult,
    Fitness,
    Limit,
    LimitResult,
    Mean,
    Point,
    merit,
)
from rl_tracking.selection import (
    Difference,
    EpisodeScores,
    Estimate,
    LimitTest,
    estimate,
    mildest_failure,
    paired_difference,
    worst_difference,
    worst_estimate,
)
from rl_tracking.utils.student import CONFIDENCE
from rl_tracking.utils.text import listed

Player = tuple[Evaluator, int]
_MOST_POINTS = 24
_UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def turned(score: Estimate, mode: str) -> Estimate:
    """An estimate of merit in the metric's own terms, or the other way round."""
    mean, *ends = merit(np.array(score), mode).tolist()
    return Estimate(mean, min(ends), max(ends))


def lead(
    ours: Player,
    theirs: Player,
    without_last: int = 0,
    confidence: float = CONFIDENCE,
    difference: Difference = paired_difference,
) -> Estimate:
    """How much better one player is than another, on the seeds that both have played.

    Those of the other that measured it as a winner may be left out.
    """
    (first, index), (second, other) = ours, theirs
    seeds = second.seeds(other)[: -without_last or None]
    _, rows, others_rows = np.intersect1d(first.seeds(index), seeds, return_indices=True)
    if not len(rows) or first.places[index].task != second.places[other].task:
        return _UNKNOWN
    mode, own, others = first.options.mode, first.values(index), second.values(other)
    if own.ndim == 1 and difference is paired_difference:  # It knows a win and a loss as 1 and 0.
        return turned(paired_difference(own[rows], others[others_rows], confidence), mode)
    tables = merit(own[rows], mode), merit(others[others_rows], mode)
    return worst_difference(*tables, confidence, difference)


class Judge:
    """Says how fit each candidate of an evaluation is. Ask once all have played."""

    def __init__(
        self,
        evaluator: Evaluator,
        baselines: Baselines | None = None,
        confidence: float = CONFIDENCE,
        difference: Difference = paired_difference,
    ) -> None:
        self._evaluator, self._options = evaluator, evaluator.options
        self._baselines = baselines or Baselines(EvaluationOptions())
        self._confidence, self._difference = confidence, difference
        self._played = [index for index in evaluator.places if index not in evaluator.errors]
        self._failures = {
            limit: mildest_failure(limit, (evaluator.limited(i, limit) for i in self._played))
            for limit in self._options.limits
        }

    def of(self, index: int, last: int = 0) -> Fitness | None:
        """A candidate's, by its `last` seeds or by all. None if nothing was asked."""
        fitness = self.own((self._evaluator, index), last)
        if fitness is None:
            return None
        baselines = {
            name: result
            for at, name in enumerate(self._baselines.names)
            if (result := self._against(index, at))
        }
        others = [point for player, point in self._points if player != (self._evaluator, index)]
        return replace(fitness, baselines=baselines, others=others)

    def own(self, player: Player, last: int = 0) -> Fitness | None:
        """Any player's scenarios and limits."""
        (evaluator, index), options = player, self._options
        if not options.asks_for_fitness:
            return None
        columns = evaluator.table(index, evaluator.metric_of(index), last).T
        scenarios = {
            name: Mean(*estimate(column, self._confidence))
            for name, column in zip(options.scenarios or (), columns, strict=False)
        }
        limits = [each for limit in options.limits for each in self._limit(player, limit, last)]
        return Fitness(options.aggregate if scenarios else "", scenarios, limits)

    def _limit(self, player: Player, limit: Limit, last: int) -> Iterator[LimitResult]:
        evaluator, index = player
        table = evaluator.limited(index, limit)
        test = LimitTest(limit, table, self._failures[limit], self._confidence)
        for scenario, values in zip(evaluator.scenarios, table[-last:].T, strict=True):
            decision = test.decide(values)
            if self._unreported_key(limit):
                decision = decision._replace(verdict=UNDECIDED, at_worst=math.nan)
            advice = self._advice(test, limit, values) if decision.verdict == UNDECIDED else ""
            yield LimitResult(limit.metric, limit.condition, scenario, *decision, advice)

    def _unreported_key(self, limit: Limit) -> str | None:
        """A limit's info key, if no episode has had it. It sums to 0, but may be misspelt."""
        key = info_key_of(self._options.function_under(limit))
        return None if key in self._evaluator.info_names else key

    def _advice(self, test: LimitTest, limit: Limit, values: EpisodeScores) -> str:
        if key := self._unreported_key(limit):
            names = listed(sorted(self._evaluator.info_names), 12) or "no keys"
            return (
                f"No info had the key {key!r}; they had {names}. If the env reports it only when "
                "it is not 0, have it report 0 too, or read it in episode_metrics."
            )
        if np.isnan(values).all():
            return f"No episode had a value for {limit.metric!r}. Check that name."
        if np.all(values == limit.bound):
            return (
                "No number of episodes shows that a failure never happens, so allow a small rate."
            )
        needed = test.episodes_needed(values)
        where = " in each scenario" if self._options.scenarios else ""
        return f"About {needed} episodes{where} would decide it." if needed else ""

    def _against(self, index: int, at: int) -> BaselineResult | None:
        """A baseline as a candidate meets it. None if the two have no episodes in common."""
        played, error = self._baselines.played, self._baselines.error_of(at)
        if error or played is None:
            return BaselineResult(error=error)
        ours, theirs = (self._evaluator, index), (played, at)
        advantage = lead(ours, theirs, 0, self._confidence, self._difference)
        if math.isnan(advantage.mean):
            return None
        if all(are_repeats(each.episodes[i]) for each, i in (ours, theirs)):
            advantage = Estimate(*3 * [advantage.mean])  # More episodes would be the same.
        own = self._of_baselines[at]
        means = {name: each.mean for name, each in own.scenarios.items()}
        return BaselineResult(
            _score(theirs), Mean(*advantage), means, own.verdict, len(played.seeds(at))
        )

    @cached_property
    def _of_baselines(self) -> dict[int, Fitness]:
        played = self._baselines.played
        return {at: self.own((played, at)) or Fitness() for at in played.places} if played else {}

    @cached_property
    def _points(self) -> list[tuple[Player, Point]]:
        """The baselines, and candidates from the whole range of scores."""
        evaluator, played, limits = self._evaluator, self._baselines.played, self._options.limits
        if not limits:
            return []
        by_score = sorted(((evaluator, index) for index in self._played), key=_score)
        named = dict.fromkeys(by_score[:: -math.ceil(len(by_score) / _MOST_POINTS)], "")
        if played:
            named |= {(played, at): self._baselines.names[at] for at in played.places}
        longest = evaluator, max(self._played, key=lambda index: len(evaluator.episodes[index]))

        def point(player: Player, name: str) -> Point:
            # One that left a selection early has the luck of its few seeds, which pairing removes.
            gap = merit(lead(player, longest).mean, self._options.mode)
            score = _score(player) if name or math.isnan(gap) else _score(longest) + gap
            return Point(name, score, [_worst_mean(player, each) for each in limits])

        return [(player, point(player, name)) for player, name in named.items()]


def _score(player: Player) -> float:
    evaluator, index = player
    return turned(worst_estimate(evaluator.scores(index)), evaluator.options.mode).mean


def _worst_mean(player: Player, limit: Limit) -> float:
    evaluator, index = player
    columns = (column[~np.isnan(column)] for column in evaluator.limited(index, limit).T)
    means = (float(column.mean()) for column in columns if len(column))
    return max(means, key=limit.as_cost, default=math.nan)
