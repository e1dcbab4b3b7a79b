"""Hands batches to one-CPU Ray actors, and outlives the death of any of them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import ray

from rl_tracking._notices import Notices
from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation._batch import Batch, Bundle
from rl_tracking.evaluation._episode import Played
from rl_tracking.evaluation._worker import WORKER_ENVIRONMENT, Worker
from rl_tracking.selection import OutOfTimeError

_ATTEMPTS = 3
_FAILED_STARTS = 3
_WARN_AFTER_S = 60


@dataclass
class Job:
    """A batch, and the function that takes its result."""

    batch: Batch | Bundle
    deliver: Callable[[Played], None]
    attempts: int = 0

    def settle(self, played: Played) -> bool:
        """Deliver a result, unless the job is to be tried again. Returns whether it is done."""
        self.attempts += 1
        if is_done := not played.worth_retrying or self.attempts >= _ATTEMPTS:
            self.deliver(played)
        return is_done


def bundled(jobs: Iterator[Job], size: int, unfinished: list[Job]) -> Iterator[Job]:
    """The jobs in bundles. Any that fail there go to `unfinished`, to be tried on their own."""

    def deliver(together: list[Job], played: Played) -> None:
        for job, part in zip(together, played.parts or [played] * len(together), strict=True):
            if part.worth_retrying:
                unfinished.append(job)
            else:
                job.deliver(part)

    while together := list(islice(jobs, size)):
        batches = [job.batch for job in together if isinstance(job.batch, Batch)]
        yield Job(Bundle(batches), partial(deliver, together), attempts=_ATTEMPTS - 1)


def lost_worker(cause: str) -> Played:
    return Played(
        [],
        error=f"The worker died on each of {_ATTEMPTS} tries ({cause}): the env crashed it, hung "
        "in native code, or used up the memory.",
        worth_retrying=True,
    )


class Pool:
    """The evaluation's workers, which start with the first job, as does Ray.

    A worker gets work only once it is up, so asking for more CPUs than are free delays nothing.
    """

    def __init__(self, max_workers: int | None) -> None:
        self.max_workers = max_workers
        self._up: set[Any] = set()
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Job | None]] = {}  # No job: starting, or given up
        self._failed_starts = 0
        self._cpus, self._counted_at = 1, -float("inf")
        self._notices = Notices()

    def run(
        self, jobs: Iterator[Job], jobs_left: Callable[[], int], deadline: float = math.inf
    ) -> None:
        """Play all jobs. They are read just ahead of the workers, to keep few in memory.

        At the `deadline`, by the monotonic clock, it gives them up and raises OutOfTimeError.
        """
        queue: deque[Job] = deque()
        worked_at = time.monotonic()
        while True:
            if not queue and (job := next(jobs, None)):
                queue.append(job)
            if queue and self._idle:
                worker, job = self._idle.pop(), queue.popleft()
                self._busy[worker.play.remote(job.batch, deadline - time.monotonic())] = worker, job
                continue
            if any(job for _, job in self._busy.values()):
                worked_at = time.monotonic()
            elif not queue:
                return
            elif time.monotonic() - worked_at > _WARN_AFTER_S:
                if deadline < math.inf:
                    raise OutOfTimeError
                self._notices.warn("evaluation is waiting for a free CPU in the Ray cluster")
            if queue:
                self._grow(jobs_left())
            wait = min(1, max(0, deadline - time.monotonic()))
            replies, _ = ray.wait(list(self._busy), timeout=wait)
            if time.monotonic() >= deadline:
                self._busy = {reply: (worker, None) for reply, (worker, _) in self._busy.items()}
                raise OutOfTimeError
            for reply in replies:
                self._collect(reply, queue)

    def start(self) -> None:
        """Start `max_workers` ahead of their jobs."""
        self._grow(self.max_workers or 1)

    def wait_for_a_worker(self, seconds: float) -> None:
        if not self._up:
            ray.wait(list(self._busy), timeout=min(max(0, seconds), _WARN_AFTER_S))

    @property
    def workers_up(self) -> int:
        return len(self._up)

    def free_cpus(self) -> int:
        return int(ray.available_resources().get("CPU", 0))

    def close(self) -> None:
        """End the workers. Ray stays up, as after Tune: a shutdown would forget registered envs."""
        for worker in [*self._idle, *(worker for worker, _ in self._busy.values())]:
            ray.kill(worker)
        self._idle, self._busy = [], {}

    def _grow(self, jobs_left: int) -> None:
        if not ray.is_initialized():
            ray.init(include_dashboard=False, logging_level="WARNING")
        if len(self._busy) >= min(self.max_workers or jobs_left, jobs_left):
            return
        limit = self.max_workers or self._cluster_cpus()
        for _ in range(min(limit, jobs_left) - len(self._busy)):
            worker = _RemoteWorker.remote()
            self._busy[worker.ready.remote()] = worker, None

    def _cluster_cpus(self) -> int:
        """The cluster's CPUs, counted again every few seconds as nodes come and go."""
        if time.monotonic() - self._counted_at > 2:
            self._cpus = max(1, int(ray.cluster_resources().get("CPU", 0)))
            self._counted_at = time.monotonic()
        return self._cpus

    def _collect(self, reply: Any, queue: deque[Job]) -> None:
        worker, job = self._busy.pop(reply)
        try:
            played = ray.get(reply)
        except ray.exceptions.RayError as error:
            ray.kill(worker)
            self._up.discard(worker)
            if job is None:
                self._note_failed_start(error)
                return
            played = _why_lost(error)
        else:
            self._idle.append(worker)
            self._up.add(worker)
            self._failed_starts = 0
        if job and not job.settle(played):
            queue.append(job)

    def _note_failed_start(self, error: Exception) -> None:
        self._failed_starts += 1
        # A lost node takes all of its starting workers at once, so they do not each count.
        if self._failed_starts >= _FAILED_STARTS * (len(self._busy) + 1):
            raise RLTrackingError(
                "Evaluation workers cannot start. Is rl_tracking installed on every node of the "
                f"Ray cluster? {error}"
            ) from error


_RemoteWorker = ray.remote(num_cpus=1, runtime_env={"env_vars": WORKER_ENVIRONMENT})(Worker)


def _why_lost(error: Exception) -> Played:
    if isinstance(error, ray.exceptions.RayTaskError):
        reason = f"The worker could not take the job: {str(error).strip().splitlines()[-1]}"
        return Played([], error=reason, worth_retrying=True)
    return lost_worker(type(error).__name__)
