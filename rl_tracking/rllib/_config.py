"""Facts about an RLlib config, read from its settings. This imports neither RLlib nor torch."""

import re
from collections.abc import Mapping
from typing import Any

from rl_tracking.results import evaluation_env

WARM_START = "warm_start_from"  # A setting, a run's tag, and the mark of the callback that does it
LATE_SCORE = "late_score"  # In a result's payload: a score of the previous iteration's weights


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def callbacks_in(config: Mapping[str, Any]) -> list[Any]:
    """The classes and factories that were given to `config.callbacks(...)`."""
    return as_list(config.get("callbacks_class") or config.get("callbacks"))


def on_new_stack(config: Mapping[str, Any]) -> bool:
    return bool(config.get("enable_env_runner_and_connector_v2", True))


def is_external(config: Mapping[str, Any]) -> bool:
    """Whether episodes come from outside, so that we cannot start any. They may be a robot's."""
    env, _ = evaluation_env(config)
    classes = (getattr(each, "__mro__", ()) for each in (env, config.get("env_runner_cls")))
    return env is None or any(
        cls.__module__.startswith("ray.rllib.") and re.search("External|Tcp", cls.__name__)
        for ancestors in classes
        for cls in ancestors
    )


def warm_start_of(config: Mapping[Any, Any]) -> str | None:
    """What a config trains on from."""
    hooks, uri = as_list(config.get("callbacks_on_algorithm_init")), config.get(WARM_START)
    return uri if isinstance(uri, str) and any(hasattr(h, WARM_START) for h in hooks) else None
