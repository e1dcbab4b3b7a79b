import math

import pytest
from ray import cloudpickle

from rl_tracking.evaluation._worker import Worker
from tests.support.games import games  # noqa: F401


@pytest.fixture
def local_worker(monkeypatch):
    """The real worker in this process. Starting one on Ray takes far longer than these games."""
    worker = Worker()

    def run(pool, jobs, jobs_left, deadline=math.inf):
        for job in jobs:
            while not job.settle(worker.play(cloudpickle.loads(cloudpickle.dumps(job.batch)))):
                pass

    for pool in ("_pool.Pool", "_child.ChildPool"):
        monkeypatch.setattr(f"rl_tracking.evaluation.{pool}.run", run)
        monkeypatch.setattr(f"rl_tracking.evaluation.{pool}.start", lambda pool: None)
