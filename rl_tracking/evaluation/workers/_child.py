"""One worker in a child process, for a program that has no Ray, or no CPU in it."""

import json
import math
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import chain
from typing import Any

from ray import cloudpickle

from rl_tracking.evaluation.episodes._runner_settings import Resources
from rl_tracking.evaluation.workers._batch import Reply
from rl_tracking.evaluation.workers._pool import CLOSING_S, Job, Lanes
from rl_tracking.evaluation.workers._stopwatch import Stopwatch
from rl_tracking.evaluation.workers._worker import WORKER_ENVIRONMENT, Worker
from rl_tracking.selection import OutOfTimeError
from rl_tracking.utils.interrupts import own_process_group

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


_LOST = (OSError, EOFError, ValueError, pickle.UnpicklingError)


class ChildPool:
    """A `Pool` of one worker, which needs no Ray and sees all of this machine's devices."""

    max_workers: int | None = 1

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.workers_up, self.stopwatch = 0, stopwatch
        self._process: subprocess.Popen[bytes] | None = None
        self._pipes = ThreadPoolExecutor(1)  # A pipe has no timeout, and a future has.

    def require(self, resources: Resources) -> None:
        pass

    def room(self) -> int:
        return 0

    def wait_for_a_worker(self, workers: int, deadline: float) -> None:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **WORKER_ENVIRONMENT},
                **own_process_group(),
            )
            began = time.monotonic()
            self._call("ready", (), deadline)
            self.stopwatch.excuse(time.monotonic() - began)
            self.workers_up = 1

    def run(self, lanes: Lanes, workers: int, deadline: float = math.inf) -> None:
        for job in chain(*lanes.values()):
            reply = self._play(job, deadline)
            if job.uses_up_its_worker:
                self._end()
            job.settle(reply)

    def renew(self) -> None:
        self.close_envs()
        self._end()

    def _play(self, job: Job, deadline: float) -> Reply:
        try:
            self.wait_for_a_worker(1, deadline)
            if (left := deadline - self.stopwatch.now()) <= 0:
                raise OutOfTimeError
            reply: Reply | str = self._call("play", (job.batches, left), deadline)
        except _LOST:
            return job.lost(f"exit code {self._end()}")
        if isinstance(reply, str):
            return job.failed(f"The worker could not take the job: {reply}")
        self.stopwatch.excuse(reply.waited)
        return reply

    def _call(self, method: str, arguments: tuple[Any, ...], deadline: float) -> Any:
        """Call a method of the worker. One that overruns all waiting is ended."""
        reply = self._pipes.submit(_ask, self._process, method, cloudpickle.dumps(arguments))
        seconds = deadline - self.stopwatch.now() + self.stopwatch.waiting_left
        if not wait([reply], None if seconds == math.inf else seconds).done:
            self._end()
            raise OutOfTimeError
        return reply.result()

    def close_envs(self) -> None:
        if self._process:
            wait(
                [self._pipes.submit(_ask, self._process, "close_envs", pickle.dumps(()))], CLOSING_S
            )

    def _end(self) -> int | None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:  # This closes its pipes, and waits for it.
                pass
        return process.returncode if process else None

    def close(self) -> None:
        try:
            if sys.exc_info()[1] is None:  # Else it may be in the middle of a job.
                self.close_envs()
        finally:
            self._end()
            self._pipes.shutdown(wait=False, cancel_futures=True)


def _ask(process: "subprocess.Popen[bytes] | None", method: str, arguments: bytes) -> Any:
    if not (process and process.stdin and process.stdout):
        raise EOFError
    pickle.dump((method, arguments), process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def serve(requests: int, replies: int) -> None:
    """The child's side. It ends when its parent does."""
    worker = Worker()
    with (
        os.fdopen(requests, "rb") as reader,
        os.fdopen(replies, "wb") as writer,
        suppress(EOFError),
    ):
        while True:
            method, pickled = pickle.load(reader)
            try:
                arguments = pickle.loads(pickled)
            except Exception as error:
                pickle.dump(repr(error), writer)
            else:
                pickle.dump(getattr(worker, method)(*arguments), writer)
            writer.flush()
