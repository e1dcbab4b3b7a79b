"""What `confirm` asks for, whether a sweep ends with a playoff, and where its shortlists wait."""

import shutil
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StrictBool

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation import (
    SEED_LIMIT,
    EvaluationOptions,
    check_matches,
    metric_functions,
    named_metric,
    whole,
)
from rl_tracking.playoff._shortlist import Shortlist
from rl_tracking.results import CUSTOM, evaluation_env, training_env
from rl_tracking.rllib import instrument_options, is_external, on_new_stack
from rl_tracking.scores import Require
from rl_tracking.selection import SMALLEST_BUDGET
from rl_tracking.tracking import ShortlistFor, TrackingOptions, TrialInfo
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.validation import Number, Whole, checked, checked_fields

DEFAULT_BUDGET, LARGEST_DEFAULT_BUDGET = 400, 4000  # The first for each `_FEWEST_SECONDS`
DEFAULT_MATCH_BUDGET = 4000  # A game says less than a return, and most are short.
_FEWEST_SECONDS, _SHARE_OF_THE_SWEEP = 20, 0.05
_AS_GOOD_AS_NO_LIMIT_S = 4e6  # Windows cannot wait longer.
_ELSEWHERE = {
    "register_as": "the playoff registers its winner under model_name",
    **dict.fromkeys(
        ("episodes", "games", "match_budget"), "give budget, the number of episodes in all"
    ),
}
BY_TRAINING = "The version with the best training score counts as this sweep's best."
_BY_TRAININGS_MEANS = (
    "Only a checkpoint whose training episodes meet the limits on average can take the stage."
)
OWN_EVALUATION = "the config has a custom_evaluation_function, whose episodes we cannot play"
NAME_THE_ENV = (
    "To play off all the same, name what is to be played: confirm={'env': ...} or "
    "confirm={'env_config': {...}}."
)
_SUFFIX = ".shortlist"
_REMOTE_ACTORS = ("num_env_runners", "evaluation_num_env_runners", "num_learners")
_ABANDONED_AFTER_S = 30 * 86_400


