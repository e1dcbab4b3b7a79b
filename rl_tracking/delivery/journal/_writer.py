"""Appending to a journal. This is all the I/O that a hook does."""

import json
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import BaseFileLock

from rl_tracking.delivery.journal._events import (
    LANES,
    Event,
    Illustrate,
    Log,
    Register,
    Upload,
    encode,
    lane_of,
)
from rl_tracking.delivery.journal._journal import Journal, Overflow
from rl_tracking.delivery.journal._staging import Staged
from rl_tracking.utils.files import link_tree
from rl_tracking.utils.notices import Notices

_SEGMENT_BYTES = 8 * 2**20
_MAX_UNWRITTEN_BYTES = 64 * 2**20
_RETRY_FILES_S = 5


class _Appender:
    """Appends to one lane's files.

    Each writer starts a new segment, so a line that the last one tore stays on its own.
    """

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal = journal
        self._name = name
        self._file: BinaryIO | None = None
        self._size = 0
        self._begun = 0  # The bytes of the first unwritten line that are on the disk
        self.unwritten = bytearray()

    def flush(self) -> None:
        """Write what fits on the disk. The rest stays in `unwritten`."""
        while self.unwritten:
            if self._file is None:
                number = self._journal.next_segment(self._name)
                self._file = self._journal.segment_path(self._name, number).open("ab", buffering=0)
            written = self._file.write(self.unwritten[self._begun : self._begun + 2**20])
            self._size += written
            whole = self.unwritten.rfind(b"\n", 0, self._begun + written) + 1
            self._begun += written - whole
            del self.unwritten[:whole]
        if self._size > _SEGMENT_BYTES:
            self.close()

    def close(self) -> None:
        file, self._file, self._size = self._file, None, 0
        if file:
            file.close()


