"""The MlflowClient that `connect` returns for a plain MLflow."""

import threading
from typing import Any

from mlflow import MlflowClient

from rl_tracking.store._artifacts import repository
from rl_tracking.store._hosts import registry_uri_of
from rl_tracking.store._taking_turns import TakingTurns
from rl_tracking.store._uris import is_file_store
from rl_tracking.utils.notices import Notices


class SelfContainedClient(MlflowClient):
    """An MlflowClient that keeps artifacts in its own store.

    `notices` hears what the store cannot do.
    """

    def __init__(self, tracking_uri: str, registry_uri: str | None, notices: Notices) -> None:
        super().__init__(tracking_uri, registry_uri)
        self.notices = notices
        self._last_run: tuple[str, Any] = ("", None)
        self._turn = threading.RLock()
        if is_file_store(tracking_uri):  # Uploads go past this client, so they hold up nothing.
            self._tracking_client: Any = TakingTurns(self._tracking_client, self._turn)

    def _get_registry_client(self) -> Any:
        registry, uri = super()._get_registry_client(), registry_uri_of(self)
        return TakingTurns(registry, self._turn) if is_file_store(uri) else registry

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
