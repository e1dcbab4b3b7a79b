"""Whether episodes show that a limit is met, and how likely more episodes are to show it.

A rare failure may be missing from the episodes, so the interval adds one bad episode to them. It
is the bound of Gaffke (arXiv 1905.06208), with a beta distribution of the same mean and variance in
place of its random draws. For a cost of two values, that is the exact bound of Clopper and Pearson.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rl_tracking.results import LENGTH, Metric
from rl_tracking.scores import BROKEN, MET, UNDECIDED, Limit
from rl_tracking.selection._intervals import EpisodeScores, estimate
from rl_tracking.selection._scenarios import columns_of
from rl_tracking.utils.student import CONFIDENCE

# So many episodes show a failure that occurs in 2% of them, 19 times in 20.
TO_SEE_A_RARE_FAILURE = 150
_FEWEST_FOR_MET = 10
# After so many failures of varying size, the next may go twice as far beyond the limit as any.
_FEW_FAILURES = 6
_MOST_FORESEEN = 100_000
_WEIGHT_OF_THE_FIELD = 3  # In episodes: a candidate's few say little of its spread.
_SURE_ENOUGH, _HOPELESS = 0.95, 0.1  # Chances of being confirmed


class Decision(NamedTuple):
    """A limit's verdict, with the mean and the end of its one-sided interval."""

    verdict: str
    mean: float
    at_worst: float  # NaN if nothing bounds it


class LimitTest:
    """One limit for one candidate. `own` are all its values; see also `mildest_failure`."""

    def __init__(
        self,
        limit: Limit,
        own: EpisodeScores,
        others_failure: float = math.inf,
        confidence: float = CONFIDENCE,
    ) -> None:
        self._limit, self._confidence = limit, confidence
        costs, bound = limit.as_cost(_present(own)), limit.as_cost(limit.bound)
        failures, self._own_failure = costs[costs > bound], None
        if len(failures):
            worst = self._own_failure = float(failures.max())
            is_win_or_lose = set(np.abs(costs)) <= {0, 1}
            if not is_win_or_lose and (len(failures) == 1 or np.ptp(failures)):
                self._own_failure += _FEW_FAILURES * (worst - bound) / len(failures)
        # A count that fails does so by a whole step.
        self._least_failure = math.floor(bound) + 1 if np.all(costs % 1 == 0) else bound
        self._others_failure = others_failure
        is_length = Metric.asked_for(limit.metric).name == LENGTH
        if not limit.is_upper and bound < 0 and (is_length or np.all(costs == -1)):
            self._others_failure = min(others_failure, 0)  # No length and no success is below 0.

    def _unseen_cost(self, count: int) -> float:
        """The cost of the episode that is added. Until a failure is seen, it could be anything."""
        if count < _FEWEST_FOR_MET:
            return math.inf
        if self._own_failure is not None:
            return self._own_failure
        return self._least_failure if count >= TO_SEE_A_RARE_FAILURE else self._others_failure

    def _at_worst(self, values: EpisodeScores, count: int) -> float:
        """The end of the interval, if `count` episodes were like these."""
        from scipy.special import betaincinv

        costs, unseen = self._limit.as_cost(values), self._unseen_cost(count)
        lowest, span = float(costs.min()), unseen - float(costs.min())
        if not 0 < span < math.inf:
            return math.nan if span else float(self._limit.as_cost(lowest))
        shares = (costs - lowest) / span
        mean, square = ((count * np.mean(shares**power) + 1) / (count + 1) for power in (1, 2))
        weight = mean * (1 - mean) * (count + 2) / (square - mean**2) - 1
        share = betaincinv(mean * weight, (1 - mean) * weight, (1 + self._confidence) / 2)
        return float(self._limit.as_cost(lowest + span * share))

    def decide(self, values: EpisodeScores) -> Decision:
        """The verdict of one scenario's episodes. Those without a value are left out."""
        values, limit = _present(values), self._limit
        if not (len(values) and np.isfinite(values).all()):
            return Decision(UNDECIDED, math.nan, math.nan)
        mean, low, high = estimate(values, self._confidence)
        at_worst, at_best = self._at_worst(values, len(values)), low if limit.is_upper else high
        if limit.allows(at_worst):
            return Decision(MET, mean, at_worst)
        is_broken = not (math.isnan(at_best) or limit.allows(at_best))
        return Decision(BROKEN if is_broken else UNDECIDED, mean, at_worst)

    def episodes_needed(self, values: EpisodeScores) -> int | None:
        """About how many episodes like these would show it to be met, if any number would."""
        present = _present(values)
        if len(present) and np.isfinite(present).all():
            for count in _counts(_FEWEST_FOR_MET, _MOST_FORESEEN):
                if self._limit.allows(self._at_worst(present, count)):
                    return math.ceil(count * len(values) / len(present))
        return None


