"""Which numbers in a result were measured on this iteration, and the score among them."""

import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rl_tracking.results._flatten import Flattener, as_number, flatten
from rl_tracking.results._metric_names import (
    AGENTS,
    CHECKPOINT_SCORE,
    EPISODES,
    LENGTH,
    MODULES,
    OUR_SCORES,
    RETURN,
    RETURN_KEYS,
    Metric,
)
from rl_tracking.results._modules import learners, module_returns

Result = Mapping[Any, Any]

STEP_KEYS = ("num_env_steps_sampled_lifetime", "timesteps_total")
# MLflow's charts come in sections, sorted by name, so this one leads.
GRID_SCORE = "1. Learning curves/score"
SYSTEM_METRICS = "system/"
# Among those: what a process has in memory, the part that it does not share, and its node's rest
MEMORY, PRIVATE_MEMORY = "memory_usage_megabytes", "memory_private_megabytes"
FREE_MEMORY = "memory_free_megabytes"
OUR_PREFIX = "rl_tracking_"  # A metric of ours gets it if the user has one of that name.
PAYLOAD = "rl_tracking"  # The key under which it sends histograms and warnings to the driver
OFFLINE_BRANCH = "offline_eval_runners"
_OF_RLLIB = {
    (EPISODES, RETURN): "episode_return_mean",
    (EPISODES, LENGTH): "episode_len_mean",
    (AGENTS, RETURN): "agent_episode_returns_mean/{}",
    (MODULES, RETURN): "module_episode_returns_mean/{}",
}
_COUNT_KEYS = ("env_runners/episodes/count", "env_runners/num_episodes")
# A NaN under such a name means that training diverged. Elsewhere it means "not measured".
_DIVERGES = re.compile(
    r"loss|grad(?!_upd)|error|(?:entropy|\bkl|_kl)(?!_coeff|[a-z])", re.IGNORECASE
)


@dataclass(frozen=True)
class Reading:
    """A number that one result measured, under the key `metric`."""

    value: float
    metric: str
    source: str  # "evaluation" or "training"
    episodes: int | None
    modules: tuple[str, ...] = ()  # The trained ones, if it is their return alone


def our_key(name: str, keys: Container[str]) -> str:
    """The key that one of our metrics has among a run's."""
    return OUR_PREFIX + name if OUR_PREFIX + name in keys else name


def is_rllib_result(result: Result) -> bool:
    fault_tolerance = result.get("fault_tolerance")
    holder = fault_tolerance if isinstance(fault_tolerance, Mapping) else result
    return "num_healthy_workers" in holder or "num_training_step_calls_per_iteration" in result


def evaluated(result: Result) -> bool:
    """Whether this iteration ran an evaluation.

    Between evaluations RLlib repeats the last one, then fills it with NaN. Only a fresh one
    reports its workers' health, or has our episode metrics, as `algo.evaluate()` returns them.
    Other trainables report what they measure.
    """
    evaluation = result.get("evaluation")
    if not isinstance(evaluation, Mapping):
        return lookup(result, "evaluation/num_healthy_workers") is not None
    has_ours = lookup(evaluation, "env_runners/episodes/count") is not None
    return "num_healthy_workers" in evaluation or has_ours or not is_rllib_result(result)


def evaluated_offline(result: Result) -> bool:
    """Whether this iteration evaluated on recorded data, which has an interval of its own."""
    return lookup(result, "evaluation/num_healthy_offline_eval_runners") is not None


def lookup(result: Result, key: str) -> float | None:
    """The number at a path joined with `/`, whether the result is nested, flat or both."""
    if key in result:
        return as_number(result[key])
    cut = key.find("/")
    while cut != -1:
        branch = result.get(key[:cut])
        if isinstance(branch, Mapping) and (found := lookup(branch, key[cut + 1 :])) is not None:
            return found
        cut = key.find("/", cut + 1)
    return None


def _first(result: Result, prefix: str, keys: tuple[str, ...]) -> tuple[str, float | None]:
    for key in keys:
        if (value := lookup(result, prefix + key)) is not None:
            return prefix + key, value
    return prefix + keys[0], None


def has_return(result: Result) -> bool:
    """Whether the result has a key for the training return, even if its value is NaN."""
    return any(lookup(result, key) is not None for key in RETURN_KEYS)


def read_score(
    result: Result,
    metric: str | None,
    has_evaluation: bool,
    is_fresh: bool | None = None,
    config: Mapping[Any, Any] | None = None,
) -> Reading | None:
    """The score that this iteration measured; None if it is absent, stale or not finite.

    `is_fresh` says whether its evaluation ran on this iteration, for a result that cannot tell.
    If RLlib's `config` leaves some modules untrained, the default is the return of the others.
    """
    is_fresh = evaluated(result) if is_fresh is None else is_fresh
    from_evaluation = has_evaluation if metric is None else bool(Metric.logged(metric).phase)
    if metric in OUR_SCORES and is_rllib_result(result):
        # `latest_score` is carried forward, so it would lend a score to later weights.
        metric, from_evaluation = CHECKPOINT_SCORE, has_evaluation and is_fresh
    prefix = "evaluation/" if from_evaluation else ""
    if f"/{OFFLINE_BRANCH}/" in (metric or ""):
        is_fresh = evaluated_offline(result)
    if from_evaluation and is_rllib_result(result) and not is_fresh:
        return None
    trained = learners(result, config or {}, prefix) if metric is None else []
    key, returns = module_returns(result, prefix) if trained else ("", {})
    if returns:
        own = [returns[name] for name in trained if name in returns]
        metric, value = key.format("+".join(trained)), sum(own) if own else None
    elif metric is None:  # Also where a result has no returns by module
        metric, value = _first(result, prefix, RETURN_KEYS)
    elif (value := lookup(result, metric)) is None:
        # The name may be one that flattening makes: a list's statistic, or an escaped key.
        value = flatten(result).get(metric)
    if value is None or not math.isfinite(value):
        return None
    episodes = None
    if metric.startswith(prefix + "env_runners/"):
        _, count = _first(result, prefix, _COUNT_KEYS)
        if count == 0 and ("episode" in metric or "custom_metrics" in metric):
            return None  # No episode ended, so the number is left over from earlier weights.
        if count is not None and math.isfinite(count):
            episodes = int(count)
    source = "evaluation" if from_evaluation else "training"
    return Reading(value, metric, source, episodes, tuple(trained) if returns else ())


def read_mean(result: Result, name: str, phase: str) -> float:
    """The mean of a metric that is named as for an evaluation, in a phase's episodes; or NaN."""
    metric = Metric.asked_for(name)
    own = "/".join(filter(None, [metric.namespace, metric.part, f"{metric.name}_mean"]))
    # RLlib's own, and then what a callback or a function of the user's may have reported
    rllibs = _OF_RLLIB.get((metric.namespace, metric.name), own).replace("{}", metric.part)
    keys = own, rllibs, f"{name}_mean", name
    paths = *(f"{phase}env_runners/{key}" for key in keys), *(phase + key for key in keys), name
    value = _first(result, "", paths)[1]
    return math.nan if value is None else value


def env_steps(result: Result) -> int | None:
    for key in STEP_KEYS:
        value = as_number(result.get(key))
        if value is not None and 0 < value < 2**63:
            return int(value)
    return None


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
