"""Ray Serve's private names. tests/contracts/test_serve.py names each."""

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
