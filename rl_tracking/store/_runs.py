"""Finding experiments and runs, and the tags that we find them by. Stored tags never change."""

import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.store._capabilities import attempting, note_refusal, supports
from rl_tracking.store._client import every_page
from rl_tracking.store._context import chosen_experiment
from rl_tracking.store._errors import error_code, is_forbidden
from rl_tracking.store._features import Feature
from rl_tracking.store._hosts import host_of
from rl_tracking.store._views import view_tags
from rl_tracking.utils.text import digest

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Some registries take only letters, digits and "_" in a tag's name.
KEY_TAG = "rl_tracking_key"
KIND_TAG = "rl_tracking_kind"
FOLDER_TAG = "rl_tracking_folder"
PARENT_TAG = "mlflow.parentRunId"
RATINGS_KIND, RATINGS_FILE = "ratings", "ratings.json"  # A published rating, and its table
DESCRIPTION_TAG = "mlflow.note.content"


def folder_key(trial_folder: str) -> str:
    """Names a trial's folder within Tune's storage, wherever that is mounted."""
    return digest("/".join(PurePath(trial_folder).parts[-2:]), 16)


def experiment_named(client: "MlflowClient", name: str) -> Any:
    """The experiment, or None if there is none that the user may see."""
    try:
        return client.get_experiment_by_name(name)
    except Exception as error:
        if not is_forbidden(error):
            raise
        return None


def experiment_id(client: "MlflowClient", name: str) -> str:
    """The experiment's id. It is created if need be."""
    if (experiment := experiment_named(client, name)) is None:
        tags = view_tags(KIND_TAG) if supports(client, Feature.OWN_UI) else None
        try:
            return str(client.create_experiment(name, tags=tags))
        except Exception as error:
            if error_code(error) != "RESOURCE_ALREADY_EXISTS":
                raise
        if (experiment := experiment_named(client, name)) is None:
            raise ArgumentError(
                f"The experiment {name!r} belongs to someone else, and you may not see it. Ask "
                "for permission, or pass another experiment_name (--experiment)."
            )
    return str(experiment.experiment_id)


def experiment_for_a_new_run(client: "MlflowClient", default: str) -> str:
    """The id of the experiment that the user has chosen in MLflow's ways, else of `default`."""
    name, number = chosen_experiment(client.tracking_uri)
    return number or experiment_id(client, name or default)


def runs_tagged(client: "MlflowClient", experiment_id: str, tag: str, value: str) -> list[Any]:
    return runs_tagged_in(client, [experiment_id], tag, value)


def runs_tagged_in(
    client: "MlflowClient", experiment_ids: Sequence[str], tag: str, value: str
) -> list[Any]:
    """The runs with a tag of ours, deleted ones too. Some servers ignore a search's filter."""
    from mlflow.entities import ViewType

    # A filter cannot escape a quote.
    query = f"tags.{tag} = '{value}'" if re.fullmatch(r"[\w .-]+", value) else ""
    size = host_of(client).experiments_per_search
    groups = (experiment_ids[start : start + size] for start in range(0, len(experiment_ids), size))
    pages = (every_page(client.search_runs, list(ids), query, ViewType.ALL) for ids in groups)
    return [run for runs in pages for run in runs if run.data.tags.get(tag) == value]


def leading_runs(
    client: "MlflowClient",
    experiment_id: str,
    query: str,
    fits_query: Callable[[Any], bool],
    metrics: Sequence[str],
    *,
    descending: bool,
    count: int,
) -> list[Any]:
    """The first few runs of a search, ordered by these metrics and then by name."""
    if supports(client, Feature.METRIC_ORDER):
        order = [f"metrics.{key} {'DESC' if descending else 'ASC'}" for key in metrics]
        with attempting(client, Feature.METRIC_ORDER):
            runs = client.search_runs(
                [experiment_id], query, max_results=count, order_by=[*order, "attributes.run_name"]
            )
            if all(map(fits_query, runs)):
                return list(runs)

    def place(run: Any) -> tuple[Any, ...]:
        values = (run.data.metrics.get(key, math.nan) * (-1) ** descending for key in metrics)
        return *(math.inf if math.isnan(x) else x for x in values), run.info.run_name or ""

    every = filter(fits_query, every_page(client.search_runs, [experiment_id], query))
    return sorted(every, key=place)[:count]


def metric_history(client: "MlflowClient", run_id: str, key: str) -> list[Any]:
    try:
        return list(client.get_metric_history(run_id, key))
    except Exception as error:
        if not note_refusal(client, Feature.METRIC_HISTORY, error):
            raise
        raise NotFoundError(
            "This server does not give out a metric's history, so no curve can be drawn from it. "
            "For a report, `rl-tracking import` the Tune folder into a local store."
        ) from error


def end_run(
    client: "MlflowClient", run: Any, status: str = "FINISHED", time_ms: int | None = None
) -> None:
    """End a run, and not before its start: the clock may have been set back since."""
    time_ms = time_ms or time.time_ns() // 1_000_000
    client.set_terminated(run.info.run_id, status, max(time_ms, run.info.start_time or 0))
