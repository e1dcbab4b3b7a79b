"""The env that a config trains on, and the one that it evaluates on."""

from collections.abc import Mapping
from typing import Any

from rl_tracking.results._params import object_text


def env_name(env: Any) -> str | None:
    """A config's `env` as text: its id, or the name of its class or factory."""
    if env is None or isinstance(env, str):
        return env or None
    return str(env.__name__) if hasattr(env, "__name__") else object_text(env)[:100]


def training_env(config: Mapping[Any, Any]) -> tuple[Any, dict[Any, Any]]:
    """A config's `env` and `env_config`."""
    env_config = config.get("env_config")
    return config.get("env"), dict(env_config) if isinstance(env_config, Mapping) else {}


def evaluation_overrides(config: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A config's `evaluation_config`, which may be an AlgorithmConfig."""
    overrides = config.get("evaluation_config")
    return overrides if isinstance(overrides, Mapping) else getattr(overrides, "__dict__", {})


def evaluation_env(config: Mapping[Any, Any]) -> tuple[Any, dict[Any, Any]]:
    """The env and its config after `evaluation_config`."""
    overrides = evaluation_overrides(config)
    (env, env_config), (own_env, own_config) = training_env(config), training_env(overrides)
    return own_env or env, merged(env_config, own_config)


def merged(base: Mapping[Any, Any], overrides: Mapping[Any, Any]) -> dict[Any, Any]:
    """`base` with `overrides`. Nested dicts merge, as in RLlib's `environment(env_config=...)`."""
    both = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        both[key] = merged(base[key], value) if is_nested else value
    return both
