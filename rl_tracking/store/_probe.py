"""One quick question to a store, since MLflow waits minutes for one that is dead or mistyped."""

import os
from contextlib import suppress

import requests
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request
from tenacity import (
    retry,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_fixed,
)

from rl_tracking.errors import RLTrackingError
from rl_tracking.store._errors import ALLOW_THE_HOST, UNKNOWN_HOST
from rl_tracking.utils.secrets import masked

_TIMEOUT_S = 5
_NAME_ANOTHER = "or name another store with tracking_uri, --tracking-uri or MLFLOW_TRACKING_URI"


class UnreachableError(RLTrackingError, MlflowException):
    """The store does not answer. Programs that catch MLflow's own exception catch this too."""


def _timeout() -> int:
    return int(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT") or _TIMEOUT_S)


@retry(
    retry=retry_if_exception_type(UnreachableError),
    stop=stop_after_attempt(4) | stop_after_delay(3),
    wait=wait_fixed(0.5),
    reraise=True,
)
def probe_server(uri: str) -> None:
    """Raise unless an MLflow server answers. Any answer will do, even a refusal of our login."""
    try:
        reply = http_request(
            get_default_host_creds(uri),
            "/api/2.0/mlflow/experiments/get",
            "GET",
            params={"experiment_id": "0"},
            max_retries=0,
            timeout=_timeout(),
            raise_on_status=False,
        )
    except MlflowException as error:
        if isinstance(error.__cause__, requests.Timeout) or "timed out" in str(error):
            cause = f"nothing came in {_timeout()} s; MLFLOW_HTTP_REQUEST_TIMEOUT sets the wait"
        else:
            cause = str(error).rpartition("Caused by ")[2]
        raise _not_answering(uri, cause) from error
    if reply.status_code >= 500:
        raise _not_answering(uri, f"HTTP {reply.status_code}: {reply.text[:200]}")
    if reply.status_code == 403 and UNKNOWN_HOST in reply.text:
        raise UnreachableError(f"{masked(uri)} refuses us: {UNKNOWN_HOST}. {ALLOW_THE_HOST}")
    if reply.status_code in (200, 404):
        with suppress(ValueError):
            reply.json()
            return
        raise UnreachableError(
            f"What answers at {masked(uri)} is not an MLflow server. Give the address that "
            "`mlflow server` prints, without the path of a page."
        )


def _not_answering(uri: str, cause: str) -> UnreachableError:
    return UnreachableError(
        masked(
            f"The MLflow server at {uri} is not answering ({cause}). Check the address and that "
            f"`mlflow server` is running, {_NAME_ANOTHER}."
        )
    )


def probe_database(uri: str) -> None:
    import sqlalchemy

    takes_timeout = sqlalchemy.make_url(uri).get_driver_name() in (
        *("psycopg", "psycopg2", "pymysql", "mysqldb"),
    )
    options = {"connect_timeout": _TIMEOUT_S} if takes_timeout and "timeout" not in uri else {}
    engine = sqlalchemy.create_engine(uri, connect_args=options)
    try:
        sqlalchemy.inspect(engine).get_table_names()
    except sqlalchemy.exc.DBAPIError as error:
        raise UnreachableError(
            masked(
                f"The database {uri} cannot be opened ({str(error.orig).strip()}). Check the URI "
                f"and that the database is there, {_NAME_ANOTHER}."
            )
        ) from error
    finally:
        engine.dispose()
