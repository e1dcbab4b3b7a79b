"""The one way to speak to the user: `say` news, `warn` of trouble, or warn once through `Notices`.

Warnings are logged, since `-W error` would raise those of `warnings.warn` into training.
"""

import logging
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable, printable_line


def _as_text(record: logging.LogRecord) -> bool:
    """Keep the names and errors that a message quotes from steering the terminal."""
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logger = logging.getLogger("rl_tracking")
logger.addFilter(_as_text)


def say(line: str) -> None:
    """Tell the user something that is no trouble. Python's logging would hide that by default."""
    if logger.level <= logging.INFO and not logger.disabled and sys.stderr:
        with suppress(OSError, ValueError):
            print(f"rl_tracking: {printable_line(masked(line))}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    logger.warning("rl_tracking: %s", masked(message))


def log_traceback(secrets: Collection[str] = ()) -> None:
    """Show the exception that is being handled, to a user who has asked for debug logs."""
    if logger.isEnabledFor(logging.DEBUG):  # A fault may recur on every result.
        logger.debug("%s", masked(traceback.format_exc(), secrets))


class Notices:
    """Warns once per cause.

    In a process whose log the user does not read, `forward(message, cause)` passes warnings on.
    """

    def __init__(self, forward: Callable[[str, str], None] | None = None) -> None:
        self.secrets: set[str] = set()  # An exception's text may quote one.
        self._causes: set[str] = set()
        self._forward = forward

    def warn(self, message: str, cause: str | None = None) -> None:
        cause = cause or message
        if cause not in self._causes:
            self._causes.add(cause)
            self._emit(masked(message), cause)

    def _emit(self, message: str, cause: str) -> None:
        if self._forward:
            self._forward(message, cause)
        else:
            warn(message)

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        """Turn an exception into one warning, so that training goes on."""
        try:
            yield
        except Exception as error:
            kind, text = type(error).__name__, masked(str(error), self.secrets)
            log_traceback(self.secrets)
            self.warn(f"{doing} failed, and training goes on. {kind}: {text}", f"{doing}:{kind}")
