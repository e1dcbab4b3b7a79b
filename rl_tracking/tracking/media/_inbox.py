"""The driver's end: whose each item is, a thread that looks for them, and one that encodes."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rl_tracking.tracking.media import _transport as transport
from rl_tracking.tracking.media._encoding import Encoded, encode
from rl_tracking.tracking.media._in_trial import open_loops
from rl_tracking.tracking.media._items import Item, Kind
from rl_tracking.tracking.media._load import LoadSampler
from rl_tracking.tracking.media._transport import PendingItem
from rl_tracking.utils.notices import Notices

# The step that a trial had at a time; None if its result is still to come and may be waited for.
StepAt = Callable[[str, float, bool], int | None]

_LOOK_S = 0.5
_MOST_HELD = 100
_RESULT_WAIT_S = 3  # How long an image waits for the result whose step it would get
_UNCLAIMED_S = 10  # How long another trial has to take over an actor, and what it has posted
_LAST_WAIT_S = 300
_NO_ARTIFACTS = (Kind.LOAD, Kind.NOTICE, Kind.CLUES)


class Inbox:
    """Takes a sweep's items, from this process and from the job's others.

    Only `put` may be called beside another method.
    """

    def __init__(self, notices: Notices) -> None:
        self.finish: Callable[[Encoded], object] = lambda _: None  # Runs on the encoder's thread
        self._notices = notices
        self._owners: dict[str, str] = {}  # Trials, by their placement group or an actor
        self._former_owners: dict[str, str] = {}
        self._unclaimed: deque[PendingItem] = deque()
        self._arrived: deque[tuple[str, PendingItem]] = deque()
        self._held: list[tuple[str, PendingItem]] = []  # Until their step is known
        self._jobs: deque[tuple[str, PendingItem | None, Future[Encoded]]] = deque()
        self._encoder = ThreadPoolExecutor(1, "rl_tracking_media")
        self._videos: Counter[tuple[str, str, int]] = Counter()  # By trial, name and step
        self._cleanups: list[Callable[[], object]] = []
        self._closed = threading.Event()
        self._looking = threading.Lock()  # Guards the rest.
        self._listener: transport.Listener | None = None
        self._own_trials: set[str] = set()
        self._listed: set[str] = set()
        self._listed_at = time.time()

    def listen(self, *, to_trials: bool = False) -> None:
        """Let claimed processes post, and Tune's trials, if this one is connected to Ray."""
        if transport.is_connected():
            self._own_trials = {transport.own_trials()} if to_trials else set()
            self._listener = transport.Listener()
            threading.Thread(
                target=self._keep_looking, name="rl_tracking_inbox", daemon=True
            ).start()
            self._look()

    def _keep_looking(self) -> None:
        with suppress(Exception):  # It is not this sweep's trouble.
            transport.clear_ended_jobs()
        while not self._closed.wait(_LOOK_S):
            with self._notices.guard("looking for artifacts"):
                self._look()

    def _look(self) -> None:
        with self._looking:
            if not (self._listener and transport.is_connected()):
                return
            self._listener.listen_to(self._own_trials | set(self._owners))
            since, self._listed_at = self._listed_at, time.time()
            items, now = transport.look()[1], time.time()
            known, self._listed = self._listed, {pending.key for pending in items}
            for pending in (each for each in items if each.key not in known):
                # It came since the last look, whatever the clock of its node says.
                is_on_time = since <= pending.time <= now
                self._unclaimed.append(pending if is_on_time else replace(pending, time=since))

    def serve_this_process(self, trial_id: str, algorithm: Any, *, samples_load: bool) -> None:
        """Take what this process logs, and its load, as a plain loop's."""
        put = partial(self.put, trial_id)
        open_loops.append(put)
        self._cleanups.append(partial(open_loops.remove, put))
        if samples_load:
            sampler = LoadSampler(put, algorithm)
            self._cleanups += [sampler.stop, sampler.sample]

    def claim(self, trial_id: str, addresses: Iterable[str]) -> None:
        self._owners |= dict.fromkeys(filter(None, addresses), trial_id)

    def release(self, trial_id: str) -> None:
        """Take what a trial has posted, as it leaves its actor, which may go on to another."""
        addresses = [each for each, owner in self._owners.items() if owner == trial_id]
        if addresses:
            self.fetch(afresh=True)
        for address in addresses:
            self._former_owners[address] = self._owners.pop(address)

    def put(self, trial_id: str, item: Item) -> None:
        transport.require_room(self._backlog(), item)
        self._arrived.append((trial_id, PendingItem.of(item)))

    def _backlog(self) -> list[PendingItem]:
        entries: tuple[Any, ...] = (*self._arrived.copy(), *self._held, *self._jobs.copy())
        return [entry[1] for entry in entries if entry[1]]

    def encode_now(self, trial_id: str, item: Item, step: int) -> None:
        transport.require_room(self._backlog(), item)
        self._start(trial_id, PendingItem.of(item), step)

    def run(
        self, trial_id: str, job: Callable[[], Encoded], pending: PendingItem | None = None
    ) -> None:
        """Have the thread do a job, whose outcome `take` then gives."""

        def guarded() -> Encoded:
            with self._notices.guard("saving an artifact"):
                encoded = job()
                self.finish(encoded)
                return encoded
            return Encoded()

        try:
            future = self._encoder.submit(guarded)
        except RuntimeError:  # Python is exiting, and starts no thread.
            future = Future()
            future.set_result(guarded())
        self._jobs.append((trial_id, pending, future))

    def _start(self, trial_id: str, pending: PendingItem, step: int) -> None:
        job = partial(self._encode, trial_id, pending, step)
        if pending.kind is Kind.CLUES:  # They are small, and must be known as the trial ends.
            done: Future[Encoded] = Future()
            done.set_result(job())
            self._jobs.appendleft((trial_id, pending, done))
        else:
            self.run(trial_id, job, pending)

    def _encode(self, trial_id: str, pending: PendingItem, step: int) -> Encoded:
        item = pending.take()
        if item is None:
            return Encoded()
        if item.kind is not Kind.VIDEO:
            return encode(item, step)
        self._videos[trial_id, item.name, step] += 1
        return encode(item, step, self._videos[trial_id, item.name, step])

    def fetch(self, *, afresh: bool = False, is_last: bool = False) -> None:
        """Give the items that were found to their trials. Only `afresh` waits for Ray."""
        if afresh:
            with self._notices.guard("looking for artifacts"):
                self._look()
        found = [self._unclaimed.popleft() for _ in range(len(self._unclaimed))]
        left = []
        for pending in found:
            former = self._former_owners.get(pending.group or pending.actor)
            owner = self._owners.get(pending.actor) or self._owners.get(pending.group)
            if owner:
                self._arrived.append((owner, pending))
            elif pending.kind is Kind.NOTICE:
                self._arrived.append(("", pending))
            elif former and pending.kind is Kind.LOAD:
                self.run(former, partial(_drop, pending))
            elif former and (is_last or time.time() - pending.time > _UNCLAIMED_S):
                self._arrived.append((former, pending))
            elif pending.key in self._listed:  # Else another listener has taken it.
                left.append(pending)
        self._unclaimed.extendleft(reversed(left))

    def sort(self, step_at: StepAt) -> None:
        """Start on each item whose step is known, or that has waited for it long enough."""
        waiting = self._held + [self._arrived.popleft() for _ in range(len(self._arrived))]
        size = sum(pending.size for _, pending in waiting)
        has_room = len(waiting) <= _MOST_HELD and size < transport.LARGEST_BACKLOG / 2
        held = []
        for owner, pending in waiting:
            can_wait = has_room and time.time() - pending.time < _RESULT_WAIT_S
            step = step_at(owner, pending.time, can_wait) if pending.kind.has_step else 0
            if step is None:
                held.append((owner, pending))
            else:
                self._start(owner, pending, step)
        self._held = held

    def take(self) -> Iterator[tuple[str, Encoded]]:
        """What is encoded by now, with its trial."""
        while self._jobs and self._jobs[0][2].done():
            owner, _, future = self._jobs.popleft()
            yield owner, future.result()

    def stop_serving(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()

    def close(self) -> None:
        """Wait for the thread. The last listener of a job deletes what is left."""
        self.stop_serving()
        self._closed.set()
        if wait([future for _, _, future in self._jobs], _LAST_WAIT_S).not_done:
            self._notices.warn("Some artifacts were not encoded within five minutes, and are lost.")
        self._encoder.shutdown(wait=False)
        with suppress(Exception), self._looking:  # Ray may be shutting down.
            listener, self._listener = self._listener, None
            if listener and transport.is_connected():
                listener.listen_to(set())
                self._delete_what_is_left()

    def _delete_what_is_left(self) -> None:
        is_heard, left = transport.look()
        for pending in () if is_heard else left:
            if transport.discard(pending.key) and pending.kind not in _NO_ARTIFACTS:
                self._notices.warn(
                    "Some artifacts are lost, since they came from a process that is no part of a "
                    "trial, or from a trial that failed as it started. Call log_artifact in the "
                    "trial, or in one of its runners."
                )


def _drop(pending: PendingItem) -> Encoded:
    transport.discard(pending.key)
    return Encoded()
