"""A version's own objective, as the options with which played episodes measure it."""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._sources import Finder, Registered
from rl_tracking.evaluation.episodes._episode import PlayedTask
from rl_tracking.evaluation.episodes._metrics import (
    RETURN,
    is_about_strength,
    is_built_in,
    played_as,
)
from rl_tracking.flavor import prepare
from rl_tracking.policy import absent_name, read_settings, require_new_stack
from rl_tracking.registry import Version, best_first, download_version
from rl_tracking.results import OUR_SCORES
from rl_tracking.rllib import instrument_options
from rl_tracking.scores import (
    DEFAULT_MODE,
    RATING,
    TRAINED_TAG,
    Objective,
    Score,
    comparable_groups,
)
from rl_tracking.utils.notices import logger

Trained = Callable[[], Mapping[str, Any]]  # Reads the config that a checkpoint was trained with


def gate_options(
    client: Any, versions: list[Version], given: Mapping[str, Any]
) -> EvaluationOptions:
    """The options that the caller gave, and else the metric and mode of the first with a score."""
    if (scored := first_scored(versions)) is None:
        return EvaluationOptions.of(**given)
    version, score = scored
    if options := own_options(score.objective, trained_with(client, version), given):
        return options
    key = score.objective.metric
    is_ours = bool(score.source) or score.objective.mode not in ("", DEFAULT_MODE)
    return EvaluationOptions.of(
        **{**given, "metric": _fallback_metric(version, key, is_ours=is_ours)}
    )


def first_scored(versions: Sequence[Version]) -> tuple[Version, Score] | None:
    """The first with a score, and one that says what it is scored by."""
    for version in versions:
        evidence = version.evidence
        if evidence.headline:  # Last weights may have no score from training.
            return version, evidence.trained or replace(
                evidence.headline, objective=evidence.objective
            )
    return None


def own_options(
    objective: Objective, trained: Trained, given: Mapping[str, Any]
) -> EvaluationOptions | None:
    """The given options, and else the objective's. None if episodes cannot give its metric.

    `trained` is called only if that is needed.
    """
    functions = dict(given.get("episode_metrics") or {})
    own = own_metric(objective, trained, functions)
    named = given.get("metric")
    if named and named not in functions:
        named = played_as(named) or named
    metric = named or own
    # A metric of the user's may be named like one of ours.
    is_users = "custom_metrics/" in (given.get("metric") or _key_of(objective, trained))
    if metric and metric not in functions and (is_users or not is_built_in(metric)):
        function = instrument_options(trained()).function_for(metric)
        if function and not absent_name(function) and metric != RETURN:
            functions[metric] = function
        elif metric == own:
            return None
    if metric is None:
        return None
    mode = given.get("mode") or (objective.mode if metric == own else None) or DEFAULT_MODE
    # The default is the return too, and leaves out that of any untrained module.
    is_default = not named and metric == RETURN
    chosen = {"metric": None if is_default else metric, "mode": mode, "episode_metrics": functions}
    return EvaluationOptions.of(**{**given, **chosen})


def measured_as_scored(
    played: Sequence[Registered], tasks: Mapping[str, PlayedTask], settings: Mapping[str, Any]
) -> set[str]:
    """The labels of the versions whose own objective and task an evaluation has measured."""

    is_head_to_head = (
        settings["metric"] == RATING or "opponent" in settings
    ) and is_about_strength(Objective(settings["metric"], settings["mode"]))

    def has_own_objective(candidate: Registered, objective: Objective) -> bool:
        score = candidate.version.evidence.trained
        has_fixed_opponents = score.has_fixed_opponents if score else objective.opponents
        if settings.get("borrowed_seat") and has_fixed_opponents:
            return False  # It is there to beat those, from its one seat.
        if is_head_to_head and is_about_strength(objective):
            return True
        trained = trained_with(candidate.client, candidate.version)
        with suppress(RLTrackingError):  # It may have been pruned since.
            metric = own_metric(objective, trained, [settings["metric"]])
            return (metric, objective.mode or DEFAULT_MODE) == (
                settings["metric"],
                settings["mode"],
            )
        return False

    def has_own_task(candidate: Registered, objective: Objective) -> bool:
        task, is_in_checkpoint = tasks[candidate.label]
        is_own = objective.task.is_played_as(task) if objective.task else None
        return is_in_checkpoint if is_own is None else is_own

    scored = [(each, each.version.evidence) for each in played if each.version.evidence.headline]
    # Versions that compare have one task, even if their configs differ.
    groups = comparable_groups(
        scored, lambda pair: pair[1].objective, lambda pair: pair[1].ranking or pair[0].label
    )
    return {
        candidate.label
        for group in groups
        if any(has_own_task(candidate, score.objective) for candidate, score in group)
        for candidate, score in group
        if has_own_objective(candidate, score.objective)
    }


def own_metric(objective: Objective, trained: Trained, functions: Collection[str]) -> str | None:
    """An objective's metric by the name that played episodes have for it, if they have one."""
    key = _key_of(objective, trained)
    if not key or key in OUR_SCORES:
        return RETURN
    if name := played_as(key):
        return name
    last = key.rpartition("/")[2]  # The user's own callback logged it, under a name of its own.
    return next(
        (name for name in (key, last, last.removesuffix("_mean")) if name in functions), None
    )


def _key_of(objective: Objective, trained: Trained) -> str:
    """The result's key that an objective stands for."""
    if objective.metric in OUR_SCORES:
        return instrument_options(trained()).metric or ""
    return objective.metric


def own_ranking(source: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that rank the registered versions in `source` as their gate would."""
    found = Finder(given.get("tracking_uri"), given.get("registry_uri")).find(source)
    registered = [candidate for candidate in found if isinstance(candidate, Registered)]
    versions = best_first(candidate.version for candidate in registered)
    options = {name: value for name, value in given.items() if name != "env"}
    scored = None if given.get("metric") else first_scored(versions)
    if scored and TRAINED_TAG in scored[0].tags and is_about_strength(scored[1].objective):
        return {}  # Naming a metric would keep the gate from holding matches.
    chosen = gate_options(registered[0].client, versions, options)
    if chosen.metric is None and chosen.mode == DEFAULT_MODE:
        return {}
    return {"metric": chosen.metric, "mode": chosen.mode, "episode_metrics": chosen.episode_metrics}


def trained_with(client: Any, version: Version) -> Trained:
    """A function that downloads a version, once, and gives its training config."""

    @cache
    def read() -> Mapping[str, Any]:
        with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
            checkpoint, _ = prepare(download_version(client, version, Path(folder)))
            require_new_stack(checkpoint)
            return read_settings(checkpoint)

    return read


def _fallback_metric(version: Version, key: str, *, is_ours: bool) -> str:
    """The return, in place of a score that was tagged by hand. For one of ours, it raises."""
    problem = f"{version.uri} is scored by {key!r}, which its episodes do not measure"
    fix = (
        "Pass episode_metrics={NAME: func} and metric=NAME to measure it, or metric='return' "
        "(--metric return) to compare returns."
    )
    if is_ours:
        raise ArgumentError(f"{problem}, so nothing moved. {fix}")
    logger.warning("rl_tracking: %s, so the gate compares returns. %s", problem, fix)
    return RETURN
