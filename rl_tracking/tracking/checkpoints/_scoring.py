"""A sweep's score: whose metric and mode it has, reading it, and saying why there is none.

The first result settles the objective for good: only a result shows `instrument`'s metric, or that
there is no return. Two kinds of score cannot rank by their value: a constant one, and one against
new opponents.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rl_tracking.results import (
    OUR_SCORES,
    PAYLOAD,
    RETURN_KEYS,
    Metric,
    Result,
    evaluated,
    flatten,
    has_return,
    is_rllib_result,
    lookup,
    module_ids,
    module_returns,
    nearest_keys,
    read_mean,
    read_score,
    returns_cancel,
    trained_modules,
)
from rl_tracking.scores import DEFAULT_MODE, Measurement, Objective, Task, limits_of
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._recording import Recording
from rl_tracking.tracking._state import RankingState, TrialState
from rl_tracking.tracking._trial import TrialInfo, iteration_of
from rl_tracking.tracking.runs._run import TrialRun
from rl_tracking.utils.notices import Notices

# A key may rightly be absent at first: no episode has ended, or it is reported now and then.
_MOST_MISSES = 10
_MOST_KEYS = 5000
_FEWEST_FOR_CONSTANT = 3
# Sparse rewards often begin with a few ties, which are no reason to warn.
_FEWEST_TO_WARN_EARLY = 20
# One that first plays after so many episodes is new, and no rare draw from a fixed pool.
_EPISODES_OF_A_POOL = 30


class TuneObjective(NamedTuple):
    """The first metric that the user gave to Tune, and each metric that has a mode, with that."""

    metric: str | None = None
    modes: Sequence[tuple[str, str]] = ()


def _choose_metric(
    options: TrackingOptions, tunes: TuneObjective, trial: TrialInfo, first_result: Result
) -> str | None:
    """The key of the score, or None for the mean return."""
    payload = first_result.get(PAYLOAD)
    instruments = payload.get("metric") if isinstance(payload, Mapping) else None
    if options.metric or (isinstance(instruments, str) and instruments):
        return options.metric or instruments
    if is_rllib_result(first_result):  # It reports no return until an episode has ended.
        has_returns = trial.evaluates or not trial.learns_offline
    else:
        has_returns = trial.evaluates or has_return(first_result)
    return None if has_returns else tunes.metric


def _choose_mode(options: TrackingOptions, tunes: TuneObjective, metric: str | None) -> str:
    """Our own mode; else Tune's for the same metric; else "max"."""
    ours = replace(Metric.logged(metric or RETURN_KEYS[0]), phase="")
    modes = (
        mode
        for key, mode in tunes.modes
        if key in OUR_SCORES or replace(Metric.logged(key), phase="") == ours
    )
    return options.mode or next(modes, DEFAULT_MODE)


