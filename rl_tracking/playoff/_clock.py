"""A playoff's workers and its time: how many more episodes fit, and whether more workers help.

The time leaves out waiting for a worker, its first env or a CPU, so a busy machine decides alike.
"""

import math
import time

import ray

from rl_tracking.evaluation import ChildPool, RayPool, Resources, Scheduler, Stopwatch, new_pool
from rl_tracking.playoff._outcome import PlayoffError
from rl_tracking.selection import OutOfTimeError

_FIRST_WORKERS, _MOST_WORKERS = 2, 16
_PROBES, _PROBE_S = 20, 0.1
_EFFICIENCY = 0.8  # Workers idle at the end of each round.
_LONGEST_ROUND = 0.8  # As a share of the time that is left


def _are_all_cpus_taken() -> bool:
    """Whether this thread has to share its CPU, time after time."""
    for _ in range(_PROBES):
        end, own = time.monotonic() + _PROBE_S, time.thread_time()
        while time.monotonic() < end:
            pass
        if time.thread_time() - own > 0.75 * _PROBE_S:
            return False
    return True


class Workers:
    """Workers on the Ray that is running, else one child process.

    The child also serves where Ray has no room, and the caller `holds_idle_resources`; and on a
    machine whose CPUs are all taken, since Ray's workers have so low a priority that they starve.
    """

    def __init__(
        self, stopwatch: Stopwatch, max_concurrent: int | None, *, holds_idle_resources: bool
    ) -> None:
        self.stopwatch, self.start_up_s = stopwatch, 0.0
        self._holds_idle_resources = holds_idle_resources
        self._most, self._hired = max_concurrent or _MOST_WORKERS, 1
        first = min(_FIRST_WORKERS, self._most)
        pool = new_pool(first, stopwatch, may_queue=max_concurrent is not None)
        lacks_ray = isinstance(pool, RayPool) and not ray.is_initialized()
        self.scheduler = Scheduler(ChildPool(stopwatch) if lacks_ray else pool)

    def start(self, resources: Resources, deadline: float) -> None:
        """Wait until one is up."""
        began, pool = time.monotonic(), self.scheduler.pool
        pool.require(resources)
        if pool.workers_up:
            return
        if isinstance(pool, RayPool) and self._is_a_child_better(pool):
            pool = self.scheduler.pool = ChildPool(self.stopwatch)
        self.stopwatch.excuse(time.monotonic() - began)
        try:
            pool.wait_for_a_worker(_FIRST_WORKERS, deadline)
        except OutOfTimeError:
            reason = "the machine is too busy (confirm takes a longer 'worker_timeout')"
            if isinstance(pool, RayPool) and not pool.room():
                reason = f"Ray has not {pool.needs_text}, or {reason}"
            waited = time.monotonic() - began
            raise PlayoffError(f"no worker started within {waited:.0f} s, as {reason}") from None
        self.start_up_s = time.monotonic() - began

    def _is_a_child_better(self, pool: RayPool) -> bool:
        if not pool.room():
            return self._holds_idle_resources
        addresses = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]
        return addresses == [ray.util.get_node_ip_address()] and _are_all_cpus_taken()

    @property
    def size(self) -> float:
        """The workers that are up or sure to come, as far as the env lets them play at once."""
        return min(max(self._hired, self.scheduler.pool.workers_up), self.scheduler.most_busy)

    def hire_more(self, deadline: float) -> None:
        """Take what is free too, unless the time would be up before it is of use."""
        pool = self.scheduler.pool
        if deadline - self.stopwatch.now() > 2 * self.start_up_s and self.size < self._most:
            self._hired = max(self._hired, min(self._most, pool.workers_up + pool.room()))
            pool.max_workers = max(self._hired, pool.max_workers or 1)

    def close(self) -> None:
        self.scheduler.pool.close()


class Clock:
    """Counts down to a `deadline` of the workers' stopwatch."""

    def __init__(self, workers: Workers, deadline: float) -> None:
        self.deadline, self.scheduler = deadline, workers.scheduler
        self.seconds = deadline - workers.stopwatch.now()
        self._workers, self._now = workers, workers.stopwatch.now
        self._cost: float | None = None  # A worker's seconds for an episode

    def end_of_round(self, is_final: bool) -> float:
        """When a round must end. One that overruns must leave time for measuring the winner."""
        if is_final or self._cost is None:
            return self.deadline
        now = self._now()
        return now + _LONGEST_ROUND * (self.deadline - now)

    def note_cost(self, episodes_left: int = 0) -> None:
        """Learn from the last round, and get more workers if those that are left would not fit."""
        is_warm = self._cost is not None
        self._cost = self.scheduler.seconds_an_episode or self._cost
        if is_warm and self.affordable() < episodes_left:
            self._workers.hire_more(self.deadline)

    def affordable(self) -> float:
        """How many more episodes there is time for."""
        left = max(0.0, self.deadline - self._now())
        return _EFFICIENCY * left * self._workers.size / self._cost if self._cost else math.inf
