"""The connection to MLflow that both lanes share, and the runs behind our keys."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_tracking.delivery._destination import Destination, with_password
from rl_tracking.delivery._faults import BlockedError, Fault, classify
from rl_tracking.delivery._retries import Retries, RetryingClient
from rl_tracking.registry._client import connect, sqlite_file
from rl_tracking.registry._logging import experiment_id
from rl_tracking.registry._versions import KEY_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient


@dataclass(frozen=True)
class RunAddress:
    id: str
    artifact_uri: str


def _absolute(uri: str | None) -> str | None:
    """MLflow caches stores by URI, so one relative path must not stand for two files."""
    file = sqlite_file(uri or "")
    return f"sqlite:///{file.absolute()}" if file and not file.is_absolute() else uri


class Store:
    def __init__(self, destination: Destination, retries: Retries) -> None:
        self.retries = retries
        self._destination = destination
        self._lock = threading.Lock()
        self._client: Any = None
        self._experiment: Any = None
        self._runs: dict[str, RunAddress] = {}

    @property
    def client(self) -> "MlflowClient":
        with self._lock:
            if self._client is None:
                self._client = RetryingClient(self._connect(), self.retries)
            return self._client

    def _connect(self) -> "MlflowClient":
        destination = self._destination
        tracking_uri = _absolute(with_password(destination.tracking_uri, "MLFLOW_TRACKING_URI"))
        registry_uri = _absolute(with_password(destination.registry_uri, "MLFLOW_REGISTRY_URI"))
        try:
            client = connect(tracking_uri, registry_uri, create=True)
            self._experiment = client.get_experiment(
                destination.experiment_id
                or experiment_id(client, destination.experiment_name or "Default")
            )
        except Exception as error:
            # No event is at fault here, so none is set aside.
            if classify(error) is Fault.REJECTED or isinstance(error, PermissionError):
                raise BlockedError(str(error)) from error
            raise
        if self._experiment.lifecycle_stage != "active":
            raise BlockedError(
                f"The experiment {self._experiment.name!r} is deleted. Restore it with "
                f"`mlflow experiments restore -x {self._experiment.experiment_id}`."
            )
        return client

    @property
    def experiment(self) -> Any:
        return self.client and self._experiment

    def search(self, key: str) -> list[Any]:
        """The runs with our key. Ones that the user deleted count, or we would make them again."""
        from mlflow.entities import ViewType

        if not key.isalnum():
            raise ValueError(f"{key!r} is no run key")
        experiments = [self.experiment.experiment_id]
        runs = self.client.search_runs(experiments, f"tags.{KEY_TAG} = '{key}'", ViewType.ALL)
        # Of twins, the one that was written to leads.
        return sorted(runs, key=lambda run: (run.info.lifecycle_stage, -len(run.data.tags)))

    def remember(self, key: str, run: Any) -> RunAddress:
        self._runs[key] = RunAddress(run.info.run_id, run.info.artifact_uri)
        return self._runs[key]

    def find(self, key: str) -> RunAddress | None:
        if key not in self._runs and (runs := self.search(key)):
            self.remember(key, runs[0])
        return self._runs.get(key)

    def run(self, key: str) -> RunAddress:
        if run := self.find(key):
            return run
        raise LookupError("its run is not in this MLflow experiment")