class Scorer:
    """Settles a sweep's objective, and reads each result's score by it."""

    def __init__(self, recording: Recording, tunes: TuneObjective) -> None:
        state, options, notices = recording.state, recording.options, recording.notices
        self._state = state
        self._options = options
        self._tunes = tunes
        self._notices = notices
        self._limits = limits_of(options.require)
        self._misses = 0
        self._keys: set[str] = set()
        self._key_exists = False
        self._from_rllib = False
        self._saw_evaluation = False
        self._scored_metric: str | None = None
        if not state.is_settled:
            state.metric, state.task = options.metric, options.task
            state.mode = _choose_mode(options, tunes, options.metric)
        for name in ("metric", "mode", "task"):
            given, kept = getattr(options, name), getattr(state, name)
            if given not in (None, kept):
                notices.warn(
                    f"A restored sweep keeps its way of scoring, so {name}={given!r} is ignored "
                    f"and {name}={kept!r} stays. Start a new sweep to change it."
                )

    def settle(self, trial: TrialInfo, first_result: Result) -> None:
        state = self._state
        state.is_settled = state.ranks_learners = True
        state.metric = _choose_metric(self._options, self._tunes, trial, first_result)
        state.mode = _choose_mode(self._options, self._tunes, state.metric)

    def task_of(self, trial: TrialInfo) -> Task:
        """The task of the episodes that a trial's scores come from."""
        return trial.task(self._state.task, of_training=self._is_of_training)

    @property
    def _is_of_training(self) -> bool:
        if self._state.metric in (None, *OUR_SCORES):
            return not self._state.evaluates
        metric = Metric.logged(self._state.metric or "")
        return metric.is_of_episodes and not metric.phase

    def is_of_earlier_weights(self, result: Result, trial: TrialInfo, new_steps: int) -> bool:
        """Whether the score is of training episodes that the last result's weights played."""
        if not (self._state.lags_training and self._is_of_training and is_rllib_result(result)):
            return False
        # A function that runs RLlib may report only some of its iterations.
        sampled = lookup(result, "env_runners/num_env_steps_sampled")
        return trial.is_rllib or not sampled or new_steps < 1.5 * sampled

    def read(self, result: Result, run: TrialRun, is_fresh: bool | None) -> Measurement | None:
        """The score in one of a trial's results. `is_fresh` is as for `read_score`."""
        state, trial = self._state, run.info
        if is_fresh is None:
            is_fresh = evaluated(result)
        config = trial.config_at(result) if state.ranks_learners else None
        reading = read_score(result, state.metric, bool(state.evaluates), is_fresh, config)
        if not state.evaluates and "evaluation" in result and is_rllib_result(result):
            self._note_unexpected_evaluation(result, is_fresh)
        if reading is None:
            if not (self._scored_metric or self._key_exists):
                self._note_miss(result, is_fresh)
            return None
        self._scored_metric = reading.metric
        objective = Objective(reading.metric, state.mode, run.task)
        is_of_episodes = (
            Metric.logged(reading.metric).is_of_episodes or reading.metric in OUR_SCORES
        )
        actions = trial.actions(of_training=self._is_of_training) if is_of_episodes else ""
        score = Measurement(
            reading.value,
            objective,
            source=reading.source,
            episodes=reading.episodes,
            actions=actions,
            modules=", ".join(reading.modules),
            excess=self._excess(result, reading.source),
        )
        score = _against_opponents(score, result, trial, run.state, self._notices)
        if state.task:  # The user has said what compares.
            score = replace(score, objective=objective)
        return _unless_constant(score, result, run.pairing.top.ranking, self._notices)

    def _excess(self, result: Result, source: str) -> float | None:
        """How far the score's own episodes were beyond the sweep's limits, if it has any."""
        phase, excesses = "evaluation/" if source == "evaluation" else "", []
        for limit in self._limits:
            mean = read_mean(result, limit.metric, phase)
            excesses.append(limit.excess(mean))
            if math.isnan(mean):
                self._notices.warn(
                    f"require has {limit.metric!r}, but a result with a score lacks it, so "
                    "training cannot tell whether that checkpoint meets the limit. Measure it with "
                    f"instrument(config, info_keys={{{limit.metric!r}: 'sum'}}), or with "
                    "episode_metrics there.",
                    f"unmeasured limit {limit.metric}",
                )
        return max(excesses, default=None)

    @property
    def is_from_evaluation(self) -> bool:
        metric = self._state.metric
        return bool(Metric.logged(metric).phase if metric else self._state.evaluates)

    @property
    def has_nothing_to_rank_by(self) -> bool:
        """Whether this is a plain trainable with no metric, and no return among its results."""
        return self._state.metric is None and not (self._scored_metric or self._from_rllib)

    def _note_unexpected_evaluation(self, result: Result, is_fresh: bool) -> None:
        if is_fresh:
            self._saw_evaluation = True
            if self._state.metric is None:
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
        if self._state.metric is None or self._misses >= _MOST_MISSES:
            return
        keys = flatten(result).keys()
        self._key_exists = self._state.metric in keys
        if len(self._keys) < _MOST_KEYS:
            self._keys |= keys
        prefix = Metric.logged(self._state.metric).phase
        episodes = lookup(result, f"{prefix}env_runners/num_episodes")
        if self._from_rllib and ((prefix and not is_fresh) or episodes == 0):
            return
        self._misses += 1
        if not self._key_exists and (self._misses == _MOST_MISSES or self._from_rllib):
            self._warn_missing()

    def _warn_missing(self) -> None:
        metric = self._state.metric or ""
        nearest = nearest_keys(metric, self._keys, cutoff=0.6)
        keys = f"The nearest keys: {', '.join(nearest)}."
        if not nearest:
            some = nearest_keys(metric, self._keys, cutoff=0)
            keys = f"No key is close to it. Pass metric= one such as {', '.join(some)}."
        self._notices.warn(
            f"No result so far has the metric {metric!r}, so no checkpoint has a score and nothing "
            f"is staged. {keys}",
            "no score",
        )

    def explain_constant_scores(self) -> None:
        """Say, at the end of the sweep, if an env's score never changed."""
        if self._scored_metric is not None:
            for ranking in self._state.rankings:
                _warn_if_constant(self._scored_metric, ranking, self._notices)

    def explain_no_score(self) -> None:
        """Say why nothing was scored, at the end of the sweep."""
        metric = self._state.metric
        if metric is not None and self._keys and not self._key_exists:
            self._warn_missing()
        elif metric is not None:
            self._notices.warn(
                f"{metric!r} was never a finite number, so no checkpoint has a score and "
                "nothing is staged.",
                "no score",
            )
        elif self._from_rllib:
            stage = "evaluation" if self._state.evaluates else "training"
            self._notices.warn(
                f"No {stage} episode ended with a finite return, so no checkpoint has a score and "
                "nothing is staged. Train for longer, or pass metric=...",
                "no score",
            )


