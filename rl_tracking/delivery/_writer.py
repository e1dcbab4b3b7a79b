"""Appending to a journal. This is all the I/O that a hook does."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import BaseFileLock

from rl_tracking._notices import Notices
from rl_tracking.delivery._events import LANES, Event, Illustrate, Log, Upload, encode, lane_of
from rl_tracking.delivery._journal import Journal

_SEGMENT_BYTES = 8 * 2**20
_MAX_UNWRITTEN_BYTES = 64 * 2**20
DISPLACED_SUFFIX = ".displaced"


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=link_or_copy, dirs_exist_ok=True)


class _Lane:
    """Each writer starts a new segment, so a line that the last one tore stays on its own."""

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal = journal
        self._name = name
        self._number = max([journal.cursor(name).segment, *journal.segments(name)])
        self._file: BinaryIO | None = None
        self._size = 0
        self.unwritten = bytearray()

    def flush(self) -> None:
        """What does not fit on the disk stays in `unwritten`, from the very byte."""
        while self.unwritten:
            if self._file is None:
                path = self._journal.segment_path(self._name, self._number + 1)
                self._file = path.open("ab", buffering=0)
                self._number += 1
            written = self._file.write(self.unwritten)
            self._size += written
            del self.unwritten[:written]
        if self._size > _SEGMENT_BYTES:
            self.close()

    def close(self) -> None:
        file, self._file, self._size = self._file, None, 0
        if file:
            file.close()


class JournalWriter:
    def __init__(self, journal: Journal, lock: BaseFileLock, notices: Notices) -> None:
        self.journal = journal
        self._lock = lock
        self._notices = notices
        self._lanes = {name: _Lane(journal, name) for name in LANES}
        self._dropped = 0

    @classmethod
    def open(cls, journal: Journal, notices: Notices, timeout: float) -> "JournalWriter | None":
        """None if another process still writes to it after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            journal.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if lock := journal.try_lock("writer"):
                return cls(journal, lock, notices)
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.05)

    def append(self, event: Event) -> None:
        lane = self._lanes[lane_of(event)]
        if isinstance(event, Log) and len(lane.unwritten) > _MAX_UNWRITTEN_BYTES:
            self._dropped += 1
        else:
            lane.unwritten += encode(event)
        self._flush()

    def _flush(self) -> None:
        try:
            for lane in self._lanes.values():
                lane.flush()
        except OSError as error:
            self._notices.warn(
                f"Cannot write to {self.journal.folder} ({error.strerror}). Training goes on, and "
                "metrics wait in memory until there is space.",
                "journal write",
            )

    def stage(self, fill: Callable[[Path], object]) -> str:
        """Have `fill` put files into a new staged folder, and return the folder's name."""
        folder = self.journal.staged(uuid.uuid4().hex[:16])
        try:
            folder.mkdir(parents=True)
            fill(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder.name

    def discard(self, staged: str, *, announced: bool = True) -> None:
        """Free a checkpoint. If an event names it, a marker tells the sender why it is gone."""
        folder = self.journal.staged(staged)
        marker = folder.with_suffix(DISPLACED_SUFFIX)
        with suppress(FileNotFoundError):
            folder.rename(marker)
            for entry in marker.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            if not announced:
                marker.rmdir()

    def unlink_from_tune(self) -> None:
        """Turn hard links into copies: a restored trial may rewrite a checkpoint in place."""
        for path in list((self.journal.folder / "staged").rglob("*")):
            with suppress(FileNotFoundError):
                if path.is_file() and path.stat().st_nlink > 1:
                    Path(shutil.copy2(path, self.journal.folder / "copy.draft")).replace(path)

    def append_histograms(self, run: str, row: dict[str, Any]) -> None:
        path = self.journal.folder / "rows" / f"{run}.jsonl"
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            file.write(json.dumps(row, separators=(",", ":")) + "\n")

    def send_histograms(self, run: str) -> None:
        rows = self.journal.folder / "rows" / f"{run}.jsonl"
        if not rows.exists():
            return
        with rows.open() as file:
            first_step = json.loads(file.readline())["step"]

        def move(folder: Path) -> None:
            (folder / "actions").mkdir()
            rows.rename(folder / "actions" / f"histograms-{first_step:012d}.jsonl")

        self.append(Upload(run, self.stage(move)))
        self.append(Illustrate(run, "actions"))

    def close(self) -> None:
        try:
            for rows in list(self.journal.folder.glob("rows/*.jsonl")):
                with self._notices.guard("saving action histograms"):
                    self.send_histograms(rows.stem)
            self._flush()
            lost = self._dropped + sum(lane.unwritten.count(b"\n") for lane in self._lanes.values())
            if lost:
                self._notices.warn(
                    f"{lost} events are lost, because {self.journal.folder} had no space for them. "
                    "`rl-tracking import` can rebuild the runs from Tune's experiment folder."
                )
            for lane in self._lanes.values():
                lane.close()
        finally:
            self._lock.release()
