"""A warm start and the registry, in a plain loop and in a sweep."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from ray import tune
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.tune.schedulers import PopulationBasedTraining

from rl_tracking import (
    MLflowRLCallback,
    evaluate_checkpoints,
    load_model,
    log_model,
    save_model,
    start_run,
    warm_start,
)
from rl_tracking.registry import read_versions, surplus
from rl_tracking.rllib import config_problems
from tests.support.acting_checkpoints import ppo, save
from tests.support.acting_envs import Guesses
from tests.support.journals import send
from tests.support.proxy import Reply
from tests.support.sweeps import finish, open_tracker, runs, tuner, warnings

OFFLINE = {"experiment_name": "toy", "journal_dir": "journals", "offline": True, "confirm": False}


def register(checkpoint, store):
    return log_model(checkpoint, registered_model_name="base", tracking_uri=store)


@pytest.mark.usefixtures("no_cluster")
def test_runs_name_the_version_and_pruning_spares_it(project, store, client, local_worker, caplog):
    checkpoint = project.checkpoint()
    for _ in range(3):
        register(checkpoint, store)
    project.hide()
    client.set_registered_model_alias("base", "staging", "2")
    algo = warm_start(bare(), "models:/base/Staging", tracking_uri=store).build_algo()
    client.delete_registered_model_alias("base", "staging")
    assert [version.number for version in surplus(read_versions(client, "base"), 0)] == [1, 3]
    with start_run(algo, store, **OFFLINE) as run:
        assert run.log(algo.train())["env_runners"]["episode_return_mean"] == 5
    child = algo.save_to_path(Path("child").absolute())
    algo.stop()
    assert [line for line in warnings(caplog) if "Offline" not in line] == []
    send(Path("journals"))
    (version,) = read_versions(client, "toy")
    assert runs(client)[0].data.tags["warm_start_from"] == "models:/base/2"
    assert version.tags["warm_start_from"] == "models:/base/2"

    project.hide()  # The child is whole too, as a version and as a bare checkpoint.
    board = evaluate_checkpoints([version.uri, child], episodes=2, tracking_uri=store)
    assert board.to_pandas()["mean"].tolist() == [5, 5]


def test_one_who_may_only_read_can_train_on(players, proxy, remote, name, tmp_path, caplog):
    log_model(players.team(), registered_model_name=name, tracking_uri=proxy.url)
    denied = Reply(403, "PERMISSION_DENIED")
    proxy.rule = lambda request: denied if request.method == "POST" else None
    config = warm_start(PPOConfig(), f"models:/{name}/1", tracking_uri=proxy.url)
    assert config.warm_start_from == f"models:/{name}/1"
    assert "cannot be tagged" in "".join(warnings(caplog))


def test_a_callback_that_replaces_ours_in_a_dict_is_reported(players):
    settings = warm_start(PPOConfig(), players.team()).callbacks(on_algorithm_init=print).to_dict()
    assert config_problems(settings, metric=None) == []
    settings["callbacks_on_algorithm_init"] = print
    assert "starts from scratch" in config_problems(settings, metric=None)[0]


class Counting(PPO):
    """Each iteration adds 1 to a weight, and so the weight tells the whole history."""

    def training_step(self):
        if self.iteration == 3 and not (mark := Path(self.config.marks, "crashed")).exists():
            mark.touch()
            os._exit(1)
        bias = self.learner_group._learner.module["default_policy"].pi.net.mlp[0].bias
        bias.data[0] += 1
        bias.data[1] += self.config.lr

    def step(self):
        result = super().step()
        bias = self.learner_group._learner.module["default_policy"].pi.net.mlp[0].bias
        return result | {"weight": bias[0].item(), "rates": bias[1].item(), "score": self.config.lr}


def test_a_sweep_starts_from_it_once_and_its_trials_need_no_mlflow(
    ray_session, store, client, tmp_path
):
    register(save(ppo(Guesses).debugging(seed=5), tmp_path / "parent"), store)
    first, second = (
        load_model("models:/base/1", tracking_uri=store).module.pi.net.mlp[0].bias.tolist()
    )
    config = ppo(Guesses).training(lr=tune.grid_search([1e-4, 1e-3]))
    config.marks = str(tmp_path)
    warm_start(config, "models:/base/1", tracking_uri=store)
    (tmp_path / "mlruns").rename(tmp_path / "out of reach")
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"lr": [1e-4, 1e-3]},
        synch=True,
    )
    results = tuner(
        Counting,
        config,
        MLflowRLCallback(store, metric="score", **OFFLINE),
        tune.TuneConfig(metric="score", mode="max", scheduler=pbt),
        stop={"training_iteration": 4},
        failure_config=tune.FailureConfig(max_failures=1),
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    ).fit()
    assert not results.errors
    for result in results:
        table = result.metrics_dataframe
        np.testing.assert_allclose(table.weight - table.training_iteration, first, atol=1e-5)
        # The faster trial's rates sum to 2e-3 at the copy. Alone, the slower would end at 4e-4.
        assert result.metrics["rates"] - second > 2e-3
    send(Path("journals"))
    tags = [run.data.tags for run in runs(client)]
    assert [each["warm_start_from"] for each in tags] == ["models:/base/1"] * 2
    assert any("failures" in each for each in tags)
    assert runs(client, kind="sweep")[0].data.tags["warm_start_from"] == "models:/base/1"


def bare():
    config = PPOConfig().env_runners(num_env_runners=0)
    return config.training(train_batch_size_per_learner=20, minibatch_size=20, num_epochs=1)


@pytest.mark.usefixtures("no_cluster")
@pytest.mark.parametrize("is_class", [True, False])
def test_two_parents_with_one_env_name_each_give_their_own(
    projects, local_worker, caplog, is_class
):
    models = []
    for pay in (1, 100):
        author = projects(pay=pay)
        config = author.config()
        shop = sys.modules[f"{author.name}.envs.shop"].Shop
        models.append(author.model(config.environment(shop if is_class else author.env)))
    steps = 4 if is_class else 5
    configs = [warm_start(bare(), model) for model in models]
    for pay, config in zip((1, 100), configs, strict=True):
        algo = config.build_algo()
        assert algo.train()["env_runners"]["episode_return_mean"] == pay * steps
        save_model(algo.save_to_path(Path(f"child {pay}").absolute()), f"model {pay}")
        algo.stop()
    table = evaluate_checkpoints([models[0], "model 1"], episodes=2).to_pandas()
    assert table["mean"].tolist() == [steps, steps] and warnings(caplog) == []


@pytest.mark.usefixtures("no_cluster")
def test_a_function_that_trains_on_gives_its_run_and_version_the_tag(players, store, client):
    register(players.team(), store)
    algo = warm_start(bare(), "models:/base/1", tracking_uri=store).build_algo()
    tracker = open_tracker(store, metric="score")
    tracker.log_result("a", {"training_iteration": 1, "score": 1})
    tracker.add_checkpoint("a", algo.save_to_path)
    finish(tracker)
    send(Path("journals"))
    for tags in (runs(client)[0].data.tags, read_versions(client, "toy")[0].tags):
        assert tags["warm_start_from"] == "models:/base/1"
    assert algo.config.copy(copy_frozen=False).build_algo().config.warm_start_from is None
