"""The modules of a multi-agent config or result: which of them learn, and which played."""

import ast
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from rl_tracking.results._flatten import as_number

# A module's mean return by RLlib's new and old stack. Both are smoothed, and can be stale.
_RLLIBS_BRANCHES = ("module_episode_returns_mean", "policy_reward_mean")
_ROUNDING = 1e-6  # Rewards are often float32.


def _names(given: Any) -> list[str] | None:
    if isinstance(given, str):  # Tune's JSON has a set as its text.
        with suppress(ValueError, SyntaxError):
            given = ast.literal_eval(given)
    is_list = isinstance(given, Collection) and not isinstance(given, str)
    return [str(name) for name in given] if is_list else None


def module_ids(config: Mapping[Any, Any]) -> list[str]:
    return _names(config.get("policies")) or []


def is_multi_agent(config: Mapping[Any, Any]) -> bool:
    return module_ids(config) not in ([], ["default_policy"])


def trained_modules(config: Mapping[Any, Any], among: Collection[str]) -> list[str]:
    """Those that `policies_to_train` lets learn, in order. All of them, if it does not say."""
    rule = config.get("policies_to_train")
    if callable(rule):
        with suppress(Exception):  # It may want the batch, which only the learner has.
            return sorted(name for name in among if rule(name, None))
    named = _names(rule)
    return sorted(among if named is None else set(among) & set(named))


def _section(result: Mapping[Any, Any], prefix: str) -> Mapping[Any, Any]:
    phase = result.get("evaluation") if prefix else result
    section = phase.get("env_runners", phase) if isinstance(phase, Mapping) else None
    return section if isinstance(section, Mapping) else {}


def _branch(section: Mapping[Any, Any], name: str) -> Mapping[Any, Any]:
    branch = section.get(name)
    return branch if isinstance(branch, Mapping) else {}


def module_returns(result: Mapping[Any, Any], prefix: str) -> tuple[str, dict[str, float]]:
    """The key of a module's mean return, with `{}` for its id, and that return by module.

    `prefix` is "evaluation/" or empty.
    """
    section = _section(result, prefix)
    ours = _branch(section, "modules").items()
    key = "modules/{}/return_mean"
    found = {name: each.get("return_mean") for name, each in ours if isinstance(each, Mapping)}
    has_ours = "count" in _branch(section, "episodes")
    for name in _RLLIBS_BRANCHES:
        if not (found or has_ours) and _branch(section, name):
            key, found = f"{name}/{{}}", dict(_branch(section, name))
    is_nested = section is not result and section is not result.get("evaluation")
    numbers = {str(name): as_number(value) for name, value in found.items()}
    returns = {name: n for name, n in numbers.items() if n is not None and n == n}
    return (f"{prefix}env_runners/{key}" if is_nested else f"{prefix}{key}"), returns


def learners(result: Mapping[Any, Any], config: Mapping[Any, Any], prefix: str) -> list[str]:
    """The trained modules, if any module is not trained. Self-play adds those as it goes."""
    if config.get("policies_to_train") is None:
        return []
    every = {*module_ids(config), *module_returns(result, prefix)[1]}
    trained = trained_modules(config, every)
    return trained if len(trained) < len(every) else []


def returns_cancel(result: Mapping[Any, Any], prefix: str, total: float) -> bool:
    """Whether agents won and lost, and the `total` of their returns was 0 in every episode."""
    section = _section(result, prefix)
    agents = (each for each in _branch(section, "agents").values() if isinstance(each, Mapping))
    values = [each.get(name) for each in agents for name in ("return_min", "return_max")]
    values = values or list(_branch(section, "agent_episode_returns_mean").values())
    scale = max((abs(n) for n in map(as_number, values) if n is not None and n == n), default=0)
    spread = as_number(_branch(section, "episodes").get("return_std")) or 0
    return len(values) > 1 and abs(total) + spread < _ROUNDING * scale


def has_win_rates(result: Mapping[Any, Any]) -> bool:
    """Whether the trial has found itself to be in a competitive game of two sides."""
    modules = _branch(_section(result, ""), "modules").values()
    return any(isinstance(each, Mapping) and "win_rate" in each for each in modules)