def _against_opponents(
    score: Measurement, result: Result, trial: TrialInfo, state: TrialState, notices: Notices
) -> Measurement:
    """The score with the untrained modules that its trial has met, and how often those changed."""
    prefix = "evaluation/" if score.source == "evaluation" else ""
    metric = Metric.logged(score.objective.metric)
    is_of_episodes = metric.is_of_episodes or metric.name in (*OUR_SCORES, "win_rate")
    if not is_of_episodes or trial.config.get("policies_to_train") is None:
        return score
    played = module_returns(result, prefix)[1]
    payload = result.get(PAYLOAD)
    weights = payload.get("opponents", {}) if isinstance(payload, Mapping) else {}
    frozen = played.keys() - trained_modules(trial.config_at(result), played)
    met = {name: str(weights.get(name, state.opponents.get(name, ""))) for name in sorted(frozen)}
    declared = set(module_ids(trial.config))
    is_late = state.scored_episodes >= _EPISODES_OF_A_POOL

    def has_changed(name: str) -> bool:
        if name in state.opponents:
            return state.opponents[name] not in ("", met[name])
        return is_late or name not in declared

    changed = list(filter(has_changed, met))
    if changed and state.scored_episodes:
        state.era += 1
        notices.warn(
            f"The opponents behind {score.objective.metric!r} have changed ({changed[0]!r} is new, "
            "or has new weights), so earlier scores do not compare with later ones. Checkpoints "
            "that met later opponents rank first. For a score that compares, give "
            "evaluation_config a policy_mapping_fn with a fixed opponent.",
            "opponents changed",
        )
    state.opponents |= met
    state.scored_episodes += score.episodes or 1
    opponents = ", ".join(sorted(state.opponents.keys() & declared))
    return replace(score, era=state.era, objective=replace(score.objective, opponents=opponents))


def _unless_constant(
    score: Measurement, result: Result, ranking: RankingState, notices: Notices
) -> Measurement:
    """The score, marked so that the newest leads if it tells nothing apart."""
    metric = score.objective.metric
    best = ranking.best.value if ranking.best else None
    parsed = Metric.logged(metric)
    if parsed.is_return and returns_cancel(result, parsed.phase, score.value):
        score = replace(score, value=0.0)
        notices.warn(
            "The agents' returns cancel, so their sum is 0 whoever is stronger. The newest "
            "checkpoints are kept while that lasts. Matches tell them apart: those of the "
            "playoff, or of `rl-tracking rate`.",
            "constant",
        )
    elif ranking.equal_scores >= 0 and (best is None or math.isclose(score.value, best)):
        score = replace(score, value=score.value if best is None else best)
        ranking.equal_scores += 1
        if ranking.equal_scores < _FEWEST_FOR_CONSTANT:
            return score
        if ranking.equal_scores >= _FEWEST_TO_WARN_EARLY:
            _warn_if_constant(metric, ranking, notices)
    else:
        ranking.equal_scores = -1
        return score
    return replace(score, recency=iteration_of(result) or max(1, ranking.equal_scores))


def _warn_if_constant(metric: str, ranking: RankingState, notices: Notices) -> None:
    if ranking.best and ranking.equal_scores >= _FEWEST_FOR_CONSTANT:
        notices.warn(
            f"The score is constant: {metric!r} has been {ranking.best.value:g} in every result, "
            "so the newest checkpoints are kept. If it cannot change, pass another metric.",
            "constant",
        )
