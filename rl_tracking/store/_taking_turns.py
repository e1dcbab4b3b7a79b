"""One call at a time to a file store, which writes in place and has no locks of its own."""

from contextlib import AbstractContextManager
from typing import Any


class TakingTurns:
    """An object whose methods each run under a lock."""

    def __init__(self, target: Any, lock: AbstractContextManager[Any]) -> None:
        self._target, self._lock = target, lock

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not callable(member):
            return member

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return member(*args, **kwargs)

        return call
