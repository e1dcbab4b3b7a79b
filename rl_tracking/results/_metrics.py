"""The metrics of one result: what was measured on this iteration, and nothing left over."""

import re
from functools import lru_cache

from rl_tracking.results._flatten import Flattener
from rl_tracking.results._readings import (
    OFFLINE_BRANCH,
    OUR_SCORES,
    RETURN_KEYS,
    Result,
    evaluated,
    evaluated_offline,
    is_rllib_result,
    lookup,
)

# A NaN under such a name means that training diverged. Elsewhere it means "not measured".
_DIVERGES = re.compile(
    r"loss|grad(?!_upd)|error|(?:entropy|\bkl|_kl)(?!_coeff|[a-z])", re.IGNORECASE
)


def fresh_metrics(
    result: Result, flatten: Flattener, is_fresh: bool | None = None
) -> dict[str, float]:
    """The flat metrics of a result. `is_fresh` is as for `read_score`."""
    from_rllib = is_rllib_result(result)
    if from_rllib:
        is_fresh = evaluated(result) if is_fresh is None else is_fresh
        fresh = {False: is_fresh, True: evaluated_offline(result)}
        evaluation = result.get("evaluation") or {}
        result = {key: value for key, value in result.items() if key not in OUR_SCORES}
        result["evaluation"] = {k: v for k, v in evaluation.items() if fresh[k == OFFLINE_BRANCH]}
    metrics = flatten(result)
    for key in [key for key, value in metrics.items() if value != value]:
        if not _diverged(key, result, from_rllib):
            del metrics[key]
    if from_rllib and lookup(result, "evaluation/env_runners/num_episodes") == 0:
        for key in [key for key in metrics if _describes_evaluation_episodes(key)]:
            del metrics[key]
    # MLflow's comparison plots a run's first metric, and RLlib's first is a constant.
    return {key: metrics[key] for key in RETURN_KEYS if key in metrics} | metrics


@lru_cache(maxsize=4096)
def _can_diverge(key: str, from_rllib: bool) -> bool:
    group, _, name = key.rpartition("/")
    if from_rllib:
        return "env_runners" not in group and bool(_DIVERGES.search(name))
    return bool(_DIVERGES.search(key))


def _diverged(key: str, result: Result, from_rllib: bool) -> bool:
    if not (from_rllib and _can_diverge(key, True)):
        return _can_diverge(key, from_rllib)
    group = key.rpartition("/")[0]
    # An asynchronous learner that sent no update on this iteration is padded with NaN too.
    trained = lookup(result, f"{group}/num_module_steps_trained")
    return trained is None or trained > 0


def _describes_evaluation_episodes(key: str) -> bool:
    return key.startswith("evaluation/") and ("episode_return" in key or "episode_len" in key)
