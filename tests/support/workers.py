"""Pools whose workers start at once. One of Ray's takes far longer than its episodes do."""

import multiprocessing
import os
from concurrent.futures import Future, ThreadPoolExecutor

import pytest


class InThisProcess:
    """The real worker. Its calls are pickled, as on their way to another process."""

    def call(self, method, *arguments):
        from ray import cloudpickle

        from rl_tracking.evaluation.workers._worker import Worker

        future = Future()
        if method == "ready":
            self.worker = Worker()
            future.set_result(None)
        else:
            arguments = cloudpickle.loads(cloudpickle.dumps(arguments))
            future.set_result(getattr(self.worker, method)(*arguments))
        return future

    def kill(self):
        self.worker.close_envs()


class Forked:
    """The real worker in a process of its own, which is a copy of one that has done the imports."""

    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["rl_tracking.evaluation.workers._worker", "ray.rllib.algorithms.ppo", "torch"]
        )
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs], daemon=True)
        with theirs:
            self._process.start()
        self._thread = ThreadPoolExecutor(1)

    def call(self, method, *arguments):
        from ray import cloudpickle

        return self._thread.submit(self._ask, cloudpickle.dumps((method, *arguments)))

    def _ask(self, request):
        self._pipe.send_bytes(request)
        return self._pipe.recv()

    def kill(self):
        self._process.kill()
        self._process.join()
        self._thread.shutdown()
        self._pipe.close()


def _serve(pipe):
    from rl_tracking.evaluation.workers._processes import serve

    serve(os.dup(pipe.fileno()))


def _playing_on(start, most):
    from rl_tracking.evaluation import Pool, using_pool

    class OwnPool(Pool):
        def _start(self, count):
            return [start() for _ in range(count)]

    return using_pool(lambda asked, stopwatch: OwnPool(min(asked or most, most), stopwatch))


def in_this_process(start=InThisProcess):
    """A block whose episodes are played here."""
    return _playing_on(start, 1)


def in_forked_processes():
    """A block whose workers may die or hang, and have a process's state to themselves."""
    return _playing_on(Forked, 3)


@pytest.fixture
def local_worker():
    with in_this_process():
        yield


@pytest.fixture
def forked_workers():
    with in_forked_processes():
        yield
