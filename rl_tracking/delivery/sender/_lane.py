"""What both lanes share: a loop that sends step by step, waits out faults and knows its state.

Each lane has a cursor and a thread, so uploads hold up no metric. Runs go in their order, and files
by their urgency.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from rl_tracking.delivery._faults import cause_of, explain, on_failure
from rl_tracking.delivery.journal._events import Event, decode, lane_of, salvage
from rl_tracking.delivery.journal._journal import Cursor, Journal, Sweep
from rl_tracking.delivery.journal._rejected import Rejected
from rl_tracking.delivery.journal._status import note_why_it_waits
from rl_tracking.delivery.sender._connection import Connection, Runs
from rl_tracking.store import UnavailableError
from rl_tracking.utils.notices import Notices


@dataclass(frozen=True)
class Delivery:
    """The parts of one sender that its lanes work with."""

    journal: Journal
    sweep: Sweep
    model_name: str | None  # Overrules the model that events name
    store: Connection
    runs: Runs
    rejected: Rejected
    notices: Notices
    complete: threading.Event  # Set once the journal has its last event.
    is_training: threading.Event  # Set if that is only the last so far, as a `sync` may find.
    report_fault: Callable[[BaseException, int], None]  # Also takes the failures in a row.
    gather_s: float  # How long a lane with nothing to send waits, while training runs

    def or_warn(self, what_is_lost: str, cause: str) -> AbstractContextManager[None]:
        """Turn a block's error into a warning, unless it is an outage."""
        warn = self.notices.warn
        return on_failure(lambda error: warn(f"{what_is_lost}: {explain(error)}", cause))


@dataclass(frozen=True)
class Line:
    """One line of a journal: its events, and its bytes if it is damaged."""

    events: list[Event]
    damaged: bytes | None
    end: Cursor
    size: int


def read_lines(journal: Journal, lane: str, cursor: Cursor) -> Iterator[Line]:
    for line, segment, offset in journal.lines(lane, cursor):
        try:
            events, damaged = [decode(line)], None
        except ValueError:
            # A line without its end was torn by a kill, and was never an event.
            events, damaged = salvage(line), line if line.endswith(b"\n") else None
        events = [event for event in events if lane_of(event) == lane]
        yield Line(events, damaged, Cursor(segment, offset), len(line))


class Lane(ABC):
    """One of a sender's two threads, which sends its share of the journal step by step."""

    def __init__(self, delivery: Delivery) -> None:
        self.sent = 0
        self.failing_since: float | None = None
        self.allowance_s = 0.0  # How long the request under way may rightly take
        self.is_idle = False
        self.has_ended = False
        self.is_delivered = False
        self._delivery = delivery

    @abstractmethod
    def _step(self, is_complete: bool) -> bool:
        """Send something, and say whether more can be sent at once. It sets `is_delivered`."""

    def run(self) -> None:
        """Send until all is delivered, the sender stops, or the store refuses for good.

        A store that refuses everything is asked again while training lasts, and once after.
        """
        retries, failures = self._delivery.store.retries, 0
        try:
            while not (self.is_delivered or self.has_ended or retries.stop.is_set()):
                is_complete = self._delivery.complete.is_set()
                try:
                    self.is_idle = not self._step(is_complete)
                except Exception as error:
                    failures += 1
                    self._note_failure()
                    self._delivery.report_fault(error, failures)
                    if is_complete and not cause_of(error, UnavailableError):
                        return
                    retries.pause(failures, error)
                    continue
                failures = 0
                if self.is_idle and retries.training_done.is_set():
                    retries.stop.wait(0.02)
                elif self.is_idle:
                    retries.training_done.wait(self._delivery.gather_s)
        finally:
            self.has_ended = True

    def _note_failure(self) -> None:
        self.failing_since = self.failing_since or time.monotonic()

    def _note_progress(self, events: int) -> None:
        if self.failing_since or not self.sent:
            note_why_it_waits(self._delivery.journal, None)
        self.sent += events
        self.failing_since = None
