"""Experiments, the views that ours start with, and finding runs by tags, which never change."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.results import GRID_SCORE
from rl_tracking.store._client import Client, every_page
from rl_tracking.store._errors import ExistsError, ForbiddenError, RejectedError, UnsupportedError
from rl_tracking.store._hosts import Feature
from rl_tracking.store._user_settings import chosen_experiment
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.text import digest

# Some registries take only letters, digits and "_" in a tag's name.
KEY_TAG = "rl_tracking_key"
KIND_TAG = "rl_tracking_kind"
FOLDER_TAG = "rl_tracking_folder"
PARENT_TAG = "mlflow.parentRunId"
RATINGS_KIND, RATINGS_FILE = "ratings", "ratings.json"  # A published rating, and its table
CONFIG_FILE = "config.json"  # A trial's whole config
DESCRIPTION_TAG = "mlflow.note.content"
POOLED_VIEW = "rl_tracking_configurations"
VIEW_TAG = "mlflow.sharedViewState."
# Sorted by anything but their time, trials are not folded away under their sweep.
_UNFOLDED = {"orderByKey": "tags.`mlflow.runName`", "orderByAsc": True}


def folder_key(trial_folder: str) -> str:
    """Names a trial's folder within Tune's storage, wherever that is mounted."""
    return digest("/".join(PurePath(trial_folder).parts[-2:]), 16)


def _state(**settings: Any) -> str:
    section = {"uuid": "curves", "name": GRID_SCORE.partition("/")[0], "display": True}
    chart = {"uuid": "score", "type": "LINE", "metricKey": GRID_SCORE, "metricSectionId": "curves"}
    state = {
        "searchFilter": f"tags.{KIND_TAG} = 'trial'",
        "runsHiddenMode": "FIRST_20_RUNS",
        "compareRunSections": [section | {"columns": 1, "cardHeight": 500}],
        "compareRunCharts": [
            chart | {"scaleType": "linear", "xAxisKey": "step", "lineSmoothness": 0}
        ],
        **_UNFOLDED,
        **settings,
    }
    return json.dumps(state)


def _view(name: str, **settings: Any) -> str:
    return json.dumps({"name": name, "createdAt": 0, "state": _state(**settings)})


def view_of_a_sweep(client: Client, experiment: Any, parent_id: str) -> str | None:
    """The key of a view with one sweep's trials. None if the user may not add it.

    The UI keeps a link's filter as the user's own, but forgets a view's. A view without a name
    stays out of the menu.
    """
    key = f"rl_tracking_{parent_id}"
    if VIEW_TAG + key not in experiment.tags:
        state = _state(searchFilter=f"tags.`{PARENT_TAG}` = '{parent_id}'")
        try:
            client.set_experiment_tag(experiment.experiment_id, VIEW_TAG + key, state)
        except RejectedError:
            return None
        experiment.tags[VIEW_TAG + key] = state  # Each of the sweep's trials asks again.
    return key


def _view_tags() -> dict[str, str]:
    """The menu Views of a new experiment's runs page. A UI without views ignores them."""
    by_configuration = [{"mode": "tag", "groupByData": "configuration"}]
    pooled = {"aggregateFunction": "average", "groupByKeys": by_configuration}
    return {
        f"{VIEW_TAG}rl_tracking_trials": _view("Trials"),
        f"{VIEW_TAG}{POOLED_VIEW}": _view("Seeds pooled", groupBy=pooled),
    }


def experiment_named(client: Client, name: str) -> Any:
    """The experiment, or None if there is none that the user may see."""
    try:
        return client.get_experiment_by_name(name)
    except ForbiddenError:
        return None


def experiment_id(client: Client, name: str) -> str:
    """The experiment's id. It is created if need be."""
    experiment = experiment_named(client, name)
    if experiment is None:
        tags = _view_tags() if client.supports(Feature.OWN_UI) else None
        with suppress(ExistsError):
            return str(client.create_experiment(name, tags=tags))
        experiment = experiment_named(client, name)
    if experiment is None:
        raise ArgumentError(
            f"The experiment {name!r} belongs to someone else, and you may not see it. Ask "
            "for permission, or pass another experiment_name (--experiment)."
        )
    return str(experiment.experiment_id)


def experiment_for_a_new_run(client: Client, default: str) -> str:
    """The id of the experiment that the user has chosen in MLflow's ways, else of `default`."""
    name, number = chosen_experiment(client.tracking_uri)
    return number or experiment_id(client, name or default)


def runs_tagged(
    client: Client, experiments: str | Sequence[str], tag: str, value: str
) -> list[Any]:
    """The runs with a tag of ours, deleted ones too, in the experiments of one id or several.

    Some servers ignore a search's filter, so the reply is checked.
    """
    from mlflow.entities import ViewType

    # A filter cannot escape a quote.
    query = f"tags.{tag} = '{value}'" if re.fullmatch(r"[\w .-]+", value) else ""
    experiment_ids = [experiments] if isinstance(experiments, str) else experiments
    size = client.host.experiments_per_search
    groups = (experiment_ids[start : start + size] for start in range(0, len(experiment_ids), size))
    pages = (every_page(client.search_runs, list(ids), query, ViewType.ALL) for ids in groups)
    return [run for runs in pages for run in runs if run.data.tags.get(tag) == value]


def leading_runs(
    client: Client,
    experiment_id: str,
    query: str,
    fits_query: Callable[[Any], bool],
    metrics: Sequence[str],
    *,
    descending: bool,
    count: int,
) -> list[Any]:
    """The first few runs of a search, ordered by these metrics and then by name."""
    if client.supports(Feature.METRIC_ORDER):
        order = [f"metrics.{key} {'DESC' if descending else 'ASC'}" for key in metrics]
        with client.attempting(Feature.METRIC_ORDER):
            runs = client.search_runs(
                [experiment_id], query, max_results=count, order_by=[*order, "attributes.run_name"]
            )
            if all(map(fits_query, runs)):
                return list(runs)

    def place(run: Any) -> tuple[Any, ...]:
        sign = -1 if descending else 1
        values = (sign * run.data.metrics.get(key, math.nan) for key in metrics)
        return *(math.inf if math.isnan(x) else x for x in values), run.info.run_name or ""

    every = filter(fits_query, every_page(client.search_runs, [experiment_id], query))
    return sorted(every, key=place)[:count]


def metric_history(client: Client, run_id: str, key: str) -> list[Any]:
    try:
        return list(client.get_metric_history(run_id, key))
    except UnsupportedError as error:
        client.note_refusal(Feature.METRIC_HISTORY, error)
        raise NotFoundError(
            "This server does not give out a metric's history, so no curve can be drawn from it. "
            "For a report, `rl-tracking import` the Tune folder into a local store."
        ) from error


def end_run(client: Client, run: Any, status: str = "FINISHED", time_ms: int | None = None) -> None:
    """End a run, and not before its start: the clock may have been set back since."""
    time_ms = time_ms or now_ms()
    client.set_terminated(run.info.run_id, status, max(time_ms, run.info.start_time or 0))
