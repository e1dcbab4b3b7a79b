"""Packs the user's code for a sweep's versions, in a thread, so that no hook waits for it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rl_tracking import flavor
from rl_tracking.delivery import Staged, StoredPack
from rl_tracking.packing import Packer, Pickles, read_code_paths
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._trial import CheckpointRef
from rl_tracking.utils.notices import Notices, say

_NOT_CODE = (".git", ".hg", ".ipynb_checkpoints", ".venv")


class SweepPacker:
    """Each trial's checkpoints say what they need. Files are read, and stored, once a sweep."""

    def __init__(self, options: TrackingOptions, notices: Notices) -> None:
        self._options, self._notices = options, notices
        self._thread = ThreadPoolExecutor(1, "rl_tracking_packer")
        self._names: dict[tuple[str, str], str] = {}  # By lineage and journal
        self._has_announced = False
        self._packer = Packer({}, finds_needed=bool(options.save_code))
        self._later(self._read_sources)

    def _later(self, job: Callable[[], None]) -> None:
        def guarded() -> None:
            with self._notices.guard("packing the code that models need"):
                job()

        try:
            self._thread.submit(guarded)
        except RuntimeError:  # Python is exiting, and starts no thread.
            guarded()

    def _read_sources(self) -> None:
        self._packer.remember_imported()
        self._packer.explicit = read_code_paths(self._options.code_paths, _NOT_CODE)

    def pack_for(self, checkpoint: CheckpointRef, staged: Staged) -> str | None:
        """The name of the pack that a checkpoint gets. The sender waits for its files."""
        key = checkpoint.lineage, str(staged.journal.folder)
        if key not in self._names:
            with self._notices.guard("packing the code that models need"):
                pickles = flavor.pickles_in(staged.folder) if self._options.save_code else Pickles()
                if pickles.config or self._options.code_paths:
                    stored = StoredPack(staged.journal)
                    stored.reserve()
                    self._later(partial(self._pack, pickles, stored))
                    self._names[key] = stored.name
        return self._names.get(key)

    def _pack(self, pickles: Pickles, stored: StoredPack) -> None:
        with stored.writing():
            pack = self._packer.pack(pickles)
            stored.write(pack)
        for warning in pack.warnings:
            self._notices.warn(warning)
        if pack.announcement and not self._has_announced:
            self._has_announced = True
            say(pack.announcement)

    def wait(self) -> None:
        """Finish what is under way. Whatever comes later is packed at once."""
        self._thread.shutdown()
