"""Connecting to a store, with one quick question first: MLflow waits minutes for a dead one."""

import os
import sqlite3
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from tenacity import (
    retry,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_fixed,
)

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.store import _mlflow_internals as internals
from rl_tracking.store._client import Client
from rl_tracking.store._errors import (
    ALLOW_THE_HOST,
    UNKNOWN_HOST,
    BlockedError,
    StoreError,
    UnavailableError,
    kind_of,
    store_error,
    typed_errors,
)
from rl_tracking.store._hosted_client import HostedClient
from rl_tracking.store._hosts import host_for
from rl_tracking.store._user_settings import check_uri, sqlite_file, store_folder
from rl_tracking.utils.notices import Notices

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_DRIVERS_WITH_TIMEOUT = ("psycopg", "psycopg2", "pymysql", "mysqldb")
_TIMEOUT_S = 5
_NAME_ANOTHER = "or name another store with tracking_uri, --tracking-uri or MLFLOW_TRACKING_URI"


def connect(
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    *,
    create: bool = False,
    probe_servers: bool = True,
    notices: Notices | None = None,
) -> Client:
    """A client of a store that has just answered. The process's own MLflow settings stay.

    Without `create`, a missing SQLite file or folder is an error: MLflow would make an empty one.
    """
    import mlflow

    tracking_uri = str(tracking_uri or mlflow.get_tracking_uri())
    file = sqlite_file(tracking_uri)
    if file and not file.exists():
        if not create:
            raise _no_store(file)
        with typed_errors():
            _create_sqlite_store(file)
    named_registry = str(registry_uri or os.environ.get("MLFLOW_REGISTRY_URI") or "")
    for uri in {tracking_uri, named_registry}:
        check_uri(uri)
        folder = store_folder(uri)
        if folder and not create and not folder.exists():
            raise _no_store(folder)
        if probe_servers:
            _probe_a_few_times(uri)
        file = sqlite_file(uri)
        is_new = file and not file.exists()
        if uri.partition(":")[0].partition("+")[0] in _DATABASES and not is_new:
            _probe_database(uri)
    host = host_for(tracking_uri, named_registry)
    if fix := host.missing_plugin():
        raise ArgumentError(fix)
    kind = Client if host.is_plain else HostedClient
    return kind(tracking_uri, registry_uri, notices or Notices())


def _no_store(path: Path) -> NotFoundError:
    return NotFoundError(
        f"There is no MLflow store at {path.absolute()}. Run this in the folder where you "
        "trained, or name the store with tracking_uri, --tracking-uri or MLFLOW_TRACKING_URI."
    )


def _create_sqlite_store(file: Path) -> None:
    """Migrate a draft and link it into place.

    MLflow migrates in place, which a kill, or a second process doing the same, leaves half done.
    """
    from mlflow import MlflowClient
    from sqlalchemy import Engine, event

    def without_syncs(connection: Any, _: Any) -> None:
        """A draft needs one sync at its end. One for each step takes half of the time."""
        if isinstance(connection, sqlite3.Connection):
            path = connection.execute("PRAGMA database_list").fetchone()[2]
            if Path(path).parent.name == draft.parent.name:
                connection.executescript("PRAGMA synchronous=OFF; PRAGMA journal_mode=MEMORY")

    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=file.parent) as folder:
        draft = Path(folder).absolute() / file.name
        event.listen(Engine, "connect", without_syncs)
        try:
            client = MlflowClient(f"sqlite:///{draft}", f"sqlite:///{draft}")
            client.search_experiments(max_results=1)
        finally:
            event.remove(Engine, "connect", without_syncs)
        internals.close_database(client)  # Windows deletes no file that is open.
        with draft.open("rb+") as written:
            os.fsync(written)
        # Another process was first, or there are no hard links and MLflow makes the file itself.
        with suppress(OSError):
            os.link(draft, file)


def probe_server(uri: str) -> None:
    """Raise unless an MLflow server answers. Any answer will do, even a refusal of our login."""
    if not uri.startswith(("http://", "https://")):
        return

    import requests
    from mlflow.exceptions import MlflowException

    timeout = int(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT") or _TIMEOUT_S)
    try:
        reply = internals.ask_server_once(uri, timeout)
    except MlflowException as error:
        if isinstance(error.__cause__, requests.Timeout) or "timed out" in str(error):
            cause = f"nothing came in {timeout} s; MLFLOW_HTTP_REQUEST_TIMEOUT sets the wait"
        else:
            cause = str(error).rpartition("Caused by ")[2]
        raise _not_answering(uri, cause) from error
    if reply is None:
        return
    if reply.status_code >= 500:
        raise _not_answering(uri, f"HTTP {reply.status_code}: {reply.text[:200]}")
    if reply.status_code == 403 and UNKNOWN_HOST in reply.text:
        raise store_error(BlockedError, f"{uri} refuses us: {UNKNOWN_HOST}. {ALLOW_THE_HOST}")
    if reply.status_code in (200, 404):
        with suppress(ValueError):
            reply.json()
            return
        raise store_error(
            UnavailableError,  # A proxy may show a page of its own while the server starts.
            f"What answers at {uri} is not an MLflow server. Give the address that "
            "`mlflow server` prints, without the path of a page.",
        )


@retry(
    retry=retry_if_exception_type(UnavailableError),
    stop=stop_after_attempt(4) | stop_after_delay(3),
    wait=wait_fixed(0.5),
    reraise=True,
)
def _probe_a_few_times(uri: str) -> None:
    probe_server(uri)


def _not_answering(uri: str, cause: str) -> StoreError:
    return store_error(
        UnavailableError,
        f"The MLflow server at {uri} is not answering ({cause}). Check the address and that "
        f"`mlflow server` is running, {_NAME_ANOTHER}.",
    )


def _probe_database(uri: str) -> None:
    import sqlalchemy

    takes_timeout = sqlalchemy.make_url(uri).get_driver_name() in _DRIVERS_WITH_TIMEOUT
    options = {"connect_timeout": _TIMEOUT_S} if takes_timeout and "timeout" not in uri else {}
    engine = sqlalchemy.create_engine(uri, connect_args=options)
    try:
        sqlalchemy.inspect(engine).get_table_names()
    except sqlalchemy.exc.DBAPIError as error:
        raise store_error(
            UnavailableError if kind_of(error) is UnavailableError else BlockedError,
            f"The database {uri} cannot be opened ({str(error.orig).strip()}). Check the URI "
            f"and that the database is there, {_NAME_ANOTHER}.",
        ) from error
    finally:
        engine.dispose()
