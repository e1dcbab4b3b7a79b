"""What the caller chose, checked before any work starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation.episodes._episode import EpisodeMetrics, Rules
from rl_tracking.evaluation.episodes._metrics import LENGTH, RETURN, is_built_in, played_as
from rl_tracking.policy import check_module
from rl_tracking.utils.validation import Number, Whole, checked_fields, checked_secret_keys

# Seeds below this are the caller's; a promotion gate draws its own from above it.
SEED_LIMIT = 2**30


def whole(least: int = 1, most: int | None = None) -> Any:
    """The type of a whole number within limits."""
    limits = f"of at least {least}" if most is None else f"from {least} to {most}"
    return Annotated[Whole, Field(ge=least, le=most), f"{{name}} must be a whole number {limits}"]


_Count = Annotated[Whole, Field(ge=1), "{name} must be a whole number of at least 1"]


@dataclass(frozen=True)
class EvaluationOptions:
    """The keywords that `evaluate_checkpoints`, `select_best` and a gated `promote` share."""

    env_config: Annotated[InstanceOf[Mapping[Any, Any]] | None, "give a dict"] = None
    secrets: Sequence[str] = ()  # More of its keys that hold a secret
    deterministic: bool = True
    episode_metrics: Annotated[
        EpisodeMetrics | None, "give a dict of name: func(episode) -> number"
    ] = None
    metric: Annotated[str | None, "give the name of an episode metric, or 'return'"] = None
    mode: Annotated[Literal["max", "min"], "give 'max' or 'min'"] = "max"
    max_episode_steps: _Count = 100_000
    step_timeout: Annotated[Number, Field(gt=0, lt=10**8), "give a finite number of seconds"] = 300
    batch_size: Annotated[Whole | None, Field(ge=1), "give a number of envs, or None"] = None
    max_concurrent: Annotated[Whole | None, Field(ge=1), "give a number of workers, or None"] = None
    work_dir: str | os.PathLike[str] = ".rl_tracking/evaluations"
    resume: bool = True
    progress: bool = True
    tracking_uri: str | None = None
    registry_uri: str | None = None
    module: Any = None
    opponent: Any = None
    opening_moves: Annotated[Whole | None, Field(ge=0), "give a number of steps, or None"] = None

    @classmethod
    def of(cls, **given: Any) -> "EvaluationOptions":
        """The options that a user gave, in which None stands for the default."""
        defaults = vars(cls())
        filled = {
            key: defaults.get(key) if value is None else value for key, value in given.items()
        }
        return cls(**checked_fields(cls, filled))

    def __post_init__(self) -> None:
        object.__setattr__(self, "secrets", checked_secret_keys(self.secrets))
        metrics = self.episode_metrics or {}
        if RETURN in metrics:
            raise ArgumentError(f"{RETURN!r} is always measured; give that metric another name.")
        check_module(self.module)
        if self.metric is None or self.metric in metrics:
            return
        name = played_as(self.metric) or self.metric
        if name not in metrics and not is_built_in(name):
            raise ArgumentError(
                f"metric must be one of {[RETURN, *metrics]}, {LENGTH!r}, 'agents/ID/return' or "
                f"'modules/ID/return', not {self.metric!r}. episode_metrics adds others. "
                "On the command line, models:/NAME also has those that it was trained with."
            )
        if (
            name.startswith("agents/")
            and self.opponent is not None
            and not isinstance(self.module, Mapping)
        ):
            raise ArgumentError(
                f"The opponent takes each seat in turn, so {self.metric!r} would measure it too. "
                "Keep the checkpoint on one seat with module={AGENT: MODULE} (--module "
                "AGENT=MODULE), or leave out metric=."
            )
        object.__setattr__(self, "metric", name)

    @property
    def rules(self) -> Rules:
        return Rules(
            dict(self.env_config or {}),
            bool(self.deterministic),
            dict(self.episode_metrics or {}),
            int(self.max_episode_steps),
            self.module,
            self.opening_moves,
        )
