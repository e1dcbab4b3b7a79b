"""Waiting out faults.

A lane sends a window again until it is through. But a window is hundreds of requests, and on a
flaky or rate-limited server one of them would always fail. So each is first retried where it is.
"""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_when_event_set,
    wait_exponential,
    wait_random,
)

from rl_tracking.delivery._faults import (
    Fault,
    classify,
    forget_reply,
    is_about_credentials,
    keeping_reply,
    retry_after,
)
from rl_tracking.store import files_in, is_server

T = TypeVar("T")

_BACK_OFF = wait_exponential(0.1, max=30) + wait_random(0, 0.1)
_LONGEST_FINAL_WAIT_S = 3.0
_TRIES_IN_PLACE = 4
_SECONDS_IN_PLACE = 10.0
# If the reply to one of these is lost, its caller must look before it calls again.
_NOT_REPEATABLE = frozenset(
    {"create_run", "create_logged_model", "create_model_version", "delete_model_version"}
)


def side_by_side(function: Callable[[T], None], items: Iterable[T], at_once: int = 3) -> None:
    """Call a function on several items at once. After an error, the rest are dropped."""
    pool = ThreadPoolExecutor(at_once)
    try:
        list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _error_of(attempt: RetryCallState) -> BaseException:
    error = attempt.outcome and attempt.outcome.exception()
    assert isinstance(error, BaseException)
    return error


def _is_out_of_time(attempt: RetryCallState) -> bool:
    return (attempt.seconds_since_start or 0) + retry_after(_error_of(attempt)) > _SECONDS_IN_PLACE


class Retries:
    """A sender's retry loops, and the events that cut their pauses short."""

    def __init__(self, training_done: threading.Event) -> None:
        self.training_done = training_done  # Set once training is over, and someone may be waiting.
        self.stop = threading.Event()
        self.answered_at = time.monotonic()

    def _retrying(self, is_worth_it: Callable[[BaseException], bool], stop: Any) -> Retrying:
        def pause(attempt: RetryCallState) -> None:
            """Unlike a sleep, the end of training cuts this short."""
            not_before = time.monotonic() + retry_after(_error_of(attempt))
            if self.training_done.is_set():
                self.stop.wait(min(_BACK_OFF(attempt), _LONGEST_FINAL_WAIT_S))
            else:
                self.training_done.wait(_BACK_OFF(attempt))
            self.stop.wait(not_before - time.monotonic())

        return Retrying(
            retry=retry_if_exception(is_worth_it),
            stop=stop,
            before=lambda attempt: forget_reply(),
            before_sleep=pause,
            reraise=True,
        )

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a function, and again for a few seconds while its error can pass."""
        stop = stop_after_attempt(_TRIES_IN_PLACE) | stop_when_event_set(self.stop)
        retrying = self._retrying(
            lambda error: classify(error) is Fault.PASSING,
            lambda attempt: stop(attempt) or _is_out_of_time(attempt),
        )
        result = retrying(function, *args, **kwargs)
        self.answered_at = time.monotonic()
        return result

    def persist(
        self, function: Callable[[], T], goes_on_after: Callable[[BaseException], bool]
    ) -> T:
        """Call a function until it works, `goes_on_after` says no, or the sender stops."""
        return self._retrying(goes_on_after, stop_when_event_set(self.stop))(function)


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


class RetryingClient:
    """An MlflowClient whose repeatable calls are retried.

    `check_login` raises if the store refuses all requests. So nobody takes an expired token for a
    refusal of their own request, and goes on without it.
    """

    def __init__(self, client: Any, retries: Retries, check_login: Callable[[], None]) -> None:
        self._client = client
        self._retries = retries
        self._check_login = check_login

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._client, name)
        if not callable(member):
            return member

        def call(*args: Any, **kwargs: Any) -> Any:
            attempt = keeping_reply if name in _NOT_REPEATABLE else self._retries.call
            try:
                return attempt(member, *args, **kwargs)
            except Exception as error:
                if is_about_credentials(error):
                    self._check_login()
                raise

        return call

    def log_model_artifacts(self, model_id: str, folder: str) -> None:
        if is_server(self._client.tracking_uri):
            self.log_artifacts(model_id, folder)
        else:
            self._retries.call(self._client.log_model_artifacts, model_id, folder)

    def log_artifacts(self, run_id: str, folder: str, target: str | None = None) -> None:
        """Upload a folder; to a server file by file, so that a fault costs only one of them."""
        if not is_server(self._client.tracking_uri):  # A disk also keeps empty folders.
            self._retries.call(self._client.log_artifacts, run_id, folder, target)
            return

        def upload(pair: tuple[Path, PurePosixPath]) -> None:
            inside = PurePosixPath(target or "", pair[1].parent)
            self.log_artifact(run_id, str(pair[0]), str(inside) if inside.parts else None)

        # An RLlib checkpoint is some forty small files, so round trips are most of its time.
        side_by_side(upload, files_in(Path(folder)))
