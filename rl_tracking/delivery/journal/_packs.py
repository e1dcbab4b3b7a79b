"""The user's code in a journal. Each set of files is there once, for all versions that have it.

packs/HASH/       the files, as they go into a model folder
packs/NAME.json   which files a trial's versions get, and their further requirements
packs/NAME.lock   held while that is being found out
"""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from rl_tracking.delivery.journal._journal import Journal
from rl_tracking.packing import Pack
from rl_tracking.utils.files import bytes_in, link_tree, write_atomically, write_files

PACK_KEY = "pack"  # Of a checkpoint's description
_LONGEST_PACKING_S = 300


class StoredPack:
    """The pack of one trial's checkpoints."""

    def __init__(self, journal: Journal, name: str | None = None) -> None:
        self.name = name or uuid.uuid4().hex[:16]
        if not self.name.isalnum():
            raise ValueError(f"{self.name!r} is no name of a pack")
        self._root = journal.folder / "packs"
        self._record = self._root / f"{self.name}.json"
        self._lock = FileLock(self._record.with_suffix(".lock"), thread_local=False)

    def reserve(self) -> None:
        """Have readers wait until the end of `writing`, or of this process."""
        self._root.mkdir(exist_ok=True)
        self._lock.acquire()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._lock.release()

    def write(self, pack: Pack) -> None:
        key = pack.code.key[:16]
        folder, draft = self._root / key, self._root / f"{self.name}.files"
        if not folder.exists():
            draft.mkdir()
            write_files(pack.code.files, draft)
            draft.rename(folder)
        size = sum(map(len, pack.code.files.values()))
        write_atomically(self._record, [key, size, pack.requirements])

    def _read(self) -> tuple[Path, list[str]] | None:
        with suppress(OSError, ValueError, TypeError):
            if self._root.is_dir() and not self._record.exists():
                self._lock.acquire(_LONGEST_PACKING_S)
                self._lock.release()
            key, size, requirements = json.loads(self._record.read_bytes())
            if str(key).isalnum() and bytes_in(self._root / key) == size:
                return self._root / key, list(map(str, requirements))
        return None

    def link_into(self, model: Path) -> list[str] | None:
        """Add the files to a model, and return the requirements. None if the pack is not whole."""
        if (found := self._read()) is None:
            return None
        if found[0].is_dir():  # Copying a journal may drop an empty folder.
            link_tree(found[0], model)
        return found[1]

    def keep_in(self, journal: Journal) -> None:
        if found := self._read():
            kept = journal.folder / self._root.name
            if not (kept / found[0].name).exists():
                self.link_into(kept / found[0].name)
            kept.mkdir(exist_ok=True)
            shutil.copy(self._record, kept)
