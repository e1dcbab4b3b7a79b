"""A version's own objective, as the options with which played episodes measure it."""

import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.evaluation._options import EvaluationOptions, metric_functions, named_metric
from rl_tracking.evaluation._sources import Candidate, Finder, Registered
from rl_tracking.evaluation.episodes._episode import PlayedEnv
from rl_tracking.flavor import prepare
from rl_tracking.policy import absent_name, read_settings, require_new_stack
from rl_tracking.registry import Version, best_first
from rl_tracking.results import CUSTOM, LENGTH, OUR_SCORES, RETURN, Metric
from rl_tracking.rllib import instrument_options
from rl_tracking.scores import (
    DEFAULT_MODE,
    MATCH_SCORE,
    RATING,
    TRAINED_TAG,
    Objective,
    comparable_groups,
)
from rl_tracking.store import Client
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import listed
from rl_tracking.utils.validation import did_you_mean

Trained = Callable[[], Mapping[str, Any]]  # Reads the config that a checkpoint was trained with
_ABOUT_WINNING = re.compile(r"(?<![a-z])(wins?|winrate|won|victor\w+|elo|rating)(?![a-z])")


def played_as(key: str) -> Metric:
    """What a key of training measures, whether in its evaluation or not."""
    return replace(Metric.logged(key), phase="")


def is_about_strength(objective: Objective) -> bool:
    """Whether, in a game, it asks for the strongest player, and not for some other trait."""
    metric = Metric.asked_for(RETURN if objective.metric in ("", *OUR_SCORES) else objective.metric)
    last = metric.name.rpartition("/")[2].lower()
    if (objective.mode or DEFAULT_MODE) != DEFAULT_MODE:
        return last == "loss_rate"
    if last == RETURN:
        return metric != Metric(CUSTOM, RETURN)
    return last == MATCH_SCORE or bool(_ABOUT_WINNING.search(last))


def gate_options(
    client: Client, versions: list[Version], given: Mapping[str, Any]
) -> EvaluationOptions:
    """The options that the caller gave, and else the metric and mode of the first that has them."""
    version = first_scored(versions)
    if version is None:
        return EvaluationOptions.of(**given)
    evidence = version.evidence
    options = own_options(
        evidence.objective, trained_with(Registered(version.uri, client, version)), given
    )
    return options or EvaluationOptions.of(**{**given, "metric": _fallback_metric(version)})


def is_scored(version: Version) -> bool:
    """Whether it has a score, or says what it is to be scored by, as a sweep's last weights do."""
    return bool(version.evidence.headline or version.evidence.objective.metric)


def first_scored(versions: Sequence[Version]) -> Version | None:
    return next(filter(is_scored, versions), None)


def own_options(
    objective: Objective, trained: Trained, given: Mapping[str, Any]
) -> EvaluationOptions | None:
    """The given options, and else the objective's. None if episodes cannot give its metric.

    `trained` is called only if that is needed.
    """
    functions = metric_functions(given)
    own, named = own_metric(objective, trained, functions), named_metric(given)
    metric = named or own
    if metric is None:
        return None
    if metric.namespace == CUSTOM and metric.name not in functions:
        function = instrument_options(trained()).function_for(metric.name)
        if function and not absent_name(function):
            functions[metric.name] = function
        elif metric == own:
            return None
    mode = given.get("mode") or (objective.mode if metric == own else None) or DEFAULT_MODE
    # The default is the return too, and leaves out that of any untrained module.
    is_default = not named and metric.is_return
    chosen = {"metric": None if is_default else metric, "mode": mode, "episode_metrics": functions}
    return EvaluationOptions.of(**{**given, **chosen, "info_keys": None})


def with_limited_metrics(
    options: EvaluationOptions, trainings: Sequence[Trained]
) -> EvaluationOptions:
    """The options with a function for each limit's metric. It may come from one of `trainings`."""
    for limit in options.limits:
        metric = options.metric_under(limit)
        if options.lacks(metric):
            functions = dict(options.episode_metrics or {})
            functions[metric.name] = _borrowed_function(metric.name, trainings, list(functions))
            options = replace(options, episode_metrics=functions)
        options.check_metric(metric, limit.metric)
    return options


