import gc
import os
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from scripts.loopback import confine

pytest_plugins = [
    f"tests.support.{name}" for name in ("local", "once", "stores", "tiers", "workers")
]

confine()
# Ray's workers and the tests' subprocesses import envs and trainables from `tests.support`.
TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = f"{TESTS.parent}{os.pathsep}{TESTS / 'support/startup'}"
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("TRACKING_URI", "EXPERIMENT_NAME", "EXPERIMENT_ID", "RUN_ID", "WORKSPACE"):
    os.environ.pop(f"MLFLOW_{name}", None)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # Each full collection walks all of torch, Ray and MLflow.


def pytest_collection_finish():
    gc.freeze()  # What the imports made is no garbage.


def pytest_sessionfinish():
    gc.freeze()  # Else pytest collects ten times more, which takes as many seconds.


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    """MLflow puts its default store and artifacts in the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def client(store):
    from rl_tracking.store import connect

    return connect(store, store)


@pytest.fixture(scope="session")
def server(new_store, tmp_path_factory):
    """The URL of a real `mlflow server`. Tests share it, so each uses names of its own."""
    from tests.support.servers import mlflow_server

    folder = tmp_path_factory.mktemp("server")
    with mlflow_server(folder, new_store(folder)) as url:
        yield url


@pytest.fixture
def proxy(server):
    from tests.support.proxy import proxy_to

    with proxy_to(server) as started:
        yield started


@pytest.fixture
def remote(server):
    """A client that goes to the server directly, past the proxy's faults."""
    from rl_tracking.store import connect

    return connect(server, server)


@pytest.fixture
def name():
    """An experiment and model name that no other test on the shared server uses."""
    return f"sweep-{uuid.uuid4().hex[:8]}"
