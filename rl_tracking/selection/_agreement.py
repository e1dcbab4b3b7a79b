"""Whether our episodes and RLlib's, of the same weights, can be of the same task."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rl_tracking.selection._intervals import EpisodeScores
from rl_tracking.utils.student import student_margin

_LOOKS = (5, 12, 40)  # After so many episodes. Only a gap that looks large gets more.
_SEARCHES, _LONGEST_STRETCH = (100, 200, 400, 800), 100
_SUSPICIOUS = 0.4  # In deviations of one episode
_LARGE = 1.0  # A smaller gap would not change which checkpoints are good.
_LAST_LOOK = 100  # For a large gap that luck may still explain
# Every sweep is checked, on two checkpoints, and a false alarm costs it its playoff.
_CONFIDENCE = 0.9999
_MOST_SKEWNESS = 2.0  # The correction is of first order, and overshoots for one rare outlier.
_WITH_ANOTHER = 0.6  # Of what luck explains. Two such gaps to one side are as rare as one clear.
_FEWEST_TO_BE_SURE = 3  # Of RLlib's episodes. Fewer may well be one rare failure.
_ROUNDING = 0.005  # Of the score's size


@dataclass(frozen=True)
class Sample:
    """What RLlib measured. Where other weights had a part in it, `low` to `high` is all as good."""

    mean: float
    episodes: int
    std: float = 0  # 0 if it is not known
    low: float = math.inf
    high: float = -math.inf
    side_by_side: int = 1  # How many envs played, of which the first episodes to end counted

    @property
    def can_stand_alone(self) -> bool:
        return self.low > self.high and self.episodes >= _FEWEST_TO_BE_SURE


def _gap_to(theirs: Sample, scores: EpisodeScores, lengths: EpisodeScores) -> float:
    """By how much our mean is above all that RLlib's allows; negative if below, else 0."""
    share = theirs.episodes / (theirs.episodes + theirs.side_by_side - 1)
    shortest = scores[np.argsort(lengths, kind="stable")[: math.ceil(share * len(scores))]]
    means = float(scores.mean()), float(shortest.mean())
    low, high = min(theirs.mean, theirs.low), max(theirs.mean, theirs.high)
    gap = max(0.0, min(means) - high) + min(0.0, max(means) - low)
    return gap if abs(gap) > _ROUNDING * abs(theirs.mean) else 0.0


def _deviation(theirs: Sample, scores: EpisodeScores) -> float:
    """The larger of the two, since either may have seen a rare failure that the other lacks."""
    return max(theirs.std, float(np.std(scores, ddof=1)))


def _looks_alike(theirs: Sample, scores: EpisodeScores, lengths: EpisodeScores) -> bool:
    return abs(_gap_to(theirs, scores, lengths)) <= _SUSPICIOUS * _deviation(theirs, scores)


def deviation_from_range(width: float, episodes: int) -> float:
    """RLlib logs only the lowest and highest episode, and few episodes span fewer deviations."""
    return width / min(3, math.sqrt(episodes))


def gap_in_luck(
    theirs: Sample, scores: EpisodeScores, lengths: EpisodeScores, confidence: float = _CONFIDENCE
) -> float:
    """A large gap as a multiple of what luck explains, so it is clear beyond ±1. Else 0."""
    if len(scores) < _LOOKS[0]:
        return 0.0
    gap, deviation = _gap_to(theirs, scores, lengths), _deviation(theirs, scores)
    if abs(gap) <= _LARGE * deviation:
        return 0.0
    if not deviation:
        return math.copysign(math.inf, gap)
    count = len(scores)
    quantile = student_margin(count, confidence) * math.sqrt(count)
    by_luck = quantile * math.sqrt(1 / count + 1 / theirs.episodes)
    # The mean of a few episodes strays further into a long tail (Cornish and Fisher's term).
    toward_theirs = float(np.mean(((scores.mean() - scores) / deviation) ** 3)) * np.sign(gap)
    by_luck += np.clip(toward_theirs, 0, _MOST_SKEWNESS) * (quantile**2 - 1) / 6 / theirs.episodes
    return float(gap / (by_luck * deviation))


def replayed_gap(
    theirs: Sample, play_up_to: Callable[[int], tuple[EpisodeScores, EpisodeScores]]
) -> float:
    """`gap_in_luck` after as few episodes as it takes, or 0 if it cannot count.

    `play_up_to` gives scores and lengths.
    """
    for count in _LOOKS:
        scores, lengths = play_up_to(count)
        if len(scores) < count:  # No time is left.
            break
        if _looks_alike(theirs, scores, lengths):
            return 0.0
    gap = gap_in_luck(theirs, scores, lengths)
    if len(scores) >= _LOOKS[-1] and 0 < abs(gap) <= 1:
        gap = gap_in_luck(theirs, *play_up_to(_LAST_LOOK))
    return gap if abs(gap) > _WITH_ANOTHER else 0.0


def has_a_stretch_like(
    theirs: Sample, play_up_to: Callable[[int], tuple[EpisodeScores, EpisodeScores]]
) -> bool:
    """Whether some episodes in a row agree with RLlib's, whose env may have been on later days."""
    size, start = min(max(theirs.episodes, _LOOKS[0]), _LONGEST_STRETCH), 0
    for count in _SEARCHES:
        scores, lengths = play_up_to(count)
        for first in range(start, len(scores) - size + 1):
            if _looks_alike(theirs, scores[first : first + size], lengths[first : first + size]):
                return True
        if len(scores) < count:
            break
        start = max(0, count - size)
    return False


def first_disagreeing(
    samples: Sequence[Sample],
    gap_of: Callable[[int], float],
    has_time: Callable[[], bool] = lambda: True,
) -> int | None:
    """Which of up to two samples shows another task, given the `replayed_gap` of each.

    A weak sample, or a gap that is not clear, needs the other to agree.
    """
    if not samples:
        return None
    first = gap_of(0)
    if abs(first) > 1 and (samples[0].can_stand_alone or len(samples) == 1):
        return 0
    if len(samples) == 1 or not (first or (samples[1].can_stand_alone and has_time())):
        return None
    second = gap_of(1)
    if abs(second) > 1 and samples[1].can_stand_alone:
        return 1
    return 0 if first * second > 0 else None
