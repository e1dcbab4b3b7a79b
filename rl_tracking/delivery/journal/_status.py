"""What a journal still holds, and why. It is read from the folder alone, with no MLflow."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass

from rl_tracking.delivery.journal._events import Register
from rl_tracking.delivery.journal._journal import Journal, sync_command
from rl_tracking.delivery.journal._rejected import REASONS, SYNC_FLAGS
from rl_tracking.delivery.journal._staging import Staged
from rl_tracking.errors import FormatError
from rl_tracking.utils.files import write_atomically
from rl_tracking.utils.secrets import masked

OFFLINE = "It was written with offline=True."
_WAITING = "waiting.json"
_MOST_REASONS = 3


def note_why_it_waits(journal: Journal, reason: str | None) -> None:
    """Leave the reason for `rl-tracking status`. None takes it back."""
    with suppress(OSError):
        if reason is None:
            (journal.folder / _WAITING).unlink()
        else:
            write_atomically(journal.folder / _WAITING, [masked(reason), time.time()])


@dataclass(frozen=True)
class Status:
    """One journal's backlog."""

    folder: str
    sweep: str | None
    experiment: str | None
    destination: str | None
    state: str  # "training", "sending", "waiting", "rejected" or "damaged"
    events: int
    checkpoints: int
    bytes: int
    why: str
    fix: str | None


def _is_locked(journal: Journal, role: str) -> bool:
    with suppress(OSError):  # Another user's journal may be read-only.
        if (journal.folder / f"{role}.lock").exists():
            if (lock := journal.try_lock(role)) is None:
                return True
            lock.release()
    return False


def _noted_reason(journal: Journal) -> str | None:
    with suppress(OSError, ValueError, TypeError):
        if journal.is_set_aside:
            lines = (journal.folder / REASONS).read_text("utf-8", "replace").splitlines()
            return " ".join(lines[-_MOST_REASONS:])
        reason, when = json.loads((journal.folder / _WAITING).read_bytes())
        at = time.strftime("%Y-%m-%d %H:%M", time.localtime(when))
        return OFFLINE if reason == OFFLINE else f"At {at}: {reason}"
    return None


def _state_and_reason(journal: Journal, events: int) -> tuple[str, str, bool]:
    """The state, the reason, and whether a sender is at work."""
    noted, is_sent = _noted_reason(journal), _is_locked(journal, "sender")
    if journal.is_set_aside:
        return "rejected", noted or "These events could not be sent.", is_sent
    if is_sent:
        usual = "Events go about every second, and checkpoints at growing intervals."
        reason = noted or (usual if events else "All has been sent so far.")
        return "training" if _is_locked(journal, "writer") else "sending", reason, True
    if _is_locked(journal, "writer"):
        return "training", noted or "Its sender is starting.", noted != OFFLINE
    return "waiting", noted or "Its training ended before all was sent, or was killed.", False


def _bytes_in(journal: Journal) -> int:
    sizes = {}
    with suppress(OSError):  # Its sender may be removing files.
        for path in journal.folder.rglob("*"):
            if path.is_file():
                found = path.stat()
                sizes[found.st_ino or path] = found.st_size
    return sum(sizes.values())


def checkpoints_left(journal: Journal) -> int:
    """How many checkpoints wait. A playoff's verdict may name one a second time."""
    waiting = (event for event, _ in journal.events("files", journal.cursor("files"), Register))
    return len({each.key for each in waiting if not Staged(journal, each.staged).is_discarded()})


def _sync_flags(journal: Journal) -> list[str]:
    with suppress(OSError, ValueError, TypeError):
        return list(map(str, json.loads((journal.folder / SYNC_FLAGS).read_bytes())))
    return []


def status_of(journal: Journal) -> Status:
    events = journal.events_left()
    place: tuple[str | None, str | None] = None, None
    try:
        destination = journal.destination()
        experiment = destination.experiment_name or destination.experiment_id
        if destination.joins_outer_run:
            experiment = f"the experiment of run {destination.outer_run}"
        place = experiment, str(destination)
        state, why, is_sent = _state_and_reason(journal, events)
    except FormatError as error:
        state, why, is_sent = "damaged", str(error), False
    fix = (
        None
        if is_sent or state == "damaged"
        else sync_command(journal.folder, *_sync_flags(journal))
    )
    backlog = events, checkpoints_left(journal), _bytes_in(journal)
    return Status(str(journal.folder), journal.sweep().name, *place, state, *backlog, why, fix)
