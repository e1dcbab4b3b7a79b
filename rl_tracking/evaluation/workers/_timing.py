"""Time that leaves out waiting, so that a busy machine gives the same result, only later."""

import faulthandler
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")
_SECONDS_TO_UNWIND = 5


def seconds_without_a_cpu() -> float:
    """How long this thread has been ready to run while others ran. Only Linux tells."""
    try:
        with _SCHEDULER_STATISTICS.open("rb", buffering=0) as file:
            return int(file.read(99).split()[1]) / 1e9
    except OSError:
        return 0.0


def own_time() -> float:
    return time.monotonic() - seconds_without_a_cpu()


class Stopwatch:
    """Runs with the monotonic clock, except for up to `most_waiting` seconds that are excused."""

    def __init__(self, most_waiting: float = math.inf) -> None:
        self.waiting_left = most_waiting
        self._excused, self._without_a_cpu = 0.0, seconds_without_a_cpu()

    def now(self) -> float:
        before, self._without_a_cpu = self._without_a_cpu, seconds_without_a_cpu()
        self.excuse(self._without_a_cpu - before)
        return time.monotonic() - self._excused

    def excuse(self, seconds: float) -> None:
        seconds = min(seconds, self.waiting_left)
        self._excused += seconds
        self.waiting_left -= seconds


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
        left = self._timeout - (own_time() - self._own_time)
        if left > 0:
            self._ring_in(left + self._slack)  # Other processes had the CPU.
            return
        where = f" in {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        raise Hung(
            f"The env hung{where}: no step finished in {self._timeout:g} s. "
            "If it is only slow, raise step_timeout."
        )
