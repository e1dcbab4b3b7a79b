"""What an error means for an event: try again, wait for the user, or set it aside."""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from enum import Enum
from http.client import HTTPConnection, HTTPResponse

from rl_tracking.errors import RLTrackingError
from rl_tracking.registry._client import error_code

_REFUSED = ("CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED", "UNAUTHENTICATED")
_REJECTED = (
    "BAD_REQUEST",
    "INVALID_PARAMETER_VALUE",
    "INVALID_STATE",
    "RESOURCE_ALREADY_EXISTS",
    "RESOURCE_DOES_NOT_EXIST",
)
# MLflow reports most of its database's troubles as BAD_REQUEST, these passing ones among them.
_DATABASE_TROUBLE = re.compile(
    r"QueuePool|InterfaceError|IntegrityError|UniqueViolation|InternalError|read-only|"
    r"connection (?:already|is|was) closed|transaction (?:has been|is) (?:rolled back|aborted)"
)
_reply = threading.local()


class Fault(Enum):
    PASSING = "passing"  # The server is down or busy.
    BLOCKED = "blocked"  # A credential or a setting is wrong; the events are fine.
    REJECTED = "rejected"  # This event will never be taken.


class BlockedError(RLTrackingError):
    """Nothing can be sent until the user acts."""


class NotYetError(RLTrackingError):
    """The event needs one that the other lane has not sent yet."""


def _reply_to(error: BaseException) -> tuple[int | None, str | None]:
    """The status and Retry-After behind an error. They stay with it, should it change threads."""
    latest = getattr(_reply, "latest", (None, None))
    reply: tuple[int | None, str | None] = vars(error).setdefault("_rl_tracking_reply", latest)
    return reply


def classify(error: BaseException) -> Fault:
    status, code = _reply_to(error)[0], error_code(error)
    if isinstance(error, BlockedError | ImportError) or code in _REFUSED or status in (401, 403):
        return Fault.BLOCKED
    if "password authentication failed" in str(error) or "Access denied for user" in str(error):
        return Fault.BLOCKED
    if status is not None and (status >= 500 or status in (408, 429)):
        return Fault.PASSING
    if code == "BAD_REQUEST" and _DATABASE_TROUBLE.search(str(error)):
        return Fault.PASSING
    if code in _REJECTED or status in (400, 413, 422):
        return Fault.REJECTED
    is_bad_event = isinstance(error, RLTrackingError | LookupError | TypeError | ValueError)
    if is_bad_event and not isinstance(error, NotYetError | json.JSONDecodeError):
        return Fault.REJECTED
    return Fault.PASSING  # When in doubt, keep the event.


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