def _borrowed_function(name: str, trainings: Sequence[Trained], known: list[str]) -> Any:
    for trained in trainings:
        with suppress(RLTrackingError):  # Playing says why a checkpoint cannot be read.
            own = instrument_options(trained())
            known = [*known, *own.episode_metrics, *own.info_metrics]
            if (function := own.function_for(name)) and not absent_name(function):
                return function
    known = [each for each in dict.fromkeys([RETURN, LENGTH, *known]) if each != name]
    hint = did_you_mean(name, known) or f"These are measured: {listed(known, 10)}."
    raise ArgumentError(
        f"require has {name!r}, but nothing says how to measure it. {hint} "
        f"If it is in the env's info, pass info_keys={{{name!r}: 'sum'}} (--info-key "
        f"{name}=sum), or else its function in episode_metrics."
    )


def measured_as_scored(
    played: Sequence[Registered], tasks: Mapping[str, PlayedEnv], settings: Mapping[str, Any]
) -> set[str]:
    """The labels of the versions whose own objective and task an evaluation has measured."""
    measured = Objective(settings["metric"], settings["mode"])
    has_a_rival = measured.metric == RATING or "opponent" in settings
    is_head_to_head = has_a_rival and is_about_strength(measured)
    metric = Metric.asked_for(measured.metric)
    functions = [metric.name] if metric.namespace == CUSTOM else []

    def has_own_objective(candidate: Registered, objective: Objective) -> bool:
        score = candidate.version.evidence.trained
        has_fixed_opponents = score.has_fixed_opponents if score else objective.opponents
        if settings.get("borrowed_seat") and has_fixed_opponents:
            return False  # It is there to beat those, from its one seat.
        if is_head_to_head and is_about_strength(objective):
            return True
        if (objective.mode or DEFAULT_MODE) != measured.mode:
            return False
        if objective.metric == measured.metric == RETURN:  # As it may be tagged by hand
            return True
        trained = trained_with(candidate)
        with suppress(RLTrackingError):  # It may have been pruned since.
            return own_metric(objective, trained, functions) == metric
        return False

    scored = [(each, each.version.evidence) for each in played if is_scored(each.version)]
    # Versions that compare have one task, even if their configs differ.
    groups = comparable_groups(
        scored, lambda pair: pair[1].objective, lambda pair: pair[1].ranking or pair[0].label
    )
    return {
        candidate.label
        for group in groups
        if any(tasks[candidate.label].is_task_of(score.objective) for candidate, score in group)
        for candidate, score in group
        if has_own_objective(candidate, score.objective)
    }


def own_metric(objective: Objective, trained: Trained, functions: Collection[str]) -> Metric | None:
    """An objective's metric, if played episodes can give it."""
    key = _key_of(objective, trained)
    if not key or key in OUR_SCORES:
        return Metric.asked_for(RETURN)
    if played_as(key).namespace:
        return played_as(key)
    last = key.rpartition("/")[2]  # The user's own callback logged it, under a name of its own.
    names = (name for name in (key, last, last.removesuffix("_mean")) if name in functions)
    return next((Metric(CUSTOM, name) for name in names), None)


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
    if scored and TRAINED_TAG in scored.tags and is_about_strength(scored.evidence.objective):
        return {}  # Naming a metric would keep the gate from holding matches.
    chosen = gate_options(registered[0].client, versions, options)
    if chosen.metric is None and chosen.mode == DEFAULT_MODE:
        return {}
    functions = {"episode_metrics": chosen.episode_metrics, "info_keys": None}
    return {"metric": chosen.metric, "mode": chosen.mode, **functions}


def trained_with(candidate: Candidate) -> Trained:
    """A function that fetches a checkpoint, once, and gives its training config."""

    @cache
    def read() -> Mapping[str, Any]:
        with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
            checkpoint, _ = prepare(candidate.fetch(Path(folder)))
            require_new_stack(checkpoint)
            return read_settings(checkpoint)

    return read


def _fallback_metric(version: Version) -> str:
    """The return, in place of a score that was tagged by hand. For one of ours, it raises."""
    evidence = version.evidence
    key, mode = evidence.objective.metric, evidence.objective.mode
    is_ours = evidence.trained.source if evidence.trained else evidence.ranking
    problem = f"{version.uri} is scored by {key!r}, which its episodes do not measure"
    fix = (
        "Pass episode_metrics={NAME: func} and metric=NAME to measure it, or metric='return' "
        "(--metric return) to compare returns."
    )
    if is_ours or mode not in ("", DEFAULT_MODE):
        raise ArgumentError(f"{problem}, so no stage moved. {fix}")
    warn(f"{problem}, so the gate compares returns. {fix}")
    return RETURN