class JournalWriter:
    """Appends events and files to a journal.

    On a full disk, events and files wait in memory, and even the journal is opened later.
    """

    def __init__(self, journal: Journal, header: dict[str, Any] | None, notices: Notices) -> None:
        self.journal = journal
        self.dropped = 0
        self._header = header
        self._lock: BaseFileLock | None = None
        self._notices = notices
        self._lanes = {name: _Appender(journal, name) for name in LANES}
        self._postponed: dict[str, Callable[[], object]] = {}
        self._retry_at = 0.0
        self._stand_in: JournalWriter | None = None

    def open(self, timeout: float) -> None:
        """Lock the journal. Raises BlockingIOError if another still writes after `timeout` s."""
        journal = self.journal

        def try_lock() -> BaseFileLock | None:
            journal.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            return journal.try_lock("writer")

        deadline, lock = time.monotonic() + timeout, try_lock()
        while lock is None and time.monotonic() < deadline:
            time.sleep(0.05)
            lock = try_lock()
        if lock is None:
            journal.remove_if_emptied()  # A sender may have been killed while it removed it.
            lock = try_lock()
        if lock is None:
            raise BlockingIOError("another process is writing to it")
        try:
            if self._header:
                if journal.exists():  # A restore appends, so that its events follow the kill's.
                    journal.destination()  # This checks the format.
                    self._list_envs(journal.sweep().other_envs)
                journal.write_header(self._header)
        except Exception:
            lock.release()
            raise
        self._lock = lock

    def append(self, event: Event) -> None:
        if self._stand_in:
            return self._stand_in.append(event)
        is_new_env = isinstance(event, Register) and self._list_envs([event.other_env])
        if is_new_env and self._header and self._lock:
            with suppress(OSError):  # The event names its env too.
                self.journal.write_header(self._header)
        lane = self._lanes[lane_of(event)]
        if isinstance(event, Log) and len(lane.unwritten) > _MAX_UNWRITTEN_BYTES:
            self.dropped += 1
        else:
            lane.unwritten += encode(event)
        self._flush()

    def _list_envs(self, envs: Sequence[str | None]) -> bool:
        """Add envs to the header's list, and say whether any was new."""
        listed = self._header["sweep"]["other_envs"] if self._header else []
        new = [env for env in envs if env and env not in listed]
        listed += new
        return bool(new)

    def _flush(self) -> None:
        try:
            if self._lock is None:
                self.open(0)
            for lane in self._lanes.values():
                lane.flush()
        except OSError as error:
            self._warn_of(error)

    def _warn_of(self, error: OSError) -> None:
        is_of_many_files = isinstance(error, shutil.Error) and isinstance(error.args[0], list)
        reason = error.args[0][0][-1] if is_of_many_files else error.strerror or str(error)
        self._notices.warn(
            f"Cannot write to {self.journal.folder} ({reason[:300]}). Training goes on. Metrics "
            "and each trial's best checkpoint wait until there is space or the sweep ends.",
            "journal write",
        )

    def stage(self, fill: Callable[[Path], object]) -> Staged:
        """Have `fill` put files into a new staged folder."""
        return Staged.filled_by(fill, (self._stand_in or self).journal)

    def discard(self, staged: str) -> None:
        """Free the files of a checkpoint that need not be sent any more."""
        Staged(self.journal, staged).discard()

    def now_or_later(self, what: str, action: Callable[[], object]) -> None:
        """Do something that needs space. If there is none, the latest of each `what` waits."""
        self._postponed.pop(what, None)
        try:
            action()
        except FileNotFoundError:  # No space will bring its source back.
            raise
        except OSError as error:
            self._warn_of(error)
            self._postponed[what] = action

    def retry_postponed(self, *, at_once: bool = False) -> None:
        """Try again what waits for space, every few seconds at most."""
        if self._postponed and (at_once or time.monotonic() > self._retry_at):
            postponed, self._postponed = self._postponed, {}
            for what, action in postponed.items():
                with self._notices.guard("saving files that had no space"):
                    self.now_or_later(what, action)
            self._retry_at = time.monotonic() + _RETRY_FILES_S

    @property
    def postponed(self) -> list[str]:
        return list(self._postponed)

    def move_postponed_to(self, other: "JournalWriter") -> None:
        """Try what waits for space again, with its files and events in another journal."""
        self._stand_in = other
        try:
            self.retry_postponed(at_once=True)
        finally:
            self._stand_in = None

    def append_histograms(self, run: str, row: dict[str, Any]) -> None:
        """Add a row of action histograms to those that wait for the run's next upload."""
        path = self.journal.folder / "rows" / f"{run}.jsonl"
        path.parent.mkdir(exist_ok=True)
        line = json.dumps(row, separators=(",", ":")).encode() + b"\n"
        with path.open("ab", buffering=0) as file:
            if (written := file.write(line)) < len(line):  # Half a row would spoil the next too.
                file.truncate(file.tell() - written)

    def send_histograms(self, run: str) -> None:
        """Turn a run's waiting rows into an upload, and ask for their picture."""
        rows = self.journal.folder / "rows" / f"{run}.jsonl"
        if not (rows.exists() and rows.stat().st_size):
            return
        with rows.open("rb") as file:
            first_step = json.loads(file.readline())["step"]

        def move(folder: Path) -> None:
            (folder / "actions").mkdir()
            rows.rename(folder / "actions" / f"histograms-{first_step:012d}.jsonl")

        self.append(Upload(run, self.stage(move).name))
        self.append(Illustrate(run, "actions"))

    def append_text(self, run: str, path: str, text: str) -> None:
        """Add to a file of those that wait for the run's next upload of text."""
        file = self.journal.folder / "rows" / f"{run}.text" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="utf-8") as lines:
            lines.write(text)

    def send_text(self, run: str) -> None:
        if (waiting := self.journal.folder / "rows" / f"{run}.text").is_dir():
            staged = self.stage(lambda folder: link_tree(waiting, folder))
            self.append(Upload(run, staged.name))
            shutil.rmtree(waiting)

    def close(self) -> Overflow:
        """Release the journal, and return what the disk had no space for."""
        try:
            for rows in list(self.journal.folder.glob("rows/*.jsonl")):
                with self._notices.guard("saving action histograms"):
                    self.send_histograms(rows.stem)
            for rows in list(self.journal.folder.glob("rows/*.text")):
                with self._notices.guard("saving a run's text"):
                    self.send_text(rows.stem)
            self._flush()
            segments = {}
            for name, lane in self._lanes.items():
                with suppress(OSError):
                    lane.close()
                if lane.unwritten:
                    segments[name] = self.journal.next_segment(name), lane.unwritten.decode()
            return Overflow(self._header if segments else None, segments)
        finally:
            if self._lock:
                self._lock.release()
