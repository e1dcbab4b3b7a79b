"""The connection to MLflow that both lanes share."""

import threading
from typing import TYPE_CHECKING, Any

from rl_tracking.delivery._destination import Destination, with_password
from rl_tracking.delivery._faults import BlockedError, Fault, classify
from rl_tracking.delivery._retries import Retries, RetryingClient
from rl_tracking.store import connect, experiment_id, sqlite_file

if TYPE_CHECKING:
    from mlflow import MlflowClient


def _absolute(uri: str | None) -> str | None:
    """A SQLite URI made absolute. MLflow caches stores by URI, whatever the working folder."""
    file = sqlite_file(uri or "")
    return f"sqlite:///{file.absolute()}" if file and not file.is_absolute() else uri


class Store:
    """A sender's client and experiment, which are looked up on first use."""

    def __init__(self, destination: Destination, retries: Retries) -> None:
        self.retries = retries
        self._destination = destination
        self._lock = threading.Lock()
        self._client: Any = None
        self._experiment: Any = None

    @property
    def client(self) -> "MlflowClient":
        with self._lock:
            if self._client is None:
                self._client = RetryingClient(self._connect(), self.retries)
            return self._client

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    def _connect(self) -> "MlflowClient":
        destination = self._destination
        tracking_uri = _absolute(with_password(destination.tracking_uri, "MLFLOW_TRACKING_URI"))
        registry_uri = _absolute(with_password(destination.registry_uri, "MLFLOW_REGISTRY_URI"))
        client = connect(tracking_uri, registry_uri, create=True, probe_servers=False)
        self._experiment = _active_experiment(
            client,
            destination.experiment_id
            or experiment_id(client, destination.experiment_name or "Default"),
        )
        return client

    @property
    def experiment(self) -> Any:
        return self.client and self._experiment

    def check(self) -> None:
        """Raise if the store fails as a whole. If it does not, an error was its event's own."""
        try:
            _active_experiment(self.client, self.experiment.experiment_id)
        except Exception as error:
            if classify(error) is Fault.REJECTED:
                raise BlockedError(str(error)) from error
            raise


def _active_experiment(client: "MlflowClient", number: str) -> Any:
    experiment = client.get_experiment(number)
    if experiment.lifecycle_stage != "active":
        raise BlockedError(
            f"The experiment {experiment.name!r} is deleted. Restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return experiment
