"""What runners measured, kept unreduced until the iteration ends so that it pools exactly.

An action space is cut into scalar columns. Each has a tally, named by its path below `actions/`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rl_tracking.results import RATES
from rl_tracking.rllib._vitals import Path, Vitals
from rl_tracking.scores import outcomes_by_module

MAX_COLUMNS = 32
MAX_SHARES = 256  # For a whole space. Columns beyond it keep their entropy and histogram.
MAX_CHOICES = 64
BINS = 20
UNBOUNDED_SPAN = 10.0
_HUGE = 1e30  # Envs write "no bound" as the largest float.

Outcome = tuple[float, int]  # The return and the length of an episode.
AgentKey = tuple[str, bool]  # An id's text, and whether the id is a string: 1 is not "1".


@dataclass
class ChoiceTally:
    """How often each value of a discrete column was taken."""

    values: range
    with_shares: bool
    counts: Counter[int]

    def merge(self, other: "ChoiceTally") -> None:
        self.counts.update(other.counts)
        ranges = self.values, other.values
        self.values = range(min(each.start for each in ranges), max(each.stop for each in ranges))
        self.with_shares = self.with_shares and other.with_shares

    def summary(self) -> dict[str, Any]:
        total = self.counts.total()
        entropy = sum(n / total * math.log(total / n) for n in self.counts.values())
        if not self.with_shares:
            return {"entropy": entropy, "distinct": len(self.counts)}
        shares = {str(value): self.counts[value] / total for value in self.values}
        return {"entropy": entropy, "share": shares}

    def histogram(self) -> dict[str, Any]:
        first, last = self.values[0], self.values[-1]
        width = 1 if len(self.values) <= MAX_CHOICES else math.ceil(len(self.values) / BINS)
        starts = self.values[::width]
        counts = [0] * len(starts)
        for value, count in self.counts.items():
            counts[(min(max(value, first), last) - first) // width] += count
        labels = (str(s) if width == 1 else f"{s}-{min(s + width - 1, last)}" for s in starts)
        return {"labels": tuple(labels), "counts": tuple(counts)}


@dataclass
class RangeTally:
    """Moments and fixed bins of a continuous column."""

    span: tuple[float, float]
    count: int
    mean: float
    squared_deviations: float
    at_bounds: int | None  # None if the column has no bound.
    bins: NDArray[np.int64]

    def merge(self, other: "RangeTally") -> None:
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap * gap * self.count * other.count / count
        self.squared_deviations += other.squared_deviations + between
        self.mean += gap * other.count / count
        self.count = count
        span = min(self.span[0], other.span[0]), max(self.span[1], other.span[1])
        self.bins, self.span = self.bins_over(span) + other.bins_over(span), span
        if other.at_bounds is not None:
            self.at_bounds = (self.at_bounds or 0) + other.at_bounds

    def bins_over(self, span: tuple[float, float]) -> NDArray[np.int64]:
        """The bins for a span as wide or wider. Each of its own goes where its middle falls."""
        if span == self.span:
            return self.bins
        middles = np.linspace(*self.span, 2 * BINS + 1)[1::2]
        return np.histogram(middles, BINS, span, weights=self.bins)[0]

    def summary(self) -> dict[str, Any]:
        summary = {"mean": self.mean, "std": math.sqrt(self.squared_deviations / self.count)}
        if self.at_bounds is not None:
            summary["saturated"] = self.at_bounds / self.count
        return summary

    def histogram(self) -> dict[str, Any]:
        edges = (float(f"{edge:.7g}") for edge in np.linspace(*self.span, BINS + 1))
        return {"edges": tuple(edges), "counts": tuple(self.bins.tolist())}


ColumnTally = ChoiceTally | RangeTally


def tally_range(values: NDArray[Any], low: float, high: float) -> RangeTally:
    values = values.astype(np.float64)
    has_low, has_high = low > -_HUGE, high < _HUGE
    if has_low:
        start = low
    elif has_high:
        start = high - UNBOUNDED_SPAN
    else:
        start = -UNBOUNDED_SPAN / 2
    stop = high if has_high else start + UNBOUNDED_SPAN
    # Scaling in float32 can land an ulp short of the bound.
    slack = (stop - start) * 1e-6
    at_bounds = np.count_nonzero((values <= low + slack) | (values >= high - slack))
    stop = stop if stop > start else start + 1
    places = np.fmin(np.fmax((values - start) * (BINS / (stop - start)), 0), BINS - 1)
    mean = float(values.mean())
    return RangeTally(
        span=(start, stop),
        count=len(values),
        mean=mean,
        squared_deviations=float(np.square(values - mean).sum()),
        at_bounds=int(at_bounds) if has_low or has_high else None,
        bins=np.bincount(places.astype(np.int64), minlength=BINS),
    )


@dataclass
class _Column:
    """One scalar of an action."""

    path: Path
    index: int
    choices: range | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    with_shares: bool = False

    def tally(self, table: NDArray[Any]) -> ColumnTally:
        values = table[:, self.index]
        if self.choices is None:
            return tally_range(values, *self.bounds)
        return ChoiceTally(self.choices, self.with_shares, Counter(values.astype(int).tolist()))


class ActionLayout:
    """The columns of one action space."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self.problems: list[str] = []
        self._leaves: dict[tuple[Any, ...], list[_Column]] = {}
        columns_left, shares_left = MAX_COLUMNS, MAX_SHARES
        for keys, column in self._columns(space, ()):
            if not columns_left:
                self.problems.append(
                    f"Action statistics cover the first {MAX_COLUMNS} dimensions of the action "
                    "space only. For others, use instrument(config, episode_metrics=...)."
                )
                break
            columns_left -= 1
            if column.choices and len(column.choices) <= min(MAX_CHOICES, shares_left):
                column.with_shares = True
                shares_left -= len(column.choices)
            self._leaves.setdefault(keys, []).append(column)

    def tally(self, actions: Sequence[Any]) -> dict[Path, ColumnTally]:
        tallies = {}
        for keys, columns in self._leaves.items():
            leaves = [reduce(getitem, keys, action) for action in actions] if keys else actions
            table = np.asarray(leaves).reshape(len(actions), -1)
            tallies.update({column.path: column.tally(table) for column in columns})
        return tallies

    def _columns(self, space: Any, keys: tuple[Any, ...]) -> Iterator[tuple[Any, _Column]]:
        path = tuple(map(str, keys))
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            for key, part in parts:
                yield from self._columns(part, (*keys, key))
        elif isinstance(space, spaces.Discrete):
            yield keys, _Column(path, 0, range(space.start, space.start + space.n))
        elif isinstance(space, spaces.MultiDiscrete):
            for i, (start, n) in enumerate(zip(space.start.flat, space.nvec.flat, strict=True)):
                yield keys, _Column((*path, str(i)), i, range(start, int(start) + int(n)))
        elif isinstance(space, spaces.MultiBinary):
            for i in range(math.prod(space.shape)):
                yield keys, _Column((*path, str(i)), i, range(2))
        elif isinstance(space, spaces.Box):
            for i, (low, high) in enumerate(zip(space.low.flat, space.high.flat, strict=True)):
                yield keys, _Column((*path, str(i)), i, bounds=(float(low), float(high)))
        else:
            self.problems.append(
                f"Actions of a {type(space).__name__} space get no statistics. "
                "Measure them with instrument(config, episode_metrics=...)."
            )


