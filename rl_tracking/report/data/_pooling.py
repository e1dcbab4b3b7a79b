"""Means over seeds, with intervals, and the step at which trials are compared. Pure functions."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from rl_tracking.health import findings_from
from rl_tracking.report.data._trials import Floats, History, Trial
from rl_tracking.results import STEP_KEYS
from rl_tracking.utils.student import student_margin

T = TypeVar("T")

# A sweep with a smaller budget lowers the step only if it is more than a smoke test.
_LEAST_SHARE = 0.2
_LEAST_SCORES = 5


class Band(NamedTuple):
    """A curve over seeds. Its interval is NaN at steps where one seed alone has a value."""

    steps: Floats
    mean: Floats
    low: Floats
    high: Floats
    seeds: Floats
    each: Floats  # A row for each seed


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


def _slack(history: History) -> float:
    """How far apart two steps may be and count as one. Seeds report a few steps apart."""
    own = history.steps
    spacing = (own[-1] - own[0]) / (len(own) - 1) if len(own) > 1 else own[0]
    return float(min(0.25 * spacing, 0.05 * own[-1]))


def reaches(history: History, step: float) -> bool:
    # Over a long run, seeds drift apart by more than one report.
    return bool(history.steps[-1] + max(_slack(history), 0.005 * step) >= step)


def has_begun(history: History, step: float) -> bool:
    return bool(history.steps[0] - _slack(history) <= step)


def _at(history: History, steps: Floats) -> Floats:
    """A history's values at these steps. They are NaN outside it: a trial may have stopped."""
    own, slack = history.steps, _slack(history)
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
    return Band(steps, *over_seeds(np.array(rows)), np.array(rows))


def final_value(history: History, step: float = math.inf) -> float:
    """The mean of the last tenth of the values up to a step. The best value would reward noise."""
    slack = _slack(history)
    count = int(np.searchsorted(history.steps, step + slack, side="right"))
    values = history.values[:count]
    if count < len(history.steps) and (not count or history.steps[count - 1] < step - slack):
        # A trial that reports seldom must not be judged by an older value than the others.
        values = np.append(values, np.interp(step, *history))
    return float(values[-math.ceil(len(values) / 10) :].mean())


class Entry(NamedTuple):
    """A trial with its scores, and with keys for its configuration and its seed."""

    trial: Trial
    scores: History
    configuration: Hashable
    seed: Hashable

    @property
    def end(self) -> float:
        return float(self.scores.steps[-1])

    @property
    def has_finished(self) -> bool:
        """Whether it ended well. One that trained on without its scores may have diverged."""
        unscored = self.trial.last_step - self.end
        usual = np.diff(self.scores.steps, prepend=0).max()
        has_stopped_scoring = unscored > max(0.95 * usual, 0.05 * self.end)
        if STEP_KEYS[0] in self.trial.latest:  # In RLlib, an episode may just have become long.
            findings = findings_from(self.trial.tags) or ()
            has_stopped_scoring &= any(each.kind == "not_finite" for each in findings)
        return self.trial.status == "FINISHED" and not has_stopped_scoring


def common_step(entries: Sequence[Entry]) -> float:
    """The last step of the shortest full run.

    Smoke tests, and trials that crashed, were stopped early or still run, are no full runs.
    """
    longest = max(entry.end for entry in entries)
    # Of a seed's repeats the longest speaks for it.
    in_order = sorted(entries, key=lambda entry: entry.end)
    seeds = {(entry.configuration, entry.seed): entry for entry in in_order}.values()
    latest_start = max(entries, key=lambda entry: entry.scores.steps[0]).scores
    usable = [entry for entry in seeds if has_begun(latest_start, entry.end)]
    long = [entry for entry in usable if reaches(entry.scores, longest / 2)]
    full = [entry for entry in long if entry.has_finished]
    covered = {entry.configuration for entry in full}
    budgets: dict[str, float] = {}
    for trial in (entry.trial for entry in entries):
        budgets[trial.sweep] = max(budgets.get(trial.sweep, 0), trial.iterations)
    full += [
        entry
        for entry in usable
        if entry.has_finished
        and entry.configuration not in covered
        and 0 < entry.trial.iterations == budgets[entry.trial.sweep]
        and len(entry.scores.steps) >= _LEAST_SCORES
        and reaches(entry.scores, _LEAST_SHARE * longest)
    ]
    running = [entry for entry in long if entry.trial.status == "RUNNING"]
    return min((entry.end for entry in full or running or long), default=longest)


def by_length(items: Sequence[T], scores_of: Callable[[T], History]) -> list[list[T]]:
    """The items in groups that are equally long, the longest first."""
    groups: list[list[T]] = []
    for item in sorted(items, key=lambda item: -scores_of(item).steps[-1]):
        if groups and reaches(scores_of(item), scores_of(groups[-1][0]).steps[-1]):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups
