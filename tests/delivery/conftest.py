import uuid

import pytest

from rl_tracking.registry._client import connect
from tests.support.proxy import proxy_to


@pytest.fixture
def proxy(server):
    with proxy_to(server) as started:
        yield started


@pytest.fixture
def remote(server):
    """A client that goes to the server directly, past the proxy's faults."""
    return connect(server, server)


@pytest.fixture
def name():
    """An experiment and model name that no other test on the shared server uses."""
    return f"sweep-{uuid.uuid4().hex[:8]}"
