"""An author trains, and a colleague who has none of the author's files takes over."""

import os
import shutil
import subprocess
import sys

import pytest

from rl_tracking import log_model, promote
from tests.support.projects import Project
from tests.support.servers import ROOT

TRAINING = """
import sys
import ray
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
import rl_tracking

store = sys.argv[1]
ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100_000_000)
config = PPOConfig().training(train_batch_size_per_learner=20, minibatch_size=20, num_epochs=1)


def sweep(name, **options):
    callback = rl_tracking.MLflowRLCallback(store, experiment_name=name, **options)
    run = tune.RunConfig(name, __file__ + ".tune", callbacks=[callback], verbose=0)
    run.stop = {"training_iteration": 1}
    (result,) = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    assert result.error is None
    return result.metrics["env_runners"]["episode_return_mean"]
"""
COLLEAGUE = """
import importlib.util
import pathlib

assert importlib.util.find_spec("lab") is None
uri, uris = "models:/first/Staging", {"tracking_uri": store}


def evaluated(uri):
    board = rl_tracking.evaluate_checkpoints(uri, episodes=2, max_concurrent=1, **uris)
    return board.to_pandas()["mean"].tolist()


print("evaluated", evaluated(uri))
print("acted", rl_tracking.load_model(uri, **uris).predict([0, 0])[0])
rl_tracking.warm_start(config.env_runners(num_env_runners=1), uri, **uris)
print("trained", sweep("second", confirm={"budget": 10, "timeout": 120, "max_concurrent": 1}))
print("confirmed", rl_tracking.list_models("second", **uris).eval_mean[0])


def fail_at_first(**_):
    assert pathlib.Path(__file__ + ".restored").exists()


config = config.copy().env_runners(num_env_runners=0).training(lr=0.0)
config.callbacks(on_train_result=fail_at_first)
run = tune.RunConfig("third", __file__ + ".tune", stop={"training_iteration": 1}, verbose=0)
assert tune.Tuner("PPO", param_space=config, run_config=run).fit().errors

# Only this process can import the fix.
pathlib.Path("fix").mkdir()
pathlib.Path("fix/lab_rules.py").write_text("PAY = 7")
sys.path.append("fix")
print("fixed", evaluated("models:/second/Staging"))
"""
RESTORE = """
open(__file__ + ".restored", "w").close()
(result,) = tune.Tuner.restore(__file__ + ".tune/third", "PPO", restart_errored=True).fit()
child = rl_tracking.load_model(result.checkpoint).module
parent = rl_tracking.load_model("models:/first/1", tracking_uri=store).module
print("restored", child.layer.weight.equal(parent.layer.weight))
"""


def run(folder, program, *arguments):
    folder.mkdir(exist_ok=True)
    (folder / "main.py").write_text(TRAINING + program)
    env = os.environ | {
        "PYTHONPATH": str(ROOT / "tests/support/startup"),
        "RL_TRACKING_JOURNAL_DIR": str(folder / "journals"),
    }
    done = subprocess.run(
        [sys.executable, str(folder / "main.py"), *arguments],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_version_loads_evaluates_and_trains_on_from_mlflow_alone(server, tmp_path):
    author = Project(tmp_path / "author", "lab", action=2)
    log_model(author.checkpoint(), registered_model_name="first", tracking_uri=server)
    promote("first", "Staging", version=1, tracking_uri=server)
    author.hide()
    shutil.rmtree(author.folder)

    done = run(tmp_path / "colleague", COLLEAGUE, server)
    for line in ("evaluated [10.0]", "acted 2", "trained 10.0", "confirmed 10.0", "fixed [70.0]"):
        assert line in done.stdout
    assert "other code than" in done.stderr and "training goes on" not in done.stderr
    assert "restored True" in run(tmp_path / "colleague", RESTORE, server).stdout
