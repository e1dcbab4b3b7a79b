"""Keeping the holder of a stage loaded, from a thread of its own.

An older version lives as long as something refers to it, such as the state of an episode.

A holder that was refused is tried again after a minute, and then ever more rarely. Building a
module draws from the global random generators, so a seeded program does not repeat across a swap.
Acting waits for a load only if two versions carry different code, or in a service if a connector of
the user's has memory.
"""

import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from rl_tracking import flavor
from rl_tracking.errors import RLTrackingError
from rl_tracking.packing import release
from rl_tracking.policy import require_finite_weights
from rl_tracking.runtime import ServedExport
from rl_tracking.serving._admission import Served, require_acting, require_same_spaces
from rl_tracking.serving._source import Call, Following, Source, VersionId
from rl_tracking.store import StoreError
from rl_tracking.utils.notices import log_traceback, say, warn
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import error_text

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 60, 3600
_CLOSING_S = 5
_CALLS = 8


@dataclass(eq=False)
class Loaded:
    """A version, in the two forms in which it acts."""

    id: VersionId
    policy: Any
    served: Served


@dataclass
class _Refusal:
    """Why the holder does not act. It is tried again at times, as someone may install its code."""

    version: VersionId
    reason: str
    pause: float
    until: float


class Follower:
    """`current` is the newest holder that works."""

    def __init__(self, following: Following, source: Source) -> None:
        self.following, self._source = following, source
        self.calls: deque[Call] = deque(maxlen=_CALLS)  # The latest, to try new versions on
        self._refusal: _Refusal | None = None
        self._source_problem: str | None = None
        self._alive: WeakValueDictionary[VersionId, Loaded] = WeakValueDictionary()
        self._turns: WeakValueDictionary[VersionId, threading.Lock] = WeakValueDictionary()
        self._code_keys: set[str] = set()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self.current = self._load(source.first())
        require_acting(self.current.served, None, [])
        self.had_no_memory = not self.current.served.has_memory

    @property
    def problem(self) -> str | None:
        """Why `current` may not be the stage's holder."""
        refusal = self._refusal
        return self._source_problem or (refusal.reason if refusal else None)

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="rl-tracking-follow", daemon=True)
        self._thread.start()

    def resume(self) -> None:
        """Catch up at once, and then follow. This is also for the child of a fork."""
        self._turns = WeakValueDictionary()  # The parent's thread may have held one.
        if not self._closed.is_set():
            self.look()
            self.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_CLOSING_S)

    def loaded(self, version: VersionId) -> Loaded | None:
        return self._alive.get(version)

    def load(self, version: VersionId) -> Loaded:
        """A version that has held the stage. Threads that want the same one load it once."""
        with self._turns.setdefault(version, threading.Lock()):
            return self._alive.get(version) or self._load(version, self.current.served)

    def _load(self, version: VersionId, working: "Served | None" = None) -> Loaded:
        with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
            folder = self._source.fetch(version, Path(scratch))
            served = self._open(folder, version.number)
        if working:
            require_same_spaces(served, working)
        loaded = self._alive[version] = Loaded(version, served.policy, served)
        return loaded

    def _open(self, folder: Path, number: int) -> Served:
        module, uri = self.following.module, f"models:/{self.following.name}/{number}"
        if flavor.export_in(folder):
            export: Any = flavor.load_model_folder(folder, module, number, uri)
            return ServedExport(export)
        from rl_tracking.policy import GLOBAL_GENERATORS, ServedPolicy  # These import torch.

        flavor.require_permission()
        require_finite_weights(flavor.checkpoint_in(folder))
        with GLOBAL_GENERATORS:  # A new module draws its first weights.
            try:
                return ServedPolicy(flavor.load_model_folder(folder, module, number, uri))
            finally:
                self._code_keys.add(flavor.code_in(folder).key)

    def _run(self) -> None:
        began = time.monotonic()
        while not self._closed.wait(began + self.following.every - time.monotonic()):
            began = time.monotonic()
            try:
                self.look()
                self._code_keys -= {key for key in self._code_keys.copy() if release(key)}
            except Exception as error:  # Whatever happens, the next look must come.
                log_traceback()
                self._report(error_text(error, plain=RLTrackingError))

    def look(self) -> None:
        """Swap to the stage's holder, if that is another version and it works."""
        holder, problem = self._source.look(self._in_use())
        self._report(problem)
        if holder is None:
            return
        if self._refusal and self._refusal.version != holder:
            self._refusal = None
        loaded = self._tried(holder) if holder != self.current.id else None
        # A long load may have been overtaken by a rollback.
        is_holder = loaded and self._source.look(self._in_use()).holder in (holder, None)
        if loaded and is_holder and not self._closed.is_set():
            self._swap(loaded)

    def _in_use(self) -> list[VersionId]:
        others = (reference() for reference in self._alive.valuerefs())
        return [self.current.id, *(each.id for each in others if each)]

    def _tried(self, holder: VersionId) -> Loaded | None:
        refusal = self._refusal
        if refusal and time.monotonic() < refusal.until:
            return None
        try:
            loaded = self.load(holder)
            calls = self._source.calls_to_try(list(self.calls.copy()))
            require_acting(loaded.served, self.current.served, calls)
        except (Exception, SystemExit) as error:  # A version's code may exit as it is imported.
            log_traceback()
            text = error_text(error, plain=RLTrackingError)
            reason = masked(f"Version {holder.number} holds the stage, but is not used. {text}")
            pause = 0.0  # A store's fault says nothing about the version.
            if not isinstance(error, StoreError):
                doubled = 2 * refusal.pause if refusal else 0
                pause = min(max(_FIRST_PAUSE_S, doubled), _LONGEST_PAUSE_S)
            if not refusal or (pause and not refusal.pause):
                self._warn(reason)
            self._refusal = _Refusal(holder, reason, pause, time.monotonic() + pause)
            return None
        self._refusal = None
        return loaded

    def _swap(self, loaded: Loaded) -> None:
        before, has_memory = self.current, loaded.served.has_memory
        self.had_no_memory |= not has_memory
        self.current = loaded
        say(f"{self.following} went from version {before.id.number} to {loaded.id.number}.")
        if has_memory and not before.served.has_memory:
            warn(
                f"Version {loaded.id.number} has memory, unlike version {before.id.number}. Pass "
                "each step's state on to the next, or every step begins an episode."
            )

    def _report(self, problem: str | None) -> None:
        """A trouble with the source warns once, and again only after it has gone away."""
        if problem and not self._source_problem:
            self._warn(problem)
        self._source_problem = problem and masked(problem)

    def _warn(self, problem: str) -> None:
        warn(f"For {self.following}, version {self.current.id.number} goes on acting. {problem}")
