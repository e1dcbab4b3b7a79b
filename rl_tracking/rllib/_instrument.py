"""`instrument`: put the metrics callback in a config."""

import logging
from importlib import import_module
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

from rl_tracking.rllib._config import as_list
from rl_tracking.rllib._keeping import Config, keep_additions, require_editable
from rl_tracking.rllib._options import OPTIONS_ATTRIBUTE, EpisodeMetrics, InfoKeys, MetricOptions
from rl_tracking.rllib._videos import require_encoder


def instrument(
    config: Config,
    *,
    episode_metrics: EpisodeMetrics | None = None,
    info_keys: InfoKeys = (),
    actions: bool = True,
    video_every: int | None = None,
    metric: str | None = None,
) -> Config:
    """Add exact episode, agent, action and custom metrics to the results of `config`.

    Like RLlib's own setters, it changes `config` and returns it. Your own callbacks stay,
    whether you set them before or after. A second call adds to the first.

    Args:
        config: An RLlib config on the new API stack.
        episode_metrics: Names, each with a function from a whole episode to a number.
        info_keys: Keys of the env's `info`, each with "sum", "last", "mean", "max" or "min" over an
            episode's steps. A bare key in a list counts its last value, and if it comes at several
            steps, also its sum as `<key>_sum`. The info of `reset` is no step, None and NaN are no
            values, and True is 1.
        actions: Whether to report the distribution of actions.
        video_every: Record one episode of every Nth evaluation.
        metric: The result key behind `checkpoint_score` and `latest_score`, which also ranks the
            checkpoints. The default is the mean return of evaluation, or else of training.
    """
    require_editable(config, "instrument")
    options = MetricOptions(
        episode_metrics=episode_metrics,
        info_keys=info_keys,
        actions=actions,
        video_every=video_every,
        metric=metric,
    )
    if options.video_every:
        require_encoder()
    others = []
    for entry in as_list(config.callbacks_class):
        if hasattr(entry, OPTIONS_ATTRIBUTE):
            options = MetricOptions(**getattr(entry, OPTIONS_ATTRIBUTE)).plus(options)
        elif entry is not RLlibCallback:
            others.append(entry)
    ours = _callback_factory(dict(vars(options)))
    config.callbacks([ours, *others] if others else ours)
    keep_additions(config)
    return config


def _callback_factory(options: dict[str, Any]) -> Any:
    # Checkpoints hold this function by value. It names only the public API, and does without it.
    def rl_tracking_metrics():  # type: ignore[no-untyped-def]
        try:
            callback = import_module("rl_tracking").RLlibMetricsCallback
        except ImportError:
            from ray.util import log_once

            if log_once("rl_tracking_missing"):
                logging.getLogger("rl_tracking").warning(
                    "rl-tracking is not installed on this node, so its metrics are missing."
                )
            return RLlibCallback()
        return callback(**options)

    setattr(rl_tracking_metrics, OPTIONS_ATTRIBUTE, options)
    return rl_tracking_metrics
