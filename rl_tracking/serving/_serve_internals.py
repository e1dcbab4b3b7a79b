"""Ray Serve's private names. tests/contracts/test_serve.py names each."""

import asyncio
import pickle
import sys
from typing import Any


def keep_replica_port_local() -> None:
    """On a Ray that listens only on this machine, have this replica do so too.

    After its constructor, a replica opens a port for other deployments, which reads pickles.
    Serve puts that on every interface.
    """
    import ray

    replica: Any = sys.modules.get("ray.serve._private.replica")
    add_port = getattr(replica, "add_port_to_grpc_server", None)
    node = ray.util.get_node_ip_address()
    if add_port and node in ("127.0.0.1", "::1"):
        host = "[::1]" if ":" in node else node
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")


def stop_asking_after_the_body(request: Any) -> None:
    """Save one of the three calls between proxy and replica that a request takes.

    Once it has the body, a replica asks the proxy for the client's disconnection. We never read
    that, and the proxy cancels such a request anyway.
    """
    ask: Any = getattr(request.receive, "_receive_asgi_messages", None)
    has_body = False

    async def ask_for_the_body(metadata: Any) -> Any:
        nonlocal has_body
        if has_body:
            await asyncio.Future()  # Serve cancels this with the reply.
        messages = await ask(metadata)
        has_body = any(not each.get("more_body") for each in pickle.loads(messages))
        return messages

    if ask:
        request.receive._receive_asgi_messages = ask_for_the_body
