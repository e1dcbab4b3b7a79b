"""What serving leans on in Ray Serve."""

import asyncio
import inspect
import pickle

import pytest
from starlette.requests import Request

from rl_tracking.serving._serve_internals import stop_asking_after_the_body

pytestmark = pytest.mark.oldest


def test_a_replica_opens_its_port_through_one_name_or_opens_none():
    from ray.serve._private import replica

    lines = [line for line in inspect.getsource(replica).splitlines() if "[::]" in line]
    assert all("= add_port_to_grpc_server(self._server, " in line for line in lines)
    assert not lines or callable(replica.add_port_to_grpc_server)


def test_a_replica_asks_the_proxy_for_each_part_of_a_body_and_no_more():
    from ray.serve._private.http_util import ASGIReceiveProxy

    messages = [
        {"type": "http.request", "body": b"first ", "more_body": True},
        {"type": "http.request", "body": b"last"},
        {"type": "http.disconnect"},
    ]

    async def from_the_proxy(_):
        return pickle.dumps([messages.pop(0)])

    async def read():
        scope = {"type": "http"}
        request = Request(scope, ASGIReceiveProxy(scope, None, from_the_proxy))
        fetching = asyncio.create_task(request.receive.fetch_until_disconnect())
        stop_asking_after_the_body(request)
        return await request.body(), fetching.cancel()

    assert asyncio.run(read()) == (b"first last", True) and len(messages) == 1
