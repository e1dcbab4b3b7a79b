"""A sweep's score: reading it, and telling the user when there is none."""

from rl_tracking._notices import Notices
from rl_tracking.results import (
    Reading,
    Result,
    evaluated,
    flatten,
    is_rllib_result,
    lookup,
    nearest_keys,
    read_score,
)

# A key may rightly be absent at first: no episode has ended, or it is reported now and then.
_MOST_MISSES = 10


class Scorer:
    def __init__(self, metric: str | None, evaluates: bool, notices: Notices) -> None:
        self._metric = metric
        self._evaluates = evaluates
        self._notices = notices
        self._misses = 0
        self._keys: set[str] = set()
        self._key_exists = False
        self._from_rllib = False
        self._saw_evaluation = False
        self.has_scored = False

    def read(self, result: Result) -> Reading | None:
        score = read_score(result, self._metric, self._evaluates)
        if not self._evaluates and "evaluation" in result and is_rllib_result(result):
            self._note_unexpected_evaluation(result)
        if score:
            self.has_scored = True
        elif not (self.has_scored or self._key_exists):
            self._note_miss(result)
        return score

    @property
    def is_from_evaluation(self) -> bool:
        return self._evaluates if self._metric is None else self._metric.startswith("evaluation/")

    @property
    def has_nothing_to_rank_by(self) -> bool:
        """A plain trainable, no `metric`, and no return among its results."""
        return self._metric is None and not (self.has_scored or self._from_rllib)

    def _note_unexpected_evaluation(self, result: Result) -> None:
        if evaluated(result):
            self._saw_evaluation = True
            if self._metric is None:
                self._notices.warn(
                    "The results have an evaluation that the first trial's config does not show, "
                    "so checkpoints are ranked by training return. To rank by evaluation, pass "
                    "metric='evaluation/env_runners/episode_return_mean'."
                )
        elif not self._saw_evaluation and "env_runners" in result["evaluation"]:
            self._notices.warn(
                "RLlib repeats old evaluations under result['evaluation'], so one that you ran "
                "yourself cannot be told from a stale one and is not logged. Use another key: "
                "result['test'] = algo.evaluate(), with metric='test/env_runners/...'."
            )

    def _note_miss(self, result: Result) -> None:
        self._from_rllib = is_rllib_result(result)
        if self._metric is None or self._misses >= _MOST_MISSES:
            return
        keys = flatten(result).keys()
        self._key_exists = self._metric in keys
        self._keys = self._keys | keys if len(self._keys) < 5000 else self._keys
        prefix = "evaluation/" if self._metric.startswith("evaluation/") else ""
        episodes = lookup(result, f"{prefix}env_runners/num_episodes")
        if self._from_rllib and ((prefix and not evaluated(result)) or episodes == 0):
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

    def explain_no_score(self) -> None:
        """Call it at the end of a sweep in which nothing was scored."""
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