@dataclass
class Tally:
    """The episodes and actions of one iteration."""

    ended: int = 0  # Counts episodes whose start we missed, too.
    episodes: list[Outcome] = field(default_factory=list)
    agents: dict[AgentKey, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    modules: dict[str, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    games: list[list[tuple[str, float]]] = field(default_factory=list)  # As `two_sides` has them
    custom: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # By info key, the most steps of one episode that had it
    reports: Counter[str] = field(default_factory=Counter)
    action_counts: Counter[Path] = field(default_factory=Counter)
    actions: dict[Path, ColumnTally] = field(default_factory=dict)
    notices: list[tuple[str, str]] = field(default_factory=list)  # Message and cause
    vitals: Vitals = field(default_factory=Vitals)

    def __bool__(self) -> bool:
        return bool(self.ended or self.action_counts or self.notices)

    def merge(self, other: "Tally") -> None:
        self.ended += other.ended
        self.episodes += other.episodes
        self.games += other.games
        self.notices += other.notices
        self.reports |= other.reports
        self.vitals.merge(other.vitals)
        self.action_counts.update(other.action_counts)
        self.add_actions(other.actions)
        for agent, outcomes in other.agents.items():
            self.agents[agent] += outcomes
        for module, outcomes in other.modules.items():
            self.modules[module] += outcomes
        for name, values in other.custom.items():
            self.custom[name] += values

    def add_actions(self, columns: dict[Path, Any]) -> None:
        for path, column in columns.items():
            if path in self.actions:
                self.actions[path].merge(column)
            else:
                self.actions[path] = column

    def metrics(self, custom_names: Iterable[str], is_contest: bool) -> dict[Path, Any]:
        """The numbers, by their path below `env_runners`. In a contest, modules win and lose."""
        found: dict[Path, Any] = {("episodes",): _outcome_statistics(self.episodes)}
        for (text, is_string), outcomes in self.agents.items():
            clashes = not is_string and (text, True) in self.agents
            name = f"{text} (not a string)" if clashes else text
            found["agents", name] = _outcome_statistics(outcomes)
        for module, outcomes in self.modules.items():
            found["modules", module] = _outcome_statistics(outcomes)
        for module, results in outcomes_by_module(self.games if is_contest else ()).items():
            rates = {name: results.count(kind) / len(results) for name, kind in RATES.items()}
            found["modules", module].update(rates)
        for name in dict.fromkeys([*custom_names, *self.custom]):
            values = self.custom.get(name) or [math.nan]
            found.setdefault(("custom_metrics",), {}).update(_mean_min_max(name, values))
        for path, column in self.actions.items():
            found[("actions", *path)] = column.summary()
        for path, count in self.action_counts.items():
            found.setdefault(("actions", *path), {})["count"] = count
        return found

    def histograms(self, prefix: str) -> dict[str, dict[str, Any]]:
        return {
            "/".join((prefix, "actions", *path)): column.histogram()
            for path, column in self.actions.items()
        }


def _mean_min_max(name: str, values: Sequence[float]) -> dict[str, float]:
    # Plain Python: on the few episodes of an iteration, calling NumPy costs more than it saves.
    mean = sum(values) / len(values)
    low, high = (mean, mean) if math.isnan(mean) else (min(values), max(values))
    return {f"{name}_mean": mean, f"{name}_min": low, f"{name}_max": high}


def _outcome_statistics(outcomes: list[Outcome]) -> dict[str, float]:
    # NaN rather than no key: Tune aborts a sweep when a result lacks its metric.
    returns, lengths = zip(*outcomes, strict=True) if outcomes else ((math.nan,), (math.nan,))
    spread = _mean_min_max("return", returns)
    deviations = [value - spread["return_mean"] for value in returns]
    return {
        "count": len(outcomes),
        **spread,
        "return_std": math.sqrt(sum(gap * gap for gap in deviations) / len(returns)),
        "length_mean": sum(lengths) / len(lengths),
    }
