"""Sending a journal to MLflow. The sender process, `rl-tracking sync` and `import` all use this."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rl_tracking.delivery._channel import BLOCKED
from rl_tracking.delivery._faults import cause_of, explain
from rl_tracking.delivery.journal._destination import Destination
from rl_tracking.delivery.journal._journal import DamagedHeaderError, Journal, header_for
from rl_tracking.delivery.journal._rejected import Rejected, has_damaged_lines
from rl_tracking.delivery.journal._status import note_why_it_waits
from rl_tracking.delivery.sender._connection import Connection, Runs, mlflow_settings
from rl_tracking.delivery.sender._file_lane import FileLane
from rl_tracking.delivery.sender._lane import Delivery, Lane
from rl_tracking.delivery.sender._pictures import Draw, draw_with_report, due
from rl_tracking.delivery.sender._playoffs import Holding, Rival, RivalRequest, fetch_rival
from rl_tracking.delivery.sender._retries import Retries, Schedule
from rl_tracking.delivery.sender._run_lane import RunLane, end_abandoned_runs
from rl_tracking.errors import RLTrackingError
from rl_tracking.store import CredentialsError, UnavailableError
from rl_tracking.utils.notices import Notices

_SILENCE_S = 120  # A request to a database or a cloud's storage may have no timeout.
_CHECK_THE_ADDRESS = "Check the address, and that it is running."


@dataclass(frozen=True)
class Outcome:
    """How a drain ended."""

    delivered: bool
    rejected: int = 0
    in_use: bool = False  # A running sweep's own sender has the journal.
    never_answered: bool = False
    holdings: Sequence[Holding] = field(default=(), compare=False)


def _already_set() -> threading.Event:
    event = threading.Event()
    event.set()
    return event


@dataclass
class Drain:
    """One sending of a journal, which is removed once its writer is gone and all is sent.

    A picture is drawn once its data has arrived: a sweep's after all else, a trial's actions also
    meanwhile.

    With `writer_done`, it follows the journal until that is set. From then on, it gives up when
    the store has failed for `stall_timeout` seconds, or a server has not answered once in
    `first_answer`. With `best_first`, the best checkpoint that is left then goes ahead of the
    other files. Without `keeps_journal`, the caller deletes what was not sent.
    """

    journal: Journal
    stall_timeout: float = 60
    first_answer: float = math.inf
    best_first: bool = False
    keeps_journal: bool = True
    writer_done: threading.Event = field(default_factory=_already_set)
    destination: Destination | None = None
    model_name: str | None = None  # Instead of the one that the sweep named
    notices: Notices = field(default_factory=Notices)
    progress: Callable[[int], None] = lambda count: None
    on_run: Callable[[str], None] = lambda run_id: None  # Gets the id of the outermost run
    draw: Draw = draw_with_report
    gather_s: float = 1.0  # While training runs, few large batches cost less than many small.
    delivery: Future[Delivery] = field(default_factory=Future, init=False)  # Once it has begun

    def fetch_rival(self, request: RivalRequest) -> Rival:
        """Answer the driver's request. Another thread may, while this drain runs."""
        return fetch_rival(self.delivery.result(), request)

    def run(self) -> Outcome:
        try:
            return self._when_it_is_ours()
        finally:
            self.journal.remove_if_emptied()

    def _when_it_is_ours(self) -> Outcome:
        journal, writer_done = self.journal, self.writer_done
        while journal.exists() or not writer_done.is_set():
            if not journal.exists():  # The disk has had no space for it so far.
                writer_done.wait(0.5)
            elif lock := journal.try_lock("sender", 0.2):
                try:
                    if journal.exists():
                        return self._send()
                finally:
                    lock.release()
            elif writer_done.is_set() and journal.exists():
                writer = journal.try_lock("writer", 1)
                if writer is None and journal.exists():
                    return Outcome(delivered=False, in_use=True)
                if writer:
                    writer.release()
        if journal.overflow.header:
            return self._send()
        if journal.folder.is_dir():  # Another sender finished it, and our lock made it again.
            _empty_if_unused(
                journal, lambda: {f.suffix for f in journal.folder.iterdir()} <= {".lock"}
            )
        return Outcome(delivered=True)

    def _send(self) -> Outcome:
        try:
            stored = self.journal.destination()  # This also checks the format.
        except DamagedHeaderError:
            if self.destination is None:
                raise
            stored = self.destination
        return _Sender(self, self.destination or stored).run()


def _empty_if_unused(journal: Journal, is_finished: Callable[[], bool]) -> None:
    with suppress(OSError):
        if lock := journal.try_lock("writer"):
            try:
                if is_finished():
                    journal.empty()
            finally:
                lock.release()


