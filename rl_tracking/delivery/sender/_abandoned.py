"""Ending the runs that a killed training left open."""

import time

from rl_tracking.delivery.journal._events import End, Log, Start
from rl_tracking.delivery.journal._journal import Cursor, Journal
from rl_tracking.delivery.journal._writer import JournalWriter
from rl_tracking.delivery.sender._run_lane import RunLane
from rl_tracking.utils.notices import Notices


def _last_seen_ms(journal: Journal) -> int:
    """When the writer last wrote. A copy's files have the time of the copying, so events lead."""
    for number in reversed(journal.segments("runs")):
        events = journal.events("runs", Cursor(number), Start, Log, End)
        if latest := max((event.time_ms for event, _ in events), default=0):
            return int(latest)
    return int(time.time() * 1000)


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
