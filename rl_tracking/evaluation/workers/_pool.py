"""Hands jobs to Ray actors, and outlives the death of any of them."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation.episodes._runner_settings import Resources
from rl_tracking.evaluation.workers._batch import Batch, Failure, Reply, Result, TimeIsUp
from rl_tracking.evaluation.workers._stopwatch import Stopwatch
from rl_tracking.evaluation.workers._worker import WORKER_ENVIRONMENT, Worker
from rl_tracking.rllib import free_resources_by_node
from rl_tracking.selection import OutOfTimeError
from rl_tracking.utils.notices import Notices

_FAILED_STARTS = 3
_WARN_AFTER_S, _GIVE_UP_AFTER_S = 15, 60  # Without room for any worker
CLOSING_S = 10


@dataclass(frozen=True)
class Job:
    """Batches that travel together, and the function that takes their results."""

    batches: list[Batch]
    deliver: Callable[[list[Result]], None]
    uses_up_its_worker: bool = False

    def settle(self, reply: Reply) -> None:
        self.deliver(reply.results)
        if any(isinstance(result, TimeIsUp) for result in reply.results):
            raise OutOfTimeError

    def lost(self, cause: str) -> Reply:
        error = (
            f"The worker died ({cause}): the env crashed it, hung in native code, or used up the "
            "memory."
        )
        return self.failed(error)

    def failed(self, error: str) -> Reply:
        return Reply([Failure(error, worth_retrying=True)] * len(self.batches))


# Jobs by their lane. One worker at a time has a lane's envs, but any may play those under None.
Lanes = Mapping[Hashable, Iterator[Job]]


class Pool:
    """The evaluation's workers, which start with the first job, as does Ray.

    It asks Ray only for what is free, so that an autoscaler adds no node, unless it `may_queue`.
    """

    def __init__(
        self, max_workers: int | None, stopwatch: Stopwatch | None = None, *, may_queue: bool
    ) -> None:
        self.max_workers, self.stopwatch = max_workers, stopwatch or Stopwatch()
        self._may_queue = may_queue
        self._wanted: Resources | None = None
        self._needs: dict[str, float] = {}
        self._lanes: dict[Any, set[Hashable]] = {}  # By worker that is up: whose envs it may hold
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Hashable, Job | None]] = {}  # No job: starting, given up
        self._used: set[Any] = set()
        self._failed_starts = 0
        self._look_again_at = -math.inf
        self._notices = Notices()

    @property
    def workers_up(self) -> int:
        return len(self._lanes)

    def require(self, resources: Resources) -> None:
        """Have the workers ask for these, or for as much of them as any node has."""
        if resources == self._wanted:
            return
        self.close()
        if not ray.is_initialized():
            ray.init(include_dashboard=False, logging_level="WARNING")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._wanted, self._needs = resources, {}
        for name, amount in resources:
            most = max(node.get(name, 0) for node in nodes)
            self._needs[name] = min(amount, max(most, 1) if name == "CPU" else most)
            if name != "CPU" and most < amount:
                self._notices.warn(
                    f"The checkpoint's runners asked for {amount:g} {name}, and no node of this "
                    f"cluster has more than {most:g}. Its episodes are played with that."
                )

    def room(self) -> int:
        """How many more workers Ray could start now."""
        needs = {name: amount for name, amount in self._needs.items() if amount}
        if not needs or ray.util.get_current_placement_group():  # A group has its own resources.
            return _cluster_cpus()
        return sum(
            min(int(free.get(name, 0) / amount + 1e-6) for name, amount in needs.items())
            for free in free_resources_by_node()
        )

    def run(self, lanes: Lanes, workers: int, deadline: float = math.inf) -> None:
        """Play all jobs, on up to so many workers. A job is read only when it has a worker.

        At the `deadline`, by the stopwatch, it gives them up and raises OutOfTimeError.
        """
        waiting = dict(lanes)
        try:
            while True:
                self._hand_out(waiting, deadline)
                if any(job for *_, job in self._busy.values()):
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
            self._busy = {reply: (who, lane, None) for reply, (who, lane, _) in self._busy.items()}

    def _hand_out(self, waiting: dict[Hashable, Iterator[Job]], deadline: float) -> None:
        for worker in self._idle[::-1]:  # The last to have played may be able to go on.
            own = self._lanes[worker]
            taken = set().union(*self._lanes.values()) - own - {None}
            for lane in sorted(
                waiting.keys() - taken, key=lambda each: (each not in own, str(each))
            ):
                if (job := next(waiting[lane], None)) is None:
                    del waiting[lane]
                    continue
                if (left := deadline - self.stopwatch.now()) <= 0:
                    raise OutOfTimeError
                self._idle.remove(worker)
                self._used.add(worker)
                own.add(lane)
                self._busy[worker.play.remote(job.batches, left)] = worker, lane, job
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
                if self.stopwatch.now() > deadline or without_room > _GIVE_UP_AFTER_S:
                    raise OutOfTimeError
            elif not self._lanes and time.monotonic() - began > _WARN_AFTER_S and not self.room():
                self._warn_of_waiting(began)

    def _warn_of_waiting(self, began: float) -> None:
        if not self._busy or time.monotonic() - began > _GIVE_UP_AFTER_S:
            hint = (
                "" if self._may_queue else " Pass max_concurrent to have an autoscaler add nodes."
            )
            self._notices.warn(f"Evaluation is waiting for {self.needs_text} in Ray.{hint}")

    @property
    def needs_text(self) -> str:
        return " and ".join(f"{n:g} free {name}" for name, n in self._needs.items() if n)

    def close_envs(self) -> None:
        """Have the idle workers close their envs, which may hold ports or processes."""
        replies = [worker.close_envs.remote() for worker in self._idle]
        if replies:
            ray.wait(replies, num_returns=len(replies), timeout=CLOSING_S)
        self._lanes |= {worker: set() for worker in self._idle}

    def renew(self) -> None:
        """Replace the workers that have had an env, since it may have left state in its process."""
        self.close_envs()
        for worker in list(self._used):
            self._end(worker)

    def _end(self, worker: Any) -> None:
        ray.kill(worker)
        self._used.discard(worker)
        self._lanes.pop(worker, None)
        self._idle = [each for each in self._idle if each is not worker]
        self._busy = {reply: held for reply, held in self._busy.items() if held[0] is not worker}

    def close(self) -> None:
        """End the workers. Ray stays up, as after Tune: a shutdown would forget registered envs."""
        try:
            with suppress(ray.exceptions.RayError):
                self.close_envs()
        finally:
            for worker in [*self._idle, *(worker for worker, *_ in self._busy.values())]:
                self._end(worker)

    def _grow(self, workers: int) -> None:
        have = len(self._idle) + len(self._busy)
        more = min(workers, self.max_workers or workers) - have
        if more > 0 and not self._may_queue:
            # Ray's count of what is free lags behind a worker that is starting.
            if have > self.workers_up or time.monotonic() < self._look_again_at:
                return
            more = min(more, _cluster_cpus() - have, self.room())
            self._look_again_at = time.monotonic() + (1 if have else 0)
        custom = {name: n for name, n in self._needs.items() if n and name not in ("CPU", "GPU")}
        for _ in range(more):
            worker = _RemoteWorker.options(
                num_cpus=self._needs.get("CPU", 0),
                num_gpus=self._needs.get("GPU", 0),
                resources=custom,
            ).remote()
            self._busy[worker.ready.remote()] = worker, None, None

    def _collect_any(self) -> None:
        if not self._busy:
            time.sleep(0.1)
            return
        for reply in ray.wait(list(self._busy), timeout=1)[0]:
            self._collect(reply)

    def _collect(self, reference: Any) -> None:
        playing = sum(job is not None for *_, job in self._busy.values())
        worker, lane, job = self._busy.pop(reference)
        try:
            reply = ray.get(reference)
        except ray.exceptions.RayError as error:
            was_up = worker in self._lanes
            self._end(worker)
            if not was_up:
                self._note_failed_start(error)
            if job is None:
                return
            reply = _why_lost(job, error)
        else:
            self._idle.append(worker)
            # A job that failed early has left the envs of the one before.
            is_sure = reply is None or not any(isinstance(r, Failure) for r in reply.results)
            self._lanes[worker] = {lane} if is_sure else self._lanes[worker]
            self._failed_starts = 0
            if job and job.uses_up_its_worker:
                self._end(worker)
        if job:
            self.stopwatch.excuse(reply.waited / playing)
            job.settle(reply)

    def _note_failed_start(self, error: Exception) -> None:
        self._failed_starts += 1
        # A lost node takes all of its starting workers at once, so they do not each count.
        if self._failed_starts >= _FAILED_STARTS * (len(self._busy) + 1):
            raise RLTrackingError(
                "Evaluation workers cannot start. Is rl_tracking installed on every node of the "
                f"Ray cluster? {error}"
            ) from error


_RemoteWorker = ray.remote(runtime_env={"env_vars": WORKER_ENVIRONMENT})(Worker)


def _cluster_cpus() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 0)))


def _why_lost(job: Job, error: Exception) -> Reply:
    if isinstance(error, ray.exceptions.RayTaskError):
        return job.failed(
            f"The worker could not take the job: {str(error).strip().splitlines()[-1]}"
        )
    return job.lost(type(error).__name__)
