"""The lane `files`: which upload goes next. One that waits or fails holds up no other."""

import shutil
import time
from collections import deque
from dataclasses import dataclass, field

from rl_tracking.delivery._faults import cause_of, explain, is_outage, retry_after, why_not_sent
from rl_tracking.delivery.journal._events import Confirm, Event, Illustrate, Register, Upload
from rl_tracking.delivery.journal._journal import Cursor
from rl_tracking.delivery.journal._rejected import event_text, warn_of_no_model
from rl_tracking.delivery.journal._staging import Staged
from rl_tracking.delivery.journal._status import note_why_it_waits
from rl_tracking.delivery.sender._lane import Delivery, Lane, read_lines
from rl_tracking.delivery.sender._pictures import PictureRequest
from rl_tracking.delivery.sender._playoffs import Holding, with_standing
from rl_tracking.delivery.sender._pruner import Pruner
from rl_tracking.delivery.sender._registrar import Registrar
from rl_tracking.delivery.sender._retries import Schedule
from rl_tracking.scores import Measurement, best_scores
from rl_tracking.store import BlockedError, CannotRegisterError, upload_files
from rl_tracking.utils.disk import room_for
from rl_tracking.utils.files import bytes_in
from rl_tracking.utils.secrets import mask_files

_MOST_ENVS_DESCRIBED = 5


# While training runs, the first few checkpoints go at once, and then ever less often. Most of
# those that wait fall out of the top k meanwhile, and are never sent.
_UNSPACED_UPLOADS = 5
_FIRST_GAP_S, _GAP_GROWTH, _LONGEST_GAP_S = 2.0, 1.5, 600.0
_SLOWEST_BYTES_PER_S = 20_000


@dataclass(eq=False)
class _Entry:
    """An upload that waits, and how its tries went."""

    event: Upload | Register
    staged: Staged
    next_try: Schedule = field(default_factory=lambda: Schedule(0.5, 300))
    failures: int = 0
    refusal: Exception | None = None
    is_done: bool = False


@dataclass
class _Pace:
    """When the next checkpoint of one env may go."""

    wants_best: bool  # Whether its best goes ahead of all else, once training is over
    uploads: int = 0
    next_upload_at: float = 0.0

    @property
    def is_spaced(self) -> bool:
        return self.uploads >= _UNSPACED_UPLOADS

    def count_upload(self) -> None:
        self.uploads += 1
        gap = _FIRST_GAP_S * _GAP_GROWTH ** min(self.uploads - _UNSPACED_UPLOADS, 100)
        self.next_upload_at = time.monotonic() + min(gap, _LONGEST_GAP_S)


