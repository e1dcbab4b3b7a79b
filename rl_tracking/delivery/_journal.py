"""A sweep's journal on disk, and reading it.

journal.json          the format version and the destination
runs-000001.jsonl     events, one a line, in segments; the same for the lane `files`
runs.cursor           how far a lane is delivered, and what its sender must remember
staged/NAME/          files that wait for their upload
rows/                 rows that are still being appended to, and become staged files
writer.lock           held while a sweep writes; sender.lock likewise while one is sent
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from rl_tracking.delivery._destination import Destination
from rl_tracking.delivery._events import FORMAT_VERSION, LANES
from rl_tracking.errors import FormatError

HEADER = "journal.json"
REJECTED_SUFFIX = ".rejected"


def default_root() -> Path:
    return Path(os.environ.get("RL_TRACKING_JOURNAL_DIR") or "~/.rl_tracking/journals").expanduser()


def write_atomically(path: Path, data: Any) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(data))
    draft.replace(path)


@dataclass
class Cursor:
    segment: int = 0
    offset: int = 0
    memory: dict[str, Any] = field(default_factory=dict)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def exists(self) -> bool:
        return (self.folder / HEADER).exists()

    def write_header(self, destination: Destination) -> None:
        header = {"format": FORMAT_VERSION, "destination": asdict(destination.without_secrets())}
        write_atomically(self.folder / HEADER, header)

    def destination(self) -> Destination:
        try:
            header = json.loads((self.folder / HEADER).read_bytes())
            if header["format"] > FORMAT_VERSION:
                raise FormatError(
                    f"The journal {self.folder} has format {header['format']}, and this release "
                    f"reads formats up to {FORMAT_VERSION}. Upgrade rl_tracking to send it."
                )
            return Destination(**header["destination"])
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(
                f"{self.folder / HEADER} is damaged ({error!r}). Copy the folder again."
            ) from error

    def try_lock(self, role: str, timeout: float = 0) -> BaseFileLock | None:
        """The lock of "writer" or "sender". The system frees it when its process dies."""
        path = self.folder / f"{role}.lock"
        lock = FileLock(path, thread_local=False)
        try:
            lock.acquire(timeout)
        except (Timeout, FileNotFoundError):
            return None
        if not path.exists():  # The folder was removed while we opened the file.
            lock.release()
            return None
        return lock

    def staged(self, name: str) -> Path:
        if Path(name).name != name or name.startswith("."):
            raise ValueError(f"{name!r} is no staged folder")
        return self.folder / "staged" / name

    def segment_path(self, lane: str, number: int) -> Path:
        return self.folder / f"{lane}-{number:06d}.jsonl"

    def segments(self, lane: str) -> list[int]:
        names = (path.stem.partition("-")[2] for path in self.folder.glob(f"{lane}-*.jsonl"))
        return sorted(int(name) for name in names if name.isdigit())

    def cursor(self, lane: str) -> Cursor:
        try:
            return Cursor(**json.loads((self.folder / f"{lane}.cursor").read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return Cursor()  # Sending again is harmless.

    def commit(self, lane: str, cursor: Cursor) -> None:
        # On a full disk, delivery goes on from memory and frees the space.
        with suppress(OSError):
            write_atomically(self.folder / f"{lane}.cursor", asdict(cursor))
        for number in self.segments(lane):
            if number < cursor.segment:
                self.segment_path(lane, number).unlink(missing_ok=True)

    def lines(self, lane: str, cursor: Cursor) -> Iterator[tuple[bytes, int, int]]:
        """Each whole line after the cursor, with the segment and offset after it.

        A segment's last line may lack its end. In the newest segment, it is still being written;
        in an older one it was torn, and comes as it is.
        """
        numbers = [number for number in self.segments(lane) if number >= cursor.segment]
        for number in numbers:
            offset = cursor.offset if number == cursor.segment else 0
            with suppress(FileNotFoundError), self.segment_path(lane, number).open("rb") as file:
                file.seek(offset)
                for line in file:
                    if not line.endswith(b"\n") and number == numbers[-1]:
                        return
                    offset += len(line)
                    yield line, number, offset

    def is_delivered(self, lane: str, cursor: Cursor | None = None) -> bool:
        return next(self.lines(lane, cursor or self.cursor(lane)), None) is None

    def events_left(self) -> int:
        return sum(1 for lane in LANES for _ in self.lines(lane, self.cursor(lane)))

    def remove(self) -> None:
        """Renamed first, so that nobody finds half a journal."""
        doomed = self.folder.with_name(f".removed-{uuid.uuid4().hex}")
        with suppress(OSError):
            self.folder.rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)


def find_journals(folder: Path) -> list[Journal]:
    """The journal in `folder`, or those below it. Rejected events are found only if named."""
    found = []
    for parent, children, files in os.walk(folder):
        children[:] = sorted(
            child
            for child in children
            if HEADER not in files and not child.startswith(".removed-")
            if not child.endswith(REJECTED_SUFFIX)
        )
        if HEADER in files:
            found.append(Journal(Path(parent)))
    return found
