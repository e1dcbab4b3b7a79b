"""Whether a noisy score has risen, has not, or has fallen for good.

A change counts if it is beyond the noise, and large beside the score or the spread of its episodes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import median
from typing import Literal, NamedTuple

FEWEST_POINTS, _FEWEST_BURSTS = 8, 5
_MOST_POINTS = 64
_ENOUGH_EPISODES = 10  # Among fewer, those that were the first to end weigh too much.
_ERRORS = 3  # Standard errors
_SHARE = 0.25
_NEAR_THE_BEST = 0.2

# The last step, the number of results and of episodes, and the episodes' mean and variance
Block = tuple[int, int, float, float, float]


class Level(NamedTuple):
    """The episodes of some blocks."""

    step: int
    mean: float
    spread: float
    error: float

    def exceeds(self, other: "Level", errors: float = _ERRORS) -> bool:
        return self.mean - other.mean > errors * math.hypot(self.error, other.error)


class Trend(NamedTuple):
    """A curve's verdict. "top" has stayed at the best that any episode has reached."""

    verdict: Literal["rose", "top", "flat", "fell"]
    start: Level
    peak: Level
    late: Level


def _pooled(blocks: Sequence[Block]) -> Block:
    episodes = sum(each[2] for each in blocks)
    mean = sum(each[2] / episodes * each[3] for each in blocks)
    variance = sum(n / episodes * (var + (x - mean) * (x - mean)) for *_, n, x, var in blocks)
    return blocks[-1][0], sum(each[1] for each in blocks), episodes, mean, variance


def _level(blocks: Sequence[Block], scatter: float) -> Level:
    """Episodes of one result share their weights, so the results' `scatter` is noise too."""
    step, _, episodes, mean, variance = _pooled(blocks)
    error = max(math.sqrt(variance / episodes), scatter / math.sqrt(len(blocks)))
    return Level(step, mean, math.sqrt(variance), error)


@dataclass
class Curve:
    """A score over a run, in bounded memory. Higher is better."""

    blocks: list[Block] = field(default_factory=list)
    results_a_block: int = 1
    lowest: float | None = None  # Of any episode
    highest: float | None = None

    def add(
        self, step: int, mean: float, episodes: float, spread: float, extremes: Sequence[float]
    ) -> None:
        block = step, 1, episodes, mean, spread * spread
        # The first two blocks stay as they are, since they are of the untrained policy.
        if len(self.blocks) > 2 and self.blocks[-1][1] < self.results_a_block:
            block = _pooled([self.blocks.pop(), block])
        self.blocks.append(block)
        if len(self.blocks) > _MOST_POINTS:
            pairs = (self.blocks[i : i + 2] for i in range(2, len(self.blocks), 2))
            self.blocks[2:] = [_pooled(pair) for pair in pairs]
            self.results_a_block *= 2
        seen = [mean, *extremes, *(x for x in (self.lowest, self.highest) if x is not None)]
        self.lowest, self.highest = min(seen), max(seen)

    @property
    def episodes(self) -> int:
        return round(sum(each[2] for each in self.blocks))

    @property
    def share_at_lowest(self) -> float:
        """The share of episodes in results where none did better than the worst of all."""
        at_lowest = (n for *_, n, mean, _ in self.blocks if math.isclose(mean, self.lowest or 0))
        return sum(at_lowest) / sum(each[2] for each in self.blocks)

    def trend(self, *, began_trained: bool = False) -> Trend | None:
        """None while there are too few results to tell."""
        blocks, count = self.blocks, len(self.blocks)
        # Where many envs end their episodes together, few results have any.
        if count < (_FEWEST_BURSTS if self.episodes >= 4 * _ENOUGH_EPISODES else FEWEST_POINTS):
            return None
        scatter = median(abs(b[3] - a[3]) for a, b in pairwise(blocks))

        def level_from(first: int, fewest: int) -> Level:
            totals = accumulate(each[2] for each in blocks[first : first + count // 4 - 1])
            width = max(fewest, 1 + sum(total < _ENOUGH_EPISODES for total in totals))
            return _level(blocks[first : first + width], scatter)

        tail, width = blocks[-max(3, count // 5) :], max(2, count // 10)
        start, late = level_from(0, 1), _level(tail, scatter)
        levels = (level_from(first, width) for first in range(count - len(tail) - width + 1))
        peak = max(levels, key=lambda each: each.mean)
        return Trend(self._verdict(start, peak, late, tail, began_trained), start, peak, late)

    def _verdict(
        self, start: Level, peak: Level, late: Level, tail: Sequence[Block], began_trained: bool
    ) -> Literal["rose", "top", "flat", "fell"]:
        def has_risen(level: Level, errors: float = _ERRORS) -> bool:
            # The first result lacks the long episodes, so a small rise must hold for the next too.
            beyond_both = level.mean - max(start.mean, self.blocks[1][3])
            is_large = level.mean - start.mean > (start.spread or abs(start.mean))
            is_large = is_large or beyond_both > _SHARE * abs(start.mean)
            return is_large and level.exceeds(start, errors)

        # Without an earlier rise, only a deep fall is more than the end of random exploring.
        if has_risen(peak):
            gain = peak.mean - start.mean
            deep = max(gain / 3, 2 / 3 * min(gain, abs(peak.mean)), peak.spread)
        else:
            spreads = 1 if began_trained else 3
            deep = max(spreads * peak.spread, abs(peak.mean) / 2)
        if peak.exceeds(late) and all(each[3] < peak.mean - deep for each in tail):
            return "fell"
        if has_risen(late, errors=1):  # What may well be a rise is not called its absence.
            return "rose"
        lowest, highest = self.lowest or 0, self.highest or 0
        if lowest == highest:  # An agent that always lasts until the time limit has won.
            return "top" if highest > 0 else "flat"
        # One disaster widens the range, and an offset raises the score, so both must agree.
        is_near = highest - late.mean < _NEAR_THE_BEST * min(highest - lowest, abs(highest))
        return "top" if is_near else "flat"
