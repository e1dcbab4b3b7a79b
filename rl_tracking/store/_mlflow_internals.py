"""MLflow's private names, and what else of it has no promise of staying.

tests/contracts/test_store.py names each. Without one, only what it is here for is lost. Importing
this module imports no MLflow.
"""

import inspect
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

_FLUENT = "mlflow.tracking.fluent"
_GLOBAL_URIS = {
    "mlflow.tracking._tracking_service.utils": "_tracking_uri",
    "mlflow.tracking._model_registry.utils": "_registry_uri",
}
_PROFILE = "DATABRICKS_CONFIG_PROFILE"  # Databricks' files are reached with this profile alone.
_Settings = tuple[str | None, ...]  # The global URIs, and the profile
_lending = threading.Lock()
_lent: list[_Settings] = []  # The process's own, and then those of the calls under way
_hiding = threading.Lock()
_bar_makers: list[Any] = []  # MLflow's own, once for each transfer that is under way


def new_client(tracking_uri: str, registry_uri: str | None) -> tuple[Any, str]:
    """An MlflowClient, and the URI of the registry that it has chosen."""
    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri, registry_uri)
    # MLflow would read every version of a model, to rule out a prompt.
    client._raise_if_prompt = lambda name: None
    return client, str(getattr(client, "_registry_uri", registry_uri or tracking_uri))


@contextmanager
def hiding_database_setup() -> Iterator[None]:
    """MLflow 3.1 says that it creates and migrates tables whenever a process opens a database."""
    logs = [
        logging.getLogger(each) for each in ("mlflow.store.db.utils", "alembic.runtime.migration")
    ]

    def is_trouble(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    for log in logs:
        log.addFilter(is_trouble)
    try:
        yield
    finally:
        for log in logs:
            log.removeFilter(is_trouble)


def close_database(client: Any) -> None:
    with suppress(AttributeError):
        client._tracking_client.store.engine.dispose()


def active_experiment_id() -> str | None:
    """What `mlflow.set_experiment` has chosen in this process."""
    return getattr(sys.modules.get(_FLUENT), "_active_experiment_id", None)


def any_thread_has_a_run() -> bool:
    """`mlflow.active_run` sees only its own thread."""
    stack = getattr(sys.modules.get(_FLUENT), "_active_run_stack", None)
    return stack is not None and any(stack.get_all_thread_values().values())


@contextmanager
def lending_experiment(experiment_id: str) -> Iterator[None]:
    """MLflow 3.1's SQL store files a model's metrics under the process's active experiment."""
    if not hasattr(sys.modules.get("mlflow.store.tracking.sqlalchemy_store"), "_get_experiment_id"):
        yield
        return
    fluent: Any = sys.modules[_FLUENT]
    before = active_experiment_id()
    fluent._active_experiment_id = experiment_id
    try:
        yield
    finally:
        fluent._active_experiment_id = before


@contextmanager
def lending_uris(tracking_uri: str, registry_uri: str) -> Iterator[None]:
    """Make a store the global one for a block, for code that ignores the URIs of its client.

    SageMaker's plugin signs with the global tracking URI, and the file stores of Azure ML and
    Databricks find their workspace by it. `set_tracking_uri` would also reset the user's tracing
    and their environment, so the variables behind it are set instead.
    """
    with _lending:
        if not _lent:
            uris = (getattr(sys.modules.get(m), name, None) for m, name in _GLOBAL_URIS.items())
            _lent.append((*uris, os.environ.get(_PROFILE)))
        named = re.fullmatch(r"databricks://([^:]+)", tracking_uri)
        ours = tracking_uri, registry_uri, named[1] if named else _lent[0][-1]
        _lent.append(ours)
        _apply(ours)
    try:
        yield
    finally:
        with _lending:
            del _lent[_lent.index(ours, 1)]
            _apply(_lent[-1])
            if len(_lent) == 1:
                _lent.clear()


def _apply(settings: _Settings) -> None:
    *uris, profile = settings
    for (module, name), uri in zip(_GLOBAL_URIS.items(), uris, strict=True):
        if module in sys.modules:
            setattr(sys.modules[module], name, uri)
    if profile is None:
        os.environ.pop(_PROFILE, None)
    else:
        os.environ[_PROFILE] = profile


@contextmanager
def hiding_file_counts() -> Iterator[None]:
    """Draw no bar that counts files in a block, unless the user has set MLflow's variable for it.

    MLflow draws one for any folder, however small. Its bars of bytes, for files of 500 MB and
    more, stay. The variable would turn those off too.
    """
    bars: Any = getattr(sys.modules.get("mlflow.utils.file_utils"), "ArtifactProgressBar", None)
    if "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR" in os.environ or not hasattr(bars, "set_pbar"):
        yield
        return

    def draw_only_bytes(bar: Any) -> None:
        if "unit" in getattr(bar, "kwargs", ()):
            draw(bar)

    with _hiding:
        draw = _bar_makers[0] if _bar_makers else bars.set_pbar
        _bar_makers.append(draw)
        bars.set_pbar = draw_only_bytes
    try:
        yield
    finally:
        with _hiding:
            _bar_makers.pop()
            if not _bar_makers:
                bars.set_pbar = draw


def artifact_repository(uri: str, tracking_uri: str) -> Any:
    """The files under an artifact URI. MLflow 3.1 would look for them in the global store."""
    from mlflow.store.artifact import artifact_repository_registry as registry
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

    def takes_a_store(function: Any) -> bool:
        return not {"tracking_uri", "kwargs"}.isdisjoint(inspect.signature(function).parameters)

    build = registry.get_registered_artifact_repositories().get(urlsplit(uri).scheme)
    if takes_a_store(registry.get_artifact_repository):
        if build and not takes_a_store(build):  # Azure ML's plugin, up to 1.60
            return build(uri)
        return registry.get_artifact_repository(uri, tracking_uri=tracking_uri)
    if uri.startswith("mlflow-artifacts:"):
        uri = MlflowArtifactsRepository.resolve_uri(uri, tracking_uri)
    return registry.get_artifact_repository(uri)


def ask_server_once(uri: str, timeout: int) -> Any:
    """The reply to one harmless request, with the login that MLflow would use. Else None."""
    try:
        from mlflow.utils.credentials import get_default_host_creds
        from mlflow.utils.rest_utils import http_request
    except ImportError:
        return None
    return http_request(
        get_default_host_creds(uri),
        "/api/2.0/mlflow/experiments/get",
        "GET",
        params={"experiment_id": "0"},
        max_retries=0,
        timeout=timeout,
        raise_on_status=False,
    )


def databricks_user(uri: str) -> str | None:
    """The user's name in a Databricks workspace. None if it will not tell."""
    try:
        from mlflow.utils.databricks_utils import get_databricks_host_creds
        from mlflow.utils.rest_utils import http_request, verify_rest_response
    except ImportError:
        return None
    route = "/api/2.0/preview/scim/v2/Me"
    reply = http_request(get_databricks_host_creds(uri), route, "GET")
    # Databricks' client turns a 404 that has no code into a 500, and quotes it.
    if reply.status_code in (400, 403, 404) or "< 404 " in reply.text:
        return None
    return verify_rest_response(reply, route).json().get("userName") or None


def databricks_login(uri: str) -> dict[str, str]:
    """This process's login as variables for another. One of the command line's kind has none."""
    with suppress(Exception):  # Each kind of login fails in its own way.
        from mlflow.utils.databricks_utils import get_databricks_env_vars

        return dict(get_databricks_env_vars(uri))
    return {}
