"""What the caller chose, checked before any work starts."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from rl_tracking.errors import ArgumentError

RETURN = "return"
# Seeds below this are the caller's; a promotion gate draws its own from above it.
SEED_LIMIT = 2**30

EpisodeMetrics = Mapping[str, Callable[[Any], float | None]]


class Rules(NamedTuple):
    """All that decides an episode's result, besides the checkpoint, the env and the seeds."""

    env_config: Mapping[str, Any]
    deterministic: bool
    episode_metrics: EpisodeMetrics
    max_episode_steps: int


@dataclass(frozen=True)
class EvaluationOptions:
    """The keywords that `evaluate_checkpoints`, `select_best` and a gated `promote` share."""

    env_config: Mapping[str, Any] | None = None
    deterministic: bool = True
    episode_metrics: EpisodeMetrics | None = None
    metric: str = RETURN
    mode: str = "max"
    max_episode_steps: int = 100_000
    step_timeout: float = 300
    batch_size: int = 10
    max_concurrent: int | None = None
    work_dir: str | os.PathLike[str] = ".rl_tracking/evaluations"
    resume: bool = True
    progress: bool = True
    tracking_uri: str | None = None
    registry_uri: str | None = None

    @classmethod
    def of(cls, **given: Any) -> "EvaluationOptions":
        """None stands for the default."""
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - set(known):
            raise ArgumentError(f"Unknown option {min(unknown)!r}. Options: {', '.join(known)}.")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        if not isinstance(self.env_config or {}, Mapping):
            raise ArgumentError(f"env_config must be a dict, not {self.env_config!r}.")
        metrics = self.episode_metrics or {}
        if not isinstance(metrics, Mapping) or not all(
            isinstance(name, str) and callable(func) for name, func in metrics.items()
        ):
            raise ArgumentError("episode_metrics must be a dict of name: func(episode) -> number.")
        if RETURN in metrics:
            raise ArgumentError(f"{RETURN!r} is always measured; give that metric another name.")
        if self.metric not in (known := [RETURN, *metrics]):
            raise ArgumentError(f"metric must be one of {known}, not {self.metric!r}.")
        if self.mode not in ("max", "min"):
            raise ArgumentError(f"mode must be 'max' or 'min', not {self.mode!r}.")
        require_whole("max_episode_steps", self.max_episode_steps)
        require_whole("batch_size", self.batch_size)
        require_number("step_timeout", self.step_timeout, above=0, below=10**8)
        if self.max_concurrent is not None:
            require_whole("max_concurrent", self.max_concurrent)

    @property
    def rules(self) -> Rules:
        return Rules(
            dict(self.env_config or {}),
            bool(self.deterministic),
            dict(self.episode_metrics or {}),
            int(self.max_episode_steps),
        )

    @property
    def sign(self) -> int:
        """Turns a score so that higher is better."""
        return 1 if self.mode == "max" else -1


def require_whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or not least <= value <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be a whole number {limits}, not {value!r}.")


def require_number(
    name: str, value: Any, above: float = -math.inf, below: float = math.inf
) -> None:
    if not isinstance(value, Real) or not above < float(value) < below:
        limits = "" if above == -math.inf else f" between {above:g} and {below:g}"
        raise ArgumentError(f"{name} must be a finite number{limits}, not {value!r}.")
