"""The lane `files`: which upload goes next. One that waits or fails holds up no other."""

import shutil
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from rl_tracking.delivery._artifact_sender import ArtifactSender, Illustrator
from rl_tracking.delivery._events import Event, Illustrate, Register, Upload
from rl_tracking.delivery._faults import Fault, classify, explain, retry_after
from rl_tracking.delivery._journal import Cursor, Journal
from rl_tracking.delivery._lane import Delivery, Lane, read_lines
from rl_tracking.delivery._rejected import event_text
from rl_tracking.delivery._retries import Schedule
from rl_tracking.delivery._staging import Staged, bytes_in
from rl_tracking.registry import merit

# While training runs, the first few checkpoints go at once, and then ever less often. Most of
# those that wait fall out of the top k meanwhile, and are never sent.
_UNSPACED_UPLOADS = 5
_FIRST_GAP_S, _GAP_GROWTH, _LONGEST_GAP_S = 2.0, 1.5, 600.0
_ROOM_TO_WAIT = 5  # In checkpoints
_SLOWEST_BYTES_PER_S = 20_000


@dataclass(eq=False)
class _Entry:
    event: Event
    staged: Staged | None
    next_try: Schedule = field(default_factory=lambda: Schedule(0.5, 300))
    failures: int = 0
    refusal: Exception | None = None
    is_done: bool = False


