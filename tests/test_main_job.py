"""One line on real PPO, then the best policy by stage in a fresh process."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import mlflow
import numpy as np
import pytest
import ray
from ray import tune

from rl_tracking import (
    CheckpointError,
    MLflowRLCallback,
    list_models,
    load_best_model,
    load_checkpoint,
    load_model,
    start_run,
)
from rl_tracking.store import connect
from tests.support.journals import send
from tests.support.local import running_ray
from tests.support.sweeps import history, runs, tuner, warnings

FRESH_PROCESS = """
import json, mlflow, numpy as np, ray, rl_tracking
observations = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")
actions = [rl_tracking.load_best_model("CartPole-v1", "Staging").predict(observations)[0]]
for uri in ("models:/CartPole-v1/Staging", "models:/CartPole-v1@staging"):
    actions.append(mlflow.pyfunc.load_model(uri).predict(observations))
assert not ray.is_initialized()
print(json.dumps(np.array(actions).tolist()))
"""


def tiny_ppo():
    from ray.rllib.algorithms.ppo import PPOConfig

    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=100, minibatch_size=50, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .debugging(seed=3)
    )


@pytest.fixture
def own_ray():
    """It ends with the test, so that no quick test after it can lean on it."""
    with nullcontext() if ray.is_initialized() else running_ray():
        yield


@pytest.mark.main_job
@pytest.mark.oldest
def test_one_line_then_the_best_policy_by_stage(own_ray, caplog):
    config = tiny_ppo().training(lr=tune.grid_search([0.01]))
    config.evaluation(evaluation_interval=2, evaluation_duration=3)
    saves = tune.CheckpointConfig(checkpoint_frequency=1)  # To compare with, whichever wins
    options = {"stop": {"training_iteration": 5}, "checkpoint_config": saves}
    (result,) = tuner("PPO", config, MLflowRLCallback(), **options).fit()
    assert not warnings(caplog)

    store = mlflow.get_tracking_uri()  # What a bare `mlflow ui` shows.
    client = connect(store, store)
    (run,), (parent,) = runs(client, "CartPole-v1"), runs(client, "CartPole-v1", "sweep")
    assert (run.info.status, parent.info.status) == ("FINISHED", "FINISHED")
    assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert (run.data.params["lr"], "gamma" in run.data.params) == ("0.01", False)
    described = [run.data.tags[tag] for tag in ("algorithm", "env", "seed")]
    assert described == ["PPO", "CartPole-v1", "3"]
    assert {"ray_version", "mlflow_version", "torch_version"} <= run.data.tags.keys()
    assert history(client, run, "training_iteration") == [(100 * i, i) for i in range(1, 6)]
    evaluations = history(client, run, "evaluation/env_runners/episodes/return_mean")
    assert [step for step, _ in evaluations] == [200, 400]
    assert history(client, run, "checkpoint_score") == evaluations
    versions = list_models("CartPole-v1", tracking_uri=store)
    scored = versions.dropna(subset="score")  # The playoff's winner may have no training score.
    assert sorted(zip(scored.env_steps, scored.score, strict=True)) == evaluations
    assert parent.data.metrics["best_score"] == scored.score.max()
    assert (versions.stage[0], versions.eval_actions[0]) == ("Staging", "greedy")
    assert set(scored.score_actions) == {"sampled"}

    best = next(
        checkpoint
        for checkpoint, metrics in result.best_checkpoints
        if metrics["training_iteration"] == versions.training_iteration[0]
    )
    observations = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")
    expected = load_model(best).predict(observations)[0].tolist()
    Path("tune").rename("deleted")
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [expected] * 3


def test_a_plain_loop_registers_resumes_and_records_its_crash(
    no_cluster, local_worker, store, client
):
    algo = tiny_ppo().build_algo()
    options = {"experiment_name": "toy", "offline": True, "journal_dir": "journals"}
    with pytest.raises(ZeroDivisionError), start_run(algo, store, keep_top_k=1, **options) as run:
        results = [run.log(algo.train()) for _ in range(3)]
        _ = 1 / 0
    send(Path("journals"))
    returns = [result["env_runners"]["episodes"]["return_mean"] for result in results]
    (run,) = runs(client)
    assert (run.info.status, "ZeroDivisionError" in run.data.tags["error"]) == ("FAILED", True)
    assert [score for _, score in history(client, run, "checkpoint_score")] == returns
    (version,) = list_models("toy", tracking_uri=store).itertuples()
    assert (version.score, version.score_source) == (max(returns[1:]), "training")

    algo.train()
    algo.restore_from_path(load_checkpoint("models:/toy/Staging", tracking_uri=store).path)
    assert algo.train()["training_iteration"] == version.training_iteration + 1
    algo.stop()


def test_the_old_stack_logs_registers_and_downloads_but_does_not_act(ray_session, store, client):
    config = tiny_ppo().training(train_batch_size=100)
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    algo = config.build_algo()
    with start_run(algo, store, experiment_name="toy", offline=True, journal_dir="journals") as run:
        result = run.log(algo.train())
    algo.stop()
    send(Path("journals"))
    mean = result["env_runners"]["episode_return_mean"]
    assert history(client, runs(client)[0], "checkpoint_score") == [(100, mean)]
    assert Path(load_checkpoint("models:/toy/1", tracking_uri=store).path, "policies").is_dir()
    with pytest.raises(CheckpointError, match="old API stack"):
        load_best_model("toy", tracking_uri=store)
