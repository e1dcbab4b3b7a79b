"""The files that wait in a journal for their upload.

staged/NAME/            the files; on the disk of Tune's storage, hard links to Tune's
staged/NAME.displaced   says that nothing is left to send: it fell out of the top k, or is sent
staged/NAME.sending/    the sender's own links, which also say that an upload may have begun
"""

import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rl_tracking.delivery.journal._journal import Journal
from rl_tracking.errors import NotFoundError


class Staged:
    """One folder of files."""

    def __init__(self, journal: Journal, name: str) -> None:
        self.journal, self.name = journal, name
        self.folder = journal.folder / "staged" / name
        self.outbox = self.folder.with_suffix(".sending")
        self._mark = self.folder.with_suffix(".displaced")

    @classmethod
    def filled_by(cls, fill: Callable[[Path], object], journal: Journal) -> "Staged":
        staged = cls(journal, uuid.uuid4().hex[:16])
        try:
            staged.folder.mkdir(parents=True)
            fill(staged.folder)
        except BaseException:
            staged.remove()
            raise
        return staged

    @classmethod
    def all_in(cls, journal: Journal) -> list["Staged"]:
        return [cls(journal, f.name) for f in journal.folder.glob("staged/*") if f.name.isalnum()]

    def existing_folder(self) -> Path:
        if not self.folder.is_dir():
            raise NotFoundError(f"its files are missing from {self.folder}")
        return self.folder

    def seal(self) -> list[int]:
        """The folder's identity, and when its files were last written."""
        times = (path.stat().st_mtime_ns for path in self.folder.rglob("*") if path.is_file())
        return [self.folder.stat().st_ino, max(times, default=0)]

    def was_rewritten(self, seal: list[int] | None) -> bool:
        """Whether someone wrote to a linked file since the seal. A journal's copy has no links."""
        with suppress(OSError):
            identity, written = self.seal()
            return bool(seal and seal[0] == identity != 0 and seal[-1] != written)
        return False

    def is_discarded(self) -> bool:
        return self._mark.exists()

    def discard(self) -> None:
        """Free the files of an event that the sender may still read."""
        if self.folder.exists():
            with suppress(OSError):  # Without the mark, the files must stay.
                self._mark.touch()
                shutil.rmtree(self.folder, ignore_errors=True)

    def remove(self) -> None:
        """Leave no trace, once no event names the folder."""
        for folder in (self.folder, self.outbox, self._mark):  # An old journal's mark is a folder.
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            self._mark.unlink()
