"""One lane's loop: read a window of events, send it, move the cursor, and wait out faults."""

import copy
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from rl_tracking.delivery._events import Event, decode
from rl_tracking.delivery._faults import Fault, NotYetError, classify, forget_reply
from rl_tracking.delivery._journal import Cursor, Journal
from rl_tracking.delivery._rejected import Rejected
from rl_tracking.delivery._retries import Retries
from rl_tracking.delivery._run_calls import Reject

# While training runs, events gather for this long: few large batches cost less than many small.
_GATHER_S = 1.0


class Calls(Protocol):
    window_bytes: int

    def stands_alone(self, event: Event) -> bool: ...
    def send(self, events: Iterable[Event], memory: dict[str, Any], reject: Reject) -> None: ...
    def finished(self, event: Event) -> None: ...


class Lane:
    def __init__(
        self,
        name: str,
        journal: Journal,
        calls: Calls,
        rejected: Rejected,
        on_fault: Callable[[Fault, Exception, int], None],
    ) -> None:
        self.name = name
        self.cursor = journal.cursor(name)
        self.reading = threading.Lock()  # Keeps the cursor, and the segments after it, in place.
        self.sent = 0
        self.progressed_at = time.monotonic()
        self.fault: Fault | None = None
        self.failures = 0
        self._journal = journal
        self._calls = calls
        self._rejected = rejected
        self._on_fault = on_fault

    def is_delivered(self) -> bool:
        return self._journal.is_delivered(self.name, self.cursor)

    def run(self, retries: Retries) -> None:
        hurry, stop = retries.hurry, retries.stop
        while not stop.is_set():
            forget_reply()
            try:
                busy = self._send_window()
            except NotYetError:
                stop.wait(0.1 if hurry.is_set() else 0.5)
            except Exception as error:
                self.fault = classify(error)
                self.failures += 1
                self._on_fault(self.fault, error, self.failures)
                retries.back_off(error, self.failures)
            else:
                self.fault, self.failures = None, 0
                if not busy:
                    stop.wait(0.02) if hurry.is_set() else hurry.wait(_GATHER_S)

    def _send_window(self) -> bool:
        """Whether more is waiting."""
        events: list[Event] = []
        unreadable: list[bytes] = []
        end, size, more = None, 0, False
        for line, segment, offset in self._journal.lines(self.name, self.cursor):
            try:
                event = decode(line)
            except ValueError:
                if line.endswith(b"\n"):  # Else a kill tore it, and it was never an event.
                    unreadable.append(line)
                end = segment, offset
                continue
            alone = self._calls.stands_alone(event)
            if not (alone and events):
                events.append(event)
                end, size = (segment, offset), size + len(line)
            if more := alone or size >= self._calls.window_bytes:
                break
        if end is None:
            return False
        # Nothing is changed until the whole window is through, so that it can be sent again.
        memory = copy.deepcopy(self.cursor.memory)
        refused: list[tuple[Event, Exception]] = []
        self._calls.send(events, memory, lambda event, error: refused.append((event, error)))
        for event, error in refused:
            self._rejected.add(event, error)
        for line in unreadable:
            self._rejected.add_unreadable(line)
        cursor = Cursor(*end, memory)
        with self.reading:
            self._journal.commit(self.name, cursor)
            for event in events:
                self._calls.finished(event)
            self.cursor = cursor
        self.sent += len(events)
        self.progressed_at = time.monotonic()
        return more
