"""Hands batches to one-CPU Ray actors, and outlives the death of any of them."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from rl_tracking._notices import Notices
from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation._episode import Played
from rl_tracking.evaluation._worker import Batch, Worker

_ATTEMPTS = 3
_FAILED_STARTS = 3
_WARN_AFTER_S = 60
# With a fixed hash seed, sets of agent ids have one order, and so sampled actions have too.
_WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


@dataclass
class Job:
    """A batch, and the function that takes its result."""

    batch: Batch
    deliver: Callable[[Played], None]
    attempts: int = 0


class Pool:
    """The evaluation's workers, which start with the first job, as does Ray.

    A worker gets work only once it is up, so asking for more CPUs than are free delays nothing.
    """

    def __init__(self, max_workers: int | None) -> None:
        self._max_workers = max_workers
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Job | None]] = {}  # No job: the worker is starting.
        self._failed_starts = 0
        self._cpus, self._counted_at = 1, -float("inf")
        self._notices = Notices()

    def run(self, jobs: Iterator[Job], jobs_left: Callable[[], int]) -> None:
        """Play all jobs. They are read just ahead of the workers, to keep few in memory."""
        queue: deque[Job] = deque()
        worked_at = time.monotonic()
        while True:
            if not queue and (job := next(jobs, None)):
                queue.append(job)
            if queue and self._idle:
                worker, job = self._idle.pop(), queue.popleft()
                self._busy[worker.play.remote(job.batch)] = worker, job
                continue
            if any(job for _, job in self._busy.values()):
                worked_at = time.monotonic()
            elif not queue:
                return
            elif time.monotonic() - worked_at > _WARN_AFTER_S:
                self._notices.warn("evaluation is waiting for a free CPU in the Ray cluster")
            if queue:
                self._grow(jobs_left())
            for reply in ray.wait(list(self._busy), timeout=1)[0]:
                self._collect(reply, queue)

    def close(self) -> None:
        """End the workers. Ray stays up, as after Tune: a shutdown would forget registered envs."""
        for worker in [*self._idle, *(worker for worker, _ in self._busy.values())]:
            ray.kill(worker)
        self._idle, self._busy = [], {}

    def _grow(self, jobs_left: int) -> None:
        if not ray.is_initialized():
            ray.init(include_dashboard=False, logging_level="WARNING")
        if len(self._busy) >= min(self._max_workers or jobs_left, jobs_left):
            return
        limit = self._max_workers or self._cluster_cpus()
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
            if job is None:
                self._note_failed_start(error)
                return
            played = Played([], error=_why_lost(error), worth_retrying=True)
        else:
            self._idle.append(worker)
            self._failed_starts = 0
        if job is None:
            return
        job.attempts += 1
        if played.worth_retrying and job.attempts < _ATTEMPTS:
            queue.append(job)
        else:
            job.deliver(played)

    def _note_failed_start(self, error: Exception) -> None:
        self._failed_starts += 1
        # A lost node takes all of its starting workers at once, so they do not each count.
        if self._failed_starts >= _FAILED_STARTS * (len(self._busy) + 1):
            raise RLTrackingError(
                "Evaluation workers cannot start. Is rl_tracking installed on every node of the "
                f"Ray cluster? {error}"
            ) from error


_RemoteWorker = ray.remote(num_cpus=1, runtime_env={"env_vars": _WORKER_ENVIRONMENT})(Worker)


def _why_lost(error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"The worker could not take the job: {str(error).strip().splitlines()[-1]}"
    return (
        f"The worker died on each of {_ATTEMPTS} tries ({type(error).__name__}): the env crashed "
        "it, hung in native code, or used up the memory."
    )
