"""Ctrl-C and SIGTERM, while the driver waits for other processes."""

import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


def own_process_group() -> dict[str, Any]:
    """Options for a child that Ctrl-C does not reach. The driver then waits for it."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


@contextmanager
def interruptible() -> Iterator[None]:
    """Let one Ctrl-C end the block, and no more. Tune's own handler would only take note of it."""
    previous = None
    with suppress(ValueError):  # Only the main thread gets signals.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGINT, previous)


@contextmanager
def terminable() -> Iterator[threading.Event]:
    """Let SIGTERM unwind the block, and then do what it would have done. The event tells of it."""
    received, previous = threading.Event(), None

    def unwind(number: int, _: object) -> None:
        received.set()
        raise SystemExit(128 + number)

    with suppress(ValueError):
        previous = signal.signal(signal.SIGTERM, unwind)
    try:
        yield received
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
        if received.is_set():
            signal.raise_signal(signal.SIGTERM)
