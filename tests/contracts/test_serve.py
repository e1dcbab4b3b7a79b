"""What serving leans on in Ray Serve."""

import inspect

import pytest

pytestmark = pytest.mark.oldest


def test_a_replica_opens_its_port_through_one_name_or_opens_none():
    from ray.serve._private import replica

    lines = [line for line in inspect.getsource(replica).splitlines() if "[::]" in line]
    assert all("= add_port_to_grpc_server(self._server, " in line for line in lines)
    assert not lines or callable(replica.add_port_to_grpc_server)