@dataclass(frozen=True)
class PlayoffTerms:
    """`confirm`'s own keys: how much is played. `EvaluationOptions` has the others."""

    budget: Annotated[
        Whole | None,
        Field(ge=SMALLEST_BUDGET, le=SEED_LIMIT // 4),
        f"give a whole number of episodes, at least {SMALLEST_BUDGET}",
    ] = None
    match_budget: int = DEFAULT_MATCH_BUDGET  # In place of `budget`, where matches decide
    final_episodes: int | None = None
    seed: int | None = None
    timeout: Annotated[Number | None, Field(gt=0), "give a number of seconds above 0"] = None
    worker_timeout: Annotated[
        Number, Field(ge=0, le=100_000), "give a number of seconds, such as 600"
    ] = 300
    shortlist_bytes: Annotated[Number, Field(ge=0), "give a number of bytes, such as 10e9"] = 2e9
    env: Annotated[str | Callable[..., Any] | None, "give an id, a class or a factory"] = None
    matches: Annotated[StrictBool | None, "give True, False, or None to decide by the game"] = None
    options: Mapping[str, Any] = field(default_factory=dict)  # As given; a checkpoint adds to them.

    @classmethod
    def of(cls, confirm: Any, require: Require | None = None) -> "PlayoffTerms":
        given = dict(confirm) if isinstance(confirm, Mapping) else {}
        given["require"] = require or given.get("require")
        given = {name: value for name, value in given.items() if value is not None}
        for name in sorted(given.keys() & _ELSEWHERE.keys()):
            raise ArgumentError(f"confirm takes no {name!r}: {_ELSEWHERE[name]}.")
        shared = [each.name for each in fields(EvaluationOptions)]
        options = {name: given.pop(name) for name in shared if name in given}
        terms = cls(**checked_fields(cls, given | {"options": options}, shared))
        terms = replace(terms, match_budget=terms.budget) if terms.budget else terms
        check_matches(options, terms.matches)
        is_name = isinstance(options.get("metric"), str)  # `instrument` may bring that metric.
        EvaluationOptions.of(**options | ({"metric": None} if is_name else {}))
        scenarios = len(options.get("scenarios") or [""])
        if terms.budget is not None:
            checked("budget", terms.budget, whole(SMALLEST_BUDGET * scenarios))
        if terms.final_episodes is not None:
            measured = 1 + len(options.get("baselines") or ())
            most = (terms.budget_for(0) // scenarios - 4) // measured
            checked("final_episodes", terms.final_episodes, whole(2, most))
        if terms.seed is not None:
            checked("seed", terms.seed, whole(0, SEED_LIMIT - 2 * terms.match_budget))
        return terms

    @property
    def borrowed_metric(self) -> str | None:
        """The metric that it names, if only `instrument` can have the function for it."""
        metric = named_metric(self.options)
        if metric is None or metric.namespace != CUSTOM:
            return None
        return None if metric.name in metric_functions(self.options) else metric.name

    @property
    def borrowed_limits(self) -> list[str]:
        """Likewise, the metrics that it limits."""
        options = EvaluationOptions.of(**{**self.options, "metric": None})
        return [
            each.name for each in map(options.metric_under, options.limits) if options.lacks(each)
        ]

    @property
    def for_training(self) -> dict[str, Any]:
        """Under limits, its own metrics as options of `instrument`, for the top k."""
        if not self.options.get("require"):
            return {}
        functions = metric_functions({"episode_metrics": self.options.get("episode_metrics")})
        return {"episode_metrics": functions, "info_keys": self.options.get("info_keys", ())}

    @property
    def _effort(self) -> int:
        """By how much its scenarios and limits multiply the usual episodes and time."""
        scenarios = len(self.options.get("scenarios") or [""])
        return scenarios * (2 if self.options.get("require") else 1)

    @property
    def names_the_env(self) -> bool:
        """Whether the user has said what is to be played, whatever RLlib has measured."""
        return self.env is not None or "env_config" in self.options

    def budget_for(self, seconds: float) -> int:
        by_time = int(DEFAULT_BUDGET * seconds / _FEWEST_SECONDS)
        least, most = self._effort * DEFAULT_BUDGET, self._effort * LARGEST_DEFAULT_BUDGET
        return self.budget or min(max(least, by_time), most)

    def seconds_for(self, sweep_seconds: float) -> float:
        seconds = self.timeout or max(
            self._effort * _FEWEST_SECONDS, _SHARE_OF_THE_SWEEP * sweep_seconds
        )
        return min(seconds, _AS_GOOD_AS_NO_LIMIT_S)


class Plan:
    """What `confirm` means for one sweep. Without a playoff, it has no `folder` for shortlists."""

    def __init__(
        self, options: TrackingOptions, folder: Path | None, *, acts: bool, can_be_restored: bool
    ) -> None:
        self.options, self.folder = options, folder
        self.acts, self.can_be_restored = acts, can_be_restored
        terms = PlayoffTerms.of(options.confirm, options.require)
        # An opponent or a baseline may be a version in the sweep's store.
        store = options.plain_uris if terms.options.keys() & {"opponent", "baselines"} else {}
        self.terms = replace(terms, options={"secrets": options.secrets, **store, **terms.options})
        self.is_asked_for = options.confirm not in ("auto", False)
        self.holds_idle_resources = False
        self.is_saved = False  # Whether a command can finish it
        self.env_names: set[str] = set()
        self.allow_for(0)

    @classmethod
    def for_a_sweep(
        cls,
        options: TrackingOptions,
        first: TrialInfo,
        journal: Path,
        notices: Notices,
        *,
        is_plain_loop: bool,
    ) -> "Plan":
        # A function that runs RLlib shows only by its checkpoints whether they can act.
        acts = (first.is_rllib or first.evaluates) and on_new_stack(first.config)
        plan = cls(options, None, acts=acts, can_be_restored=not is_plain_loop)
        # A plain loop's algorithm is still up when its run ends, and so are its remote actors.
        plan.holds_idle_resources = is_plain_loop and any(map(first.config.get, _REMOTE_ACTORS))
        if not (plan.is_asked_for or (options.confirm == "auto" and acts and options.stage)):
            return plan
        obstacle = plan._obstacle(first)
        if obstacle:
            if plan.is_asked_for or options.require:
                decides = _BY_TRAININGS_MEANS if options.require else BY_TRAINING
                notices.warn(f"There will be no playoff, since {obstacle}. {decides}")
        elif first.config.get("custom_evaluation_function") and not plan.terms.names_the_env:
            notices.warn(
                f"There will be no playoff, since {OWN_EVALUATION}. {BY_TRAINING} {NAME_THE_ENV}"
            )
        else:
            # Beside the journal, which is gone once it is sent, and a restore needs this still.
            plan.folder = journal.with_name(journal.name + _SUFFIX)
            _remove_abandoned(plan.folder)
            envs = (read(first.config)[0] for read in (training_env, evaluation_env))
            plan.env_names = {env for env in envs if isinstance(env, str)}
        return plan

    def _obstacle(self, first: TrialInfo) -> str | None:
        if self.options.keep_top_k == 0:
            return "keep_top_k=0 registers nothing"
        if not on_new_stack(first.config):
            return "only checkpoints of RLlib's new API stack can play"
        if self.acts and self.terms.env is None and is_external(first.config):
            return "the env is external or absent (confirm={'env': ...} names one to play)"
        metric = self.terms.borrowed_metric
        if metric and first.is_rllib and not instrument_options(first.config).function_for(metric):
            return (
                f"confirm's metric {metric!r} is not 'return', 'length', a metric of an agent or "
                "a module, or a name in its episode_metrics or in instrument()"
            )
        for name in self.terms.borrowed_limits if first.is_rllib else ():
            if not instrument_options(first.config).function_for(name):
                return (
                    f"our episodes cannot measure the limit on {name!r} (give instrument() or "
                    "confirm that name in info_keys or episode_metrics)"
                )
        return None

    @property
    def without_a_verdict(self) -> str:
        """What decides if a playoff that was planned does not."""
        if self.options.require:
            return "No checkpoint is shown to meet the limits, so no stage moves."
        return BY_TRAINING

    @property
    def larger_budget(self) -> int:
        """One that halves an interval, and is no less than the default."""
        return max(4 * self.budget, replace(self.terms, budget=None).budget_for(0))

    def allow_for(self, trained_s: float) -> None:
        """Set the seconds and the episodes that a sweep of this length gets."""
        self.seconds = self.terms.seconds_for(trained_s)
        self.budget = self.terms.budget_for(self.seconds)

    def shortlist_for(self, notices: Notices) -> ShortlistFor | None:
        if self.folder is None:
            return None
        limits = self.terms.shortlist_bytes, self.options.keep_top_k
        return partial(Shortlist, self.folder, *limits, notices)

    def remove_shortlists(self, kept: Collection[str]) -> None:
        """Delete all but those of the rankings that are `kept`."""
        if self.folder:
            others = [each for each in self.folder.glob("*/") if each.name not in kept]
            for folder in others if kept else [self.folder]:
                shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(own: Path) -> None:
    """Delete the shortlists of playoffs that nobody has finished."""
    with suppress(OSError):
        for folder in set(own.parent.glob(f"{'[0-9a-f]' * 24}{_SUFFIX}")) - {own}:
            changed = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if time.time() - changed > _ABANDONED_AFTER_S:
                shutil.rmtree(folder, ignore_errors=True)
