"""`load_config` gives the config that a trial had, or says what it cannot know."""

import importlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from ray import cloudpickle
from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

from rl_tracking import (
    ArgumentError,
    CheckpointError,
    NotFoundError,
    instrument,
    load_config,
    load_model,
    log_model,
    shape_rewards,
    start_run,
    warm_start,
)
from rl_tracking.flavor import code_in
from rl_tracking.registry import fetch
from rl_tracking.rllib import TYPES_TAG, instrument_options
from tests.support.acting_checkpoints import ppo, save, small
from tests.support.acting_envs import Guesses
from tests.support.journals import send
from tests.support.released import unpack
from tests.support.sweeps import runs, warnings, write_sweep
from tests.support.tune_folders import run_import

OFFLINE = {"experiment_name": "toy", "journal_dir": "journals", "offline": True, "confirm": False}
KEY = "sk-" + "a1B2" * 8


class Anything(Guesses):
    """It takes any settings."""

    def __init__(self, config=None):
        super().__init__({})


def forget_types(client, uri):
    """Make a run like one of an earlier release."""
    client.delete_tag(uri.removeprefix("runs:/"), TYPES_TAG)


def returns(results):
    return [result["env_runners"]["episode_return_mean"] for result in results]


def untidy(number):
    env_config = {
        "size": (number, 2.0),
        "prices": {number: "cheap", 9: (1, [2])},
        "named": {"1": float("inf")},
        "activation": [torch.nn.ReLU, torch.nn.Tanh][number],
        "path": ["torch.nn.ReLU", "torch.nn.Tanh"][number],
    }
    network = DefaultModelConfig(fcnet_hiddens=[4 + number], **[{"use_lstm": True}, {}][number])
    config = ppo(Anything, env_config).rl_module(model_config=network)
    return config.training(lr=[0.1, [[0, 0.1], [100, 0.01]]][number], lambda_=number / 2)


@pytest.mark.parametrize("keep_top_k, has_types", [(1, True), (0, True), (1, False)])
def test_a_trial_without_a_version_has_its_own_values(record, store, client, keep_top_k, has_types):
    searched = ["env_config", "_model_config", "lr", "lambda"]
    _, uri = record([untidy(0), untidy(1)], searched, keep_top_k=keep_top_k)
    if not has_types:
        forget_types(client, uri)
    config, expected = load_config(uri.removeprefix("runs:/"), tracking_uri=store), untidy(1)
    assert type(config) is PPOConfig and repr(config.env_config) == repr(expected.env_config)
    assert config.to_dict() == expected.to_dict()
    config.training(gamma=0.5)  # It is not frozen.


def test_a_dict_of_a_few_settings_has_the_objects_of_its_version(record, store):
    class Scripts(DefaultPPOTorchRLModule):
        """No name imports it."""

    few = {"env": "CartPole-v1", "num_workers": 0, "rl_module_spec": RLModuleSpec(Scripts)}
    _, uri = record([few | {"lambda": each} for each in (0.5, 0.6)], ["lambda"])
    config = load_config(uri, tracking_uri=store)
    assert (config.lambda_, config.num_env_runners) == (0.6, 0)
    assert config._rl_module_spec.module_class.__name__ == "Scripts"


def test_what_only_a_name_describes_is_never_taken_from_another_trial(record, store):
    shapers = [lambda episode: episode.get_rewards(), lambda episode: -episode.get_rewards()]
    configs = [shape_rewards(ppo(Guesses), each) for each in shapers]
    first, second = record(configs, ["_learner_connector"])
    assert "shape_rewards" in repr(load_config(first, tracking_uri=store)._learner_connector)
    with pytest.raises(CheckpointError, match=r"learner_connector/func = .*<lambda>.*keep_top_k"):
        load_config(second, tracking_uri=store)


def test_without_any_version_the_errors_name_the_setting(record, store, client, project):
    own_env = ppo(project.config().env)
    configs = [own_env, instrument(ppo("CartPole-v1")), ppo(Anything, {"api_key": KEY})]
    unregistered, instrumented, secret = record(configs, keep_top_k=0)
    assert load_config(unregistered, tracking_uri=store).env == project.env
    project.hide()
    with pytest.raises(CheckpointError, match=f"register_env\\('{project.env}'"):
        load_config(unregistered, tracking_uri=store)
    with pytest.raises(CheckpointError, match="has callbacks = "):
        load_config(instrumented, tracking_uri=store)
    with pytest.raises(CheckpointError, match=r"env_config/api_key = \*\*\*"):
        load_config(secret, tracking_uri=store)
    given = {"api_key": KEY}
    assert load_config(secret, env_config=given, tracking_uri=store).env_config == given
    forget_types(client, secret)  # A dict and a DefaultModelConfig would look the same.
    with pytest.raises(CheckpointError, match="has model_config = "):
        load_config(secret, env_config=given, tracking_uri=store)


