"""The workers of a sweep's playoffs: two at first, and more if their start is worth its time."""

import time

import ray

from rl_tracking.evaluation import ChildPool, Pool, Resources, Scheduler, Stopwatch
from rl_tracking.playoff._verdict import PlayoffError
from rl_tracking.selection import OutOfTimeError

_FIRST_WORKERS, _MOST_WORKERS = 2, 16
_PROBES, _PROBE_S = 20, 0.1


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
        pool = Pool(first, stopwatch, may_queue=max_concurrent is not None)
        self.scheduler = Scheduler(pool if ray.is_initialized() else ChildPool(stopwatch))

    def start(self, resources: Resources, deadline: float) -> None:
        """Wait until one is up."""
        began, pool = time.monotonic(), self.scheduler.pool
        pool.require(resources)
        if pool.workers_up:
            return
        if isinstance(pool, Pool) and self._is_a_child_better(pool):
            pool = self.scheduler.pool = ChildPool(self.stopwatch)
        self.stopwatch.excuse(time.monotonic() - began)
        try:
            pool.wait_for_a_worker(_FIRST_WORKERS, deadline)
        except OutOfTimeError:
            reason = "the machine is too busy (confirm takes a longer 'worker_timeout')"
            if isinstance(pool, Pool) and not pool.room():
                reason = f"Ray has not {pool.needs_text}, or {reason}"
            waited = time.monotonic() - began
            raise PlayoffError(f"no worker started within {waited:.0f} s, as {reason}") from None
        self.start_up_s = time.monotonic() - began

    def _is_a_child_better(self, pool: Pool) -> bool:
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
