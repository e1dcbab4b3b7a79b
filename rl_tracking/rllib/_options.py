"""What to measure, checked when it is asked for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from rl_tracking.errors import ArgumentError
from rl_tracking.rllib._config import callbacks_in
from rl_tracking.rllib._infos import REDUCTIONS, info_metric

EpisodeMetrics = Mapping[str, Callable[[Any], Any]]
InfoKeys = Mapping[str, str] | Iterable[str | Mapping[str, str]]
OPTIONS_ATTRIBUTE = "rl_tracking_options"  # Of the entry that `instrument` puts in a config


@dataclass(frozen=True)
class MetricOptions:
    """The options of `instrument` and `RLlibMetricsCallback`."""

    episode_metrics: EpisodeMetrics = field(default_factory=dict)
    info_keys: tuple[str | Mapping[str, str], ...] = ()  # Bare keys, and reductions by key
    actions: bool = True
    video_every: int | None = None
    metric: str | None = None

    @property
    def reductions(self) -> dict[str, str | None]:
        """Each info key with its reduction, or None if it is bare."""
        found: dict[str, str | None] = {}
        for entry in self.info_keys:
            found |= {entry: found.get(entry)} if isinstance(entry, str) else entry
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
        return checked_metric_options(
            {**self.episode_metrics, **later.episode_metrics},
            self.info_keys + later.info_keys,
            self.actions and later.actions,
            later.video_every or self.video_every,
            later.metric or self.metric,
        )


def instrument_options(config: Mapping[str, Any]) -> MetricOptions:
    """The options that `instrument` left in a config's settings, or the defaults."""
    stored = (getattr(entry, OPTIONS_ATTRIBUTE, None) for entry in callbacks_in(config))
    return MetricOptions(**next(filter(None, stored), {}))


def checked_metric_options(
    episode_metrics: object, info_keys: object, actions: object, video_every: object, metric: object
) -> MetricOptions:
    functions = {} if episode_metrics is None else episode_metrics
    if not isinstance(functions, Mapping) or not all(
        _is_name(name) and callable(function) for name, function in functions.items()
    ):
        raise ArgumentError(
            "episode_metrics must map names to functions of an episode, as in "
            f"{{'steps': lambda episode: len(episode)}}; got {episode_metrics!r}."
        )
    keys = _checked_info_keys(info_keys)
    if shared := sorted(MetricOptions(info_keys=keys).reductions.keys() & set(functions)):
        raise ArgumentError(
            f"{shared[0]!r} is in both episode_metrics and info_keys. Rename the episode metric."
        )
    if not isinstance(actions, bool):
        raise ArgumentError(f"actions must be True or False; got {actions!r}.")
    if video_every is not None and (type(video_every) is not int or video_every < 1):
        raise ArgumentError(
            f"video_every must be a number of evaluations, 1 or more, or None; got {video_every!r}."
        )
    if metric is not None and not (isinstance(metric, str) and metric):
        raise ArgumentError(
            "metric must be a result key, such as "
            f"'evaluation/env_runners/custom_metrics/score_mean'; got {metric!r}."
        )
    return MetricOptions(dict(functions), keys, actions, video_every, metric)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name)


def _checked_info_keys(given: object) -> tuple[str | Mapping[str, str], ...]:
    is_a_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    entries: list[Any] = list(cast(Iterable[Any], given)) if is_a_list else [given]
    for entry in entries:
        reductions = entry if isinstance(entry, Mapping) else {}
        if not all(map(_is_name, reductions if entry is reductions else [entry])):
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
