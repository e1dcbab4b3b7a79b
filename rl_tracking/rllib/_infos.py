"""An episode's `info` values as one number, the same in training and wherever it is played."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

REDUCTIONS = ("sum", "last", "mean", "max", "min")
# In a played episode's `custom_data`: each step's infos by agent. RLlib's own record drops those
# of an agent that does not observe, and repeats one when an agent ends.
STEP_INFOS = "rl_tracking_step_infos"


@dataclass
class _Series:
    """What one agent has reported under one key. None and NaN are no reports."""

    count: int = 0
    sum: float = 0.0
    last: float = math.nan
    max: float = -math.inf
    min: float = math.inf

    @property
    def mean(self) -> float:
        return self.sum / self.count

    def add(self, number: float) -> None:
        if not math.isnan(number):
            self.last = number
            self.count += 1
            self.sum += number
            self.max, self.min = max(self.max, number), min(self.min, number)


class InfoTotals:
    """Takes the infos of one episode's steps. Its memory does not grow with them."""

    def __init__(self, keys: Collection[str]) -> None:
        self.names: set[Any] = set()  # Every key that the infos had
        self.errors: dict[str, Exception] = {}  # By key, why a value was no number
        self._series: dict[str, dict[Any, _Series]] = {key: defaultdict(_Series) for key in keys}

    def add(self, agent: Any, info: Any) -> None:
        if not isinstance(info, Mapping):
            return
        self.names.update(info)
        for key, by_agent in self._series.items():
            if key in info:
                try:
                    number = as_number(info[key])
                except Exception as error:
                    self.errors[key], number = error, math.nan
                by_agent[agent].add(number)

    def most_reports(self, key: str) -> int:
        """At how many steps one agent has reported a key."""
        return max((series.count for series in self._series[key].values()), default=0)

    def value(self, key: str, reduction: str) -> float | None:
        """Each agent's steps reduced, and then the mean over the agents that have a value."""
        values = [getattr(each, reduction) for each in self._series[key].values() if each.count]
        if values := [value for value in values if not math.isnan(value)]:
            return fmean(values)
        # Many envs report a cost only when there is one.
        return 0.0 if reduction == "sum" and key not in self.errors else None


def as_number(value: Any) -> float:
    return math.nan if value is None else float(np.asarray(value).item())


def info_metric(key: str, reduction: str, episode: Any) -> float | None:
    """What training reports of an info key, for a whole episode."""
    totals = InfoTotals([key])
    for agent, info in _step_infos(episode):
        totals.add(agent, info)
    return totals.value(key, reduction)


def _step_infos(episode: Any) -> Iterator[tuple[Any, Any]]:
    """Each agent with each of its infos, but for the one of `reset`."""
    if hasattr(episode, "agent_episodes"):
        for infos in episode.custom_data[STEP_INFOS]:
            yield from (infos or {}).items()
    else:
        yield from ((None, info) for info in episode.get_infos()[1:])
