"""Scores over several envs, after Agarwal et al. 2021 (arXiv 2108.13264).

Each function takes, for each env, its seeds' normalised scores. Every env has the same weight,
however many seeds it has.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_tracking.selection._seeds import LEVEL, Lead
from rl_tracking.utils.student import student_margin

Scores = Sequence[NDArray[np.float64]]  # The last axis is the seeds; any before it are resamples.

_RESAMPLES = 4000
_NORMAL_MARGIN = 1.959964


def interquartile_mean(envs: Scores) -> Any:
    """The mean without the lowest and the highest quarter of all scores."""
    scores = np.concatenate(envs, axis=-1)
    weights = np.concatenate(
        [np.full(env.shape[-1], 1 / env.shape[-1] / len(envs)) for env in envs]
    )
    cut = len(weights) // 4 / len(weights)
    order = scores.argsort(axis=-1)
    ends = weights[order].cumsum(axis=-1)
    inside = ends.clip(cut, 1 - cut) - (ends - weights[order]).clip(cut, 1 - cut)
    return np.average(np.take_along_axis(scores, order, axis=-1), axis=-1, weights=inside)


def probability_of_improvement(first: Scores, second: Scores) -> Any:
    """How often a seed of `first` beats one of `second` on a random env. A tie counts as half."""
    pairs = ((a[..., :, None], b[..., None, :]) for a, b in zip(first, second, strict=True))
    shares = [(a > b).mean(axis=(-2, -1)) + (a == b).mean(axis=(-2, -1)) / 2 for a, b in pairs]
    return np.mean(shares, axis=0)


class Bootstrap:
    """One configuration's scores, and resamples that draw each env's seeds from its own.

    `stream` keeps the resamples of two configurations independent, and the same at each call.
    """

    def __init__(self, envs: Sequence[Sequence[float]], stream: int) -> None:
        self._stream = stream
        self.envs = [np.sort(np.array(env, float)) for env in envs]
        self.seeds = min(map(len, envs))
        self.iqm = float(interquartile_mean(self.envs))
        # The mean rests on the middle half of the scores, and so does what is known of its error.
        self.freedom = sum(len(env) - 1 for env in envs) / 2

    def resamples(self) -> Scores:
        random = np.random.default_rng(self._stream)
        return [random.choice(env, (_RESAMPLES, len(env))) for env in self.envs]

    @cached_property
    def iqms(self) -> Any:
        return interquartile_mean(self.resamples())

    def iqm_interval(self) -> tuple[float, float]:
        return _interval(self.iqm, self.iqms, self.seeds, self.freedom)

    def improvement_on(self, other: "Bootstrap") -> tuple[float, float, float]:
        """The probability of improvement, and its interval."""
        value = float(probability_of_improvement(self.envs, other.envs))
        resampled = probability_of_improvement(self.resamples(), other.resamples())
        seeds, freedom = min(self.seeds, other.seeds), self.freedom + other.freedom
        low, high = np.clip(_interval(value, resampled, seeds, freedom), 0, 1)
        return value, float(low), float(high)

    def lead_over(self, other: "Bootstrap") -> Lead:
        """Of its interquartile mean."""
        value = round(self.iqm - other.iqm, 12)
        if min(self.seeds, other.seeds) < 2:
            return Lead(value)
        variances = [e.iqms.var() * e.seeds / (e.seeds - 1) for e in (self, other)]
        return Lead.of(value, np.round(variances, 20), [self.freedom, other.freedom])


def _interval(value: float, resampled: Any, seeds: int, freedom: float) -> tuple[float, float]:
    """The percentile interval, widened as Student's is. With few seeds it would be too narrow."""
    if seeds < 2:
        return math.nan, math.nan
    students = student_margin(freedom + 1) * math.sqrt(freedom + 1)
    widening = math.sqrt(seeds / (seeds - 1)) * students / _NORMAL_MARGIN
    low, high = value + widening * (np.quantile(resampled, [LEVEL / 2, 1 - LEVEL / 2]) - value)
    return float(min(low, value)), float(max(high, value))
