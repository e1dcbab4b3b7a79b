"""What both lanes share: a loop that sends step by step, waits out faults and knows its state."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from rl_tracking.delivery._faults import Fault, classify
from rl_tracking.delivery.journal._events import Event, decode, lane_of, salvage
from rl_tracking.delivery.journal._journal import Cursor, Journal, Sweep
from rl_tracking.delivery.journal._rejected import Rejected
from rl_tracking.delivery.journal._status import note_why_it_waits
from rl_tracking.delivery.sender._runs import Runs
from rl_tracking.delivery.sender._store import Store
from rl_tracking.utils.notices import Notices

# While training runs, events gather for this long: few large batches cost less than many small.
_GATHER_S = 1.0


@dataclass(frozen=True)
class Delivery:
    """The parts of one sender that its lanes work with."""

    journal: Journal
    sweep: Sweep
    model_name: str | None  # Overrules the model that events name
    store: Store
    runs: Runs
    rejected: Rejected
    notices: Notices
    complete: threading.Event  # Set once the journal has its last event.
    is_training: threading.Event  # Set if that is only the last so far, as a `sync` may find.
    report_fault: Callable[[BaseException, int], None]  # Also takes the failures in a row.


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
        self._failures = 0
        self._is_last_round = False

    @abstractmethod
    def _step(self, is_complete: bool) -> bool:
        """Send something, and say whether more can be sent at once. It sets `is_delivered`."""

    def run(self) -> None:
        retries = self._delivery.store.retries
        with suppress(Exception):  # It has been reported, and the journal keeps what is left.
            while not (self.is_delivered or self.has_ended or retries.stop.is_set()):
                more = retries.persist(self._checked_step, self._goes_on_after)
                self._failures, self.is_idle = 0, not more
                if not more:
                    is_over = retries.training_done.is_set()
                    retries.stop.wait(0.02) if is_over else retries.training_done.wait(_GATHER_S)
        self.has_ended = True

    def _checked_step(self) -> bool:
        self._is_last_round = self._delivery.complete.is_set()
        return self._step(self._is_last_round)

    def _goes_on_after(self, error: BaseException) -> bool:
        """Report an error, and say whether to try again.

        A store that refuses everything is asked again while training lasts, and once after.
        """
        self._failures += 1
        self._note_failure()
        self._delivery.report_fault(error, self._failures)
        return classify(error) is Fault.PASSING or not self._is_last_round

    def _note_failure(self) -> None:
        self.failing_since = self.failing_since or time.monotonic()

    def _note_progress(self, events: int) -> None:
        if self.failing_since or not self.sent:
            note_why_it_waits(self._delivery.journal, None)
        self.sent += events
        self.failing_since = None
