"""Evaluation on S3, and on two nodes of which one goes away."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow import fs

from rl_tracking import evaluate_checkpoints, load_model
from tests.support.acting_checkpoints import players  # noqa: F401

pytestmark = pytest.mark.services

# In a process of its own, because the other tests share one Ray.
TWO_NODES = """
import os, threading, time
from pathlib import Path
import ray
from ray.cluster_utils import Cluster
from rl_tracking import evaluate_checkpoints

cluster, nodes = Cluster(), {}
try:
    for name in ("head", "second"):
        os.environ["NODE_NAME"] = name
        nodes[name] = cluster.add_node(
            num_cpus=1, include_dashboard=False, object_store_memory=100_000_000
        )
    del os.environ["NODE_NAME"]
    ray.init(address=cluster.address)

    def remove_the_second_node_once_it_plays():
        while "second" not in Path("resets").read_text():
            time.sleep(0.02)
        cluster.remove_node(nodes["second"])
        Path("open").touch()

    def after_the_removal(episode, flag=Path("open").absolute()):
        while not flag.exists():  # No batch ends before it, so the node dies in the middle of one.
            time.sleep(0.05)
        return 0

    Path("resets").touch()
    threading.Thread(target=remove_the_second_node_once_it_plays, daemon=True).start()
    evaluate_checkpoints(
        "sweep",
        env_config={"resets_in": os.getcwd()},
        episode_metrics={"wait": after_the_removal},
        deterministic=False,
    ).to_json("board.json")
finally:
    ray.shutdown()
    cluster.shutdown()
"""


def test_removing_a_node_midway_changes_no_result(players, local_worker):  # noqa: F811
    for accuracy in (0.5, 0.6, 0.7, 0.8, 0.9):
        players.skilled(Path(f"sweep/{accuracy}"), accuracy)
    subprocess.run([sys.executable, "-c", TWO_NODES], check=True, timeout=300)

    resets = [line.split()[1] for line in Path("resets").read_text().splitlines()]
    assert "second" in resets and resets.count("head") >= 50
    undisturbed = evaluate_checkpoints("sweep", deterministic=False, max_concurrent=1)
    rows = json.loads(Path("board.json").read_text())
    for row in rows:
        for name in ("mean", "ci_low", "ci_high"):
            del row[f"custom_metrics/wait_{name}"]
    assert rows == json.loads(undisturbed.to_json())


def test_an_experiment_on_s3(ray_session, players, s3, store, monkeypatch):  # noqa: F811
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    for name, accuracy in [("a/checkpoint_000000", 0.6), ("b/checkpoint_000000", 1.0), ("c", 0.1)]:
        players.skilled(Path("sweep", name), accuracy)
    fs.copy_files("sweep", "bucket/evaluated", destination_filesystem=s3.filesystem)

    query = f"?endpoint_override={s3.endpoint}&region=us-east-1"
    board = evaluate_checkpoints(
        [f"s3://bucket/evaluated/*/checkpoint_*{query}", f"s3://bucket/evaluated/c{query}"],
        max_concurrent=1,
    )
    assert board.to_pandas()["episodes"].tolist() == [10, 10, 10]
    assert board.best.checkpoint == f"s3://bucket/evaluated/b/checkpoint_000000{query}"
    assert board.best.mean == 10
    assert load_model(board.best.checkpoint).predict([1, 0])[0] == 1
    assert board.register_best("signs", tracking_uri=store) == 1
    assert load_model("models:/signs/1", tracking_uri=store).predict([-1, 0])[0] == 0