class _Sender:
    """Runs both lanes of a journal whose lock is held."""

    def __init__(self, drain: Drain, destination: Destination) -> None:
        journal, notices = drain.journal, drain.notices
        self._drain = drain
        self._retries = Retries(drain.writer_done)
        self._journal = journal
        self._destination = destination
        self._notices = notices
        self._has_reported_outage = False
        sweep, store = journal.sweep(), Connection(destination, self._retries, notices)
        sweep = replace(sweep, model=drain.model_name or sweep.model)
        self._delivery = Delivery(
            model_name=drain.model_name,
            journal=journal,
            sweep=sweep,
            store=store,
            runs=Runs(store, journal, sweep, notices),
            rejected=Rejected(journal, header_for(destination, sweep), notices),
            notices=notices,
            complete=threading.Event(),
            is_training=threading.Event(),
            report_fault=self._report,
            gather_s=drain.gather_s,
        )

    def _report(self, error: BaseException, failures: int) -> None:
        if cause_of(error, UnavailableError):
            if failures >= 2:
                self._report_outage(explain(error))
            return
        if cause_of(error, CredentialsError):
            trouble = f"{self._destination} refuses us"
        elif isinstance(error, RLTrackingError):
            trouble = f"{self._destination} cannot be written to"
        else:
            trouble = f"Sending to {self._destination} failed"
        self._say_why_it_waits(
            f"{trouble}: {explain(error)}",
            f"Everything is kept in {self._journal.folder}.",
            f"{BLOCKED} {explain(error)[:25]}",
        )

    def _report_outage(self, reason: str) -> None:
        self._has_reported_outage = True
        advice = "" if self._delivery.store.is_connected else f" {_CHECK_THE_ADDRESS}"
        self._say_why_it_waits(
            f"{self._destination} is not answering: {reason}{advice}",
            "Everything is kept, and is sent when it is back.",
            "outage",
        )

    def _say_why_it_waits(self, reason: str, what_is_kept: str, cause: str) -> None:
        note_why_it_waits(self._journal, reason)
        message = f"{reason} {what_is_kept}" if self._drain.keeps_journal else reason
        self._notices.warn(message, cause)

    def run(self) -> Outcome:
        runs = RunLane(self._delivery, self._drain.on_run)
        files = FileLane(self._delivery, self._drain.best_first)
        threads = [threading.Thread(target=lane.run, daemon=True) for lane in (runs, files)]

        def is_finished() -> bool:
            journal = self._journal
            if runs.cursor.memory or has_damaged_lines(journal):
                return False
            return journal.is_delivered("runs", runs.cursor) and journal.is_delivered(
                "files", files.cursor
            )

        try:
            with mlflow_settings(self._destination, self._drain.stall_timeout):
                self._drain.delivery.set_result(self._delivery)
                for thread in threads:
                    thread.start()
                try:
                    self._while_training(files)
                    if not end_abandoned_runs(self._journal, runs, self._notices):
                        self._delivery.is_training.set()
                    self._delivery.complete.set()
                    self._wait([runs, files])
                    if runs.is_delivered and files.is_delivered:
                        self._last_pictures(files)
                finally:
                    self._retries.stop.set()
                for thread in threads:
                    thread.join(1)  # One that hangs in a request is left to end with the process.
            delivered = runs.is_delivered and files.is_delivered and not files.picture_requests()
            if delivered:
                self._delivery.rejected.keep_unnamed_files()
                _empty_if_unused(self._journal, is_finished)
        finally:
            rejected = self._delivery.rejected.close()
        never_answered = self._has_reported_outage and not self._delivery.store.is_connected
        return Outcome(delivered, rejected, never_answered=never_answered, holdings=files.holdings)

    def _while_training(self, files: FileLane) -> None:
        training_done = self._retries.training_done
        while not training_done.wait(1):
            for request in due(r for r in files.picture_requests() if r.event.subject == "actions"):
                if not (files.failing_since or training_done.is_set()):
                    request.attempt(self._drain.draw)

    def _last_pictures(self, files: FileLane) -> None:
        """Draw until all are done, or the store has failed for too long."""
        for request in files.picture_requests():
            request.next_try = Schedule(0.5, 3)
        advanced_at = time.monotonic()
        files.commit()  # The last one may have been done after the lane's last step.
        while requests := files.picture_requests():
            for request in due(requests):
                error = request.attempt(self._drain.draw)
                files.commit()
                is_late = time.monotonic() - advanced_at > self._drain.stall_timeout
                if error is None:
                    advanced_at = time.monotonic()
                    self._drain.progress(1)
                elif is_late or not cause_of(error, UnavailableError):
                    self._report(error, 2)
                    return
            time.sleep(0.03)

    def _wait(self, lanes: list[Lane]) -> None:
        """Wait until each lane has ended or stopped advancing."""
        stall_timeout, first_answer = self._drain.stall_timeout, self._drain.first_answer
        began, shown = time.monotonic(), sum(lane.sent for lane in lanes)
        while working := [lane for lane in lanes if not lane.has_ended]:
            sent, now = sum(lane.sent for lane in lanes), time.monotonic()
            self._drain.progress(sent - shown)
            shown = sent
            silent_for = now - max(began, self._retries.answered_at)
            if self._destination.answers_at_once and not self._delivery.store.is_connected:
                limit = max(1, min(first_answer, stall_timeout))
            else:
                limit = stall_timeout + _SILENCE_S + max(lane.allowance_s for lane in working)
            failing = [max(began, lane.failing_since) for lane in working if lane.failing_since]
            is_failing = any(now - since > stall_timeout for since in failing)
            if silent_for > limit:
                self._report_outage(f"nothing came in {limit:.0f} s.")
                return
            # A slow upload is no fault, and the other lane may still be getting its events through.
            if is_failing and all(lane.failing_since or lane.is_idle for lane in working):
                return
            time.sleep(0.03)
