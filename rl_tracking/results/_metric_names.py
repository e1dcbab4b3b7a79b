"""The one parser of a metric's name, as training logs it or as an evaluation is asked for it."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import lru_cache

# Ours is pooled exactly; RLlib's is a smoothed mean of means. The rest are older names for it.
RETURN_KEYS = (
    "env_runners/episodes/return_mean",
    "env_runners/episode_return_mean",
    "env_runners/episode_reward_mean",
    "episode_return_mean",
    "episode_reward_mean",
)
# What our RLlib callback adds to each result, for Tune's own tools.
CHECKPOINT_SCORE, LATEST_SCORE = OUR_SCORES = ("checkpoint_score", "latest_score")
RETURN, LENGTH = "return", "length"
RATES = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1}  # Each counts one outcome.
EPISODES, AGENTS, MODULES, CUSTOM = "episodes", "agents", "modules", "custom_metrics"
PLAYED_PREFIX = "evaluate/"  # Of the metric of a version that an evaluation registered

_EVALUATION = "evaluation/"
_BUILT_IN = (RETURN, LENGTH, *RATES)
_PART = rf"(agents|modules)/(.+)/({'|'.join(_BUILT_IN)})"
# A key that training logs, less its phase, and its namespace, part and name
_LOGGED = {
    "|".join(RETURN_KEYS): (EPISODES, "", RETURN),
    r"(?:env_runners/)?(?:episode_len|episodes/length)_mean": (EPISODES, "", LENGTH),
    r"episodes/return_mean": (EPISODES, "", RETURN),
    rf"(?:env_runners/)?{_PART}(?:_mean)?": (r"\1", r"\2", r"\3"),
    r"(?:env_runners/)?(agent|module)_episode_returns_mean/(.+)": (r"\1s", r"\2", RETURN),
    r"(?:env_runners/)?policy_reward_mean/(.+)": (MODULES, r"\1", RETURN),
    r"(?:env_runners/)?custom_metrics/(.+)_mean": (CUSTOM, "", r"\1"),
}


@dataclass(frozen=True)
class Metric:
    """What a name measures. Its namespace keeps the user's `length` apart from the built-in one.

    The namespace is empty for a key that says nothing about episodes, such as a loss.
    """

    namespace: str
    name: str
    part: str = ""  # The id of an agent or a module
    phase: str = ""  # "evaluation/" for a key of RLlib's evaluation

    @staticmethod
    @lru_cache(maxsize=1024)
    def logged(key: str) -> "Metric":
        """The metric behind a key of a training result, or behind a version's `score_metric`."""
        if key.startswith(PLAYED_PREFIX):
            return Metric.asked_for(key.removeprefix(PLAYED_PREFIX).removesuffix("_mean"))
        phase = _EVALUATION if key.startswith(_EVALUATION) else ""
        name = key.removeprefix(phase)
        for pattern, templates in _LOGGED.items():
            if match := re.fullmatch(pattern, name):
                namespace, part, name = map(match.expand, templates)
                return Metric(namespace, name, part, phase)
        return Metric("", name, phase=phase)

    @staticmethod
    def asked_for(name: str, functions: Container[str] = ()) -> "Metric":
        """The metric that `metric=name` means to an evaluation with these `episode_metrics`."""
        if name in functions:
            return Metric(CUSTOM, name)
        if name in (*_BUILT_IN, f"{RETURN}_mean", f"{LENGTH}_mean"):
            return Metric(EPISODES, name.removesuffix("_mean"))
        metric = Metric.logged(name)
        if metric.namespace:
            return replace(metric, phase="")
        return Metric(CUSTOM, name.removeprefix(f"{CUSTOM}/"))

    def __str__(self) -> str:
        """Its name in an evaluation's results. `asked_for` reads that back as the same metric."""
        if self.part:
            return f"{self.namespace}/{self.part}/{self.name}"
        plain = Metric.asked_for(self.name)
        if self.namespace == CUSTOM and (plain.namespace, plain.name) != (CUSTOM, self.name):
            suffix = "_mean" if self.name.endswith("_mean") else ""
            return f"{CUSTOM}/{self.name}{suffix}"
        return self.name

    @property
    def is_return(self) -> bool:
        return (self.namespace, self.name) == (EPISODES, RETURN)

    @property
    def is_of_episodes(self) -> bool:
        """Whether env runners measured it, by our code, RLlib's or the user's."""
        return (
            bool(self.namespace)
            or "env_runners/" in self.name
            or self.name.startswith("policy_reward")
        )
