"""Finding experiments and runs, and the tags that we find them by. Stored tags never change."""

from typing import TYPE_CHECKING, Any

from rl_tracking.store._client import every_page
from rl_tracking.store._errors import error_code

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Some registries take only letters, digits and "_" in a tag's name.
KEY_TAG = "rl_tracking_key"
KIND_TAG = "rl_tracking_kind"
PARENT_TAG = "mlflow.parentRunId"
RATINGS_KIND, RATINGS_FILE = "ratings", "ratings.json"  # A published rating, and its table
DESCRIPTION_TAG = "mlflow.note.content"


def experiment_id(client: "MlflowClient", name: str) -> str:
    """The experiment's id. It is created if need be."""
    if (experiment := client.get_experiment_by_name(name)) is None:
        try:
            return str(client.create_experiment(name))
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