def mildest_failure(limit: Limit, field: Iterable[EpisodeScores]) -> float:
    """Of the candidates with an episode beyond a limit, the worst cost of the most careful."""
    worsts = (limit.as_cost(_present(each)).max(initial=-math.inf) for each in field)
    return min((each for each in worsts if each > limit.as_cost(limit.bound)), default=math.inf)


def _present(values: EpisodeScores) -> EpisodeScores:
    return values[~np.isnan(values)]


def _counts(least: int, most: int) -> list[int]:
    """Some numbers of episodes to try, from `least` to `most`."""
    round_ones = (step * 10**power for power in range(5) for step in (10, 15, 20, 30, 50, 70))
    return [least, *(count for count in round_ones if least < count < most), most]


class Limits:
    """Limits as an elimination sees them.

    `values_of(candidate, limit)` has a row for each of its seeds and a column for each scenario.
    """

    def __init__(
        self, limits: Sequence[Limit], values_of: Callable[[int, Limit], EpisodeScores]
    ) -> None:
        self._values_of = values_of
        self._values: dict[Limit, dict[int, EpisodeScores]] = {limit: {} for limit in limits}
        self._failures: dict[Limit, float] = {}
        self._variances: dict[Limit, list[float]] = {}  # The usual one in each scenario

    def note(self, players: Collection[int]) -> None:
        """Read the values of candidates that have just played."""
        for limit, field in self._values.items():
            field |= {index: self._values_of(index, limit) for index in players}
            by_scenario = zip(*map(columns_of, field.values()), strict=True)
            self._variances[limit] = [_usual_variance(map(_present, own)) for own in by_scenario]
            self._failures[limit] = mildest_failure(limit, field.values())

    def _tests(self, index: int, last: int = 0) -> Iterable[tuple[LimitTest, EpisodeScores]]:
        for limit, field in self._values.items():
            test = LimitTest(limit, field[index], self._failures[limit])
            yield from ((test, column[-last:]) for column in columns_of(field[index]))

    def verdicts(self, index: int, last: int = 0) -> set[str]:
        """Of each limit in each scenario, by all of a candidate's episodes or by its `last`."""
        return {test.decide(values).verdict for test, values in self._tests(index, last)}

    def excess(self, index: int) -> float:
        """How far a candidate's worst mean is beyond a limit."""
        return max(
            limit.excess(float(np.mean(values)) if len(values) else math.nan)
            for limit, field in self._values.items()
            for values in map(_present, columns_of(field[index]))
        )

    def chance(self, index: int, count: int) -> float:
        """Roughly, the chance that `count` new episodes will show a candidate to meet them all."""
        chance = 1.0
        for limit, field in self._values.items():
            worst = limit.as_cost(_present(field[index])).max(initial=-math.inf)
            for at, values in enumerate(map(_present, columns_of(field[index]))):
                if not (len(values) and np.isfinite(values).all()):
                    return 0.0
                seen, mean = len(values), limit.as_cost(values.mean())
                squares = seen * values.var() + _WEIGHT_OF_THE_FIELD * self._variances[limit][at]
                deviation = math.sqrt(squares / (seen - 1 + _WEIGHT_OF_THE_FIELD))
                reach = 2 * deviation / math.sqrt(count) + (worst - mean) / count
                room = limit.as_cost(limit.bound) - mean - reach
                noise = deviation * math.sqrt(1 / seen + 1 / count)
                chance *= math.erfc(-room / noise / math.sqrt(2)) / 2 if noise else room >= 0
        return chance

    def episodes_to_confirm(self, index: int, least: int, most: int) -> int:
        """How many new episodes a candidate should play, from `least` to `most`."""
        needed = (test.episodes_needed(values) or 0 for test, values in self._tests(index))
        counts = _counts(min(max(least, *needed), most), most)
        return next((each for each in counts if self.chance(index, each) >= _SURE_ENOUGH), most)

    def is_likely(self, index: int, count: int) -> bool:
        return self.chance(index, count) >= _SURE_ENOUGH

    def is_hopeless(self, index: int, count: int) -> bool:
        return self.chance(index, count) < _HOPELESS


def _usual_variance(samples: Iterable[EpisodeScores]) -> float:
    variances = [each.var(ddof=1) for each in samples if len(each) > 1 and np.isfinite(each).all()]
    return float(np.mean(variances)) if variances else 0.0
