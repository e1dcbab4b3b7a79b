"""Waiting out faults, in two layers.

A lane sends an event again until it is through. But that may take hundreds of requests, and on a
flaky or rate-limited server one of them would always fail. So each is first retried in place.
"""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from rl_tracking.delivery._faults import retry_after
from rl_tracking.store import UnavailableError

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_FINAL_PAUSE_S = 0.1, 30, 3
_TRIES_IN_PLACE = 4
_SECONDS_IN_PLACE = 10.0


class Retries:
    """A sender's retries in place, and the events that cut its pauses short."""

    def __init__(self, training_done: threading.Event) -> None:
        self.training_done = training_done  # Set once training is over, and someone may be waiting.
        self.stop = threading.Event()
        self.answered_at = time.monotonic()

    def call(self, function: Callable[[], T]) -> T:
        """Call a function, and again for a few seconds while the store is unavailable.

        Around several requests, this retries only those that may not be repeated alone.
        """
        deadline, failures = time.monotonic() + _SECONDS_IN_PLACE, 0
        while True:
            try:
                result = function()
            except UnavailableError as error:
                failures += 1
                is_late = self.stop.is_set() or time.monotonic() + error.retry_after > deadline
                if error.was_retried or is_late or failures == _TRIES_IN_PLACE:
                    error.was_retried = True
                    raise
                self.pause(failures, error)
            else:
                self.answered_at = time.monotonic()
                return result

    def pause(self, failures: int, error: Exception) -> None:
        """Wait after some failures in a row. Unlike a sleep, the end of training cuts it short."""
        not_before = time.monotonic() + retry_after(error)
        seconds = _FIRST_PAUSE_S * (2 ** min(failures - 1, 20) + random.random())
        if self.training_done.is_set():
            self.stop.wait(min(seconds, _LONGEST_FINAL_PAUSE_S))
        else:
            self.training_done.wait(min(seconds, _LONGEST_PAUSE_S))
        self.stop.wait(not_before - time.monotonic())


class Schedule:
    """When something that was refused gets its next try. Each pause is twice the last."""

    def __init__(self, first_s: float, longest_s: float = 600) -> None:
        self._pause, self._longest = first_s, longest_s
        self._due = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def postpone(self, at_least_s: float = 0) -> None:
        self._due = time.monotonic() + max(self._pause, at_least_s)
        self._pause = min(2 * self._pause, self._longest)
