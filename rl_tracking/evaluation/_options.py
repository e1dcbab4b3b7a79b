"""What the caller chose, checked before any work starts."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, InstanceOf

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation.episodes._episode import EpisodeMetrics
from rl_tracking.policy import check_module
from rl_tracking.results import AGENTS, CUSTOM, LENGTH, RETURN, Metric, merged
from rl_tracking.rllib import MetricOptions
from rl_tracking.scores import Limit, Require, limits_of
from rl_tracking.utils.student import CONFIDENCE
from rl_tracking.utils.text import error_text
from rl_tracking.utils.validation import Number, Whole, checked, checked_fields, checked_secret_keys

# Seeds below this are the caller's; a promotion gate draws its own from above it.
SEED_LIMIT = 2**30
# The keywords that ask whether a policy is fit to ship
FITNESS = ("baselines", "scenarios", "require")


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
    episode_metrics: EpisodeMetrics | None = None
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
    info_keys: Any = None  # Once they are checked, they are among the `episode_metrics`.
    baselines: Mapping[str, Any] | None = None
    scenarios: Mapping[str, Mapping[Any, Any]] | None = None
    aggregate: Annotated[Literal["mean", "worst"], "give 'mean' or 'worst'"] = "mean"
    require: Require | None = None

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
        limits_of(options.require)
        options = replace(
            options,
            secrets=secrets,
            episode_metrics=metric_functions(filled),
            info_keys=None,
            baselines=_checked_baselines(options.baselines),
            scenarios=_checked_scenarios(options.scenarios),
        )
        metric = named_metric(vars(options))
        if metric:
            options.check_metric(metric, str(options.metric))
        return replace(options, metric=metric)

    @property
    def limits(self) -> list[Limit]:
        return limits_of(self.require)

    @property
    def asks_for_fitness(self) -> bool:
        return any(getattr(self, name) for name in FITNESS)

    def metric_under(self, limit: Limit) -> Metric:
        return Metric.asked_for(limit.metric, self.episode_metrics or ())

    def function_under(self, limit: Limit) -> Any:
        metric = self.metric_under(limit)
        return (self.episode_metrics or {}).get(metric.name) if metric.namespace == CUSTOM else None

    def lacks(self, metric: Metric) -> bool:
        """Whether it is a custom metric, and nothing says how to measure it."""
        return metric.namespace == CUSTOM and metric.name not in (self.episode_metrics or ())

    def check_metric(self, metric: Metric, given: str) -> None:
        if self.lacks(metric):
            own = self.episode_metrics or ()
            known = [RETURN, LENGTH, *own, "agents/ID/return", "modules/ID/return"]
            raise ArgumentError(
                f"The metric {given!r} needs its function: pass "
                f"episode_metrics={{{metric.name!r}: func}}, or info_keys={{{metric.name!r}: "
                f"'sum'}} if it is in the env's info, or choose one of {known}. "
                "`rl-tracking evaluate models:/NAME` takes the function from the checkpoint."
            )
        changes_seats = self.opponent is not None and not isinstance(self.module, Mapping)
        if metric.namespace == AGENTS and changes_seats:
            raise ArgumentError(
                f"The opponent takes each seat in turn, so {given!r} would measure it too. "
                "Keep the checkpoint on one seat with module={AGENT: MODULE} (--module "
                "AGENT=MODULE), or leave out metric=."
            )

    @property
    def env_configs(self) -> dict[str, dict[Any, Any]]:
        """By scenario, what overrides a checkpoint's config. Without any, one has no name."""
        scenarios = self.scenarios or {"": {}}
        return {name: merged(self.env_config or {}, own) for name, own in scenarios.items()}

    def for_a_worker(self) -> "EvaluationOptions":
        """Without what only the driver needs: a store's login, and who and what else is played."""
        return replace(
            self,
            env_config=dict(self.env_config or {}),
            episode_metrics=dict(self.episode_metrics or {}),
            tracking_uri=None,
            registry_uri=None,
            opponent=None,
            baselines=None,
            scenarios=None,
        )


def named_metric(given: Mapping[str, Any]) -> Metric | None:
    """What `metric=` means among a caller's keywords. A function of that name comes first."""
    metric: str | Metric | None = checked("metric", given.get("metric"), _MetricName)
    if isinstance(metric, str):
        return Metric.asked_for(metric, metric_functions(given))
    return metric


def metric_functions(given: Mapping[str, Any]) -> dict[str, Any]:
    """A function for each custom metric that a caller's `episode_metrics` and `info_keys` name."""
    example = "{'steps': lambda episode: len(episode)}"
    named = _by_name("episode_metrics", given.get("episode_metrics"), example)
    functions = {name: _imported(f"episode_metrics[{name!r}]", it) for name, it in named.items()}
    options = MetricOptions(episode_metrics=functions, info_keys=given.get("info_keys") or ())
    return functions | {name: options.function_for(name) for name in options.info_metrics}


def _by_name(key: str, given: Any, example: str) -> dict[str, Any]:
    named = {} if given is None else given
    if not (isinstance(named, Mapping) and all(str(name).strip() for name in named)):
        raise ArgumentError(f"{key} is not valid: give a dict by name, as in {example}.")
    return {str(name): value for name, value in named.items()}


def _imported(key: str, given: Any) -> Any:
    """What "module:name" stands for. Anything else stays as it is."""
    if not (isinstance(given, str) and re.fullmatch(r"[\w.]+:[\w.]+", given)):
        return given
    try:
        found = resolve_name(given)
    except Exception as error:  # Importing runs the user's code.
        raise ArgumentError(
            f"{key}={given!r} cannot be imported ({error_text(error)}). Give module:name, without "
            ".py, of a module in the working folder or on PYTHONPATH."
        ) from error
    if not callable(found):
        raise ArgumentError(f"{key}={given!r} is not valid: name a function or a class.")
    return found


def _checked_baselines(given: Any) -> dict[str, Any]:
    named = _by_name("baselines", given, "{'chance': 'random', 'rule': func}")
    baselines = {name: _imported(f"baselines[{name!r}]", each) for name, each in named.items()}
    for name, each in baselines.items():
        made = getattr(each, "func", each)
        if isinstance(made, type) and "__call__" not in dir(made):
            raise ArgumentError(
                f"baselines[{name!r}] is a class without __call__(self, observation). Give it that "
                "method, which returns the action."
            )
    return baselines


def _checked_scenarios(given: Any) -> dict[str, Any]:
    scenarios = _by_name("scenarios", given, "{'calm': {}, 'storm': {'wind': 20}}")
    for name, overrides in scenarios.items():
        if not isinstance(overrides, Mapping | None):
            raise ArgumentError(
                f"scenarios[{name!r}] is not valid: give the keys of env_config that it changes, "
                "as in {'wind': 20}, or {} for none."
            )
    return {name: dict(overrides or {}) for name, overrides in scenarios.items()}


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