def test_a_secret_comes_from_the_user(record, store, monkeypatch):
    configs = [ppo(Anything, {"account": "bank-4711", "n": n}) for n in (1, 2)]
    _, uri = record(configs, ["env_config/n"], secrets=["account"])
    with pytest.raises(CheckpointError, match="RL_TRACKING_SECRET_ACCOUNT"):
        load_config(uri, tracking_uri=store)
    monkeypatch.setenv("RL_TRACKING_SECRET_ACCOUNT", "bank-0815")
    config = load_config(uri, tracking_uri=store)
    assert config.env_config == {"account": "bank-0815", "n": 2}
    assert config.withheld_keys == ["account"]


def test_code_that_only_trains_comes_along_and_is_no_requirement(record, project, store, tmp_path):
    project.write(f"{project.name}_coach.py", "import click\n\ndef doubled(e):\n    return 2\n")
    config = project.config()
    shape_rewards(config, importlib.import_module(f"{project.name}_coach").doubled)
    record([instrument(config, info_keys=["cost"])])
    project.hide()
    model = fetch("models:/toy/1", tmp_path / "model", store, store)
    assert "click" not in (model / "requirements.txt").read_text()
    assert f"{project.name}_coach" not in code_in(model).needed
    loaded = load_config("models:/toy/Staging", tracking_uri=store)
    assert loaded._learner_connector.func(None) == 2
    loaded.callbacks(on_train_result=print, callbacks_class=[])  # Ours outlast a setter.
    assert "cost" in instrument_options(loaded.to_dict()).info_metrics


def loop(config, store, iterations=3, **options):
    algo = config.build_algo()
    with start_run(algo, store, **OFFLINE | options) as run:
        results = [run.log(algo.train()) for _ in range(iterations)]
    algo.stop()
    send(Path("journals"))
    return returns(results)


def dqn():
    config = DQNConfig().training(num_steps_sampled_before_learning_starts=20, n_step=3)
    config.training(replay_buffer_config={"capacity": 500}, train_batch_size_per_learner=8)
    return small(config, "CartPole-v1").env_runners(rollout_fragment_length=50)


def sac():
    config = SACConfig().training(num_steps_sampled_before_learning_starts=20, n_step=(1, 3))
    config = small(config.training(train_batch_size_per_learner=8), "Pendulum-v1")
    config.environment(env_config={"max_episode_steps": 10})
    return config.reporting(min_sample_timesteps_per_iteration=20)


def team():
    config = ppo(MultiAgentCartPole, {"num_agents": 2}).training(lr=0.01)
    return config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda n, *_, **__: "ab"[n])


def evaluated():
    return ppo("CartPole-v1").evaluation(evaluation_interval=1, evaluation_duration=2)


@pytest.mark.usefixtures("no_cluster")
@pytest.mark.parametrize("make", [evaluated, dqn, sac, team])
def test_a_seeded_loop_repeats_exactly_without_tracking(make, store, client):
    tracked = loop(make(), store, keep_top_k=None)
    (run,) = runs(client)
    weights = []
    for uri in (run.info.run_id, "models:/toy/1"):
        algo = load_config(uri, tracking_uri=store).build_algo()
        assert returns([algo.train() for _ in range(3)]) == tracked
        weights.append(algo.learner_group.get_weights())
        algo.stop()
    np.testing.assert_equal(*weights)
    loop(load_config(run.info.run_id, tracking_uri=store), store, 1)
    assert [each.data.params for each in runs(client)] == [run.data.params] * 2


@pytest.mark.usefixtures("no_cluster")
def test_tracking_draws_no_random_number(store):
    def states():
        return random.getstate(), np.random.get_state()[1:], torch.get_rng_state().tolist()

    algo = ppo("CartPole-v1").build_algo()
    before = cloudpickle.dumps(states())
    with start_run(algo, store, **OFFLINE) as run:
        assert cloudpickle.dumps(states()) == before
        result = algo.train()
        before = cloudpickle.dumps(states())
        run.log(result)
    assert cloudpickle.dumps(states()) == before
    algo.stop()


