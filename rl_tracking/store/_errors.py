"""The store's typed errors, and the one place that reads those of MLflow and its hosts.

Naming them imports no MLflow, but those that a client raises are MlflowExceptions too. An error
that is not the store's, such as a KeyError or a full local disk, stays as it is.
"""

import errno
import logging
import re
import sys
import threading
import time
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from http.client import HTTPConnection, HTTPResponse
from typing import Any, cast

from rl_tracking.errors import RLTrackingError
from rl_tracking.utils.secrets import masked


class StoreError(RLTrackingError):
    """The store did not do what it was asked to. The message names the fix, if one is known."""

    error_code = "INTERNAL_ERROR"  # As MLflow's own exception had it
    retry_after = 0.0  # The seconds that the server asked us to wait


class UnavailableError(StoreError):
    """The network, the server or the database is down or busy. Only this can pass by itself."""

    was_retried = False  # Set by whoever gives up on it, so that retries do not multiply


class BlockedError(StoreError):
    """The store takes nothing until the user mends a setting or a credential."""


class RejectedError(StoreError):
    """This request is refused, but others may be taken."""


class MissingError(RejectedError):
    """The store has nothing of this name or number."""


class ExistsError(RejectedError):
    """The name is taken, or a file is there already and cannot be replaced."""


class UnsupportedError(RejectedError):
    """The store does not know the request at all."""


class QuotaError(RejectedError):
    """A run or an experiment is full."""


class CredentialsError(RejectedError):
    """MLflow's server answered 401 or 403. A cloud's storage has credentials of its own."""


class ForbiddenError(CredentialsError):
    """The answer was 403. Without a default permission, a missing model gets that too."""


