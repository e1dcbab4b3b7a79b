"""Reading and deleting the files at an artifact URI, in the client's own store.

MLflow 3.1 looks for them in the process's global store, whichever store the client was made for.
"""

import inspect
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import (
    get_artifact_repository,
    get_registered_artifact_repositories,
)
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

from rl_tracking.store._capabilities import note_refusal, supports
from rl_tracking.store._errors import error_code
from rl_tracking.store._features import Feature
from rl_tracking.store._global_uris import lending_uris
from rl_tracking.store._logged_models import logged_model_id


def _takes_a_store(function: Any) -> bool:
    return not {"tracking_uri", "kwargs"}.isdisjoint(inspect.signature(function).parameters)


def repository(client: MlflowClient, uri: str) -> Any:
    """The files under an artifact URI. Unlike the client, this can also delete them."""
    build = get_registered_artifact_repositories().get(urlsplit(uri).scheme)
    if _takes_a_store(get_artifact_repository):
        if build and not _takes_a_store(build):  # Azure ML's plugin, up to 1.60
            return build(uri)
        return get_artifact_repository(uri, tracking_uri=client.tracking_uri)
    if uri.startswith("mlflow-artifacts:"):
        uri = MlflowArtifactsRepository.resolve_uri(uri, client.tracking_uri)
    return get_artifact_repository(uri)


def download_folder(client: MlflowClient, uri: str, folder: Path) -> Path | None:
    """Download the folder at an artifact URI into `folder`. None if it has no files."""
    with lending_uris(client):
        files = repository(client, uri)
        # Some servers answer a missing file with 500, which MLflow retries for minutes.
        if not files.list_artifacts(""):
            return None
        folder.mkdir(parents=True, exist_ok=True)
        found = Path(files.download_artifacts("", str(folder)))
    return found if any(path.is_file() for path in found.rglob("*")) else None


def version_location(client: MlflowClient, name: str, number: int) -> str:
    """The artifact URI of a version's files."""
    if not supports(client, Feature.FILES_IN_PLACE):  # Only this gets credentials for the copy.
        return f"models:/{name}/{number}"
    # Given a models:/ URI, MLflow would ignore our registry and make a stray database.
    return str(client.get_model_version_download_uri(name, str(number)))


def delete_files(client: MlflowClient, source: str) -> None:
    """Delete the folder at an artifact URI, if it is still there and the store can do that."""
    if not supports(client, Feature.DELETION):
        return
    try:
        with lending_uris(client):
            if logged_model_id(source):  # It has a folder of its own, and all ids are equally long.
                parent, _, folder = source.removesuffix("/artifacts").rpartition("/")
                repository(client, parent).delete_artifacts(folder)
            else:
                parent, _, folder = source.rstrip("/").rpartition("/")
                _delete_only(repository(client, parent), folder)
    except FileNotFoundError:
        pass
    except Exception as error:
        is_gone = error_code(error) == "RESOURCE_DOES_NOT_EXIST"
        if not (is_gone or note_refusal(client, Feature.DELETION, error)):
            raise


def _delete_only(files: Any, folder: str) -> None:
    """Delete a folder, and spare those whose names begin with its name.

    In a bucket, MLflow 3.1 deletes by prefix, as a client and as a server.
    """
    for entry in files.list_artifacts(folder):
        files.delete_artifacts(f"{folder}/{PurePosixPath(entry.path).name}")
    beside = [PurePosixPath(entry.path).name for entry in files.list_artifacts()]
    if [name for name in beside if name.startswith(folder)] == [folder]:  # A disk keeps it, empty.
        files.delete_artifacts(folder)
