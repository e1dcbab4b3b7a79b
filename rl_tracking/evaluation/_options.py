"""What the caller chose, checked before any work starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, InstanceOf

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation.episodes._episode import EpisodeMetrics
from rl_tracking.policy import check_module
from rl_tracking.results import AGENTS, CUSTOM, LENGTH, RETURN, Metric
from rl_tracking.utils.student import CONFIDENCE
from rl_tracking.utils.validation import Number, Whole, checked, checked_fields, checked_secret_keys

# Seeds below this are the caller's; a promotion gate draws its own from above it.
SEED_LIMIT = 2**30


def whole(least: int = 1, most: int | None = None) -> Any:
    """The type of a whole number within limits."""
    limits = f"of at least {least}" if most is None else f"from {least} to {most}"
    return Annotated[Whole, Field(ge=least, le=most), f"{{name}} must be a whole number {limits}"]


_Count = Annotated[Whole, Field(ge=1), "{name} must be a whole number of at least 1"]
_MetricName = Annotated[
    str | InstanceOf[Metric] | None, "give the name of an episode metric, or 'return'"
]


@dataclass(frozen=True)
class EvaluationOptions:
    """How episodes are played and ranked. It serves every job, from the caller to the env."""

    env_config: Annotated[InstanceOf[Mapping[Any, Any]] | None, "give a dict"] = None
    secrets: Sequence[str] = ()  # More of its keys that hold a secret
    deterministic: bool = True
    episode_metrics: Annotated[
        EpisodeMetrics | None, "give a dict of name: func(episode) -> number"
    ] = None
    metric: Metric | None = None  # Users give its name.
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
        options = cls(**checked_fields(cls, filled))
        secrets = checked_secret_keys(options.secrets)
        check_module(options.module)
        return replace(options, secrets=secrets, metric=_checked_metric(options))

    def for_a_worker(self) -> "EvaluationOptions":
        """Without what only the driver needs: a store's login, and where the opponent is from."""
        return replace(
            self,
            env_config=dict(self.env_config or {}),
            episode_metrics=dict(self.episode_metrics or {}),
            tracking_uri=None,
            registry_uri=None,
            opponent=None,
        )


def named_metric(given: Mapping[str, Any]) -> Metric | None:
    """What `metric=` means among a caller's keywords. A function of that name comes first."""
    metric: str | Metric | None = checked("metric", given.get("metric"), _MetricName)
    if isinstance(metric, str):
        return Metric.asked_for(metric, given.get("episode_metrics") or ())
    return metric


def _checked_metric(options: EvaluationOptions) -> Metric | None:
    functions, metric = options.episode_metrics or {}, named_metric(vars(options))
    if metric is None:
        return None
    given = str(options.metric)
    if metric.namespace == CUSTOM and metric.name not in functions:
        known = [RETURN, LENGTH, *functions, "agents/ID/return", "modules/ID/return"]
        raise ArgumentError(
            f"The metric {given!r} needs its function: pass "
            f"episode_metrics={{{metric.name!r}: func}}, or choose one of {known}. "
            "`rl-tracking evaluate models:/NAME` takes the function from the checkpoint."
        )
    changes_seats = options.opponent is not None and not isinstance(options.module, Mapping)
    if metric.namespace == AGENTS and changes_seats:
        raise ArgumentError(
            f"The opponent takes each seat in turn, so {given!r} would measure it too. "
            "Keep the checkpoint on one seat with module={AGENT: MODULE} (--module "
            "AGENT=MODULE), or leave out metric=."
        )
    return metric


def _in_order(bounds: Any) -> Any:
    if bounds and bounds[0] >= bounds[1]:
        raise ValueError(bounds)
    return bounds


_Finite = Annotated[Number, Field(allow_inf_nan=False)]
# With fewer, a few lucky episodes in a row give an interval of no width.
_FEWEST_IN_A_GATE = 10


@dataclass(frozen=True)
class GateTerms:
    """The gate's own keywords: how much is played, and what counts as better."""

    margin: Annotated[_Finite, "give a finite number"] = 0.0
    episodes: int = 100
    confidence: Annotated[Number, Field(gt=0.5, lt=1), "give a number between 0.5 and 1"] = (
        CONFIDENCE
    )
    seed: int | None = None
    bounds: Annotated[
        tuple[_Finite, _Finite] | None,
        AfterValidator(_in_order),
        "give the lowest and the highest score that an episode can have, such as (-100, 1)",
    ] = None

    @classmethod
    def of(cls, **given: Any) -> "GateTerms":
        """The terms that a user gave, in which None stands for the default."""
        named = {name: value for name, value in given.items() if value is not None}
        terms = cls(**checked_fields(cls, named))
        checked("episodes", terms.episodes, whole(_FEWEST_IN_A_GATE))
        if terms.seed is not None:
            checked("seed", terms.seed, whole(0, SEED_LIMIT - terms.episodes))
        return terms
