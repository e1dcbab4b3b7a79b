"""What an error means for delivery, and how it is put to the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rl_tracking.errors import RLTrackingError
from rl_tracking.store import BlockedError, RejectedError, UnavailableError
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import error_text

E = TypeVar("E", bound=BaseException)


def cause_of(error: BaseException | None, kind: type[E]) -> E | None:
    """The error of this kind that an error is, or was raised from."""
    while error is not None and not isinstance(error, kind):
        error = error.__cause__
    return error


def is_outage(error: BaseException) -> bool:
    """Whether the whole store fails, so that no event is to blame. The lane then waits."""
    return bool(cause_of(error, UnavailableError) or cause_of(error, BlockedError))


@contextmanager
def on_failure(handle: Callable[[Exception], object]) -> Iterator[None]:
    """End a block at its error, which `handle` gets. An outage goes on to the lane instead."""
    try:
        yield
    except Exception as error:
        if is_outage(error):
            raise
        handle(error)


def retry_after(error: BaseException) -> float:
    """The seconds that the server asked us to wait."""
    cause = cause_of(error, UnavailableError)
    return cause.retry_after if cause else 0


def explain(error: BaseException) -> str:
    """An error as a sentence. One that was not raised on purpose shows its type."""
    return masked(error_text(error, plain=RLTrackingError)).strip().removesuffix(".") + "."


def why_not_sent(what: str, error: BaseException) -> str:
    """A sentence that blames MLflow only for its own refusals, and not for a full disk or a bug."""
    if cause_of(error, RejectedError):
        return f"MLflow rejected {what}: {explain(error)}"
    return f"Sending {what} failed: {explain(error)}"