@pytest.mark.usefixtures("no_cluster")
@pytest.mark.parametrize("optimizer", [True, False])
def test_a_warm_start_begins_at_the_same_parent(optimizer, store, client, tmp_path, caplog):
    parent = save(ppo("CartPole-v1").debugging(seed=5), tmp_path / "parent", train=True)
    log_model(parent, registered_model_name="base", tracking_uri=store)
    config = ppo("CartPole-v1").training(lr=0.05)
    warm_start(config, "models:/base/1", optimizer=optimizer, tracking_uri=store)
    tracked = loop(config, store)
    again = load_config("models:/toy/Staging", tracking_uri=store)
    assert again.warm_start_from == "models:/base/1"
    weights = load_model(parent).module.state_dict()
    algo = again.build_algo()
    assert all(value.equal(weights[k]) for k, value in algo.get_module().state_dict().items())
    assert returns([algo.train() for _ in range(3)]) == tracked
    algo.stop()
    assert not [line for line in warnings(caplog) if "optimiser" in line]
    client.delete_model_version("base", "1")
    with pytest.raises(NotFoundError, match="trained on from models:/base/1, which is gone"):
        load_config("models:/toy/Staging", tracking_uri=store)


@pytest.mark.usefixtures("no_cluster")
def test_a_checkpoint_and_a_logged_model_give_their_own_config(store, tmp_path):
    checkpoint = save(dqn(), tmp_path / "checkpoint")
    log_model(checkpoint, registered_model_name="base", tracking_uri=store)
    for uri in (checkpoint, str(checkpoint), "models:/base/1"):
        config = load_config(uri, tracking_uri=store)
        assert (config.algo_class, config.n_step, config.seed) == (DQN, 3, 1)


@pytest.mark.usefixtures("no_cluster")
def test_an_imported_trial_is_restored_from_the_texts_that_tune_wrote(store, client, tmp_path):
    configs = [
        ppo(Anything, {"size": (n, 2)}).rl_module(model_config=DefaultModelConfig([4 + n]))
        for n in (0, 1)
    ]
    configs[0].rl_module(rl_module_spec=RLModuleSpec())
    configs[1].rl_module(rl_module_spec=RLModuleSpec(DefaultPPOTorchRLModule))
    for number, config in enumerate(configs):
        name = f"PPO_Anything_abcde_0000{number}_{number}_model_config=x_2024-01-01_00-00-00"
        folder = tmp_path / "sweep" / name
        folder.mkdir(parents=True)
        result = {
            "trial_id": f"abcde_0000{number}",
            "training_iteration": 1,
            "timestamp": 1_700_000_000,
            "env_runners": {"episode_return_mean": 1.0},
            "config": config.to_dict(),
            "checkpoint_dir_name": None if number else "checkpoint_000000",
        }
        (folder / "result.json").write_text(json.dumps(result, default=str) + "\n")
        if not number:
            save(config, folder / "checkpoint_000000")
    run_import(tmp_path / "sweep", store)
    for run in runs(client):
        expected = configs[int(run.data.tags["trial_id"][-1])]
        assert load_config(run.info.run_id, tracking_uri=store).to_dict() == expected.to_dict()


@pytest.mark.usefixtures("no_cluster")
def test_the_runs_of_an_earlier_release_load_with_their_code(caplog):
    store = unpack("c0fba49/store")
    config = load_config("models:/Levers/Staging", tracking_uri=store)
    assert (config.env.__name__, config.algo_class.LEVERS[1], config.minibatch_size) == (
        "Levers",
        3,
        8,
    )
    assert warnings(caplog) == []
    algo = load_config("models:/tuned/Staging", tracking_uri=store).build_algo()
    assert 30 <= algo.train()["evaluation"]["env_runners"]["episode_return_mean"] <= 31
    algo.stop()
    assert "optimizer=False" in warnings(caplog)[0]


def test_what_has_no_config_says_so(record, store, client):
    write_sweep(store, [1.0])
    send(Path("journals"))
    (plain,), (sweep,) = runs(client), runs(client, kind="sweep")
    for uri in (plain.info.run_id, "models:/toy/1"):
        with pytest.raises(CheckpointError, match="not of an RLlib algorithm"):
            load_config(uri, tracking_uri=store)
    with pytest.raises(ArgumentError, match="Give the run of one trial"):
        load_config(sweep.info.run_id, tracking_uri=store)
    with pytest.raises(NotFoundError, match="There is no run"):
        load_config("runs:/nothing", tracking_uri=store)
    old = {"env": "CartPole-v1", "enable_env_runner_and_connector_v2": False}
    (uri,) = record([old], keep_top_k=0)
    with pytest.raises(CheckpointError, match="old API stack"):
        load_config(uri, tracking_uri=store)
