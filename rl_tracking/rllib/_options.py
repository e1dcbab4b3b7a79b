"""What to measure: the options of `instrument`, and how an episode's infos become one number.

That number is the same in training and wherever a checkpoint is played.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.rllib._config import callbacks_in
from rl_tracking.utils.tensors import without_torch

EpisodeMetrics = Mapping[str, Callable[[Any], Any]]
InfoKeys = Mapping[str, str] | Iterable[str | Mapping[str, str]]
OPTIONS_ATTRIBUTE = "rl_tracking_options"  # Of the entry that `instrument` puts in a config
REDUCTIONS = ("sum", "last", "mean", "max", "min")
# In a played episode's `custom_data`: each step's infos by agent. RLlib's own record drops those
# of an agent that does not observe, and repeats one when an agent ends.
STEP_INFOS = "rl_tracking_step_infos"


class MetricOptions:
    """The options of `instrument` and `RLlibMetricsCallback`. A wrong one names its fix.

    Checkpoints hold its attributes, and give them back as keywords.
    """

    def __init__(
        self,
        *,
        episode_metrics: EpisodeMetrics | None = None,
        info_keys: InfoKeys = (),
        actions: bool = True,
        video_every: int | None = None,
        metric: str | None = None,
    ) -> None:
        self.episode_metrics = _checked_functions(episode_metrics)
        self.info_keys = _checked_info_keys(info_keys)  # Bare keys, and reductions by key
        self.actions, self.video_every, self.metric = actions, video_every, metric
        shared = self.reductions.keys() & self.episode_metrics.keys()
        if shared:
            raise ArgumentError(
                f"{min(shared)!r} is in both episode_metrics and info_keys. "
                "Rename the episode metric."
            )
        if not isinstance(actions, bool):
            raise ArgumentError(f"actions must be True or False; got {actions!r}.")
        if video_every is not None and (type(video_every) is not int or video_every < 1):
            raise ArgumentError(
                "video_every must be a number of evaluations, 1 or more, or None; "
                f"got {video_every!r}."
            )
        if metric is not None and not _is_name(metric):
            raise ArgumentError(
                "metric must be a result key, such as "
                f"'evaluation/env_runners/custom_metrics/score_mean'; got {metric!r}."
            )

    @property
    def reductions(self) -> dict[str, str | None]:
        """Each info key with its reduction, or None if it is bare."""
        found: dict[str, str | None] = {}
        for entry in self.info_keys:
            if isinstance(entry, str):
                found.setdefault(entry, None)
            else:
                found |= entry
        return found

    @property
    def added_sums(self) -> dict[str, str]:
        """By bare key, the name of its sum, unless a metric of the user's has that name."""
        reductions = self.reductions
        names = {key: f"{key}_sum" for key, reduction in reductions.items() if reduction is None}
        taken = {*reductions, *self.episode_metrics}
        return {key: name for key, name in names.items() if name not in taken}

    @property
    def info_metrics(self) -> dict[str, tuple[str, str]]:
        """By name, the info key and the reduction of each metric that is read from infos."""
        named = {key: (key, reduction or "last") for key, reduction in self.reductions.items()}
        return named | {name: (key, "sum") for key, name in self.added_sums.items()}

    def function_for(self, name: str) -> Callable[[Any], Any] | None:
        """The function of a whole episode that gives one of the custom metrics."""
        if name in self.info_metrics:
            return partial(info_metric, *self.info_metrics[name])
        return self.episode_metrics.get(name)

    def plus(self, later: "MetricOptions") -> "MetricOptions":
        """Both sets of options, so that asking a second time takes nothing away."""
        return MetricOptions(
            episode_metrics=self.episode_metrics | later.episode_metrics,
            info_keys=self.info_keys + later.info_keys,
            actions=self.actions and later.actions,
            video_every=later.video_every or self.video_every,
            metric=later.metric or self.metric,
        )


def instrument_options(config: Mapping[str, Any]) -> MetricOptions:
    """The options that `instrument` left in a config's settings, or the defaults."""
    stored = (getattr(entry, OPTIONS_ATTRIBUTE, None) for entry in callbacks_in(config))
    return MetricOptions(**next(filter(None, stored), {}))


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name)


def _checked_functions(given: object) -> dict[str, Callable[[Any], Any]]:
    functions = {} if given is None else given
    if not isinstance(functions, Mapping) or not all(
        _is_name(name) and callable(function) for name, function in functions.items()
    ):
        raise ArgumentError(
            "episode_metrics must map names to functions of an episode, as in "
            f"{{'steps': lambda episode: len(episode)}}; got {given!r}."
        )
    return dict(functions)


def _checked_info_keys(given: Any) -> tuple[str | Mapping[str, str], ...]:
    is_a_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    entries = list(given) if is_a_list else [given]
    for entry in entries:
        reductions = entry if isinstance(entry, Mapping) else {}
        names = list(entry) if isinstance(entry, Mapping) else [entry]
        if not all(map(_is_name, names)):
            raise ArgumentError(
                "info_keys must list names, as in ['score'], or give each a reduction, as in "
                f"{{'cost': 'sum'}}; got {given!r}."
            )
        for key, reduction in reductions.items():
            if not (isinstance(reduction, str) and reduction in REDUCTIONS):
                raise ArgumentError(
                    f"info_keys[{key!r}] must be one of {list(REDUCTIONS)}; got {reduction!r}. "
                    "For anything else, pass a function in episode_metrics."
                )
    return tuple(entry if isinstance(entry, str) else dict(entry) for entry in entries)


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
                except Exception as error:  # The value may be any object.
                    self.errors[key], number = error, math.nan
                by_agent[agent].add(number)

    def most_reports(self, key: str) -> int:
        """At how many steps one agent has reported a key."""
        return max((series.count for series in self._series[key].values()), default=0)

    def value(self, key: str, reduction: str) -> float | None:
        """Each agent's steps reduced, and then the mean over the agents that have a value."""
        values = [getattr(each, reduction) for each in self._series[key].values() if each.count]
        values = [value for value in values if not math.isnan(value)]
        if values:
            return fmean(values)
        # Many envs report a cost only when there is one.
        return 0.0 if reduction == "sum" and key not in self.errors else None


def as_number(value: Any) -> float:
    return math.nan if value is None else float(np.asarray(without_torch(value)).item())


def info_metric(key: str, reduction: str, episode: Any) -> float | None:
    """What training reports of an info key, for a whole episode."""
    totals = InfoTotals([key])
    for agent, info in _step_infos(episode):
        totals.add(agent, info)
    return totals.value(key, reduction)


def info_key_of(function: Any) -> str | None:
    """The info key that a function from `function_for` reads, if it reads one."""
    return function.args[0] if getattr(function, "func", None) is info_metric else None


def info_names(episode: Any) -> list[str]:
    """The keys that a whole episode's infos had."""
    infos = (info for _, info in _step_infos(episode) if isinstance(info, Mapping))
    return sorted({str(key) for info in infos for key in info})


def _step_infos(episode: Any) -> Iterator[tuple[Any, Any]]:
    """Each agent with each of its infos, but for the one of `reset`."""
    if hasattr(episode, "agent_episodes"):
        for infos in episode.custom_data[STEP_INFOS]:
            yield from (infos or {}).items()
    else:
        yield from ((None, info) for info in episode.get_infos()[1:])
