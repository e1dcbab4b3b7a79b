"""What a checkpoint's config says about the runners that make and hold its env."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_tracking.results import evaluation_env, evaluation_overrides, training_env

Resources = tuple[tuple[str, float], ...]  # Ray's names, such as "CPU", each with its amount


@dataclass(frozen=True)
class Runners:
    """The runners of a config: their indices, the envs in each, and what each asks of Ray."""

    indices: range
    envs: int
    resources: Resources

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Runners":
        """From what `runner_settings` gives."""
        remote = int(settings.get("num_env_runners") or 0)
        amounts = {
            "CPU": settings.get("num_cpus_per_env_runner", 1),
            "GPU": settings.get("num_gpus_per_env_runner", 0),
            **(settings.get("custom_resources_per_env_runner") or {}),
        }
        return cls(
            indices=range(1, remote + 1) if remote else range(1),
            envs=int(settings.get("num_envs_per_env_runner") or 1),
            resources=tuple(sorted((name, float(n)) for name, n in amounts.items() if n)),
        )


def runner_settings(settings: Mapping[str, Any], *, of_training: bool = False) -> dict[str, Any]:
    """The config that an evaluation runner gets, or else a training runner."""
    own = dict(settings)
    if of_training:
        own["env"], own["env_config"] = training_env(settings)
        return own
    own |= evaluation_overrides(settings)
    own["callbacks_class"] = own.pop("callbacks", None) or own.get("callbacks_class")
    own["env"], own["env_config"] = evaluation_env(settings)
    own |= {"in_evaluation": True, "evaluation_config": None}
    # Without evaluation runners, the env has only ever had the indices of training's.
    remote = settings.get("evaluation_num_env_runners")
    if remote or settings.get("evaluation_interval"):
        own["num_env_runners"] = remote or 0
    return own
