"""Pools the runners' tallies inside the algorithm, and writes them into its results."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from rl_tracking.results import (
    CHECKPOINT_SCORE,
    LATEST_SCORE,
    OUR_SCORES,
    PAYLOAD,
    evaluated,
    read_score,
    trained_modules,
)
from rl_tracking.rllib._config import LATE_SCORE
from rl_tracking.rllib._options import MetricOptions
from rl_tracking.rllib._recorder import tally_in
from rl_tracking.rllib._runners import Runners
from rl_tracking.rllib._seeding import seed_replay
from rl_tracking.rllib._tally import AgentKey, Tally
from rl_tracking.rllib._videos import Filming, Frames
from rl_tracking.rllib._vitals import Path
from rl_tracking.scores import are_opposed
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import digest

MAX_AGENTS = 100
_GAMES_REMEMBERED = 200
TRAINING, EVALUATION = "env_runners", "evaluation/env_runners"
_ATTRIBUTE = "_rl_tracking_reporter"


def reporter_of(algorithm: Any) -> "Reporter | None":
    reporter: Reporter | None = getattr(algorithm, _ATTRIBUTE, None)
    # A reused actor may call `setup` again, which makes new callbacks and new runners.
    return reporter if reporter and reporter.callbacks is algorithm.callbacks else None


def take_frames(algorithm: Any) -> Frames | None:
    filming: Filming = getattr(algorithm, _ATTRIBUTE).filming
    frames, filming.frames = filming.frames, None
    return frames


def _weights_digest(module: Any) -> str:
    """Text that changes with the weights. It reads few of them, since a league has many."""
    samples = (each.detach().flatten()[:: 1 + each.numel() // 16] for each in module.parameters())
    return f"#{digest(str([sample.tolist() for sample in samples]), 12)}"


class Reporter:
    """Writes the runners' tallies and the score into an algorithm's results."""

    def __init__(self, algorithm: Any, options: MetricOptions) -> None:
        self.callbacks = algorithm.callbacks
        self._unsent: list[str] = []  # Warnings that wait for a result to carry them
        self.notices = Notices(forward=lambda message, _: self._unsent.append(message))
        self.runners = Runners(algorithm, options, self.notices)
        self.filming = Filming(algorithm, self.notices)
        self.metric = options.metric
        self.log: Notices | None = Notices()  # None when Tune's driver shows the notices.
        self._algorithm = algorithm
        self._options = options
        self._tallies = {TRAINING: Tally(), EVALUATION: Tally()}
        self._histograms: dict[str, Any] = {}
        self._agents: set[AgentKey] = set()
        self._games: deque[tuple[float, float]] = deque(maxlen=_GAMES_REMEMBERED)
        self._is_contest = False
        self._reports: Counter[str] = Counter()  # As in a tally, for the whole run
        self._evaluations = 0
        self._video_name: str | None = None
        self._collect_tallies(algorithm.metrics)
        self._finish_after_all_callbacks(algorithm)
        with self.notices.guard("Seeding the replay buffer"):
            seed_replay(algorithm=algorithm)
        setattr(algorithm, _ATTRIBUTE, self)

    def before_evaluation(self) -> None:
        self._tallies[EVALUATION] = Tally()
        interval = self._algorithm.config.evaluation_interval
        # Counted from the iteration where possible, since that survives a restore.
        done = self._algorithm.iteration // interval if interval else self._evaluations
        self._evaluations = done + 1
        with self.notices.guard("Preparing the evaluation runners"):
            self.runners.prepare_evaluation()
        if self._options.video_every and self._evaluations % self._options.video_every == 0:
            with self.notices.guard("Making a video"):
                self.filming.start()

    def after_evaluation(self, evaluation: dict[str, Any]) -> None:
        with self.notices.guard("Making a video"):
            self._video_name = self.filming.finish() or self._video_name
        with self.notices.guard("Reporting episode metrics"):
            tally = self._report(EVALUATION, evaluation)
            self._histograms = tally.histograms(EVALUATION)
            self._check_for_bias([length for _, length in tally.episodes])

    def after_iteration(self, result: dict[str, Any]) -> None:
        payload = result.setdefault(PAYLOAD, {})
        with self.notices.guard("Reporting episode metrics"):
            histograms = self._report(TRAINING, result).histograms(TRAINING)
            histograms.update(self._histograms if evaluated(result) else {})
            if histograms:
                payload["action_histograms"] = histograms
        with self.notices.guard("Looking at the opponents"):
            opponents = self._opponents()
            if opponents:
                payload["opponents"] = opponents
        if self._options.metric:  # The driver ranks by it, unless it has a metric of its own.
            payload["metric"] = self._options.metric
        if self._video_name:
            payload["clip"], self._video_name = self._video_name, None
        carried = payload.pop(LATEST_SCORE, math.nan)
        # At iteration 1, a reused actor still holds the score of the trial before.
        result[LATEST_SCORE] = carried if result.get("training_iteration") != 1 else math.nan
        result[CHECKPOINT_SCORE] = math.nan
        self._score(result)

    def _opponents(self) -> dict[str, str]:
        """A mark of each untrained module's weights, which self-play may replace."""
        settings = vars(self._algorithm.config)
        modules = getattr(self._algorithm.env_runner, "module", None)
        if settings.get("policies_to_train") is None or not (modules and hasattr(modules, "items")):
            return {}
        every = dict(modules.items())
        frozen = every.keys() - trained_modules(settings, every)
        return {
            name: _weights_digest(every[name])
            for name in frozen
            if hasattr(every[name], "parameters")
        }

    def _finish(self, result: dict[str, Any]) -> None:
        if self.metric:  # The user's own callbacks may have added it.
            self._score(result)
        latest = result.get(LATEST_SCORE, math.nan)
        if math.isfinite(latest):
            # RLlib checkpoints its logger, so the score follows the weights through a restore.
            self._algorithm.metrics.log_value((PAYLOAD, LATEST_SCORE), latest, window=1)
        unsent, self._unsent = self._unsent, []
        if unsent:
            # Sequences in the payload are tuples: Tune's TensorBoard logger tries to plot lists.
            result.setdefault(PAYLOAD, {})["notices"] = tuple(unsent)
        if self.log:
            for message in unsent:
                self.log.warn(message)

    def _score(self, result: dict[str, Any]) -> None:
        config = self._algorithm.config
        metric = None if self.metric in OUR_SCORES else self.metric
        with self.notices.guard("Reading the score"):
            result[PAYLOAD].pop(LATE_SCORE, None)
            score = read_score(result, metric, bool(config.evaluation_interval), None, vars(config))
            if score:
                result[LATEST_SCORE] = score.value
                # A parallel evaluation played the weights of the iteration before.
                lags = score.source == "evaluation" and config.evaluation_parallel_to_training
                if not lags:
                    result[CHECKPOINT_SCORE] = score.value
                if lags or score.metric.startswith(f"{TRAINING}/"):
                    result[PAYLOAD][LATE_SCORE] = score.value

    def _report(self, series: str, result: dict[str, Any]) -> Tally:
        tally, self._tallies[series] = self._tallies[series], Tally()
        for message, cause in tally.notices:
            self.notices.warn(message, cause)
        if "env_runners" not in result:  # Offline training samples nothing.
            return tally
        section = result["env_runners"]
        config = self._algorithm.config
        runners = (
            config.num_env_runners if series == TRAINING else config.evaluation_num_env_runners
        )
        for path, values in tally.vitals.metrics(runners or 1).items():
            self._insert(section, path, values)
        if section.get("num_episodes", 0) > tally.ended:
            self.runners.repair()
            if not tally.ended:
                return tally  # Without our keys, the score falls back to RLlib's.
        self._bound_agents(tally)
        # For good, since Tune aborts a sweep when a result lacks its metric.
        self._is_contest = self._is_contest or are_opposed(self._games)
        names = [*self._options.episode_metrics, *self._settle_infos(tally)]
        for path, values in tally.metrics(names, self._is_contest).items():
            self._insert(section, path, values)
        return tally

    def _settle_infos(self, tally: Tally) -> list[str]:
        """Take out the sums that say nothing, and give the names of the info metrics to report."""
        self._reports |= tally.reports
        metrics = self._options.info_metrics
        for name, (key, _) in metrics.items():
            if not self._reports[key]:  # It may be misspelt, so its sum is not known to be 0.
                tally.custom.pop(name, None)
        for key, name in self._options.added_sums.items():
            if self._reports[key] > 1:
                self.notices.warn(
                    f"The env reports {key!r} at several steps of an episode. custom_metrics/"
                    f"{key}_mean is of each episode's last value, and custom_metrics/{name}_mean "
                    f"of its sum. To keep one, pass info_keys={{{key!r}: 'sum'}} or 'last'."
                )
            elif f"custom_metrics/{name}_" not in (self.metric or ""):
                del metrics[name]
                tally.custom.pop(name, None)
        return list(metrics)

    def _insert(self, section: Any, path: Path, values: dict[str, Any]) -> None:
        for key in path:
            section = section.setdefault(key, {})
            if not isinstance(section, dict):
                self.notices.warn(
                    f"Your metric {key!r} hides ours of that name. Rename it to get both."
                )
                return
        for name, value in values.items():
            section.setdefault(name, value)

    def _bound_agents(self, tally: Tally) -> None:
        if len(self._agents) <= MAX_AGENTS:
            self._agents.update(tally.agents)
        if len(self._agents) > MAX_AGENTS:
            tally.agents.clear()
            self.notices.warn(
                f"The env has more than {MAX_AGENTS} agent ids, so returns are reported by module "
                "only, under env_runners/modules."
            )

    def _check_for_bias(self, lengths: list[int]) -> None:
        config = self._algorithm.evaluation_config
        if config and config.num_envs_per_env_runner > 1 and len(set(lengths)) > 1:
            self.notices.warn(
                "Evaluation runs several envs on each runner and counts the episodes that end "
                "first, which favours short ones. For an unbiased score, set config.evaluation("
                "evaluation_config={'num_envs_per_env_runner': 1})."
            )

    def _collect_tallies(self, metrics: Any) -> None:
        """Read the tallies off the runners' metrics, on their way into the algorithm's logger."""

        def collect_and_aggregate(stats_dicts: Sequence[Any], **options: Any) -> Any:
            with self.notices.guard("Pooling episode metrics"):
                self._pool(stats_dicts, options.get("key"))
            return type(metrics).aggregate(metrics, stats_dicts, **options)

        metrics.aggregate = collect_and_aggregate

    def _pool(self, stats_dicts: Sequence[Any], key: Any) -> None:
        series = "/".join(map(str, key)) if isinstance(key, tuple) else key
        if series in self._tallies:
            for tally in map(tally_in, stats_dicts):
                if tally is not None:
                    self._tallies[series].merge(tally)
                    self._games.extend((a, b) for (_, a), (_, b) in tally.games)

    def _finish_after_all_callbacks(self, algorithm: Any) -> None:
        """Have `_finish` run last. Our callback goes first, so that the user's see its metrics."""

        def log_result(result: dict[str, Any]) -> None:
            type(algorithm).log_result(algorithm, result)
            with self.notices.guard("Reading the score"):
                self._finish(result)

        algorithm.log_result = log_result
