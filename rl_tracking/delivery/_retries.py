"""Waiting out faults.

A lane sends a window again until it is through. But a window is hundreds of requests, and on a
flaky or rate-limited server one of them would always fail. So each is first retried where it is.
"""

import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rl_tracking.delivery._faults import Fault, classify, forget_reply, retry_after

T = TypeVar("T")

_FIRST_WAIT_S = 0.2
_LONGEST_WAIT_S = 30.0
_LONGEST_FINAL_WAIT_S = 3.0
_TRIES_IN_PLACE = 4
_SECONDS_IN_PLACE = 10.0
# If the reply to one of these is lost, its caller must look before it calls again.
_NOT_REPEATABLE = frozenset({"create_run", "create_model_version", "delete_model_version"})


def side_by_side(function: Callable[[T], None], items: Iterable[T], at_once: int = 3) -> None:
    """After an error, the items that have not begun are dropped."""
    pool = ThreadPoolExecutor(at_once)
    try:
        list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


class Retries:
    def __init__(self, hurry: threading.Event) -> None:
        self.hurry = hurry  # Set once training is over, and someone may be waiting.
        self.stop = threading.Event()

    def back_off(self, error: Exception, failures: int) -> None:
        not_before = time.monotonic() + retry_after(error)
        longest = _LONGEST_FINAL_WAIT_S if self.hurry.is_set() else _LONGEST_WAIT_S
        wait = min(longest, _FIRST_WAIT_S * 2 ** min(failures - 1, 10))
        (self.stop if self.hurry.is_set() else self.hurry).wait(random.uniform(wait / 2, wait))
        self.stop.wait(not_before - time.monotonic())

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        deadline, failures = time.monotonic() + _SECONDS_IN_PLACE, 0
        while True:
            forget_reply()
            try:
                return function(*args, **kwargs)
            except Exception as error:
                failures += 1
                in_time = time.monotonic() + retry_after(error) < deadline
                if (
                    classify(error) is not Fault.PASSING
                    or failures == _TRIES_IN_PLACE
                    or not in_time
                ):
                    raise
                self.back_off(error, failures)
                if self.stop.is_set():
                    raise


class RetryingClient:
    """An MlflowClient whose repeatable calls are retried."""

    def __init__(self, client: Any, retries: Retries) -> None:
        self._client = client
        self._retries = retries

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._client, name)
        is_repeatable = callable(member) and name not in _NOT_REPEATABLE
        return partial(self._retries.call, member) if is_repeatable else member

    def log_artifacts(self, run_id: str, folder: str, target: str | None = None) -> None:
        """To a server file by file, so that a fault does not cost those that are through."""
        if not self._client.tracking_uri.startswith("http"):  # A disk also keeps empty folders.
            self._retries.call(self._client.log_artifacts, run_id, folder, target)
            return

        def upload(file: Path) -> None:
            inside = Path(target or "", file.parent.relative_to(folder))
            self.log_artifact(run_id, str(file), inside.as_posix() if inside.parts else None)

        # An RLlib checkpoint is some forty small files, so round trips are most of its time.
        side_by_side(upload, sorted(path for path in Path(folder).rglob("*") if path.is_file()))
