"""An MLflow client that leaves the process's own MLflow settings alone."""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.store._hosts import host_for
from rl_tracking.store._uris import check_uri, sqlite_file
from rl_tracking.utils.notices import Notices

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def connect(
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    *,
    create: bool = False,
    probe_servers: bool = True,
    notices: Notices | None = None,
) -> "MlflowClient":
    """A client of a store that has just answered.

    Without `create`, a missing SQLite file is an error: MLflow would make an empty one.
    """
    import mlflow

    from rl_tracking.store._own_client import SelfContainedClient
    from rl_tracking.store._probe import probe_database, probe_server

    tracking_uri = str(tracking_uri or mlflow.get_tracking_uri())
    if (file := sqlite_file(tracking_uri)) and not file.exists():
        if not create:
            raise NotFoundError(
                f"There is no MLflow store at {file.absolute()}. Run this in the folder where you "
                "trained, or name the store with tracking_uri, --tracking-uri or "
                "MLFLOW_TRACKING_URI."
            )
        _create_sqlite_store(file)
    named_registry = str(registry_uri or os.environ.get("MLFLOW_REGISTRY_URI") or "")
    for uri in {tracking_uri, named_registry}:
        check_uri(uri)
        if probe_servers and uri.startswith(("http://", "https://")):
            probe_server(uri)
        is_new = (file := sqlite_file(uri)) and not file.exists()
        if uri.partition(":")[0].partition("+")[0] in _DATABASES and not is_new:
            probe_database(uri)
    if (host := host_for(tracking_uri, named_registry)).is_plain:
        return SelfContainedClient(tracking_uri, registry_uri, notices or Notices())
    if fix := host.missing_plugin():
        raise ArgumentError(fix)
    from rl_tracking.store._hosted_client import HostedClient

    return HostedClient(tracking_uri, registry_uri, notices or Notices())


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
        # Windows deletes no file that is open.
        client._tracking_client.store.engine.dispose()  # noqa: SLF001
        with draft.open("rb+") as written:
            os.fsync(written)
        # Another process was first, or there are no hard links and MLflow makes the file itself.
        with suppress(OSError):
            os.link(draft, file)


def every_page(search: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*args, page_token=token, **kwargs)
        yield from page
        if not (token := page.token):
            return