class FileLane(Lane):
    """Sends files in the order of their urgency, and sets requests for pictures aside.

    The cursor stays before the first event that is left. Later ones that are done are marked.
    """

    def __init__(self, delivery: Delivery, best_first: bool) -> None:
        super().__init__(delivery)
        self.cursor = self._read_to = delivery.journal.cursor("files")
        self.holdings: list[Holding] = []
        self._pruner = Pruner(delivery)
        self._registrars: dict[str | None, Registrar] = {}  # By env
        for env in (None, *delivery.sweep.other_envs):
            self._registrar(env)
        self._best_first = best_first
        self._paces: dict[str | None, _Pace] = {}  # By env
        # The lines after the cursor
        self._lines: deque[tuple[Cursor, list[_Entry | PictureRequest]]] = deque()
        self._waiting: list[_Entry] = []
        self._requests: list[PictureRequest] = []
        self._final_refusals: set[str] | None = None  # A set from the last round on

    def _registrar(self, env: str | None) -> Registrar:
        if env not in self._registrars:
            has_room = len(self._registrars) < _MOST_ENVS_DESCRIBED
            registrar = Registrar(self._delivery, self._pruner, env, is_on_sweep=has_room)
            self._registrars[env] = registrar
        return self._registrars[env]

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
            holdings = [registrar.tidy() for registrar in self._registrars.values()]
            self.holdings = [holding for holding in holdings if holding]
            self.is_delivered = True
        elif not any(isinstance(waiting.event, Register) for waiting in self._waiting):
            for registrar in self._registrars.values():
                registrar.watch()
        self.commit()
        return entry is not None

    def _read(self) -> None:
        for line in read_lines(self._delivery.journal, "files", self._read_to):
            if line.damaged:
                self._delivery.rejected.add_unreadable(line.damaged)
            self._lines.append((line.end, [self._queue(event) for event in line.events]))
            self._read_to = line.end

    def _queue(self, event: Event) -> _Entry | PictureRequest:
        if isinstance(event, Illustrate):
            self._requests.append(PictureRequest(event, self._delivery))
            return self._requests[-1]
        assert isinstance(event, Upload | Register)
        if isinstance(event, Register):
            self._paces.setdefault(event.other_env, _Pace(self._best_first))
        if isinstance(event, Confirm):
            for earlier in self._waiting:
                if type(earlier.event) is Register and earlier.event.sweep == event.sweep:
                    earlier.event = with_standing(earlier.event, event)
        self._waiting.append(_Entry(event, Staged(self._delivery.journal, event.staged)))
        return self._waiting[-1]

    def picture_requests(self) -> list[PictureRequest]:
        """The open requests whose run has no upload left to wait for. Any thread may ask."""
        requests = [request for request in list(self._requests) if not request.is_done]
        uploading = {e.event.run for e in list(self._waiting) if isinstance(e.event, Upload)}
        return [request for request in requests if request.event.run not in uploading]

    def _choose(self) -> _Entry | None:
        is_over = self._delivery.store.retries.training_done.is_set()
        for entry in self._waiting:
            if isinstance(entry.event, Confirm) and entry.next_try.is_due():
                self._paces[entry.event.other_env].wants_best = False  # This is the best.
                return entry
        for env, pace in self._paces.items():
            if pace.wants_best if is_over else pace.is_spaced:
                best = self._best_checkpoint(env)
                is_due = is_over or time.monotonic() >= pace.next_upload_at
                if best and (is_due or self._is_short_of_space(best)):
                    pace.wants_best &= not is_over
                    return best
        for entry in self._waiting:
            own_pace = self._pace_of(entry)
            if entry.next_try.is_due() and (is_over or not (own_pace and own_pace.is_spaced)):
                return entry
        return None

    def _pace_of(self, entry: _Entry) -> _Pace | None:
        """The pace of a checkpoint that a better one can displace. No other gains by waiting."""
        if isinstance(entry.event, Register) and entry.event.keep is not None:
            return self._paces[entry.event.other_env]
        return None

    def _is_short_of_space(self, entry: _Entry) -> bool:
        """Whether waiting checkpoints would leave later ones no room on the disk."""
        return room_for(self._delivery.journal.folder, _size(entry.staged)) < 1

    def _best_checkpoint(self, env: str | None) -> _Entry | None:
        due: dict[_Entry, Measurement | None] = {}
        for entry in list(self._waiting):
            if isinstance(entry.event, Register) and entry.event.other_env == env:
                if _has_nothing_to_send(entry):
                    self._finish(entry)
                elif entry.next_try.is_due():
                    due[entry] = Measurement.from_tags(entry.event.tags)
        best = best_scores(due.items(), 1, lambda pair: pair[1])
        return best[0][0] if best else None

    def _attempt(self, entry: _Entry) -> None:
        if _has_nothing_to_send(entry):
            self._finish(entry)
        elif entry.refusal and str(entry.refusal) in (self._final_refusals or ()):
            self._set_aside(entry, entry.refusal)  # Another has just shown that it still holds.
        else:
            self._delivery.store.connect()  # No event is to blame if this fails.
            self.allowance_s = _size(entry.staged) / _SLOWEST_BYTES_PER_S
            try:
                self._send(entry)
            except Exception as error:
                self._note_error(entry, error)
            else:
                self._finish(entry)
            finally:
                self.allowance_s = 0

    def _send(self, entry: _Entry) -> None:
        event, delivery = entry.event, self._delivery
        if isinstance(event, Register):
            is_new, pace = self._registrar(event.other_env).register(event), self._pace_of(entry)
            if is_new and pace:
                pace.count_upload()
        else:
            folder = entry.staged.existing_folder()
            mask_files(folder)  # The driver masks only what it knows, since a search takes long.
            upload_files(delivery.store.client, delivery.runs.get(event.run).run_id, folder)

    def _note_error(self, entry: _Entry, error: Exception) -> None:
        if cause_of(error, BlockedError):
            raise error
        self._delivery.store.check()
        entry.failures += 1
        entry.refusal = None if is_outage(error) else error
        entry.next_try.postpone(retry_after(error))
        if isinstance(error, CannotRegisterError):
            warn_of_no_model(self._delivery.notices, error)
        if entry.refusal and self._final_refusals is not None:
            self._final_refusals.add(str(error))
            self._set_aside(entry, error)
            return
        if not entry.refusal:
            self._note_failure()
        if entry.refusal or entry.failures >= 3:
            reason = why_not_sent(event_text(entry.event), error)
            note_why_it_waits(self._delivery.journal, reason)
            if isinstance(error, CannotRegisterError):
                return
            self._delivery.notices.warn(
                f"{reason} The rest is still sent. This is kept, and tried again later.",
                f"not taken {explain(error)[:25]}",
            )

    def _set_aside(self, entry: _Entry, error: Exception) -> None:
        self._delivery.rejected.add(entry.event, error, self._delivery.store.experiment_title)
        self._finish(entry)

    def _finish(self, entry: _Entry) -> None:
        shutil.rmtree(entry.staged.outbox, ignore_errors=True)
        entry.staged.discard()
        entry.is_done = True
        self._waiting.remove(entry)
        self._note_progress(1)

    def commit(self) -> None:
        """Move the cursor past what is done. Another thread may, once the lane has ended."""
        passed: list[_Entry | PictureRequest] = []
        cursor = self.cursor
        while self._lines and all(entry.is_done for entry in self._lines[0][1]):
            cursor, entries = self._lines.popleft()
            passed += entries
        if cursor is not self.cursor:
            is_written = self._delivery.journal.commit("files", cursor)
            self.cursor = cursor
            for entry in passed:
                if isinstance(entry, PictureRequest):
                    self._requests.remove(entry)
                elif is_written:  # Else the next sender needs the marks.
                    entry.staged.remove()


def _has_nothing_to_send(entry: _Entry) -> bool:
    return entry.staged.is_discarded() and not entry.staged.outbox.exists()


def _size(staged: Staged) -> int:
    try:
        return bytes_in(staged.folder)
    except OSError:  # The driver is discarding it.
        return 0
