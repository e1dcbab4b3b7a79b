"""Warnings inside a trial, which wait for a result to carry them to the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from rl_tracking.utils.text import error_text


class Outbox:
    """Keeps one message for each cause."""

    def __init__(self) -> None:
        self._causes: set[str] = set()
        self._waiting: list[tuple[str, str]] = []

    def add(self, message: str, cause: str | None = None) -> None:
        if (cause := cause or message) not in self._causes:
            self._causes.add(cause)
            self._waiting.append((cause, message))

    def add_failure(self, what: str, error: Exception) -> None:
        self.add(f"{what} failed, and training goes on. {error_text(error)}", what)

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add_failure(what, error)

    def take(self) -> list[tuple[str, str]]:
        """The cause and the message of each that came since the last call."""
        waiting, self._waiting = self._waiting, []
        return waiting
