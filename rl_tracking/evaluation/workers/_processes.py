"""Where workers run: as Ray's actors, or in one child where there is no Ray, or no CPU in it."""

import gc
import json
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing import connection
from typing import Any

import ray
from ray import cloudpickle

from rl_tracking.evaluation.episodes._env_choice import Resources
from rl_tracking.evaluation.workers._pool import GIVE_UP_AFTER_S, Pool, Process, RefusedError
from rl_tracking.evaluation.workers._timing import Stopwatch
from rl_tracking.rllib import free_resources_by_node
from rl_tracking.utils.interrupts import own_process_group
from rl_tracking.utils.notices import Notices

_WARN_AFTER_S = 15  # Without room for any worker
# With a fixed hash seed, sets of agent ids have one order, and so sampled actions have too.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
# Not `multiprocessing.Process`, which would run the user's script again.
_CHILD = f"""
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from {__name__} import serve
serve(int(sys.argv[2]))
"""


class _Server:
    """What runs in a worker's process."""

    def call(self, method: str, *arguments: Any) -> Any:
        if method != "ready":
            return getattr(self._worker, method)(*arguments)
        # The imports take seconds, so they precede any batch's timeout.
        gc.disable()  # Collecting among them takes a fifth of their time, and finds nothing.
        import torch

        from rl_tracking.evaluation.workers._worker import Worker

        gc.freeze()
        gc.enable()
        torch.set_num_threads(1)
        self._worker: Worker = Worker()
        return None


_RemoteServer = ray.remote(runtime_env={"env_vars": _ENVIRONMENT})(_Server)


class _Actor:
    def __init__(self, needs: Mapping[str, float]) -> None:
        custom = {name: n for name, n in needs.items() if n and name not in ("CPU", "GPU")}
        self._handle = _RemoteServer.options(
            num_cpus=needs.get("CPU", 0), num_gpus=needs.get("GPU", 0), resources=custom
        ).remote()

    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        future: Future[Any] = self._handle.call.remote(method, *arguments).future()
        return future

    def kill(self) -> None:
        ray.kill(self._handle)


class RayPool(Pool):
    """Unless it `may_queue`, it takes only what is free, so that an autoscaler adds no node."""

    def __init__(self, max_workers: int | None, stopwatch: Stopwatch, *, may_queue: bool) -> None:
        super().__init__(max_workers, stopwatch)
        self._may_queue = may_queue
        self._wanted: Resources | None = None
        self._needs: dict[str, float] = {}
        self._look_again_at = -math.inf
        self._notices = Notices()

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
        needs = {name: amount for name, amount in self._needs.items() if amount}
        if not needs or ray.util.get_current_placement_group():  # A group has its own resources.
            return _cluster_cpus()
        return sum(
            min(int(free.get(name, 0) / amount + 1e-6) for name, amount in needs.items())
            for free in free_resources_by_node()
        )

    @property
    def needs_text(self) -> str:
        return " and ".join(f"{n:g} free {name}" for name, n in self._needs.items() if n)

    def _start(self, count: int) -> list[Process]:
        if not self._may_queue:
            have = len(self._idle) + len(self._busy)
            # Ray's count of what is free lags behind a worker that is starting.
            if have > self.workers_up or time.monotonic() < self._look_again_at:
                return []
            count = min(count, _cluster_cpus() - have, self.room())
            self._look_again_at = time.monotonic() + (1 if have else 0)
        return [_Actor(self._needs) for _ in range(count)]

    def _note_waiting(self, seconds: float) -> None:
        patience = GIVE_UP_AFTER_S if self._busy else _WARN_AFTER_S
        if seconds > patience and not self.room():
            hint = (
                "" if self._may_queue else " Pass max_concurrent to have an autoscaler add nodes."
            )
            self._notices.warn(f"Evaluation is waiting for {self.needs_text} in Ray.{hint}")


def _cluster_cpus() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 0)))


class _Child:
    def __init__(self) -> None:
        self._pipe, theirs = connection.Pipe()
        self._thread = ThreadPoolExecutor(1)  # A large job would else block until it is read.
        inherit: dict[str, Any]
        with theirs:
            if sys.platform == "win32":
                os.set_handle_inheritable(theirs.fileno(), True)
                inherit = {"close_fds": False}
            else:
                inherit = {"pass_fds": [theirs.fileno()]}
            path = json.dumps(list(map(str, sys.path)))
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, path, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What the env prints is no part of this program's output.
                env={**os.environ, **_ENVIRONMENT},
                **inherit,
                **own_process_group(),
            )

    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        return self._thread.submit(self._ask, cloudpickle.dumps((method, *arguments)))

    def _ask(self, request: bytes) -> Any:
        try:
            self._pipe.send_bytes(request)
            reply = self._pipe.recv()
        except (OSError, EOFError):
            self._process.kill()
            raise ChildProcessError(f"exit code {self._process.wait()}") from None
        if isinstance(reply, RefusedError):
            raise reply
        return reply

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._thread.submit(self._pipe.close)
        self._thread.shutdown(wait=False)


def serve(handle: int) -> None:
    """The child's side. It ends when its parent does."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        pipe = connection.PipeConnection(handle)
    else:
        os.set_inheritable(handle, False)  # An env's own children would hide this one's death.
        pipe = connection.Connection(handle)
    server = _Server()
    while True:
        try:
            request = pipe.recv_bytes()
        except (OSError, EOFError):
            return
        try:
            call = pickle.loads(request)
        except Exception as error:  # It may run the user's code.
            pipe.send(RefusedError(repr(error)))
        else:
            pipe.send(server.call(*call))


class ChildPool(Pool):
    """One worker, which needs no Ray and sees all of this machine's devices."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__(1, stopwatch)

    def _start(self, count: int) -> list[Process]:
        return [_Child()]


_MakePool = Callable[[int | None, Stopwatch], Pool]
_given_pool: ContextVar[_MakePool | None] = ContextVar("pool", default=None)


@contextmanager
def using_pool(make: _MakePool) -> Iterator[None]:
    """Have all evaluations and playoffs in this block play on `make(max_workers, stopwatch)`."""
    token = _given_pool.set(make)
    try:
        yield
    finally:
        _given_pool.reset(token)


def new_pool(max_workers: int | None, stopwatch: Stopwatch, *, may_queue: bool) -> Pool:
    make = _given_pool.get()
    if make:
        return make(max_workers, stopwatch)
    return RayPool(max_workers, stopwatch, may_queue=may_queue)
