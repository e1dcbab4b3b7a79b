"""What an error means: try again, wait for the user, or set the event aside and go on."""

import errno
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from enum import Enum
from http.client import HTTPConnection, HTTPResponse
from typing import Any, TypeVar

from rl_tracking.errors import RLTrackingError
from rl_tracking.store import ALLOW_THE_HOST, CREDENTIALS, UNKNOWN_HOST, error_code, quota_error
from rl_tracking.utils.secrets import masked

T = TypeVar("T")

BLOCKED = "blocked"  # Begins the cause of a warning that the store takes nothing.
# By name, since requests, urllib3, SQLAlchemy and each cloud's library have their own classes.
_NETWORK_ERRORS = {
    *("ConnectionError", "ChunkedEncodingError", "HTTPClientError", "IncompleteRead"),
    *("ProtocolError", "ServiceRequestError", "ServiceResponseError", "Timeout", "TimeoutError"),
    *("TransportError", "gaierror"),
}
_NETWORK_ERRNOS = {errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ESTALE}
_NO_CONNECTION = re.compile(r"Failed to establish a new connection: \[\w+ -?\d+\] ([\w ]+)")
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
_FIXES = {
    "Unable to locate credentials": (
        "The experiment keeps its files on S3: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    ),
    "mlflow-artifacts": (
        "If the experiment was made through a server, only that server can store its files: give "
        "its http:// address as tracking_uri, or use another experiment."
    ),
}
_LONGEST_MESSAGE = 4000  # A database's error may quote a whole batch.
_reply = threading.local()


class Fault(Enum):
    """What an error means for delivery."""

    PASSING = "passing"  # The network, the server or the database is down or busy.
    BLOCKED = "blocked"  # Nothing is taken until the user mends a credential or a setting.
    REJECTED = "rejected"  # This request is refused, but others may be taken.


class BlockedError(RLTrackingError):
    """Nothing can be sent until the user acts."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _reply_to(error: BaseException) -> tuple[int | None, str | None]:
    """The status and Retry-After behind an error. They stay with it, should it change threads."""
    noted = (vars(cause).get("_rl_tracking_reply") for cause in _causes(error))
    reply = next(filter(None, noted), getattr(_reply, "latest", (None, None)))
    vars(error)["_rl_tracking_reply"] = reply
    return reply


def _status(error: BaseException) -> int:
    """The HTTP status of the failed request, or 0. Clouds' libraries use threads of their own."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
        if isinstance(status := getattr(response, "status_code", None), int):
            return status
    return _reply_to(error)[0] or 0


def classify(error: BaseException) -> Fault:
    _reply_to(error)
    status, causes = _status(error), list(_causes(error))
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    codes = {error_code(cause) for cause in causes}
    if isinstance(error, BlockedError) or "SSLCertVerificationError" in kinds:
        return Fault.BLOCKED
    if "OperationalError" in kinds:
        return Fault.BLOCKED if _BROKEN_DATABASE.search(str(error)) else Fault.PASSING
    if quota_error(error):
        return Fault.REJECTED
    can_pass = (
        status >= 500
        or status in (408, 429)
        or kinds & _NETWORK_ERRORS
        or any(getattr(cause, "errno", None) in _NETWORK_ERRNOS for cause in causes)
        or codes.intersection(_BUSY_CODES)
        or ("BAD_REQUEST" in codes and _BUSY_DATABASE.search(str(error)))
    )
    return Fault.PASSING if can_pass else Fault.REJECTED


def is_about_credentials(error: BaseException) -> bool:
    """Whether MLflow's server answered 401 or 403. A cloud's storage has credentials of its own."""
    by_cloud = any(isinstance(getattr(c, "response", None), dict) for c in _causes(error))
    return _status(error) in (401, 403) and not by_cloud


def explain(error: BaseException) -> str:
    """The error's own message as a sentence, and the fix where the message names none."""
    text = masked(str(quota_error(error) or error).strip() or repr(error))
    text = (found[1] if (found := _NO_CONNECTION.search(text)) else text)[:_LONGEST_MESSAGE]
    fixes = [fix for sign, fix in _FIXES.items() if sign in text and _status(error) < 400]
    if is_about_credentials(error):
        fixes.append(ALLOW_THE_HOST if UNKNOWN_HOST in text else CREDENTIALS)
    return " ".join([text.removesuffix(".") + ".", *fixes])


def retry_after(error: BaseException) -> float:
    """The seconds that the server asked us to wait."""
    header = _reply_to(error)[1] or "0"
    with suppress(ValueError, TypeError):
        seconds = int(header) if header.isdigit() else None
        if seconds is None:
            return min(3600, max(0, parsedate_to_datetime(header).timestamp() - time.time()))
        return min(3600, seconds)
    return 0


def forget_reply() -> None:
    _reply.latest = None, None


def keeping_reply(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function, whose error then keeps the reply that caused it."""
    forget_reply()
    try:
        return function(*args, **kwargs)
    except Exception as error:
        _reply_to(error)
        raise


@contextmanager
def watching_replies() -> Iterator[None]:
    """Note each reply's status and Retry-After, which MLflow's exceptions leave out.

    Letting MLflow retry would honour the header too, but would also create runs twice.
    """
    original = HTTPConnection.getresponse

    def getresponse(connection: HTTPConnection) -> HTTPResponse:
        forget_reply()
        response = original(connection)
        _reply.latest = response.status, response.getheader("Retry-After")
        return response

    HTTPConnection.getresponse = getresponse  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        HTTPConnection.getresponse = original  # type: ignore[method-assign]
