"""An MLflow client that leaves the process's own MLflow settings alone."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from rl_tracking.errors import NotFoundError

if TYPE_CHECKING:
    from mlflow import MlflowClient


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///") or "?" in uri or ":memory:" in uri:
        return None
    return Path(unquote(uri.removeprefix("sqlite:///")))


def connect(
    tracking_uri: str | None = None, registry_uri: str | None = None, *, create: bool = False
) -> "MlflowClient":
    """Without `create`, a missing SQLite file is an error: MLflow would make an empty one."""
    import mlflow

    from rl_tracking.registry._artifacts import SelfContainedClient

    tracking_uri = str(tracking_uri or mlflow.get_tracking_uri())
    if (file := sqlite_file(tracking_uri)) and not file.exists():
        if not create:
            raise NotFoundError(
                f"There is no MLflow store at {file.absolute()}. Run this in the folder where you "
                "trained, or name the store with tracking_uri, --tracking-uri or "
                "MLFLOW_TRACKING_URI."
            )
        _create_sqlite_store(file)
    if tracking_uri.startswith("databricks"):  # Its artifacts need MLflow's own look-up.
        return mlflow.MlflowClient(tracking_uri, registry_uri)
    return SelfContainedClient(tracking_uri, registry_uri)


def _create_sqlite_store(file: Path) -> None:
    """Migrate a draft and link it into place.

    MLflow migrates in place, which a kill, or a second process doing the same, leaves half done.
    """
    from mlflow import MlflowClient

    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=file.parent) as folder:
        draft = Path(folder).absolute() / file.name
        MlflowClient(f"sqlite:///{draft}", f"sqlite:///{draft}").search_experiments(max_results=1)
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


def error_code(error: BaseException) -> str | None:
    return getattr(error, "error_code", None)
