"""Each hosted MLflow, through MLflow's real clients and the vendors' plugins, in new processes."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext

import pytest

from tests.support import hosts
from tests.support.hosts import basic_auth
from tests.support.journals import command, drain
from tests.support.proxy import Reply
from tests.support.sweeps import history, runs, warnings, weights, write_sweep

pytestmark = pytest.mark.services

WITH_REGISTRY = ["UnityCatalog", "WorkspaceRegistry", "AzureML", "SageMaker", "basic auth"]
EXPECTED = r"Waiting up to|has not beaten|has no aliases, and 'champion'|takes 500 char|View "
SWEEP = """
import json, sys
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from rl_tracking import MLflowRLCallback, find_run
from rl_tracking.store import connect
from tests.support.sweeps import tuner
from tests.support.workers import in_this_process

ray.init(sys.argv[3])
config = (
    PPOConfig()
    .environment(sys.argv[1])
    .env_runners(num_env_runners=0)
    .training(train_batch_size_per_learner=128, num_epochs=1)
    .evaluation(evaluation_interval=1, evaluation_duration=2)
)
options = {"confirm": {"budget": 20, "timeout": 120}} | json.loads(sys.argv[2])
callback = MLflowRLCallback(journal_dir="journals", **options)
with in_this_process():
    results = tuner("PPO", config, callback, stop={"training_iteration": 2}).fit()
assert not results.errors
run = find_run(results[0])
client = connect(options["tracking_uri"])
sweep = client.get_run(run.data.tags["mlflow.parentRunId"])
points = client.get_metric_history(run.info.run_id, "training_iteration")
print("FOUND", json.dumps([len(points), sweep.data.tags.get("mlflow.parentRunId")]))
"""
TWICE = """
import sys
from tests.support.journals import drain, send
from tests.support.sweeps import finish, open_tracker, report_scores, weights

uri, name = sys.argv[1:]
tracker = open_tracker(uri, experiment_name=name, metric="score")
for text in (b"first", b"first", b"second"):
    tracker.recording.upload_files(tracker.recording.state.key, {"note.txt": text}, ())
report_scores(tracker, [7])
finish(tracker)
if drain(tracker.journal).rejected:
    send(tracker.journal.folder.parent)
print("WEIGHTS", weights(f"models:/{name}/Staging", uri)["score"])
"""


@pytest.fixture(scope="module")
def closed_server(new_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("closed")
    with basic_auth.closed_server(folder, new_store(folder)) as url:
        yield url


@pytest.fixture
def host(request):
    needs = {"SageMaker": ["server", "s3"], "basic auth": ["closed_server"]}
    parts = map(request.getfixturevalue, needs.get(request.param, ["server"]))
    if request.param == "basic auth":
        started = nullcontext(basic_auth.User(*parts))
    else:
        started = getattr(hosts, request.param)(*parts).running()
    with started as imitation:
        yield imitation


def python(host, *arguments):
    """Run Python as a user of the host, and return all that it printed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | host.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, f"{done.stdout[-6000:]}\nRefused: {host.refused[-20:]}"
    return done.stdout


@pytest.mark.parametrize("host", WITH_REGISTRY, indirect=True)
def test_stages_history_pruning_and_reports(host, name):
    model = f"main.RL.{name}" if isinstance(host, hosts.UnityCatalog) else name
    said = python(host, "-m", "tests.support.hosts.scenario", json.dumps(host.stores), model)
    unusual = [line for line in said.splitlines() if not re.search(EXPECTED, line)]
    assert not unusual


@pytest.mark.parametrize(
    ("host", "env", "model"),
    [
        ("UnityCatalog", "CartPole-v1", "main.rl.CartPole"),
        ("WorkspaceRegistry", "CartPole-v1", None),
        ("AzureML", "CartPole-v1", None),
        ("SageMaker", "CartPole-v0", None),
        ("basic auth", "CartPole-v1", None),
    ],
    indirect=["host"],
)
def test_a_sweep_arrives_and_its_best_loads_by_stage(ray_address, host, env, model):
    options = host.stores | ({"model_name": model} if model else {})
    said = python(host, "-c", SWEEP, env, json.dumps(options), ray_address)
    opening, *lines, loading = re.findall("rl_tracking: (.*)", said)
    assert opening.startswith("Runs go to")
    lines = [line for line in lines if not re.search("cannot delete|lose their middle", line)]
    assert lines[0].startswith("Staging of") and "won a playoff" in lines[1], lines
    name = host.experiment if isinstance(host, hosts.AzureML) else model or env
    assert f"load_best_model({name!r}, stage='staging'".lower() in loading.lower()
    line = loading.removeprefix("Load it: ")
    acted = python(host, "-c", f"import rl_tracking; {line}; print(policy.predict([0.0] * 4)[0])")
    assert acted.strip() in ("0", "1")
    points, outer = json.loads(re.search("FOUND (.*)", said)[1])
    assert points == 2
    assert outer == (host.job["run_id"] if isinstance(host, hosts.AzureML) else None)


@pytest.mark.parametrize("host", ["GitLab"], indirect=True)
def test_a_sweep_s_metrics_arrive_on_gitlab(ray_address, host, remote, name):
    options = host.stores | {"experiment_name": name}
    sweep = SWEEP.partition("run = find_run")[0]
    said = python(host, "-c", sweep, "CartPole-v1", json.dumps(options), ray_address)
    assert said.count("GitLab has no model registry") == 1 and "load_best_model" not in said
    assert "won a playoff" in said and said.count("To register them, run") == 1
    trials = runs(remote, name)
    assert [len(history(remote, run, "training_iteration")) for run in trials] == [2]
    assert {run.info.status for run in trials} == {"FINISHED"}


@pytest.mark.parametrize("host", ["AzureML"], indirect=True)
def test_on_azure_ml_no_file_is_lost_to_an_earlier_one(host, name):
    failures = []

    def first_weights_fail(request):
        if request.method == "PUT" and "weights.json" in request.path and not failures:
            failures.append(request)
            return Reply(400, "BAD_REQUEST")

    host.fault = first_weights_fail
    said = python(host, "-c", TWICE, host.uri, name)
    assert failures and said.count("cannot replace a file") == 1
    assert "WEIGHTS 7" in said
    notes = [content for path, content in host.files.items() if "/note" in path]
    assert sorted(notes) == [b"first", b"second"]


@pytest.mark.parametrize("host", ["basic auth"], indirect=True)
def test_names_that_another_user_has_taken(host, closed_server, name, monkeypatch, caplog):
    def sweep_of(user, **options):
        for variable, value in user.environment().items():
            monkeypatch.setenv(variable, value)
        journal = write_sweep(closed_server, [1], **options)
        return journal, drain(journal)

    assert sweep_of(basic_auth.User(closed_server), experiment_name=name)[1].delivered
    journal, outcome = sweep_of(host, experiment_name=name, model_name=name)
    assert not outcome.delivered and "another experiment_name" in warnings(caplog)[-1]
    said = command("sync", journal.folder, "--experiment", f"{name}-own", code=1)
    assert "belongs to someone else" in said and "--model-name NAME" in said
    command("sync", "journals", "--model-name", f"{name}-own")
    assert weights(f"models:/{name}-own/Staging", closed_server)["score"] == 1
