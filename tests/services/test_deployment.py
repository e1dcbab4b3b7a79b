"""`mlflow server` with basic auth on PostgreSQL, S3 for artifacts and for Tune, and two nodes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow.fs import FileSelector

from rl_tracking import promote, rollback
from rl_tracking.registry._versions import read_versions
from rl_tracking.store import connect
from tests.support.hosts.basic_auth import PASSWORD, auth_server
from tests.support.journals import drain, send
from tests.support.servers import postgres
from tests.support.sweeps import (
    finish,
    history,
    open_tracker,
    report,
    runs,
    scores,
    trial,
    warnings,
    weights,
    write_sweep,
)

pytestmark = pytest.mark.services

# The trial fits only on the second node, and Tune keeps one checkpoint, on S3.
DRIVER = """
import sys
import ray
from ray import tune
from ray.cluster_utils import Cluster
from rl_tracking import MLflowRLCallback, find_run, list_models, load_model, log_artifact
from tests.support.sweeps import files_under
from rl_tracking.store import connect
from tests.test_main_job import tiny_ppo

uri = sys.argv[1]
small = {"object_store_memory": 100_000_000}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False} | small)
try:
    cluster.add_node(num_cpus=1, **small)
    ray.init(cluster.address)
    patient = {"drain_timeout": 300, "confirm": {"timeout": 120}, "save_artifact": True}
    run_config = tune.RunConfig(
        name="two-nodes",
        storage_path="s3://bucket/tune",
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
        callbacks=[MLflowRLCallback(uri, keep_top_k=2, journal_dir="journals", **patient)],
    )
    config = tiny_ppo().evaluation(evaluation_interval=1, evaluation_duration=2)
    config.callbacks(on_train_result=lambda **_: (print("training"), log_artifact("far", "away")))
    (result,) = tune.Tuner("PPO", param_space=config, run_config=run_config).fit()
    assert not result.error
finally:
    ray.shutdown()
    cluster.shutdown()
files = set(files_under(connect(uri), find_run(result)))
assert {"far.txt", "console/stdout.txt"} <= files, files
for version in list_models("CartPole-v1", tracking_uri=uri).uri:
    print("ACTED", load_model(version, tracking_uri=uri).predict([0.0] * 4)[0])
"""
ON_S3 = """
import sys
import ray
from rl_tracking import MLflowRLCallback
from tests.support.sweeps import tuner
from tests.support.trainables import Scripted

ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
callback = MLflowRLCallback(sys.argv[1], model_name="toy", metric="eval/score", journal_dir="j")
space = {"scores": [1, 2, 3, 4, 5, 20, 6, 7]}
assert not tuner(Scripted, space, callback, storage_path="s3://bucket/footprint").fit().errors
"""


@pytest.fixture(scope="module")
def database():
    with postgres() as uri:
        yield uri


@pytest.fixture(scope="module")
def url(database, s3, tmp_path_factory):
    """The server's URL, without credentials."""
    folder = tmp_path_factory.mktemp("deployed")
    arguments = "--artifacts-destination", "s3://bucket/artifacts"
    with auth_server(folder, database, "READ", *arguments, env=s3.environment) as url:
        yield url


@pytest.fixture
def uri(url):
    return url.replace("//", f"//admin:{PASSWORD}@")


def s3_files(s3, folder):
    found = s3.filesystem.get_file_info(FileSelector(f"bucket/{folder}", recursive=True))
    return [info.path for info in found if info.is_file]


def test_ppo_on_two_nodes_with_everything_remote(uri, s3):
    command = [sys.executable, "-c", DRIVER, uri]
    done = subprocess.run(command, env=os.environ | s3.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    opening, staged, playoff, *remarks, loading = re.findall("rl_tracking: (.*)", done.stderr)
    assert opening.startswith("Runs go to") and loading.startswith("Load it")
    assert "greedy actions" in staged and playoff.startswith("It won a playoff of 4")
    usual = ("The playoff could not rule", "The runner-up", "It plays")
    assert [line for line in remarks if not line.startswith(usual)] == []
    assert PASSWORD not in done.stdout + done.stderr
    assert done.stdout.count("ACTED") == 2
    client = connect(uri, uri)
    (run,) = runs(client, "CartPole-v1")
    evaluations = history(client, run, "evaluation/env_runners/episodes/return_mean")
    versions = read_versions(client, "CartPole-v1")
    iterations = [int(version.tags["training_iteration"]) for version in versions]
    assert [version.score for version in versions] == [evaluations[i - 1][1] for i in iterations]
    winner = client.get_model_version_by_alias("CartPole-v1", "staging")
    assert f"is version {winner.version} " in staged and "eval_mean" in winner.tags
    stored = s3_files(s3, f"artifacts/{run.info.experiment_id}/models")
    assert sum(path.endswith("MLmodel") for path in stored) == 2
    for path in s3_files(s3, "tune/two-nodes"):
        assert PASSWORD.encode() not in s3.filesystem.open_input_stream(path).read()
    assert not list(Path("journals").iterdir())


def test_a_wrong_password_keeps_the_events_for_the_right_one(url, uri, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "wrong")
    journal = write_sweep(url, [1, 2], experiment_name="auth")
    assert not drain(journal, stall_timeout=1000).delivered
    assert "refuses us" in warnings(caplog)[0]
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    send(journal.folder)
    promote("auth", "Production", version=1, tracking_uri=url)
    promote("auth", "Production", tracking_uri=url)
    rollback("auth", "Production", tracking_uri=url)
    assert weights("models:/auth/Production", url)["score"] == 1


def test_straight_to_postgresql_and_s3_with_awkward_values(database, url, s3, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    client = connect(database, database)
    client.create_experiment("direct", "s3://bucket/direct")
    info = trial(config={"nul": "a\0b", "long": "x" * 10_000})
    options = {"experiment_name": "direct", "metric": "score", "keep_top_k": 1, "offline": False}
    tracker = open_tracker(database, info, **options)
    for step in (1, 2):
        extremes = {"loss": float("nan"), "far": float("inf"), "timesteps_total": step * 2**40}
        report(tracker, {"training_iteration": step, "score": step} | extremes)
    assert b"hunter2" not in (tracker.journal.folder / "journal.json").read_bytes()
    finish(tracker)
    assert not list(Path("journals").iterdir())
    (run,) = runs(client, "direct")
    assert history(client, run, "score") == [(2**40, 1), (2**41, 2)]
    assert {"loss", "far"} <= run.data.metrics.keys()
    (version,) = read_versions(client, "direct")
    assert weights(version.uri, database)["score"] == 2
    assert sum(path.endswith("weights.json") for path in s3_files(s3, "direct")) == 1


def test_our_checkpoints_leave_tunes_storage_on_s3(s3, store, client):
    command = [sys.executable, "-c", ON_S3, store]
    subprocess.run(command, env=os.environ | s3.environment, check=True)
    kept = sorted(path.split("/")[-2] for path in s3_files(s3, "footprint") if "weights" in path)
    assert kept == ["checkpoint_000005", "checkpoint_000007"]
    assert weights("models:/toy/Staging", store)["score"] == 20
    assert sorted(scores(client)) == [4, 5, 6, 7, 20]
