"""The RLlib callback: it hands hooks to a recorder on each runner and a reporter beside them.

A config that was given the class names this module in its checkpoints, so its path stays.
"""

from typing import Any, NoReturn

from ray.rllib.callbacks.callbacks import RLlibCallback

from rl_tracking.errors import ArgumentError
from rl_tracking.results import OUR_SCORES
from rl_tracking.rllib._config import (
    OLD_STACK,
    RLLIB_CALLBACK_IN_RUN_CONFIG,
    config_problems,
    fatal_problems,
)
from rl_tracking.rllib._options import EpisodeMetrics, InfoKeys, MetricOptions
from rl_tracking.rllib._ray_internals import callbacks_of
from rl_tracking.rllib._recorder import Alarm, Recorder, recorder_of
from rl_tracking.rllib._reporter import Reporter, reporter_of
from rl_tracking.utils.notices import Notices, warn


class RLlibMetricsCallback(RLlibCallback):
    """Adds exact episode, agent, action and custom metrics to an algorithm's results.

    Give the class to `config.callbacks(...)`, or call `instrument(config, ...)`, which keeps your
    other callbacks and describes the options. A subclass that overrides a hook calls `super()`.
    """

    _options = MetricOptions()
    # Both stay None if another instance got there first, so that nothing is counted twice.
    _recorder: Recorder | None = None
    _reporter: Reporter | None = None

    def __init__(
        self,
        *,
        episode_metrics: EpisodeMetrics | None = None,
        info_keys: InfoKeys = (),
        actions: bool = True,
        video_every: int | None = None,
        metric: str | None = None,
    ) -> None:
        super().__init__()
        self._options = MetricOptions(
            episode_metrics=episode_metrics,
            info_keys=info_keys,
            actions=actions,
            video_every=video_every,
            metric=metric,
        )

    @classmethod
    def setup(cls, **info: Any) -> NoReturn:
        """Refuse to be one of Tune's callbacks. Only Tune calls this."""
        raise ArgumentError(RLLIB_CALLBACK_IN_RUN_CONFIG.format(name=cls.__name__))

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        if not algorithm.config.enable_env_runner_and_connector_v2:
            warn(OLD_STACK)
        elif reporter_of(algorithm) is None:
            self._reporter = reporter = Reporter(algorithm, self._options)
            config = vars(algorithm.config)
            fatal = fatal_problems(config)
            for problem in config_problems(config, metric=self._options.metric):
                if problem in fatal:  # No result will come to carry it.
                    warn(problem)
                else:
                    reporter.notices.warn(problem)
            if self._options.video_every and not algorithm.config.evaluation_interval:
                reporter.notices.warn(
                    "video_every films evaluations, but none is configured. "
                    "Add config.evaluation(evaluation_interval=1)."
                )

    def on_env_runners_recreated(
        self, *, env_runner_group: Any, env_runner_indices: list[int], **kwargs: Any
    ) -> None:
        if self._reporter:
            with self._reporter.notices.guard("Attaching to a restarted runner"):
                self._reporter.runners.equip(env_runner_group, list(env_runner_indices))

    def on_evaluate_start(self, **kwargs: Any) -> None:
        if self._reporter:
            self._reporter.before_evaluation()

    def on_evaluate_end(self, *, evaluation_metrics: dict[str, Any], **kwargs: Any) -> None:
        if self._reporter:
            self._reporter.after_evaluation(evaluation_metrics)

    def on_train_result(self, *, result: dict[str, Any], **kwargs: Any) -> None:
        if self._reporter:
            self._reporter.after_iteration(result)

    def on_environment_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        if recorder_of(env_runner) is None:
            self._recorder = Recorder(env_runner, self._options)
        if self._recorder and env_runner.env is not None:
            self._recorder.listen_to(env_runner.env)

    def on_episode_start(self, *, episode: Any, env_index: int, **kwargs: Any) -> None:
        if self._recorder:
            self._recorder.start(episode, env_index)

    def on_episode_step(self, *, episode: Any, env_index: int, **kwargs: Any) -> None:
        if self._recorder and self._recorder.shares_observations:
            self._recorder.step(episode, env_index)

    def on_episode_end(self, *, episode: Any, env_index: int, **kwargs: Any) -> None:
        if self._recorder:
            self._recorder.end(episode, env_index)


def attach(
    algorithm: Any,
    metric: str | None,
    alarm: Alarm | None = None,
    log: Notices | None = None,
    options: dict[str, Any] | None = None,
) -> str | None:
    """Add the callback, with `options`, to a built algorithm and its runners, unless they have it.

    Returns a warning if this algorithm cannot take it.
    """
    if not algorithm.config.enable_env_runner_and_connector_v2:
        return OLD_STACK
    reporter = reporter_of(algorithm)
    if reporter is None:
        callback = RLlibMetricsCallback(**options or {})
        callback._reporter = reporter = Reporter(algorithm, callback._options)
        algorithm.callbacks.insert(0, callback)
    reporter.log, reporter.runners.alarm = log, alarm
    if metric and metric not in OUR_SCORES:  # Those stand for the metric that it has.
        reporter.metric = metric
    reporter.runners.equip(algorithm.env_runner_group)
    return None


def equip(runner: Any, options: dict[str, Any], alarm: Alarm | None) -> None:
    """Add the callback to a built runner, unless it has it."""
    if recorder_of(runner) is None:
        callback = RLlibMetricsCallback(**options)
        callbacks_of(runner).insert(0, callback)
        callback.on_environment_created(env_runner=runner)
    recorder = recorder_of(runner)
    if recorder and alarm:
        recorder.alarm = alarm
