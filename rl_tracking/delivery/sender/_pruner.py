"""Deleting the versions that fell out of a sweep's top k. A failure here holds nothing up."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from rl_tracking.delivery._faults import explain, is_outage
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._retries import Schedule
from rl_tracking.registry import (
    Version,
    delete_unshared_files,
    delete_version,
    is_deleted,
    surplus,
)
from rl_tracking.store import Feature, StoreError
from rl_tracking.utils.files import write_atomically


class Pruner:
    """Deletes versions and their files.

    A version goes before its files. A note outlives it, so that a kill leaves none behind.
    """

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._path = delivery.journal.folder / "deleting.json"
        self._notes: list[Version] = []
        self._deleted: dict[str, list[Version]] = {}
        with suppress(OSError, ValueError, TypeError):
            self._notes = [Version(**note) for note in json.loads(self._path.read_bytes())]
        self._next_try = {"versions": Schedule(30), "files": Schedule(30)}

    def abandon(self, name: str, source: str, run_id: str) -> None:
        """Delete an upload that never became a version."""
        self._note(Version(name, 0, {}, source, run_id, None, ()))
        self._attempt("files", self._delete_files)

    def prune(self, versions: list[Version], keep: int | None) -> None:
        self._attempt("versions", lambda: self._delete(surplus(versions, keep)))
        self._attempt("files", self._delete_files)

    def take_deleted(self, name: str) -> list[Version]:
        """A model's versions that were deleted since the last call."""
        return self._deleted.pop(name, [])

    def prune_at_last(self, read_versions: Callable[[], list[Version]], keep: int | None) -> None:
        """Prune once more. Only an outage of the whole store raises, to be waited out."""
        self._next_try = {what: Schedule(30) for what in self._next_try}
        self._attempt("versions", lambda: self._delete(surplus(read_versions(), keep)))
        self._attempt("files", self._delete_files)
        if not all(schedule.is_due() for schedule in self._next_try.values()):
            self._delivery.store.check()

    def _attempt(self, what: str, delete: Callable[[], None]) -> None:
        if not self._next_try[what].is_due():
            return
        try:
            self._delivery.store.retries.call(delete)
        except Exception as error:
            self._next_try[what].postpone()
            with suppress(StoreError):
                if is_outage(error):
                    self._delivery.store.check()  # An outage has its own warning.
                self._delivery.notices.warn(
                    f"Old {what} that fell out of the top k cannot be deleted, so they stay in "
                    f"MLflow: {explain(error)}",
                    f"prune {what}",
                )

    def _delete(self, versions: list[Version]) -> None:
        for version in versions:
            self._note(version)
            if delete_version(self._delivery.store.client, version.name, version.number):
                self._deleted.setdefault(version.name, []).append(version)

    def _delete_files(self) -> None:
        client = self._delivery.store.client
        while self._notes:
            version = self._notes[0]
            if version.number == 0 or is_deleted(client, version):
                delete_unshared_files(client, version)
                if not client.supports(Feature.DELETION):
                    self._delivery.notices.warn(
                        "This store cannot delete files. Versions that fall out of the top k are "
                        "deleted, but their files stay in the experiment.",
                        "prune files",
                    )
            del self._notes[0]
            self._save()

    def _note(self, version: Version) -> None:
        if all(
            (note.number, note.source) != (version.number, version.source) for note in self._notes
        ):
            self._notes.append(version)
            self._save()

    def _save(self) -> None:
        with suppress(OSError):  # On a full disk, only a kill loses the notes.
            write_atomically(self._path, [asdict(note) for note in self._notes])
