"""Time that leaves out waiting, so that a busy machine gives the same result, only later."""

import math
import time
from pathlib import Path

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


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
