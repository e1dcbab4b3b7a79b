"""A sweep's journal on disk, and reading it.

It is JSON lines that are only appended to: SQLite is unsafe on the network filesystems of clusters,
and MLflow's async logging keeps its queue in memory. Writes are not synced, so a power cut can cost
the last seconds.

journal.json          the format version, the destination and the sweep
runs-000001.jsonl     events, one a line, in segments; the same for the lane `files`
runs.cursor           how far a lane is delivered, and what its sender must remember
staged/NAME/          files that wait for their upload; see `_staging.py`
packs/                the user's code, for the versions; see `_packs.py`
rows/                 rows that are still being appended to, and become staged files
deleting.json         pruned versions whose files may still be in MLflow
waiting.json          why events wait, for `rl-tracking status`
writer.lock           held while a sweep writes; sender.lock likewise while one is sent
"""

import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

from rl_tracking.delivery.journal._destination import Destination
from rl_tracking.delivery.journal._events import FORMAT_VERSION, LANES, decode_if, from_record
from rl_tracking.errors import FormatError
from rl_tracking.registry import model_for_env, safe_model_name
from rl_tracking.utils.files import write_atomically
from rl_tracking.utils.text import digest, shell_command

HEADER = "journal.json"
REJECTED_SUFFIX = ".rejected"
_EMPTIED = "emptied"


class DamagedHeaderError(FormatError):
    """A journal no longer says where it goes. Its events may be whole."""


def default_root() -> Path:
    return Path(os.environ.get("RL_TRACKING_JOURNAL_DIR") or "~/.rl_tracking/journals").expanduser()


def sync_command(folder: Path, *flags: str) -> str:
    return shell_command("sync", str(folder), *flags)


@dataclass(frozen=True)
class Sweep:
    """A sweep's settings, which the sender needs even if no event that is left has them.

    Old journals lack them.
    """

    key: str | None = None
    name: str | None = None
    time_ms: int = 0
    model: str | None = None  # None: named after the experiment
    keep: int | None = 0
    stage: str | None = None
    default_experiment: str | None = None  # The experiment's name, unless the user chose one
    other_envs: list[str] = field(default_factory=list)  # Those after the first
    env: str | None = None  # The first

    def models_for(self, experiment: str, other_env: str | None) -> list[str]:
        """The name of the first env's model, or of another env's.

        A second name is for an experiment in which another sweep's env came first.
        """
        first = self.model or safe_model_name(experiment)
        is_default = self.model is None and experiment == self.default_experiment
        usual = model_for_env(first, other_env, is_default=is_default) if other_env else first
        if self.model or is_default or not self.env:
            return [usual]
        return [usual, first if other_env else model_for_env(first, self.env, is_default=False)]


def ranking_key(sweep_key: str, other_env: str | None) -> str:
    """The key that the versions of one of a sweep's envs share."""
    return digest(f"{sweep_key} {other_env}", 24) if other_env else sweep_key


def header_for(destination: Destination, sweep: Sweep) -> dict[str, Any]:
    stored = asdict(destination.without_secrets())
    return {"format": FORMAT_VERSION, "destination": stored, "sweep": asdict(sweep)}


@dataclass
class Cursor:
    """A place in a lane, with what its sender must remember there."""

    segment: int = 0
    offset: int = 0
    memory: dict[str, Any] = field(default_factory=dict)


@dataclass
class Overflow:
    """The end of a journal, which a full disk left in memory. It reads as one more segment."""

    header: dict[str, Any] | None = None
    segments: dict[str, tuple[int, str]] = field(default_factory=dict)  # By lane: number and text


