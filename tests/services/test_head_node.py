"""What a sweep leaves in the head node of a cluster that outlives it, with its store on Redis."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import free_port, running, wait_for

pytestmark = pytest.mark.services

CLUSTER = """
import time
from pathlib import Path
from ray.cluster_utils import Cluster

cluster = Cluster()
cluster.add_node(num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
Path("address").write_text(cluster.address)
time.sleep(3600)
"""

# The driver's encoder is stuck, so four videos wait. The trial samples no load: a sample that is on
# its way at the kill can arrive after Ray has cleared the job, and then waits for the next sweep.
DRIVER = """
import sys, time
from pathlib import Path
import numpy as np, ray
from ray import tune
from rl_tracking import MLflowRLCallback, log_artifact
from rl_tracking.tracking.media import _inbox

_inbox.encode = lambda *_: time.sleep(3600)
logged = Path("logged").absolute()

def train(config):
    log_artifact("first", "text")
    for _ in range(4):
        log_artifact("clip", np.random.randint(0, 255, (1, 100, 3, 200, 200), np.uint8))
    logged.touch()
    time.sleep(3600)

ray.init(sys.argv[1], namespace="test")
if "detached" in sys.argv:  # As Ray Data leaves one
    stays = ray.remote(type("Stays", (), {})).options(lifetime="detached").remote()
    ray.get(stays.__ray_ready__.remote())
callback = MLflowRLCallback(
    "sqlite:///mlflow.db", journal_dir="journals", offline=True, exclude=["system/*"]
)
run_config = tune.RunConfig(callbacks=[callback], storage_path=str(Path("tune").absolute()))
tune.Tuner(train, run_config=run_config).fit()
"""

# Stores a value for the job that has ended, as its trial does if it posts during the kill.
LATE_VALUE = """
import sys, ray
from rl_tracking.tracking.media import _transport
from rl_tracking.rllib import ended_jobs

ray.init(sys.argv[1])
_transport._store("put", "value/late", b"1", job=ended_jobs()[-1])
"""


@pytest.fixture
def head(tmp_path):
    """The cluster's address, and a function that asks its Redis."""
    port = free_port()

    def redis(*words):
        command = ["redis-cli", "-h", "127.0.0.1", "-p", str(port), *words]
        return subprocess.run(command, capture_output=True).stdout.decode(errors="replace")

    server = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    env = os.environ | {"RAY_REDIS_ADDRESS": f"127.0.0.1:{port}"}
    ray, address = [sys.executable, "-c", CLUSTER], Path("address")
    with (
        running(server, tmp_path / "redis.log", lambda: "PONG" in redis("ping")),
        running(ray, tmp_path / "ray.log", address.read_text, env=env),
    ):
        yield address.read_text(), redis


def counter(redis, name):
    return int(redis("info").partition(f"\n{name}:")[2].split()[0])


def our_keys(redis):
    tables = (name for name in redis("keys", "*").split() if name.endswith("KV"))
    return [key for name in tables for key in redis("hkeys", name).split() if "rl_tracking/" in key]


def test_waiting_values_are_listed_unread_and_go_with_a_killed_driver(head, tmp_path):
    address, redis = head
    driver = [sys.executable, "-c", DRIVER, address]
    with running(driver, tmp_path / "driver.log", Path("logged").exists):
        sent, listings = counter(redis, "total_net_output_bytes"), scans(redis)
        wait_for(lambda: scans(redis) > listings + 4)
        assert counter(redis, "total_net_output_bytes") - sent < 12_000_000  # One video
        assert counter(redis, "used_memory") > 48_000_000 and our_keys(redis)

    wait_for(lambda: not our_keys(redis), 30)
    assert counter(redis, "used_memory") < 12_000_000


def test_the_next_sweep_clears_a_late_value_and_what_a_detached_actor_has_kept(head, tmp_path):
    address, redis = head
    driver = [sys.executable, "-c", DRIVER, address]
    with running([*driver, "detached"], tmp_path / "first.log", Path("logged").exists):
        pass
    Path("logged").unlink()
    subprocess.run([sys.executable, "-c", LATE_VALUE, address], check=True)
    assert any(key.endswith("value/late") for key in our_keys(redis))

    with running(driver, tmp_path / "second.log", Path("logged").exists):
        assert counter(redis, "used_memory") < 2 * 48_000_000

    wait_for(lambda: not our_keys(redis), 30)


def scans(redis):
    return int(redis("info", "commandstats").partition("cmdstat_hscan:calls=")[2].split(",")[0])
