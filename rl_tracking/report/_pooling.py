"""Means over seeds, with intervals. Pure functions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl_tracking._student import student_margin
from rl_tracking.report._trials import Floats, History


class Band(NamedTuple):
    """A curve over seeds. Its interval is NaN at steps where one seed alone has a value."""

    steps: Floats
    mean: Floats
    low: Floats
    high: Floats
    seeds: Floats


def over_seeds(table: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Mean, Student's interval and count of each column. A row is a seed, and NaN is no value."""
    count = np.isfinite(table).sum(axis=0).astype(float)
    margin = np.full_like(count, np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(table, axis=0) / count
        if (count > 1).any():  # A sweep without seeds is spared the import of SciPy.
            variance = np.nansum((table - mean) ** 2, axis=0) / (count - 1)
            margin = student_margin(count) * np.sqrt(variance)
    return mean, mean - margin, mean + margin, count


def _at(history: History, steps: Floats) -> Floats:
    """A history's values at these steps. They are NaN outside it: a trial may have stopped."""
    own = history.steps
    # Seeds report a few steps apart, which must not cost the first and last point their interval.
    slack = 0.25 * (np.median(np.diff(own)) if len(own) > 1 else own[0])
    inside = (steps >= own[0] - slack) & (steps <= own[-1] + slack)
    return np.where(inside, np.interp(steps, own, history.values), np.nan)


def _mean_of_repeats(table: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        mean: Floats = np.nansum(table, axis=0) / np.isfinite(table).sum(axis=0)
    return mean


def pool(seeds: Sequence[Sequence[History]]) -> Band:
    """The band over seeds, at the furthest trial's steps. Repeats of a seed count as one."""
    histories = (history for repeats in seeds for history in repeats)
    steps = max(histories, key=lambda history: (history.steps[-1], len(history.steps))).steps
    rows = [_mean_of_repeats(np.array([_at(h, steps) for h in repeats])) for repeats in seeds]
    return Band(steps, *over_seeds(np.array(rows)))


def final_value(history: History) -> float:
    """The mean of the last tenth. A trial's best value would reward noise."""
    return float(history.values[-math.ceil(len(history.values) / 10) :].mean())