INVALID = "INVALID_PARAMETER_VALUE"
UNKNOWN_HOST = "Invalid Host header"  # With a 403, from `mlflow server`
ALLOW_THE_HOST = (
    "The server does not know the name by which you reach it. Start `mlflow server` with "
    "`--allowed-hosts HOST:PORT`, as they stand in your tracking URI."
)
CREDENTIALS = (
    "Check the credentials (MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD, or those of your cloud) and what they allow."
)
_FIXES = {
    "Unable to locate credentials": (
        "The experiment keeps its files on S3: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    ),
    "mlflow-artifacts": (
        "If the experiment was made through a server, only that server can store its files: give "
        "its http:// address as tracking_uri, or use another experiment."
    ),
}
_BY_CODE: dict[str, type[StoreError]] = {
    "ENDPOINT_NOT_FOUND": UnsupportedError,
    "FEATURE_DISABLED": UnsupportedError,
    "NOT_IMPLEMENTED": UnsupportedError,
    "NOT_FOUND": MissingError,
    "RESOURCE_DOES_NOT_EXIST": MissingError,
    "ALREADY_EXISTS": ExistsError,
    "RESOURCE_ALREADY_EXISTS": ExistsError,
    "PERMISSION_DENIED": ForbiddenError,
    "CUSTOMER_UNAUTHORIZED": CredentialsError,
    "UNAUTHENTICATED": CredentialsError,
}
_NO_ROUTE = re.compile(
    r"'error': '404 Not Found'"  # GitLab's answer has no code.
    r"|< 404 (?i:Not Found)"  # Nor has a plain page, once Databricks' client has read it.
    r"|Method '\w+' is unsupported for models"  # MLflow's clients for Databricks
)
_CONFLICT = re.compile(r"Resource Conflict|\b409 Client Error")  # Azure ML's is a bare Exception.
# By name, since requests, urllib3, SQLAlchemy and each cloud's library have their own classes.
_NETWORK_ERRORS = {
    *("ConnectionError", "ChunkedEncodingError", "HTTPClientError", "IncompleteRead"),
    *("ProtocolError", "ServiceRequestError", "ServiceResponseError", "Timeout", "TimeoutError"),
    *("RetryError", "TransportError", "gaierror"),
}
_NETWORK_ERRNOS = {errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ESTALE}
_NO_CONNECTION = re.compile(r"Failed to establish a new connection: \[\w+ -?\d+\] ([\w ]+)")
_QUOTED_STATUS = re.compile(r"API request to endpoint \S+ failed with error code (\d+)")
_BUSY_CODES = ("REQUEST_LIMIT_EXCEEDED", "TEMPORARILY_UNAVAILABLE")
# MLflow reports most of its database's troubles as BAD_REQUEST, these passing ones among them.
_BUSY_DATABASE = re.compile(
    r"QueuePool|InterfaceError|IntegrityError|UniqueViolation|InternalError|read-only|"
    r"connection (?:already|is|was) closed|transaction (?:has been|is) (?:rolled back|aborted)"
)
# Drivers raise one OperationalError for a busy database and for these, which last.
_BROKEN_DATABASE = re.compile(
    r"authentication failed|no password supplied|Access denied|does not exist|Unknown database|"
    r"readonly database|unable to open|no such (?:table|column)|disk is full|disk I/O error"
)
_QUOTA_CODES = ("QUOTA_EXCEEDED", "RESOURCE_EXHAUSTED", "RESOURCE_LIMIT_EXCEEDED")
_OF_A_RUN = re.compile(r"(?i)(?<= )(?:metric|param(?:eter)?|tag|step|run)s?\b(?!/)")
_OF_A_LIMIT = re.compile(r"(?i) (?:quota|limit|maximum|exceed)")
_OF_A_RATE = re.compile(r"(?i)\brate\b|requests|per (?:second|minute)")
_LONGEST_MESSAGE = 4000  # A database's error may quote a whole batch.
_LONGEST_WAIT_S = 3600


class _LatestReply(threading.local):
    status = 0
    retry_after = "0"


_reply = _LatestReply()


@contextmanager
def watching_replies() -> Iterator[None]:
    """Note each reply's status and Retry-After, which MLflow's exceptions leave out.

    Letting MLflow retry would honour the header too, but would also create runs twice.
    """
    original = HTTPConnection.getresponse

    def getresponse(connection: HTTPConnection) -> HTTPResponse:
        vars(_reply).clear()
        response = original(connection)
        _reply.status, _reply.retry_after = response.status, response.getheader("Retry-After", "0")
        return response

    HTTPConnection.getresponse = getresponse  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        HTTPConnection.getresponse = original  # type: ignore[method-assign]


def store_error(kind: type[StoreError], message: str) -> StoreError:
    """An error of this kind, which programs that catch MLflow's own exception catch too."""
    return _also_mlflows(cast(Hashable, kind))(masked(message))


@cache
def _also_mlflows(kind: Any) -> type[StoreError]:
    from mlflow.exceptions import MlflowException

    def reduce(error: StoreError) -> tuple[Any, ...]:  # Pickle finds no such class by its name.
        return store_error, (kind, str(error)), vars(error)

    members = {"__module__": __name__, "__reduce__": reduce}
    return type(kind.__name__, (kind, MlflowException), members)


@contextmanager
def _without_logged_tracebacks() -> Iterator[None]:
    """MLflow logs a database's error with its traceback and SQL, and then raises it as well."""
    logger, thread = logging.getLogger("mlflow.store.db.utils"), threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or not record.exc_info

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@contextmanager
def typed_errors(*, is_lookup: bool = False, databases: Collection[str] = ()) -> Iterator[None]:
    """Raise the store's errors of a block as typed ones.

    If it `is_lookup`, an invalid value is a missing thing: MLflow says that of an unused alias.
    `databases` are the URIs to name if SQLite cannot write, since it does not say where.
    """
    vars(_reply).clear()
    try:
        with _without_logged_tracebacks():
            yield
    except RLTrackingError:
        raise
    except Exception as error:
        kind = kind_of(error)
        if kind is None:
            raise
        if is_lookup and kind is RejectedError and _code(error) == INVALID:
            kind = MissingError
        typed = store_error(kind, _message(error, kind, databases))
        typed.error_code = _code(error) or typed.error_code
        typed.retry_after = _seconds_in(_reply.retry_after)
        raise typed from error


def kind_of(error: Exception) -> type[StoreError] | None:
    """What an error from a request means. None if the store is not its cause."""
    text, causes, status = str(error), _causes(error), _status(error)
    classes = {each.__name__ for cause in causes for each in type(cause).__mro__}
    codes = {_code(cause) for cause in causes}
    if "SSLCertVerificationError" in classes:
        return BlockedError
    if "OperationalError" in classes:
        return BlockedError if _BROKEN_DATABASE.search(text) else UnavailableError
    if _quota_cause(error):
        return QuotaError
    if isinstance(error, NotImplementedError) or _NO_ROUTE.search(text):
        return UnsupportedError
    if _code(error) in _BY_CODE:
        return _BY_CODE[_code(error)]
    if _CONFLICT.search(text):
        return ExistsError
    if (
        status >= 500
        or status in (408, 429)
        or classes & _NETWORK_ERRORS
        or any(getattr(cause, "errno", None) in _NETWORK_ERRNOS for cause in causes)
        or codes.intersection(_BUSY_CODES)
        or ("BAD_REQUEST" in codes and _BUSY_DATABASE.search(text))
    ):
        return UnavailableError
    is_from_a_cloud = any(isinstance(getattr(cause, "response", None), dict) for cause in causes)
    if status in (401, 403) and not is_from_a_cloud:
        return ForbiddenError if status == 403 else CredentialsError
    is_pythons = type(error).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_pythons and type(error) is not Exception and status < 400:
        return None
    return RejectedError


def _code(error: BaseException) -> str:
    return str(getattr(error, "error_code", None) or "")


def _causes(error: BaseException) -> list[BaseException]:
    """An error and those behind it, but for an earlier request's that was being handled."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes and not isinstance(cause, StoreError):
        causes.append(cause)
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return causes


def _status(error: BaseException) -> int:
    """The HTTP status of the failed request, or 0. Clouds' libraries use threads of their own."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
        status = getattr(response, "status_code", None)
        if isinstance(status, int):
            return status
    quoted = _QUOTED_STATUS.search(str(error))
    return _reply.status or (int(quoted[1]) if quoted else 0)


def _quota_cause(error: BaseException) -> BaseException | None:
    """The error, or its cause, that says a run or an experiment is full.

    That may come as 429, which Databricks' client retries until it times out. No waiting cures it.
    """
    for cause in _causes(error):
        text = str(cause)
        is_full = _OF_A_RUN.search(text) and _OF_A_LIMIT.search(text)
        if _code(cause) in _QUOTA_CODES and is_full and not _OF_A_RATE.search(text):
            return cause
    return None


def _message(error: Exception, kind: type[StoreError], databases: Collection[str]) -> str:
    """The error's own message as a sentence, and the fix where the message names none."""
    text = masked(str(_quota_cause(error) or error).strip() or repr(error))
    if found := _NO_CONNECTION.search(text):
        text = f"No connection: {found[1]}"
    if "OperationalError" in text:  # The statement is not to blame.
        text = text.partition("\n[SQL: ")[0]
    if "readonly database" in text and databases:
        return (
            f"The database {' or '.join(databases)} is read-only. Make the file and its folder "
            "writable, or run this as a user who may write to them."
        )
    fixes = [fix for sign, fix in _FIXES.items() if sign in text and _status(error) < 400]
    if issubclass(kind, CredentialsError):
        fixes.append(ALLOW_THE_HOST if UNKNOWN_HOST in text else CREDENTIALS)
    return " ".join([text[:_LONGEST_MESSAGE].removesuffix(".") + ".", *fixes])


def _seconds_in(retry_after: str) -> float:
    with suppress(ValueError, TypeError):
        if retry_after.isdigit():
            return min(_LONGEST_WAIT_S, int(retry_after))
        seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        return min(_LONGEST_WAIT_S, max(0, seconds))
    return 0
