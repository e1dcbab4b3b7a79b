"""The one pool: it hands jobs to workers, and outlives the death of any of them."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import ray

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation.episodes._env_choice import Resources
from rl_tracking.evaluation.workers._batch import Batch, Failure, Reply, Result, TimeIsUp
from rl_tracking.evaluation.workers._timing import Stopwatch
from rl_tracking.selection import OutOfTimeError

_FAILED_STARTS = 3
GIVE_UP_AFTER_S = 60  # Without room for any worker
_CLOSING_S = 10


class RefusedError(Exception):
    """A worker could not unpickle a call."""


@dataclass(frozen=True)
class Job:
    """Batches that travel together, and the function that takes their results."""

    batches: list[Batch]
    deliver: Callable[[list[Result]], None]
    uses_up_its_worker: bool = False


# Jobs by their lane. One worker at a time has a lane's envs, but any may play those under None.
Lanes = Mapping[Hashable, Iterator[Job]]


class Process(Protocol):
    """Holds a `Worker`."""

    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        """Call one of its methods. The first is "ready". If the future fails, it is lost."""

    def kill(self) -> None: ...


class _Call(NamedTuple):
    process: Process
    lane: Hashable = None
    job: Job | None = None  # None while it starts, and if its job was given up


class Pool(ABC):
    """Workers, which start with the first job. A subclass says where they run."""

    def __init__(self, max_workers: int | None, stopwatch: Stopwatch) -> None:
        self.max_workers, self.stopwatch = max_workers, stopwatch
        self._lanes: dict[Process, set[Hashable]] = {}  # By one that is up: whose envs it may hold
        self._idle: list[Process] = []
        self._busy: dict[Future[Any], _Call] = {}
        self._used: set[Process] = set()
        self._failed_starts = 0

    @abstractmethod
    def _start(self, count: int) -> list[Process]:
        """Start up to so many more."""

    def require(self, resources: Resources) -> None:  # noqa: B027
        """Have the workers ask for these, where there is anybody to ask."""

    def room(self) -> int:
        """How many more workers could start now."""
        return 0

    def _note_waiting(self, seconds: float) -> None:  # noqa: B027
        """No worker has come up in so long."""

    @property
    def workers_up(self) -> int:
        return len(self._lanes)

    def run(self, lanes: Lanes, workers: int, deadline: float = math.inf) -> None:
        """Play all jobs, on up to so many workers. A job is read only when it has a worker.

        At the `deadline`, by the stopwatch, it gives them up and raises OutOfTimeError.
        """
        waiting = dict(lanes)
        try:
            while True:
                self._hand_out(waiting, deadline)
                if any(call.job for call in self._busy.values()):
                    self._grow(workers if waiting else 0)
                    self._collect_any()
                    # A worker ends its own job in time, and only it knows how long it has waited.
                    if self.stopwatch.now() > deadline + self.stopwatch.waiting_left:
                        raise OutOfTimeError
                elif waiting:
                    self.wait_for_a_worker(workers, deadline)
                else:
                    return
        finally:
            self._busy = {reply: call._replace(job=None) for reply, call in self._busy.items()}

    def _hand_out(self, waiting: dict[Hashable, Iterator[Job]], deadline: float) -> None:
        for worker in self._idle[::-1]:  # The last to have played may be able to go on.
            own = self._lanes[worker]
            taken = set().union(*self._lanes.values()) - own - {None}
            for lane in sorted(
                waiting.keys() - taken, key=lambda each: (each not in own, str(each))
            ):
                job = next(waiting[lane], None)
                if job is None:
                    del waiting[lane]
                    continue
                left = deadline - self.stopwatch.now()
                if left <= 0:
                    raise OutOfTimeError
                self._idle.remove(worker)
                self._used.add(worker)
                own.add(lane)
                self._busy[worker.call("play", job.batches, left)] = _Call(worker, lane, job)
                break

    def wait_for_a_worker(self, workers: int, deadline: float) -> None:
        """Wait until one more is free for a job. The stopwatch excuses that."""
        began, idle = time.monotonic(), len(self._idle)
        while len(self._idle) <= idle and (self._busy or not idle):
            before = time.monotonic()
            self._grow(workers)
            self._collect_any()
            self.stopwatch.excuse(time.monotonic() - before)
            without_room = 0 if self._busy else time.monotonic() - began
            if deadline < math.inf:
                if self.stopwatch.now() > deadline or without_room > GIVE_UP_AFTER_S:
                    raise OutOfTimeError
            elif not self._lanes:
                self._note_waiting(time.monotonic() - began)

    def close_envs(self) -> None:
        """Have the idle workers close their envs, which may hold ports or processes."""
        wait([worker.call("close_envs") for worker in self._idle], _CLOSING_S)
        self._lanes |= {worker: set() for worker in self._idle}

    def renew(self) -> None:
        """Replace the workers that have had an env, since it may have left state in its process."""
        self.close_envs()
        for worker in list(self._used):
            self._end(worker)

    def close(self) -> None:
        """End the workers. Ray stays up, as after Tune: a shutdown would forget registered envs."""
        try:
            self.close_envs()
        finally:
            for worker in [*self._idle, *(call.process for call in self._busy.values())]:
                self._end(worker)

    def _end(self, worker: Process) -> None:
        worker.kill()
        self._used.discard(worker)
        self._lanes.pop(worker, None)
        self._idle = [each for each in self._idle if each is not worker]
        self._busy = {key: call for key, call in self._busy.items() if call.process is not worker}

    def _grow(self, workers: int) -> None:
        more = min(workers, self.max_workers or workers) - len(self._idle) - len(self._busy)
        if more > 0:
            for worker in self._start(more):
                self._busy[worker.call("ready")] = _Call(worker)

    def _collect_any(self) -> None:
        if not self._busy:
            time.sleep(0.1)
            return
        done, _ = wait(self._busy, 1, FIRST_COMPLETED)
        if done:  # One at a time, since its results may change what is to be done.
            self._collect(next(future for future in self._busy if future in done))

    def _collect(self, future: "Future[Any]") -> None:
        playing = sum(call.job is not None for call in self._busy.values())
        worker, lane, job = self._busy.pop(future)
        error = future.exception()
        if error:
            was_up = worker in self._lanes
            self._end(worker)
            if not was_up:
                self._note_failed_start(error)
            if job:
                job.deliver([Failure(_why_lost(error), worth_retrying=True)] * len(job.batches))
            return
        reply: Reply = future.result() or Reply([])
        self._idle.append(worker)
        # A job that failed early has left the envs of the one before.
        if not any(isinstance(result, Failure) for result in reply.results):
            self._lanes[worker] = {lane}
        self._failed_starts = 0
        if job:
            if job.uses_up_its_worker:
                self._end(worker)
            self.stopwatch.excuse(reply.waited / playing)
            job.deliver(reply.results)
            if any(isinstance(result, TimeIsUp) for result in reply.results):
                raise OutOfTimeError

    def _note_failed_start(self, error: BaseException) -> None:
        self._failed_starts += 1
        # A lost node takes all of its starting workers at once, so they do not each count.
        if self._failed_starts >= _FAILED_STARTS * (len(self._busy) + 1):
            raise RLTrackingError(
                "Evaluation workers cannot start. Is rl_tracking installed on every node of the "
                f"Ray cluster? {error}"
            ) from error


def _why_lost(error: BaseException) -> str:
    if isinstance(error, ray.exceptions.RayTaskError | RefusedError):
        return f"The worker could not take the job: {str(error).strip().splitlines()[-1]}"
    cause = str(error) if isinstance(error, ChildProcessError) else type(error).__name__
    return (
        f"The worker died ({cause}): the env crashed it, hung in native code, or used up the "
        "memory."
    )
