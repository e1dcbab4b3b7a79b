"""The lane `runs`: windows of events in their order, and new tries for those set aside."""

import copy
import threading
from collections.abc import Callable
from itertools import takewhile

from rl_tracking.delivery.journal._events import End, Event, Log, Start
from rl_tracking.delivery.journal._journal import Cursor, Journal
from rl_tracking.delivery.journal._writer import JournalWriter
from rl_tracking.delivery.sender._lane import Delivery, Lane, Line, read_lines
from rl_tracking.delivery.sender._metric_sender import MetricSender
from rl_tracking.delivery.sender._retries import Schedule
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.notices import Notices

_WINDOW_BYTES = 2**20


class RunLane(Lane):
    """Sends runs, metrics, params and tags in their order."""

    def __init__(self, delivery: Delivery, on_run: Callable[[str], None]) -> None:
        super().__init__(delivery)
        self._on_run: Callable[[str], None] | None = on_run
        self.cursor = delivery.journal.cursor("runs")
        self.reading = threading.Lock()  # Keeps the cursor, and the segments after it, in place.
        self._sender = MetricSender(delivery)
        self._next_try = Schedule(2)
        self._next_try.postpone()

    def _step(self, is_complete: bool) -> bool:
        journal = self._delivery.journal
        if window := _window(journal, self.cursor):
            cursor = self._send(window, self.cursor)
            with self.reading:
                journal.commit("runs", cursor)
                self.cursor = cursor
            self._note_progress(len(window))
            run = self._delivery.runs.known(self._delivery.sweep.key)
            if self._on_run and run:
                self._on_run(run.run_id)
                self._on_run = None
        is_last = is_complete and not window
        if is_last or (self._next_try.is_due() and not is_complete):
            self._try_rejected_again()
        self.is_delivered = is_last
        return sum(line.size for line in window) >= _WINDOW_BYTES or any(map(_stands_alone, window))

    def _send(self, window: list[Line], cursor: Cursor) -> Cursor:
        """Send a window, and return the cursor after it. After an error it can be sent again."""
        memory = copy.deepcopy(cursor.memory)
        refused: list[tuple[Event, Exception]] = []
        events = (event for line in window for event in line.events)
        self._sender.send(events, memory, lambda *pair: refused.append(pair))
        if refused:
            self._delivery.store.check()
        for event, error in refused:
            self._delivery.rejected.add(event, error)
        for line in window:
            if line.damaged:
                self._delivery.rejected.add_unreadable(line.damaged)
        return Cursor(window[-1].end.segment, window[-1].end.offset, memory)

    def _try_rejected_again(self) -> None:
        """Send what was set aside: a run may have been restored since, or a permission given."""
        rejected = self._delivery.rejected
        if not rejected.journal.exists() or rejected.journal.is_delivered("runs"):
            return
        self._sender.batches.forget_refusals()
        cursor, newest = rejected.journal.cursor("runs"), rejected.start_segment()
        while window := _window(rejected.journal, cursor, before=newest):
            cursor = self._send(window, cursor)
            rejected.journal.commit("runs", Cursor(cursor.segment, cursor.offset))
            self._note_progress(0)
        self._next_try.postpone()


def _stands_alone(line: Line) -> bool:
    """Whether a line resumes a run, which must be read before anything is added to it."""
    return any(isinstance(event, Start) and event.resumed for event in line.events)


def _window(journal: Journal, cursor: Cursor, before: float = float("inf")) -> list[Line]:
    """The lines to send together, from the segments before the given one."""
    window: list[Line] = []
    size = 0
    for line in takewhile(lambda it: it.end.segment < before, read_lines(journal, "runs", cursor)):
        if _stands_alone(line):
            return window or [line]
        window.append(line)
        size += line.size
        if size >= _WINDOW_BYTES:
            break
    return window


def _last_seen_ms(journal: Journal) -> int:
    """When the writer last wrote. A copy's files have the time of the copying, so events lead."""
    for number in reversed(journal.segments("runs")):
        events = journal.events("runs", Cursor(number), Start, Log, End)
        if latest := max((event.time_ms for event, _ in events), default=0):
            return int(latest)
    return now_ms()


def end_abandoned_runs(journal: Journal, lane: RunLane, notices: Notices) -> bool:
    """End the runs that a writer left open as killed. False if that writer is still at work."""
    writer = JournalWriter(journal, None, notices)
    try:
        writer.open(timeout=0.5)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    try:
        with lane.reading:
            open_runs = dict.fromkeys(lane.cursor.memory)
            for event, _ in journal.events("runs", lane.cursor, Start, End):
                open_runs[event.run] = None
                if isinstance(event, End):
                    del open_runs[event.run]
            last_seen = _last_seen_ms(journal) if open_runs else 0
        for run in reversed(open_runs):
            writer.append(End(run, last_seen, "KILLED"))
    finally:
        journal.overflow.segments = writer.close().segments | journal.overflow.segments
    return True