class FileLane(Lane):
    """The cursor stays before the first event that is left. Later ones that are done are marked."""

    def __init__(
        self, delivery: Delivery, run_lane: Lane, illustrate: Illustrator | None, best_first: bool
    ) -> None:
        super().__init__(delivery)
        self.cursor = self._read_to = delivery.journal.cursor("files")
        self._run_lane = run_lane
        self._sender = ArtifactSender(delivery, illustrate)
        self._wants_best = best_first
        self._lines: deque[tuple[Cursor, list[_Entry]]] = deque()  # Those after the cursor
        self._waiting: list[_Entry] = []
        self._uploads = 0
        self._next_upload_at = 0.0
        self._final_refusals: set[str] | None = None  # A set from the last round on

    def _step(self, is_complete: bool) -> bool:
        self._read()
        if is_complete and self._final_refusals is None:
            self._final_refusals = set()
            for waiting in self._waiting:
                waiting.next_try = Schedule(0.5, 3)
        if entry := self._choose():
            self.is_idle = False
            self._attempt(entry)
        elif is_complete and not self._waiting:
            self._sender.registrar.tidy()
            self.is_delivered = True
        elif is_complete and self._run_lane.has_ended and not self._run_lane.is_delivered:
            self.has_ended = all(map(_needs_every_run, self._waiting))
        elif not any(isinstance(waiting.event, Register) for waiting in self._waiting):
            self._sender.registrar.watch()
        self._commit()
        return entry is not None

    def _read(self) -> None:
        journal = self._delivery.journal
        for line in read_lines(journal, "files", self._read_to):
            if line.damaged:
                self._delivery.rejected.add_unreadable(line.damaged)
            entries = [_Entry(event, _files_of(event, journal)) for event in line.events]
            self._lines.append((line.end, entries))
            self._waiting += entries
            self._read_to = line.end

    def _choose(self) -> _Entry | None:
        is_over = self._delivery.store.retries.training_done.is_set()
        is_spaced = self._uploads >= _UNSPACED_UPLOADS and not is_over
        if is_spaced or (self._wants_best and is_over):
            best = self._best_checkpoint()
            is_due = is_over or time.monotonic() >= self._next_upload_at
            if best and (is_due or self._is_short_of_space(best)):
                self._wants_best &= not is_over
                return best
        for entry in self._waiting:
            is_early = _needs_every_run(entry) and not self._run_lane.is_delivered
            if entry.next_try.is_due() and not (
                is_early or (is_spaced and _can_be_displaced(entry))
            ):
                return entry
        return None

    def _is_short_of_space(self, entry: _Entry) -> bool:
        """Then checkpoints must not wait on the disk, or later ones would find no room."""
        with suppress(OSError):
            disk = shutil.disk_usage(self._delivery.journal.folder)
            return bool(disk.total) and disk.free < _ROOM_TO_WAIT * _size(entry.staged)
        return False

    def _best_checkpoint(self) -> _Entry | None:
        """Of equal scores the earlier leads, and of checkpoints without one the later."""
        merits = {}
        for entry in list(self._waiting):
            if isinstance(entry.event, Register):
                if _has_nothing_to_send(entry):
                    self._finish(entry)
                elif entry.next_try.is_due():
                    merits[entry] = merit(entry.event.tags)
        scored = max(merits.values(), default=0) > float("-inf")
        return max(merits if scored else reversed(merits), key=merits.__getitem__, default=None)

    def _attempt(self, entry: _Entry) -> None:
        if _has_nothing_to_send(entry):
            self._finish(entry)
        elif entry.refusal and str(entry.refusal) in (self._final_refusals or ()):
            self._set_aside(entry, entry.refusal)  # Another has just shown that it still holds.
        else:
            self._delivery.store.experiment  # noqa: B018  (No event is to blame if this fails.)
            self.allowance_s = _size(entry.staged) / _SLOWEST_BYTES_PER_S
            try:
                is_new_version = self._sender.send(entry.event)
            except Exception as error:
                self._note_error(entry, error)
            else:
                self._finish(entry)
                if is_new_version and _can_be_displaced(entry):
                    self._space_the_next_upload()
            finally:
                self.allowance_s = 0

    def _space_the_next_upload(self) -> None:
        self._uploads += 1
        gap = _FIRST_GAP_S * _GAP_GROWTH ** min(self._uploads - _UNSPACED_UPLOADS, 100)
        self._next_upload_at = time.monotonic() + min(gap, _LONGEST_GAP_S)

    def _note_error(self, entry: _Entry, error: Exception) -> None:
        fault = classify(error)
        if fault is Fault.BLOCKED:
            raise error
        self._delivery.store.check()
        entry.failures += 1
        entry.refusal = error if fault is Fault.REJECTED else None
        entry.next_try.postpone(retry_after(error))
        if entry.refusal and self._final_refusals is not None:
            self._final_refusals.add(str(error))
            self._set_aside(entry, error)
            return
        if not entry.refusal:
            self._note_failure()
        if entry.refusal or entry.failures >= 3:
            self._delivery.notices.warn(
                f"MLflow did not take {event_text(entry.event)}: {explain(error)} The rest is "
                "still sent. This is kept, and tried again later.",
                f"not taken {explain(error)[:25]}",
            )

    def _set_aside(self, entry: _Entry, error: Exception) -> None:
        self._delivery.rejected.add(entry.event, error)
        self._finish(entry)

    def _finish(self, entry: _Entry) -> None:
        if entry.staged:
            shutil.rmtree(entry.staged.outbox, ignore_errors=True)
            entry.staged.discard()
        entry.is_done = True
        self._waiting.remove(entry)
        self._note_progress(1)

    def _commit(self) -> None:
        passed: list[_Entry] = []
        cursor = self.cursor
        while self._lines and all(entry.is_done for entry in self._lines[0][1]):
            cursor, entries = self._lines.popleft()
            passed += entries
        if cursor is not self.cursor:
            is_written = self._delivery.journal.commit("files", cursor)
            self.cursor = cursor
            for entry in passed:
                if entry.staged and is_written:  # Else the next sender needs the marks.
                    entry.staged.remove()


def _files_of(event: Event, journal: Journal) -> Staged | None:
    return Staged(journal, event.staged) if isinstance(event, Upload | Register) else None


def _needs_every_run(entry: _Entry) -> bool:
    return isinstance(entry.event, Illustrate) and entry.event.subject == "sweep"


def _can_be_displaced(entry: _Entry) -> bool:
    return isinstance(entry.event, Register) and entry.event.keep is not None


def _has_nothing_to_send(entry: _Entry) -> bool:
    return bool(entry.staged and entry.staged.is_discarded() and not entry.staged.outbox.exists())


def _size(staged: Staged | None) -> int:
    try:
        return bytes_in(staged.folder) if staged else 0
    except OSError:  # The driver is discarding it.
        return 0