class Journal:
    """One journal's folder, for reading and for its locks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.overflow = Overflow()

    def exists(self) -> bool:
        return (self.folder / HEADER).exists()

    @property
    def is_set_aside(self) -> bool:
        return self.folder.name.endswith(REJECTED_SUFFIX)

    def write_header(self, header: dict[str, Any]) -> None:
        write_atomically(self.folder / HEADER, header)

    def _header(self) -> Any:
        return self.overflow.header or json.loads((self.folder / HEADER).read_bytes())

    def destination(self) -> Destination:
        try:
            header = self._header()
            if header["format"] > FORMAT_VERSION:
                raise FormatError(
                    f"The journal {self.folder} has format {header['format']}, and this release "
                    f"reads formats up to {FORMAT_VERSION}. Upgrade rl_tracking to send it."
                )
            destination: Destination = from_record(Destination, header["destination"])
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedHeaderError(
                f"{self.folder / HEADER} is damaged. Copy the folder again, or say where it goes "
                "with both --tracking-uri and --experiment."
            ) from error
        return destination

    def sweep(self) -> Sweep:
        with suppress(OSError, ValueError, KeyError, TypeError):
            sweep: Sweep = from_record(Sweep, self._header()["sweep"])
            return sweep
        key = self.folder.name.partition(".")[0]
        return Sweep(key if re.fullmatch("[0-9a-f]{24}", key) else None)

    def try_lock(self, role: str, timeout: float = 0) -> BaseFileLock | None:
        """The lock of "writer" or "sender". The system frees it when its process dies."""
        path = self.folder / f"{role}.lock"
        lock = FileLock(path, thread_local=False)
        try:
            lock.acquire(timeout)
        except (Timeout, FileNotFoundError):
            return None
        if self.is_emptied() or not path.exists():  # The folder is being removed, or has been.
            lock.release()
            return None
        return lock

    def segment_path(self, lane: str, number: int) -> Path:
        return self.folder / f"{lane}-{number:06d}.jsonl"

    def segments(self, lane: str) -> list[int]:
        names = (path.stem.partition("-")[2] for path in self.folder.glob(f"{lane}-*.jsonl"))
        numbers = {int(name) for name in names if name.isdigit()}
        if lane in self.overflow.segments:
            numbers.add(self.overflow.segments[lane][0])
        return sorted(numbers)

    def next_segment(self, lane: str) -> int:
        return max([self.cursor(lane).segment, *self.segments(lane)]) + 1

    def _open_segment(self, lane: str, number: int) -> BinaryIO:
        in_memory, text = self.overflow.segments.get(lane, (None, ""))
        if number == in_memory:
            return io.BytesIO(text.encode())
        return self.segment_path(lane, number).open("rb")

    def cursor(self, lane: str) -> Cursor:
        with suppress(OSError, ValueError, TypeError):
            stored = json.loads((self.folder / f"{lane}.cursor").read_bytes())
            cursor: Cursor = from_record(Cursor, stored)
            return cursor
        return Cursor()  # Sending again is harmless.

    def commit(self, lane: str, cursor: Cursor) -> bool:
        """Save a lane's cursor, and say whether that worked. On a full disk it lives in memory."""
        is_written = False
        with suppress(OSError):
            write_atomically(self.folder / f"{lane}.cursor", asdict(cursor))
            is_written = True
        for number in self.segments(lane):
            if number < cursor.segment:
                with suppress(OSError):  # On Windows a reader prevents it, until the next commit.
                    self.segment_path(lane, number).unlink()
        return is_written

    def lines(self, lane: str, cursor: Cursor) -> Iterator[tuple[bytes, int, int]]:
        """Each whole line after the cursor, with the segment and offset after it.

        A segment's last line may lack its end. In the newest segment, it is still being written;
        in an older one it was torn, and comes as it is.
        """
        numbers = [number for number in self.segments(lane) if number >= cursor.segment]
        for number in numbers:
            offset = cursor.offset if number == cursor.segment else 0
            with suppress(FileNotFoundError), self._open_segment(lane, number) as file:
                file.seek(offset)
                for line in file:
                    if not line.endswith(b"\n") and number == numbers[-1]:
                        return
                    offset += len(line)
                    yield line, number, offset

    def events(self, lane: str, cursor: Cursor, *kinds: type) -> Iterator[tuple[Any, Cursor]]:
        """The events of these kinds after the cursor, each with the place after it."""
        for line, segment, offset in self.lines(lane, cursor):
            if event := decode_if(line, *kinds):
                yield event, Cursor(segment, offset)

    def is_delivered(self, lane: str, cursor: Cursor | None = None) -> bool:
        return next(self.lines(lane, cursor or self.cursor(lane)), None) is None

    def events_left(self) -> int:
        return sum(1 for lane in LANES for _ in self.lines(lane, self.cursor(lane)))

    # Windows removes no folder in which a lock is open, so a journal goes in two steps. A mark
    # keeps others from locking it between them.

    def empty(self) -> None:
        """Mark the journal as gone, which is the first step. The caller holds the locks."""
        with suppress(OSError):
            if self.exists():
                (self.folder / HEADER).replace(self.folder / _EMPTIED)
            else:
                (self.folder / _EMPTIED).touch()

    def is_emptied(self) -> bool:
        return (self.folder / _EMPTIED).exists()

    def remove_if_emptied(self) -> None:
        """Delete a marked journal, which is the second step. The locks are released by then."""
        if not self.is_emptied():
            return
        with suppress(OSError):
            for entry in list(self.folder.iterdir()):
                if entry.name != _EMPTIED:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
            (self.folder / _EMPTIED).unlink()
            self.folder.rmdir()


def find_journals(folder: Path) -> list[Journal]:
    """The journal in `folder`, or those below it, oldest first. Set-aside events come last."""
    found = []
    for parent, children, files in os.walk(folder):
        children[:] = sorted(
            child for child in children if HEADER not in files and not child.startswith(".removed-")
        )
        if HEADER in files:
            found.append(Journal(Path(parent)))
    return sorted(found, key=lambda journal: (journal.is_set_aside, journal.sweep().time_ms))
