"""Evaluation without starting a process."""

import gc
import math
from itertools import chain

import pytest


@pytest.fixture
def local_worker(monkeypatch):
    """The real worker in this process. Starting one on Ray takes far longer than its episodes."""
    from ray import cloudpickle

    from rl_tracking.evaluation.workers._worker import Worker

    worker = Worker()
    worker.ready()
    gc.unfreeze()

    def run(pool, lanes, workers, deadline=math.inf):
        for job in chain(*lanes.values()):
            batches = cloudpickle.loads(cloudpickle.dumps(job.batches))
            job.settle(worker.play(batches, deadline - pool.stopwatch.now()))

    for pool in ("_pool.Pool", "_child.ChildPool"):
        place = f"rl_tracking.evaluation.workers.{pool}"
        monkeypatch.setattr(f"{place}.run", run)
        for method in ("close_envs", "renew", "close"):
            monkeypatch.setattr(f"{place}.{method}", lambda pool: worker.close_envs())
        for method in ("require", "wait_for_a_worker"):
            monkeypatch.setattr(f"{place}.{method}", lambda *_: None)
        monkeypatch.setattr(f"{place}.room", lambda pool: 0)
    yield
    worker.close_envs()
