"""Ends a batch whose env has stopped answering, however long a healthy episode may take."""

import faulthandler
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rl_tracking.evaluation.workers._stopwatch import own_time

_SECONDS_TO_UNWIND = 5


class Hung(BaseException):
    """An env has stopped answering. It is no Exception, so that the env cannot swallow it."""


class Watchdog:
    """Raises `Hung` after `timeout` seconds with no `feed`.

    Native code can ignore that signal, so a little later the process exits, and is replaced.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._slack = timeout / 10  # Arming starts a thread, so it is not done at every step.
        self._signals = (
            hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
        )

    def __enter__(self) -> "Watchdog":
        if self._signals:
            signal.signal(signal.SIGALRM, self._raise_hung)
        self._arm()
        return self

    def __exit__(self, *_: Any) -> None:
        if self._signals:
            signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def patient(self, seconds: float) -> Iterator[None]:
        """Allow a block at least so many seconds."""
        usual, self._timeout = self._timeout, max(self._timeout, seconds)
        self._arm()
        try:
            yield
        finally:
            self._timeout = usual
            self._arm()

    def feed(self) -> None:
        if time.monotonic() - self._armed_at > self._slack:
            self._arm()

    def _arm(self) -> None:
        self._armed_at, self._own_time = time.monotonic(), own_time()
        self._ring_in(self._timeout + self._slack)

    def _ring_in(self, limit: float) -> None:
        if self._signals:
            signal.setitimer(signal.ITIMER_REAL, limit)
        faulthandler.dump_traceback_later(
            limit + _SECONDS_TO_UNWIND, exit=True, file=sys.__stderr__ or 2
        )

    def _raise_hung(self, _: int, frame: FrameType | None) -> None:
        if (left := self._timeout - (own_time() - self._own_time)) > 0:
            self._ring_in(left + self._slack)  # Other processes had the CPU.
            return
        where = f" in {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        raise Hung(
            f"The env hung{where}: no step finished in {self._timeout:g} s. "
            "If it is only slow, raise step_timeout."
        )
