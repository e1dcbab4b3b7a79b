"""What both lanes share of MLflow: the client, the experiment, and the runs behind our keys."""

import gc
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rl_tracking.delivery.journal._destination import Destination, with_password
from rl_tracking.delivery.journal._events import Start
from rl_tracking.delivery.journal._journal import Cursor, Journal, Sweep
from rl_tracking.delivery.sender._retries import Retries
from rl_tracking.store import (
    KEY_TAG,
    PARENT_TAG,
    BlockedError,
    Client,
    CredentialsError,
    ForbiddenError,
    MissingError,
    RejectedError,
    StoreError,
    absolute_uri,
    connect,
    experiment_id,
    runs_tagged,
    watching_replies,
)
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.notices import Notices

# If the reply to one of these is lost, its caller must look before it calls again.
_NOT_REPEATABLE = {
    "create_run",
    "create_logged_model",
    "create_model_version",
    "delete_model_version",
    "log_outputs",
}
# MLflow's own retries would block for minutes and repeat a create; the lanes retry instead.
_FORCED = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_DATABRICKS_ENDPOINT_HTTP_RETRY_TIMEOUT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"


def request_timeout(stall_timeout: float) -> dict[str, str]:
    """The variable that keeps one hung request from outlasting `stall_timeout` by much."""
    return {_TIMEOUT: os.environ.get(_TIMEOUT) or str(math.ceil(max(5, min(30, stall_timeout))))}


@contextmanager
def environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name)
        os.environ.update(before)


@contextmanager
def mlflow_settings(destination: Destination, stall_timeout: float) -> Iterator[None]:
    """Apply the sender's settings. They are process-wide, so it has a process of its own."""
    previous_folder = Path.cwd()
    os.chdir(destination.working_folder)
    settings = request_timeout(stall_timeout) | _FORCED
    if destination.workspace is not None:
        settings["MLFLOW_WORKSPACE"] = destination.workspace
    # Importing MLflow and building its batches make objects by the million, and few are garbage.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        with environment(settings), watching_replies():
            import mlflow  # noqa: F401  (Imported from two threads at once, it fails.)

            gc.freeze()  # Going through its modules once takes a third of a second.
            gc.set_threshold(100_000)
            yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
        os.chdir(previous_folder)


class Connection:
    """A sender's client and experiment, which are looked up on first use."""

    def __init__(self, destination: Destination, retries: Retries, notices: Notices) -> None:
        self.retries = retries
        self.outer_run: str | None = None  # Known once there is a client
        self._notices = notices
        self._destination = destination
        self._lock = threading.Lock()
        self._client: Client | None = None
        self._experiment: Any = None
        self._named = destination.experiment_name

    def connect(self) -> Client:
        with self._lock:
            if self._client is None:
                self._client = self._new_client()
                self._client.send = self._send
            return self._client

    @property
    def client(self) -> Client:
        return self.connect()

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    @property
    def experiment(self) -> Any:
        self.connect()
        return self._experiment

    @property
    def experiment_title(self) -> str:
        """What models are named after. A host may have changed the name, or given it a folder."""
        return self.client.host.without_folder(self._named or self._experiment.name)

    def check(self) -> None:
        """Raise if the store fails as a whole. If it does not, an error was its event's own."""
        try:
            _active_experiment(self.client, self.experiment.experiment_id)
        except RejectedError as error:
            raise BlockedError(str(error)) from error

    def _send(self, name: str, request: Callable[[], Any]) -> Any:
        try:
            return request() if name in _NOT_REPEATABLE else self.retries.call(request)
        except CredentialsError:
            # Nobody is to take an expired token for a refusal of their own request, and go on.
            if name != "get_experiment":
                self.check()
            raise

    def _new_client(self) -> Client:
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
            with suppress(StoreError):  # The lanes meet the same fault, and report it.
                client.search_runs([number], max_results=1)
        return client

    def _find_outer_run(self, client: Client) -> Any:
        run_id = self._destination.outer_run
        if run_id is None:
            return None
        with suppress(MissingError, ForbiddenError):
            run = client.get_run(run_id)
            if run.info.lifecycle_stage == "active":
                return run
        self._notices.warn(
            f"MLFLOW_RUN_ID names {run_id!r}, which is no run in {self._destination}. So nothing "
            "nests under it."
        )
        return None


