"""The messages between the driver and its sender process, and the pipes that carry them."""

import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from rl_tracking.delivery.journal._journal import Overflow
from rl_tracking.delivery.sender._playoffs import Holding, Rival, RivalRequest

GAVE_UP = 3  # The sender's exit code when it stops with events left
BLOCKED = "blocked"  # Begins the cause of a warning that the store takes nothing.
_GREETING = b"rl_tracking channel\n"


@dataclass(frozen=True)
class Request:
    """The driver asks for something that only MLflow has."""

    number: int
    content: RivalRequest


@dataclass(frozen=True)
class Finish:
    """The driver's last message, with the events that it had no space for."""

    overflow: Overflow


@dataclass(frozen=True)
class Answer:
    """The sender's answer to the request of this number."""

    number: int
    content: Rival


@dataclass(frozen=True)
class Notice:
    """A warning of the sender's. The user reads only the driver's log."""

    message: str
    cause: str


@dataclass(frozen=True)
class RunCreated:
    """The outermost run has its first tags."""

    run_id: str


@dataclass(frozen=True)
class Progress:
    """The events sent since the last such message. It also shows that the sender lives."""

    events: int


@dataclass(frozen=True)
class Report:
    """The sender's last message."""

    holdings: Sequence[Holding]


Message = Request | Finish | Answer | Notice | RunCreated | Progress | Report


class Channel:
    """One end of two pipes that carry pickled messages. Any thread may send, and one receives.

    They are the sender's standard streams, which are the only ones that a child inherits on every
    system. What Python prints to them as it starts comes before the greeting, and is skipped.
    """

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._sending = threading.Lock()
        self._write(_GREETING)

    def send(self, message: Message) -> None:
        self._write(pickle.dumps(message))

    def _write(self, data: bytes) -> None:
        with self._sending, suppress(OSError, ValueError):  # The other end may be dead.
            self._outgoing.write(data)
            self._outgoing.flush()

    def __iter__(self) -> Iterator[Message]:
        """The messages until the other end is gone. A kill may have cut its last one short."""
        with suppress(EOFError, pickle.UnpicklingError, OSError, ValueError):
            if any(line.endswith(_GREETING) for line in self._incoming):
                while True:
                    yield pickle.load(self._incoming)
