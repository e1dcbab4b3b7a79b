"""Events that cannot be sent go into a journal of their own, beside the sweep's."""

import glob
import threading
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_tracking.delivery._faults import explain, why_not_sent
from rl_tracking.delivery.journal._events import (
    Annotate,
    Event,
    Log,
    Register,
    Upload,
    encode,
    lane_of,
)
from rl_tracking.delivery.journal._journal import REJECTED_SUFFIX, Journal, sync_command
from rl_tracking.delivery.journal._packs import PACK_KEY, StoredPack
from rl_tracking.delivery.journal._staging import Staged
from rl_tracking.store import CannotRegisterError
from rl_tracking.utils.files import link_tree, write_atomically
from rl_tracking.utils.notices import Notices

_MAX_REASONS = 1000
REASONS = "reasons.txt"
SYNC_FLAGS = "flags.json"  # What `sync` needs to be told for these events
_UNREADABLE = "unreadable.txt"


def event_text(event: Event) -> str:
    if isinstance(event, Log) and len(event.metrics) == 1:
        return f"the metric {next(iter(event.metrics))!r}"
    if isinstance(event, Annotate) and (names := [*event.params, *event.tags]):
        return f"the {'param' if event.params else 'tag'} {names[0]!r}"
    if isinstance(event, Register):
        return f"the checkpoint {event.path}"
    if isinstance(event, Log | Upload):
        return "a run's metrics" if isinstance(event, Log) else "a run's files"
    return f"an event ({type(event).__name__})"


def successors_of(folder: Path) -> list[Journal]:
    """The journals with what MLflow rejected of this one, which may be gone itself."""
    key = glob.escape(folder.name.partition(".")[0])
    found = map(Journal, sorted(folder.parent.glob(f"{key}.*{REJECTED_SUFFIX}")))
    return [journal for journal in found if journal.exists()]


def warn_of_no_model(notices: Notices, problem: CannotRegisterError) -> None:
    """The driver may know this at the start, and else the sender finds it out."""
    notices.warn(
        f"{problem} The rest is still sent, and the best checkpoints are kept for `rl-tracking "
        f"sync {problem.sync_flags[0]}`.",
        "no model",
    )


class Rejected:
    """The journal of the events that MLflow refused.

    The sender holds this journal's locks, since it tries the events again by itself.
    """

    def __init__(self, source: Journal, header: dict[str, Any], notices: Notices) -> None:
        self._source = source
        self._header = header
        self._notices = notices
        self._reasons: set[str] = set()
        self._segments: dict[str, int] = {}
        self._lock = threading.Lock()
        self._held = ExitStack()
        key = source.folder.name.partition(".")[0]
        # Those of an earlier sender are taken over.
        for journal in () if source.is_set_aside else successors_of(source.folder):
            if self._hold(journal):
                self.journal = journal
                return
        name = f"{key}.{uuid.uuid4().hex[:6]}{REJECTED_SUFFIX}"
        self.journal = Journal(source.folder.with_name(name))

    def _hold(self, journal: Journal) -> bool:
        for role in ("sender", "writer"):
            if (lock := journal.try_lock(role)) is None:
                self._held.close()
                return False
            self._held.callback(lock.release)
        return True

    def add(self, event: Event, error: Exception, experiment: str = "") -> None:
        what, lane = event_text(event), lane_of(event)
        with self._lock:
            self._create()
            if isinstance(event, Upload | Register):
                self._keep_files(Staged(self._source, event.staged))
            if isinstance(event, Register) and (pack := event.description.get(PACK_KEY)):
                with suppress(ValueError):  # That may be why it is rejected.
                    StoredPack(self._source, str(pack)).keep_in(self.journal)
            if isinstance(event, Register) and event.seal:
                with suppress(FileNotFoundError):
                    # The files of a journal's copy have new times, and nobody else's links.
                    is_copy = Staged(self._source, event.staged).seal()[0] != event.seal[0]
                    identity = Staged(self.journal, event.staged).seal()[0]
                    event = replace(event, seal=None if is_copy else [identity, event.seal[-1]])
            # A write that fails may tear its line, so the next then starts a new segment.
            number = self._segments.pop(lane, None) or self.journal.next_segment(lane)
            self._append(self.journal.segment_path(lane, number).name, encode(event))
            self._segments[lane] = number
            subject = "the checkpoints" if isinstance(error, CannotRegisterError) else what
            self._note(why_not_sent(subject, error))
        if isinstance(error, CannotRegisterError):
            # An experiment's id, or the run to nest under, means nothing in another store.
            named = ("--experiment", experiment) if "--tracking-uri" in error.sync_flags else ()
            flags = [*error.sync_flags, *named]
            write_atomically(self.journal.folder / SYNC_FLAGS, flags)
            command = sync_command(self.journal.folder, *flags)
            self._notices.warn(f"The best checkpoints are kept. To register them, run: {command}")
            return
        self._notices.warn(
            f"{why_not_sent(what, error)} The rest is still sent, and this is kept. To try it "
            f"again, run: {sync_command(self.journal.folder)}",
            f"rejected {lane} {explain(error)[:25]}",
        )

    def add_unreadable(self, line: bytes) -> None:
        with self._lock:
            self._create()
            self._append(_UNREADABLE, line)
            self._note(f"A line is damaged: see {_UNREADABLE}.")
        self._notices.warn(
            "The journal has a damaged line. It is set aside, with any files that it names, in "
            f"{self.journal.folder}, and the rest is sent.",
            "unreadable line",
        )

    def keep_unnamed_files(self) -> None:
        """Keep the files that are still staged once all is sent: a damaged line may name them."""
        if has_damaged_lines(self.journal):
            for staged in Staged.all_in(self._source):
                self._keep_files(staged)

    def start_segment(self) -> int:
        """Begin a new segment of the lane `runs`, and return its number."""
        with self._lock:
            number = self._segments["runs"] = self.journal.next_segment("runs")
        return number

    def close(self) -> int:
        """Release the journal, remove it if it is empty, and return how many events it has."""
        with self._lock, self._held:
            count = self.journal.events_left() if self.journal.exists() else 0
            if self.journal.exists() and not count and not has_damaged_lines(self.journal):
                self.journal.empty()
        self.journal.remove_if_emptied()
        return count

    def _create(self) -> None:
        if not self.journal.exists():
            self.journal.folder.mkdir(exist_ok=True, mode=0o700)
            self._hold(self.journal)
            self.journal.write_header(self._header)

    def _keep_files(self, staged: Staged) -> None:
        kept = Staged(self.journal, staged.name)
        if staged.folder.is_dir():
            kept.remove()
            link_tree(staged.folder, kept.folder)

    def _append(self, file_name: str, content: bytes) -> None:
        with (self.journal.folder / file_name).open("ab") as file:
            file.write(content)

    def _note(self, reason: str) -> None:
        if reason not in self._reasons and len(self._reasons) < _MAX_REASONS:
            self._reasons.add(reason)
            self._append(REASONS, reason.encode(errors="backslashreplace") + b"\n")


def has_damaged_lines(journal: Journal) -> bool:
    """Whether a set-aside journal has lines that nothing can send. Only the user deletes it."""
    return (journal.folder / _UNREADABLE).exists()
