"""The connection to MLflow that both lanes share."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rl_tracking.delivery._faults import BlockedError, Fault, classify
from rl_tracking.delivery.journal._destination import Destination, with_password
from rl_tracking.delivery.sender._retries import Retries, RetryingClient
from rl_tracking.store import (
    absolute_uri,
    connect,
    experiment_id,
    host_of,
    is_forbidden,
    is_missing,
)
from rl_tracking.utils.notices import Notices

if TYPE_CHECKING:
    from mlflow import MlflowClient


class Store:
    """A sender's client and experiment, which are looked up on first use."""

    def __init__(self, destination: Destination, retries: Retries, notices: Notices) -> None:
        self.retries = retries
        self.outer_run: str | None = None  # Known once there is a client
        self._notices = notices
        self._destination = destination
        self._lock = threading.Lock()
        self._client: Any = None
        self._plain_client: Any = None
        self._experiment: Any = None
        self._named = destination.experiment_name

    @property
    def client(self) -> "MlflowClient":
        with self._lock:
            if self._client is None:
                self._plain_client = self._connect()
                self._client = RetryingClient(self._plain_client, self.retries, self.check)
            return self._client

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    def _connect(self) -> "MlflowClient":
        destination = self._destination
        uris = (
            with_password(destination.tracking_uri, "MLFLOW_TRACKING_URI"),
            with_password(destination.registry_uri, "MLFLOW_REGISTRY_URI"),
        )
        # MLflow caches stores by URI, whatever the working folder.
        tracking, registry = (uri and absolute_uri(uri) for uri in uris)
        client = connect(
            tracking, registry, create=True, probe_servers=False, notices=self._notices
        )
        number = destination.experiment_id
        if outer := self._find_outer_run(client):
            self.outer_run = outer.info.run_id
            if destination.joins_outer_run:
                number, self._named = outer.info.experiment_id, None
        number = number or experiment_id(client, self._named or "Default")
        self._experiment = _active_experiment(client, number)
        if client.tracking_uri.startswith("http"):
            # A server of MLflow 3.19 defines tables during its first search for runs. If its first
            # request to the registry comes meanwhile, it fails until it is restarted. So the
            # search goes first, before any other thread has the client.
            with suppress(Exception):  # The lanes meet the same fault, and report it.
                client.search_runs([number], max_results=1)
        return client

    def _find_outer_run(self, client: "MlflowClient") -> Any:
        if (run_id := self._destination.outer_run) is None:
            return None
        try:
            if (run := client.get_run(run_id)).info.lifecycle_stage == "active":
                return run
        except Exception as error:
            if not (is_missing(error) or is_forbidden(error)):
                raise
        self._notices.warn(
            f"MLFLOW_RUN_ID names {run_id!r}, which is no run in {self._destination}. So nothing "
            "nests under it."
        )
        return None

    @property
    def experiment(self) -> Any:
        return self.client and self._experiment

    @property
    def experiment_title(self) -> str:
        """What models are named after. A host may have changed the name, or given it a folder."""
        stored = self.experiment.name
        return host_of(self.client).without_folder(self._named or stored)

    def check(self) -> None:
        """Raise if the store fails as a whole. If it does not, an error was its event's own."""
        try:
            number = self.experiment.experiment_id
            self.retries.call(_active_experiment, self._plain_client, number)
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
