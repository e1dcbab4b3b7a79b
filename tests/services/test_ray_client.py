"""Programs that reach a cluster through Ray Client, so that Tune's driver is a worker there."""

# ruff: noqa: F811

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rl_tracking import load_model, log_model
from rl_tracking.registry import read_versions
from tests.support.leaks import leaks
from tests.support.projects import project, projects  # noqa: F401
from tests.support.servers import free_port, running
from tests.support.sweeps import runs

pytestmark = pytest.mark.services

KEY = "xQ9zLm" + "7731madeUp"
TRAIN = """
import os, sys
import ray
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
import rl_tracking

address, store, storage = sys.argv[1:4]
os.environ.update(MLFLOW_TRACKING_URI=store)
callback = rl_tracking.MLflowRLCallback(experiment_name="child", save_code=True)
ray.init(address, runtime_env={"working_dir": "."})
logins = {"password": sys.argv[4], "eia": os.environ["SIM_API_KEY"]}
config = PPOConfig().environment(env_config=logins)
config.env_runners(num_env_runners=1)
config.training(train_batch_size_per_learner=20, minibatch_size=20, num_epochs=1)
config.callbacks(on_train_result=lambda **_: rl_tracking.log_artifact("note.txt", "from a trial"))
ENV
stop = {"training_iteration": 2}
run_config = tune.RunConfig(storage_path=storage, stop=stop, callbacks=[callback])
results = tune.Tuner("PPO", param_space=config, run_config=run_config).fit()
assert not results.errors, results.errors
assert results[0].metrics["env_runners"]["episode_return_mean"] == RETURN
"""
EVALUATE = """
import sys
import ray
import rl_tracking

ray.init(sys.argv[1])
board = rl_tracking.evaluate_checkpoints(sys.argv[2:], episodes=2)
assert board.to_pandas()["mean"].tolist() == [5, 5]
"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    port = free_port()
    command = ["ray", "start", "--head", "--block", "--node-ip-address", "127.0.0.1"]
    command += ["--port", free_port(), "--ray-client-server-port", port, "--num-cpus", 4]
    command += ["--include-dashboard=false", "--disable-usage-stats"]
    command += ["--object-store-memory", 200_000_000]

    def is_ready():
        socket.create_connection(("127.0.0.1", port)).close()
        return True

    log = tmp_path_factory.mktemp("cluster") / "ray.log"
    # Ray's proxy forks a server for each client, which gRPC's handlers for a fork can crash.
    variables = os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    # Ray's sockets need a short path.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        running([*command, "--temp-dir", folder], log, is_ready, signal.SIGTERM, env=variables),
    ):
        yield f"ray://127.0.0.1:{port}"


def run_client(command, folder="."):
    """Run a program. Ray at times fails to start a client's server, before any of our code runs."""
    variables = os.environ | {"SIM_API_KEY": KEY}
    for _ in range(3):
        done = subprocess.run(
            command, cwd=folder, env=variables, capture_output=True, text=True, timeout=600
        )
        if "Starting Ray client server failed" not in done.stderr:
            break
    assert done.returncode == 0, done.stderr[-5000:]


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def train(folder, address, store, env, expected):
    """Run the program, with one uncommitted line in it, and return its commit."""
    script = TRAIN.replace("ENV", env).replace("RETURN", str(expected))
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "train.py").write_text(script)
    for arguments in (
        ["init", "-q", "-b", "remote"],
        ["add", "."],
        ["commit", "-q", "-m", "first"],
    ):
        git(folder, *arguments)
    Path(folder, "train.py").write_text(f"{script}# An afterthought\n")
    command = [sys.executable, "train.py", address, store, Path("tune").absolute(), "of-the-config"]
    run_client([*command, "--api-key", "only-typed"], folder)
    return git(folder, "rev-parse", "HEAD")


def test_the_one_line_records_the_clients_program_and_packs_its_code(
    address, project, store, client
):
    env = f"""
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from {project.name}.envs.shop import Shop
from {project.name}.network import Network
tune.register_env("shop", lambda config: Shop(config, steps=5))
config.environment("shop").rl_module(rl_module_spec=RLModuleSpec(Network))
"""
    commit = train(project.folder, address, store, env, 5)

    (run,) = runs(client, "child")
    tags, files = run.data.tags, Path(run.info.artifact_uri.removeprefix("file://"))
    assert files.is_relative_to(Path.cwd())  # Beside the store, since Ray deletes its working_dir
    assert tags["command"].startswith(f"{Path(sys.executable).name} train.py {address} ")
    assert tags["command"].endswith(" '***' --api-key '***'")
    assert (tags["git_commit"], tags["git_branch"], tags["git_dirty"]) == (commit, "remote", "true")
    assert tags["mlflow.source.name"] == "train.py"
    assert (files / "code/train.py").read_text().endswith("# An afterthought\n")
    assert "+# An afterthought" in (files / "code/uncommitted.diff").read_text()
    assert (files / "note.txt").read_text() == "from a trial"
    for file in filter(Path.is_file, Path("tune").rglob("*")):
        assert b"only-typed" not in file.read_bytes() and b"afterthought" not in file.read_bytes()
    assert leaks([KEY], "mlruns", "mlflow.db") == {}
    assert any("eval_mean" in version.tags for version in read_versions(client, "child"))
    assert load_model("models:/child/Staging", tracking_uri=store).predict([0, 0])[0] == 1


def test_a_warm_start_trains_with_code_that_only_the_version_has(address, projects, store, client):
    author = projects(action=2, pay=3)
    log_model(author.checkpoint(), registered_model_name="base", tracking_uri=store)
    author.hide()
    env = "rl_tracking.warm_start(config, 'models:/base/1', tracking_uri=store)"
    env += f"\nimport shutil; shutil.rmtree('{Path.cwd()}/mlruns/1')  # Trials need no MLflow."
    train("colleague", address, store, env, 2 * 3 * 5)

    assert runs(client, "child")[0].data.tags["warm_start_from"] == "models:/base/1"


def test_checkpoints_that_only_the_client_has_are_evaluated_on_the_cluster(address, project):
    models = [project.model().relative_to(Path.cwd()) for _ in range(2)]
    run_client([sys.executable, "-c", EVALUATE, address, *models])