def _active_experiment(client: Client, number: str) -> Any:
    experiment = client.get_experiment(number)
    if experiment.lifecycle_stage != "active":
        raise BlockedError(
            f"The experiment {experiment.name!r} is deleted. Restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return experiment


class Runs:
    """Finds or creates the MLflow run for each of our keys."""

    def __init__(self, store: Connection, journal: Journal, sweep: Sweep, notices: Notices) -> None:
        self.unnamed: set[str] = set()  # Runs whose Start is lost
        self._store = store
        self._journal = journal
        self._sweep = sweep
        self._notices = notices
        self._begun = set(journal.cursor("runs").memory)  # An earlier sender made these.
        self._known: dict[str, Any] = {}
        self._maybe_twice: set[str] = set()
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._reading = threading.Lock()
        self._starts: dict[str, Start] = {}
        self._read_to = Cursor()

    def _search(self, key: str) -> list[Any]:
        """The runs with our key. Ones that the user deleted count, or we would make them again."""
        runs = runs_tagged(self._store.client, self._store.experiment.experiment_id, KEY_TAG, key)
        # Of twins, the one that was written to leads.
        return sorted(runs, key=lambda run: (run.info.lifecycle_stage, -len(run.data.tags)))

    def known(self, key: str | None) -> Any:
        return self._known.get(key or "")

    def get(self, key: str, start: Start | None = None) -> Any:
        """MLflow's `RunInfo` of a run, which is created if need be."""
        if key not in self._known:
            with self._reading:
                lock = self._locks[key]
                if start:
                    self._starts.setdefault(key, start)
            with lock:
                if key not in self._known:
                    run = self._store.retries.call(partial(self._find_or_create, key))
                    self._known[key] = run.info
        return self._known[key]

    def _find_or_create(self, key: str) -> Any:
        if runs := self._search(key):
            return runs[0]
        if key in self._begun:
            self._notices.warn(
                "The first part of this sweep was sent to another store or experiment, or has been "
                "deleted for good, and is no longer in the journal. Only the rest arrives here, "
                "and may lack the best checkpoint. `rl-tracking import` rebuilds the whole sweep "
                "from Tune's folder, in another experiment."
            )
        start, tags = self._start_of(key), {KEY_TAG: key}
        if start.parent:
            tags[PARENT_TAG] = self.get(start.parent).run_id
        elif self._store.outer_run:
            tags[PARENT_TAG] = self._store.outer_run
        experiment = self._store.experiment.experiment_id
        try:
            return self._store.client.create_run(experiment, start.time_ms, tags, start.name)
        except StoreError as error:
            self._maybe_twice.add(key)
            if not start.parent and isinstance(error, RejectedError):  # All else needs this run.
                raise BlockedError(f"it will not create a run: {error}") from error
            raise

    def _start_of(self, key: str) -> Start:
        """A run's Start. A checkpoint may go ahead of a long backlog, in which that still waits."""
        with self._reading:
            if key not in self._starts:
                for start, place in self._journal.events("runs", self._read_to, Start):
                    self._starts.setdefault(start.run, start)
                    self._read_to = place
            if key in self._starts:
                return self._starts[key]
        sweep = self._sweep
        self.unnamed.add(key)
        name = sweep.name if key == sweep.key else None
        parent = None if key == sweep.key else sweep.key
        return Start(key, sweep.time_ms or now_ms(), name or key[:8], parent)

    def delete_twins(self, key: str) -> None:
        """Delete a run's twins. A request that we gave up on may have been stored after all."""
        if key in self._maybe_twice:
            for twin in self._search(key):
                if (
                    twin.info.run_id != self.get(key).run_id
                    and twin.info.lifecycle_stage == "active"
                ):
                    self._store.client.delete_run(twin.info.run_id)
