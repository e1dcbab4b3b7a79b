"""A sweep's score: reading it, and telling the user when there is none."""

from dataclasses import replace

from rl_tracking.results import (
    OUR_SCORES,
    Metric,
    Result,
    evaluated,
    flatten,
    is_rllib_result,
    lookup,
    nearest_keys,
    read_score,
)
from rl_tracking.scores import Objective, Score, Task
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._state import SweepState
from rl_tracking.tracking._trial import TrialInfo
from rl_tracking.tracking.checkpoints._objective import TuneObjective, choose_metric, choose_mode
from rl_tracking.tracking.checkpoints._standing import (
    against_opponents,
    unless_constant,
    warn_if_constant,
)
from rl_tracking.tracking.runs._run import TrialRun
from rl_tracking.utils.notices import Notices

# A key may rightly be absent at first: no episode has ended, or it is reported now and then.
_MOST_MISSES = 10


class Scorer:
    """Settles a sweep's objective, and reads each result's score by it."""

    def __init__(
        self, state: SweepState, options: TrackingOptions, tunes: TuneObjective, notices: Notices
    ) -> None:
        self._state = state
        self._options = options
        self._tunes = tunes
        self._notices = notices
        self._misses = 0
        self._keys: set[str] = set()
        self._key_exists = False
        self._from_rllib = False
        self._saw_evaluation = False
        self._scored_metric: str | None = None
        if not state.is_settled:
            state.metric, state.task = options.metric, options.task
            state.mode = choose_mode(options, tunes, options.metric)
        for name in ("metric", "mode", "task"):
            if (given := getattr(options, name)) not in (None, kept := getattr(state, name)):
                notices.warn(
                    f"A restored sweep keeps its objective, so {name}={given!r} is ignored and "
                    f"{name}={kept!r} stays. Start a new sweep to change it."
                )

    @property
    def has_scored(self) -> bool:
        return self._scored_metric is not None

    @property
    def _metric(self) -> str | None:
        return self._state.metric

    @property
    def _evaluates(self) -> bool:
        return bool(self._state.evaluates)

    def settle(self, trial: TrialInfo, first_result: Result) -> None:
        """Fix the objective. Only a result shows `instrument`'s metric, or has no return."""
        state = self._state
        state.is_settled = state.ranks_learners = True
        state.metric = choose_metric(self._options, self._tunes, trial, first_result)
        state.mode = choose_mode(self._options, self._tunes, state.metric)

    def task_of(self, trial: TrialInfo) -> Task:
        """The task of the episodes that a trial's scores come from."""
        return trial.task(self._state.task, of_training=self._is_of_training)

    @property
    def _is_of_training(self) -> bool:
        if self._metric in (None, *OUR_SCORES):
            return not self._evaluates
        metric = Metric.logged(self._metric or "")
        return metric.is_of_episodes and not metric.phase

    def is_of_earlier_weights(self, result: Result, trial: TrialInfo, new_steps: int) -> bool:
        """Whether the score is of training episodes that the last result's weights played."""
        if not (self._state.lags_training and self._is_of_training and is_rllib_result(result)):
            return False
        # A function that runs RLlib may report only some of its iterations.
        sampled = lookup(result, "env_runners/num_env_steps_sampled")
        return trial.is_rllib or not sampled or new_steps < 1.5 * sampled

    def read(self, result: Result, run: TrialRun, is_fresh: bool | None) -> Score | None:
        """The score in one of a trial's results. `is_fresh` is as for `read_score`."""
        is_fresh, trial = evaluated(result) if is_fresh is None else is_fresh, run.info
        config = trial.config_at(result) if self._state.ranks_learners else None
        reading = read_score(result, self._metric, self._evaluates, is_fresh, config)
        if not self._evaluates and "evaluation" in result and is_rllib_result(result):
            self._note_unexpected_evaluation(result, is_fresh)
        if reading is None:
            if not (self.has_scored or self._key_exists):
                self._note_miss(result, is_fresh)
            return None
        self._scored_metric = reading.metric
        objective = Objective(reading.metric, self._state.mode, run.task)
        is_of_episodes = (
            Metric.logged(reading.metric).is_of_episodes or reading.metric in OUR_SCORES
        )
        actions = trial.actions(of_training=self._is_of_training) if is_of_episodes else ""
        score = Score(
            reading.value,
            objective,
            source=reading.source,
            episodes=reading.episodes,
            actions=actions,
            modules=", ".join(reading.modules),
        )
        score = against_opponents(score, result, trial, run.state, self._notices)
        if self._state.task:  # The user has said what compares.
            score = replace(score, objective=objective)
        return unless_constant(score, result, run.pairing.top.ranking, self._notices)

    @property
    def is_from_evaluation(self) -> bool:
        return self._evaluates if self._metric is None else bool(Metric.logged(self._metric).phase)

    @property
    def has_nothing_to_rank_by(self) -> bool:
        """Whether this is a plain trainable with no metric, and no return among its results."""
        return self._metric is None and not (self.has_scored or self._from_rllib)

    def _note_unexpected_evaluation(self, result: Result, is_fresh: bool) -> None:
        if is_fresh:
            self._saw_evaluation = True
            if self._metric is None:
                self._notices.warn(
                    "The results have an evaluation that the first trial's config does not show, "
                    "so checkpoints are ranked by training return. To rank by evaluation, pass "
                    "metric='evaluation/env_runners/episode_return_mean'.",
                    "unexpected evaluation",
                )
        elif not self._saw_evaluation and "env_runners" in result["evaluation"]:
            self._notices.warn(
                "RLlib repeats old evaluations under result['evaluation'], so one that you ran "
                "yourself cannot be told from a stale one and is not logged. Use another key: "
                "result['test'] = algo.evaluate(), with metric='test/env_runners/...'.",
                "own evaluation",
            )

    def _note_miss(self, result: Result, is_fresh: bool) -> None:
        self._from_rllib = is_rllib_result(result)
        if self._metric is None or self._misses >= _MOST_MISSES:
            return
        keys = flatten(result).keys()
        self._key_exists = self._metric in keys
        self._keys = self._keys | keys if len(self._keys) < 5000 else self._keys
        prefix = Metric.logged(self._metric).phase
        episodes = lookup(result, f"{prefix}env_runners/num_episodes")
        if self._from_rllib and ((prefix and not is_fresh) or episodes == 0):
            return
        self._misses += 1
        if not self._key_exists and (self._misses == _MOST_MISSES or self._from_rllib):
            self._warn_missing()

    def _warn_missing(self) -> None:
        metric = self._metric or ""
        nearest = nearest_keys(metric, self._keys, cutoff=0.3) or sorted(self._keys)[:5]
        self._notices.warn(
            f"No result so far has the metric {metric!r}, so no checkpoint has a score and nothing "
            f"is staged. The nearest keys: {', '.join(nearest)}.",
            "no score",
        )

    def explain_constant_scores(self) -> None:
        """Say, at the end of the sweep, if an env's score never changed."""
        if self._scored_metric is not None:
            for ranking in self._state.rankings:
                warn_if_constant(self._scored_metric, ranking, self._notices)

    def explain_no_score(self) -> None:
        """Say why nothing was scored, at the end of the sweep."""
        if self._metric is not None and self._keys and not self._key_exists:
            self._warn_missing()
        elif self._metric is not None:
            self._notices.warn(
                f"{self._metric!r} was never a finite number, so no checkpoint has a score and "
                "nothing is staged.",
                "no score",
            )
        elif self._from_rllib:
            stage = "evaluation" if self._evaluates else "training"
            self._notices.warn(
                f"No {stage} episode ended with a finite return, so no checkpoint has a score and "
                "nothing is staged. Train for longer, or pass metric=...",
                "no score",
            )
