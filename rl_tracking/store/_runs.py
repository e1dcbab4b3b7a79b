"""Finding experiments and runs, and the tags that we find them by. Stored tags never change."""

import time
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from rl_tracking._text import digest
from rl_tracking.store._client import every_page
from rl_tracking.store._errors import error_code
from rl_tracking.store._views import view_tags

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


def experiment_id(client: "MlflowClient", name: str) -> str:
    """The experiment's id. It is created if need be."""
    if (experiment := client.get_experiment_by_name(name)) is None:
        try:
            return str(client.create_experiment(name, tags=view_tags(KIND_TAG)))
        except Exception as error:
            if error_code(error) != "RESOURCE_ALREADY_EXISTS":
                raise
            experiment = client.get_experiment_by_name(name)
    return str(experiment.experiment_id)


def runs_tagged(client: "MlflowClient", experiment_id: str, tag: str, value: str) -> list[Any]:
    """The runs with a tag of ours, deleted ones too. Some servers ignore a search's filter."""
    from mlflow.entities import ViewType

    if not value.isalnum():
        raise ValueError(f"{value!r} is no key of ours")
    runs = every_page(client.search_runs, [experiment_id], f"tags.{tag} = '{value}'", ViewType.ALL)
    return [run for run in runs if run.data.tags.get(tag) == value]


def end_run(
    client: "MlflowClient", run: Any, status: str = "FINISHED", time_ms: int | None = None
) -> None:
    """End a run, and not before its start: the clock may have been set back since."""
    time_ms = time_ms or time.time_ns() // 1_000_000
    client.set_terminated(run.info.run_id, status, max(time_ms, run.info.start_time or 0))
