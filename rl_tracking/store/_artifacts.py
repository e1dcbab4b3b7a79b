"""Artifacts in the client's own store.

MLflow 3.1 looks for them in the process's global store, whichever store the client was made for.
"""

import inspect
from typing import Any

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

from rl_tracking.store._capabilities import Feature, note_refusal
from rl_tracking.store._errors import error_code
from rl_tracking.store._logged_models import logged_model_id


def repository(client: MlflowClient, uri: str) -> Any:
    """The files under an artifact URI. Unlike the client, this can also delete them."""
    if "tracking_uri" in inspect.signature(get_artifact_repository).parameters:
        return get_artifact_repository(uri, tracking_uri=client.tracking_uri)
    if uri.startswith("mlflow-artifacts:"):
        uri = MlflowArtifactsRepository.resolve_uri(uri, client.tracking_uri)
    return get_artifact_repository(uri)


def delete_files(client: MlflowClient, source: str) -> None:
    """Delete the folder at an artifact URI, if it is still there."""
    # A logged model has a folder of its own around its files.
    source = source.removesuffix("/artifacts") if logged_model_id(source) else source
    parent, _, folder = source.rpartition("/")
    try:
        repository(client, parent).delete_artifacts(folder)
    except FileNotFoundError:
        pass
    except Exception as error:
        if error_code(error) != "RESOURCE_DOES_NOT_EXIST":
            note_refusal(client, Feature.DELETION, error)
            raise


class SelfContainedClient(MlflowClient):
    """An MlflowClient that keeps artifacts in its own store."""

    _last_run: tuple[str, Any] = ("", None)

    def _raise_if_prompt(self, name: str) -> None:
        """Do nothing. MLflow would read every version of a model, to rule out a prompt."""

    def _files(self, run_id: str) -> Any:
        """The files of a run, or of a logged model."""
        known, files = self._last_run
        if known != run_id:
            if run_id.startswith("m-"):
                files = repository(self, self.get_logged_model(run_id).artifact_location)
            else:
                files = repository(self, self.get_run(run_id).info.artifact_uri)
            self._last_run = run_id, files
        return files

    def log_artifact(self, run_id: str, local_path: str, artifact_path: str | None = None) -> None:
        self._files(run_id).log_artifact(local_path, artifact_path)

    def log_artifacts(self, run_id: str, local_dir: str, artifact_path: str | None = None) -> None:
        self._files(run_id).log_artifacts(local_dir, artifact_path)

    def log_model_artifacts(self, model_id: str, local_dir: str) -> None:
        self.log_artifacts(model_id, local_dir)

    def list_artifacts(self, run_id: str, path: str | None = None) -> Any:
        return self._files(run_id).list_artifacts(path)

    def download_artifacts(self, run_id: str, path: str, dst_path: str | None = None) -> Any:
        return self._files(run_id).download_artifacts(path, dst_path)
