"""Sending a journal to MLflow. The sender process, `rl-tracking sync` and `import` all use this."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rl_tracking._notices import Notices
from rl_tracking.delivery._destination import Destination
from rl_tracking.delivery._events import End, Start, decode
from rl_tracking.delivery._faults import Fault, watching_replies
from rl_tracking.delivery._file_calls import FileCalls, Illustrator
from rl_tracking.delivery._journal import Cursor, Journal
from rl_tracking.delivery._lane import Lane
from rl_tracking.delivery._rejected import Rejected
from rl_tracking.delivery._retries import Retries
from rl_tracking.delivery._run_calls import RunCalls
from rl_tracking.delivery._store import Store
from rl_tracking.delivery._writer import JournalWriter
from rl_tracking.results._secrets import masked

# MLflow's own retries would block for minutes and repeat a create; the lanes retry instead.
_FORCED = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


@dataclass(frozen=True)
class Outcome:
    delivered: bool
    rejected: int = 0
    in_use: bool = False  # A running sweep's own sender has the journal.


@contextmanager
def _mlflow_settings(folder: Path) -> Iterator[None]:
    """These are process-wide, which is why the sender has a process of its own."""
    before, previous_folder = dict(os.environ), Path.cwd()
    os.environ.update(_DEFAULTS | before | _FORCED)
    os.chdir(folder)
    # Importing MLflow and building its batches make objects by the million, and few are garbage.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        import mlflow  # noqa: F401  (Imported from two threads at once, it fails.)

        with watching_replies():
            yield
    finally:
        gc.set_threshold(*thresholds)
        os.chdir(previous_folder)
        for name in _DEFAULTS | _FORCED:
            os.environ.pop(name)
        os.environ.update(before)


def drain(
    journal: Journal,
    *,
    patience: float = 60,
    writer_done: threading.Event | None = None,
    destination: Destination | None = None,
    notices: Notices | None = None,
    illustrate: Illustrator | None = None,
    progress: Callable[[int], None] = lambda count: None,
) -> Outcome:
    """Send the journal, and remove it once its writer is gone and all is sent.

    With `writer_done`, follow the journal until that is set. From then on, give up after
    `patience` seconds without progress.
    """
    if writer_done is None:
        writer_done = threading.Event()
        writer_done.set()
    while journal.exists():
        if lock := journal.try_lock("sender", 0.2):
            try:
                if journal.exists():
                    stored = journal.destination()  # This also checks the format.
                    sender = _Sender(
                        journal,
                        destination or stored,
                        notices or Notices(),
                        illustrate,
                        writer_done,
                    )
                    return sender.run(patience, progress)
            finally:
                lock.release()
        elif writer_done.is_set() and journal.exists():
            if (writer := journal.try_lock("writer", 1)) is None:
                return Outcome(delivered=False, in_use=True)
            writer.release()
    if journal.folder.is_dir():  # Another sender finished it, and our lock made the folder again.
        _remove_if_unused(
            journal, lambda: {f.suffix for f in journal.folder.iterdir()} <= {".lock"}
        )
    return Outcome(delivered=True)


def _remove_if_unused(journal: Journal, is_finished: Callable[[], bool]) -> None:
    if lock := journal.try_lock("writer"):
        try:
            if is_finished():
                journal.remove()
        finally:
            lock.release()


def _open_runs(journal: Journal, cursor: Cursor) -> list[str]:
    open_runs = dict.fromkeys(cursor.memory)
    for line, _, _ in journal.lines("runs", cursor):
        if line.startswith((b'{"event":"Start"', b'{"event":"End"')):
            with suppress(ValueError):
                if isinstance(event := decode(line), Start):
                    open_runs[event.run] = None
                else:
                    open_runs.pop(event.run, None)
    return list(open_runs)


def _end_abandoned_runs(journal: Journal, lane: Lane, notices: Notices) -> None:
    """If the writer is gone, the runs that it left open were killed."""
    if (writer := JournalWriter.open(journal, notices, timeout=0.5)) is None:
        return
    try:
        with lane.reading:
            open_runs = _open_runs(journal, lane.cursor)
            segments = [journal.segment_path("runs", number) for number in journal.segments("runs")]
            last_seen = segments[-1].stat().st_mtime if segments else time.time()
        for run in reversed(open_runs):
            writer.append(End(run, int(last_seen * 1000), "KILLED"))
    finally:
        writer.close()


class _Sender:
    def __init__(
        self,
        journal: Journal,
        destination: Destination,
        notices: Notices,
        illustrate: Illustrator | None,
        writer_done: threading.Event,
    ) -> None:
        self._retries = Retries(writer_done)
        self._journal = journal
        self._destination = destination
        self._notices = notices
        self._rejected = Rejected(journal, destination, notices)
        store = Store(destination, self._retries)
        runs = Lane("runs", journal, RunCalls(store), self._rejected, self._report)
        file_calls = FileCalls(store, journal, notices, runs.is_delivered, illustrate)
        self._lanes = (runs, Lane("files", journal, file_calls, self._rejected, self._report))

    def _report(self, fault: Fault, error: Exception, failures: int) -> None:
        reason = masked(str(error) or repr(error))[:400]
        if fault is Fault.BLOCKED:
            self._notices.warn(
                f"{self._destination} refuses us: {reason}. Check the URI and the credentials "
                "(MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD)."
                f" Everything is kept in {self._journal.folder}.",
                "blocked",
            )
        elif failures >= 2:
            self._notices.warn(
                f"{self._destination} is not answering: {reason}. Everything is kept, and is "
                "sent when it is back.",
                "outage",
            )

    def run(self, patience: float, progress: Callable[[int], None]) -> Outcome:
        threads = [
            threading.Thread(target=lane.run, args=[self._retries], daemon=True)
            for lane in self._lanes
        ]
        with _mlflow_settings(self._destination.working_folder):
            for thread in threads:
                thread.start()
            try:
                self._retries.hurry.wait()
                _end_abandoned_runs(self._journal, self._lanes[0], self._notices)
                delivered = self._wait(patience, progress)
            finally:
                self._retries.stop.set()
            for thread in threads:
                thread.join(1)  # One that hangs in a request is left to end with the process.
        if delivered:
            _remove_if_unused(self._journal, self._is_finished)
        return Outcome(delivered, self._rejected.count)

    def _is_finished(self) -> bool:
        open_runs = self._lanes[0].cursor.memory
        return not open_runs and all(lane.is_delivered() for lane in self._lanes)

    def _wait(self, patience: float, progress: Callable[[int], None]) -> bool:
        began, shown = time.monotonic(), 0
        while waiting := [lane for lane in self._lanes if not lane.is_delivered()]:
            sent = sum(lane.sent for lane in self._lanes)
            progress(sent - shown)
            shown = sent
            last_progress = max(began, *(lane.progressed_at for lane in self._lanes))
            stalled = time.monotonic() - last_progress > patience
            # A slow upload is no fault, so only a lane that fails makes us give up.
            if waiting[0].fault is Fault.BLOCKED or (stalled and waiting[0].fault):
                return False
            time.sleep(0.03)
        return True
