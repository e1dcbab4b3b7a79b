"""The MLflow runs behind our keys. Whichever lane first needs one finds it or creates it."""

import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rl_tracking.delivery._faults import BlockedError, Fault, classify
from rl_tracking.delivery.journal._events import Start
from rl_tracking.delivery.journal._journal import Cursor, Journal, Sweep
from rl_tracking.delivery.sender._store import Store
from rl_tracking.store import KEY_TAG, PARENT_TAG, runs_tagged
from rl_tracking.utils.notices import Notices


@dataclass(frozen=True)
class RunAddress:
    """What MLflow calls a run, and where its artifacts go."""

    id: str
    artifact_uri: str


class Runs:
    """Finds or creates the MLflow run for each of our keys."""

    def __init__(self, store: Store, journal: Journal, sweep: Sweep, notices: Notices) -> None:
        self.unnamed: set[str] = set()  # Runs whose Start is lost
        self._store = store
        self._journal = journal
        self._sweep = sweep
        self._notices = notices
        self._begun = set(journal.cursor("runs").memory)  # An earlier sender made these.
        self._known: dict[str, RunAddress] = {}
        self._maybe_twice: set[str] = set()
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._reading = threading.Lock()
        self._starts: dict[str, Start] = {}
        self._read_to = Cursor()

    def search(self, key: str) -> list[Any]:
        """The runs with our key. Ones that the user deleted count, or we would make them again."""
        runs = runs_tagged(self._store.client, self._store.experiment.experiment_id, KEY_TAG, key)
        # Of twins, the one that was written to leads.
        return sorted(runs, key=lambda run: (run.info.lifecycle_stage, -len(run.data.tags)))

    def known(self, key: str | None) -> RunAddress | None:
        return self._known.get(key or "")

    def get(self, key: str, start: Start | None = None) -> RunAddress:
        if key not in self._known:
            with self._reading:
                lock = self._locks[key]
                if start:
                    self._starts.setdefault(key, start)
            with lock:
                if key not in self._known:
                    info = self._store.retries.call(self._find_or_create, key).info
                    self._known[key] = RunAddress(info.run_id, info.artifact_uri)
        return self._known[key]

    def _find_or_create(self, key: str) -> Any:
        if runs := self.search(key):
            return runs[0]
        if key in self._begun:
            self._notices.warn(
                "The first part of this sweep was sent to another store or experiment, or has been "
                "deleted for good, and is no longer in the journal. Only the rest arrives here, "
                "and may lack the best checkpoint. `rl-tracking import` rebuilds the whole sweep "
                "from Tune's folder, in another experiment."
            )
        start, tags = self._start_of(key), {KEY_TAG: key}
        if start.parent:
            tags[PARENT_TAG] = self.get(start.parent).id
        elif self._store.outer_run:
            tags[PARENT_TAG] = self._store.outer_run
        experiment = self._store.experiment.experiment_id
        try:
            return self._store.client.create_run(experiment, start.time_ms, tags, start.name)
        except Exception as error:
            self._maybe_twice.add(key)
            if not start.parent and classify(error) is Fault.REJECTED:  # All else needs this run.
                raise BlockedError(f"it will not create a run: {error}") from error
            raise

    def _start_of(self, key: str) -> Start:
        """A run's Start. A checkpoint may go ahead of a long backlog, in which that still waits."""
        with self._reading:
            if key not in self._starts:
                for start, place in self._journal.events("runs", self._read_to, Start):
                    self._starts.setdefault(start.run, start)
                    self._read_to = place
            if key in self._starts:
                return self._starts[key]
        sweep = self._sweep
        self.unnamed.add(key)
        name = sweep.name if key == sweep.key else None
        parent = None if key == sweep.key else sweep.key
        return Start(key, sweep.time_ms or int(time.time() * 1000), name or key[:8], parent)

    def delete_twins(self, key: str) -> None:
        """Delete a run's twins. A request that we gave up on may have been stored after all."""
        if key in self._maybe_twice:
            for twin in self.search(key):
                if twin.info.run_id != self.get(key).id and twin.info.lifecycle_stage == "active":
                    self._store.client.delete_run(twin.info.run_id)
