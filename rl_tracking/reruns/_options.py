"""The callback's options under which a rerun's scores and versions go with its original's.

A run records them. Those of an import or of an earlier release are read off what it left behind.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.registry import Version, model_for_env, safe_model_name
from rl_tracking.results import MODULES, Metric
from rl_tracking.rllib import OPTIONS_TAG
from rl_tracking.scores import DEFAULT_MODE, Objective, Tag
from rl_tracking.store import PARENT_TAG, Client
from rl_tracking.tracking import TrialInfo
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import listed
from rl_tracking.warm import recorded, trials_beside, versions_of_runs

# Trials that differ in one of these cannot be scored in one sweep.
_SHARED = ("metric", "mode", "task", "require")
_OFFERED = "stage_move_sweep_"


@dataclass(frozen=True)
class Tracked:
    """How one trial was tracked."""

    options: dict[str, Any]
    env: str | None
    model: str | None  # That of its env's versions, if its sweep has any


def how_tracked(client: Client, run: Any, config: Any) -> Tracked:
    beside, env = trials_beside(client, run), run.data.tags.get(Tag.ENV)
    alike = [each.info.run_id for each in beside if each.data.tags.get(Tag.ENV) == env]
    versions = list(versions_of_runs(client, alike))
    info = TrialInfo("", "", "", config.to_dict(), is_rllib=True)
    options = recorded(run, OPTIONS_TAG)
    if options is None:
        options = {"task": _named_task(run, info), "stage": _stage_moved(versions)}
    parent = run.data.tags.get(PARENT_TAG)
    tags = (client.get_run(parent).data.tags if parent else {}) | run.data.tags
    options["mode"] = tags.get(Tag.MODE, DEFAULT_MODE)
    if "metric" not in options and not _is_the_default(tags.get(Tag.METRIC), info):
        options["metric"] = tags[Tag.METRIC]
    return Tracked(options, info.env_id, versions[-1].name if versions else None)


def _named_task(run: Any, info: TrialInfo) -> str | None:
    """The name of a run's task, unless its config gives the same."""
    task = Objective.from_tags(run.data.tags).task
    own = [info.task(None, of_training=each) for each in (True, False)]
    return task.name if task and task not in own else None


def _stage_moved(versions: Sequence[Version]) -> str | None:
    moves = (tag for each in versions for tag in each.tags if tag.startswith(_OFFERED))
    return next((tag.removeprefix(_OFFERED).capitalize() for tag in moves), None)


def _is_the_default(key: str | None, info: TrialInfo) -> bool:
    """Whether a sweep that is given no metric has this one."""
    if not key:
        return True
    metric = Metric.logged(key)
    is_of_learners = metric.namespace == MODULES and "+" in key  # A sum, which no result has
    return is_of_learners or (metric.is_return and bool(metric.phase) == info.evaluates)


def joint_options(tracked: Sequence[Tracked], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of one sweep that repeats all these trials. The `given` ones win."""
    for name in _SHARED:
        values = sorted({repr(each.options.get(name)) for each in tracked})
        if len(values) > 1 and name not in given:
            raise ArgumentError(
                f"The best configurations differ in {name} ({listed(values)}), and one sweep has "
                f"one. Rerun each of their sweeps by its name, or pass {name}=... for all."
            )
    options = dict(tracked[0].options)
    # Where they differ, do the least.
    if len({each.options.get("stage", "Staging") for each in tracked}) > 1:
        options["stage"] = None
    if any(each.options.get("save_code") is False for each in tracked):
        options["save_code"] = False
    options["secrets"] = sorted({key for t in tracked for key in t.options.get("secrets", ())})
    if options.get("confirm", "auto") is None:
        del options["confirm"]
        if not given.keys() & {"confirm", "stage"}:
            options["stage"] = None
            warn(
                "The original's confirm={...} has functions or secrets, which are not stored. So "
                "this rerun moves no stage, unless you pass confirm again."
            )
    return options | dict(given)


def model_naming(tracked: Sequence[Tracked], experiment: str) -> tuple[int, str | None, bool]:
    """How each env's versions get into its original's model.

    Returns which trial goes first, the sweep's `model_name`, and whether the other envs' models are
    named after those alone, as they are in an experiment that the user did not name.
    """
    models = {each.env or "": each.model for each in tracked if each.model}
    if not models:
        return 0, tracked[0].options.get("model_name"), False
    for place, first in enumerate(tracked):
        others = {env: model for env, model in models.items() if env != (first.env or "")}
        base = first.model or first.options.get("model_name") or safe_model_name(experiment)
        for is_default in (False, True) if base == safe_model_name(experiment) else (False,):
            if all(model_for_env(base, e, is_default=is_default) == m for e, m in others.items()):
                return place, None if is_default else base, is_default
    raise ArgumentError(
        f"The best configurations are in the models {listed(sorted(models.values()))}, which one "
        "sweep cannot fill. Rerun each of their sweeps by its name, or pass model_name=..."
    )
