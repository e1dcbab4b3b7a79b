"""What runners measured, kept unreduced until the iteration ends so that it pools exactly."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_tracking.rllib._actions import ColumnTally, Path
from rl_tracking.scores import RATES, outcomes_by_module

Outcome = tuple[float, int]  # The return and the length of an episode.
AgentKey = tuple[str, bool]  # An id's text, and whether the id is a string: 1 is not "1".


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
    notices: list[tuple[str, str]] = field(default_factory=list)  # Cause and message.

    def __bool__(self) -> bool:
        return bool(self.ended or self.action_counts or self.notices)

    def merge(self, other: "Tally") -> None:
        self.ended += other.ended
        self.episodes += other.episodes
        self.games += other.games
        self.notices += other.notices
        self.reports |= other.reports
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

    def metrics(self, custom_names: Iterable[str], is_contest: bool = False) -> dict[Path, Any]:
        """The numbers, by their path below `env_runners`. In a contest, modules win and lose."""
        found: dict[Path, Any] = {("episodes",): _outcome_statistics(self.episodes)}
        for (text, is_string), outcomes in self.agents.items():
            clashes = not is_string and (text, True) in self.agents
            found["agents", f"{text} (not a string)" if clashes else text] = _outcome_statistics(
                outcomes
            )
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
