"""One worker in a child process, for a program that has no Ray, or no CPU in it."""

import json
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from ray import cloudpickle

from rl_tracking._interrupts import own_process_group
from rl_tracking.evaluation._episode import Played
from rl_tracking.evaluation._pool import Job, lost_worker
from rl_tracking.evaluation._worker import WORKER_ENVIRONMENT, Worker
from rl_tracking.selection import OutOfTimeError

# Not `multiprocessing`, which would run the user's script again. The child gets our import path,
# and keeps the pipes to itself, whatever the env reads or prints.
_PROGRAM = f"""
import json, os, sys
sys.path[:] = json.loads(sys.argv[1])
requests, replies = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0), os.dup2(2, 1)
from {__name__} import serve
serve(requests, replies)
"""


class ChildPool:
    """A `Pool` of one worker, which needs no Ray."""

    max_workers: int | None = 1

    def __init__(self) -> None:
        self.workers_up = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._pipes = ThreadPoolExecutor(1)  # A pipe has no timeout, and a future has.

    def start(self) -> None:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **WORKER_ENVIRONMENT},
                **own_process_group(),
            )

    def free_cpus(self) -> int:
        return 0

    def run(
        self, jobs: Iterator[Job], jobs_left: Callable[[], int], deadline: float = math.inf
    ) -> None:
        for job in jobs:
            is_done = False
            while not is_done:
                self.start()
                reply = self._pipes.submit(self._ask, cloudpickle.dumps(job.batch), deadline)
                wait([reply], None if deadline == math.inf else deadline - time.monotonic())
                if time.monotonic() >= deadline:
                    raise OutOfTimeError
                is_done = job.settle(reply.result())

    def _ask(self, batch: bytes, deadline: float) -> Played:
        process = self._process
        try:
            if not (process and process.stdin and process.stdout):
                raise EOFError
            pickle.dump(batch, process.stdin)
            process.stdin.flush()
            pickle.load(process.stdout)  # It is up, so its time starts now.
            self.workers_up = 1
            pickle.dump(deadline - time.monotonic(), process.stdin)
            process.stdin.flush()
            played: Played = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            return lost_worker(f"exit code {self._end()}")
        return played

    def _end(self) -> int | None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:  # This closes its pipes, and waits for it.
                pass
        return process.returncode if process else None

    def close(self) -> None:
        self._end()
        self._pipes.shutdown(wait=False, cancel_futures=True)


def serve(requests: int, replies: int) -> None:
    """The child's side. It ends when its parent does."""
    worker = Worker()
    worker.ready()
    with (
        os.fdopen(requests, "rb") as reader,
        os.fdopen(replies, "wb") as writer,
        suppress(EOFError),
    ):

        def reply(value: Played | None) -> None:
            pickle.dump(value, writer)
            writer.flush()

        while True:
            pickled = pickle.load(reader)
            reply(None)
            time_limit = pickle.load(reader)
            try:
                batch = pickle.loads(pickled)
            except Exception as error:
                reply(Played([], error=f"The worker could not take the job: {error!r}"))
            else:
                reply(worker.play(batch, time_limit))
