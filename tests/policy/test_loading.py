"""Checkpoints from other set-ups, and damaged ones."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray import cloudpickle, tune
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rl_tracking import CheckpointError
from rl_tracking.policy import load_policy
from tests.support import acting_envs
from tests.support.acting_cases import HALF_BY_NOW, OFFSET, replaying, through
from tests.support.acting_checkpoints import WEIGHTS, ppo, save, team
from tests.support.acting_envs import Diary, HandMade
from tests.support.servers import ROOT

OBSERVATIONS = np.random.default_rng(0).uniform(995, 1005, (20, 3)).astype(np.float32)
PIPELINE = "env_runner/env_to_module_connector"


def filtered():
    env_config = {"observations": spaces.Box(995, 1005, (3,)), "actions": spaces.Box(0, 9, (1,))}
    return ppo(Diary, env_config).env_runners(env_to_module_connector=lambda *_: MeanStdFilter())


@pytest.fixture(scope="module")
def original(built_once):
    return built_once("filtered diary", lambda folder: save(filtered(), folder, train=True))


@pytest.fixture
def checkpoint(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture(scope="module")
def without_a_local_runner(ray_session, tmp_path_factory):
    """A filtered DQN's checkpoint, and the greedy steps of its remote runner."""
    tune.register_env("only-in-training", Diary)
    config = replaying(DQNConfig().training(epsilon=HALF_BY_NOW), OFFSET)
    through(config, MeanStdFilter).environment("only-in-training")
    algo = config.env_runners(num_env_runners=1, create_local_env_runner=False).build_algo()
    algo.train()
    algo.config._is_frozen = False
    algo.config.num_env_runners = 8  # What the checkpoint says, without eight processes' cost.
    algo.save_to_path(checkpoint := tmp_path_factory.mktemp("remote"))

    def diary(runner):
        runner._env_to_module.connectors[0]._update_stats = False
        env = runner.env.unwrapped.envs[0].unwrapped
        env.entries = []
        runner.sample(num_episodes=3, explore=False)
        return [(seen.tolist(), action.tolist()) for _, seen, _, action in env.entries]

    (steps,) = algo.env_runner_group.foreach_env_runner(diary, local_env_runner=False)
    algo.stop()
    return checkpoint, steps


@pytest.mark.oldest
@pytest.mark.slow
def test_a_dqn_without_a_local_runner_samples_with_the_epsilon_of_its_step(without_a_local_runner):
    policy, seen = load_policy(without_a_local_runner[0]), np.zeros((4000, 3))
    is_other = policy.predict(seen, deterministic=False)[0] != policy.predict(seen)[0]
    assert is_other.mean() == pytest.approx(0.5 * 3 / 4, abs=0.05)


@pytest.mark.slow
def test_a_fresh_process_needs_no_runners_no_env_and_no_ray(without_a_local_runner):
    checkpoint, steps = without_a_local_runner
    observations, expected = zip(*steps, strict=True)
    assert len(set(expected)) > 1
    program = f"""
import json, ray, rl_tracking
actions, _ = rl_tracking.load_model({str(checkpoint)!r}).predict({list(observations)})
print(json.dumps([actions.tolist(), ray.is_initialized()]))
"""
    without_the_tests = {**os.environ, "PYTHONPATH": str(ROOT / "tests/support/startup")}
    done = subprocess.run(
        [sys.executable, "-c", program], env=without_the_tests, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    actions, started_ray = json.loads(done.stdout)
    assert actions == list(expected)
    assert not started_ray
    assert "Deprecat" not in done.stderr


@pytest.mark.parametrize("device", [torch.device("cuda:1"), "cuda"])
def test_a_pipeline_that_names_a_gpu_acts_on_the_cpu(original, checkpoint, device):
    file = checkpoint / PIPELINE / "class_and_ctor_args.pkl"
    stored = pickle.loads(file.read_bytes())
    *_, (_, _, to_tensor) = stored["ctor_args_and_kwargs"][1]["connectors"]
    assert "device" in to_tensor
    to_tensor.update(device=device, pin_memory=True)
    file.write_bytes(cloudpickle.dumps(stored))
    np.testing.assert_array_equal(
        load_policy(checkpoint).predict(OBSERVATIONS)[0],
        load_policy(original).predict(OBSERVATIONS)[0],
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_trained_on_a_gpu_and_loaded_without_one(ray_session, tmp_path):
    config = filtered().learners(num_gpus_per_learner=1).env_runners(num_gpus_per_env_runner=1)
    folder = save(config, tmp_path / "checkpoint", train=True)
    program = f"""
import rl_tracking
print(rl_tracking.load_model("checkpoint").predict({OBSERVATIONS.tolist()})[0].tolist())
"""
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", program], env=no_gpu)
    expected, _ = load_policy(folder).predict(OBSERVATIONS)
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-5)


def test_a_missing_module_class_is_named(recorded, monkeypatch):
    folder = recorded("custom module")[0]
    monkeypatch.delattr(acting_envs, "HandMade")
    with pytest.raises(CheckpointError, match=r"tests\.support\.acting_envs\.HandMade"):
        load_policy(folder)


def test_multi_agent_acts_without_its_env_class_and_with_the_latest_mapping(
    no_cluster, tmp_path, monkeypatch
):
    algo = team().build_algo()
    algo.add_module(
        "newcomer",
        RLModuleSpec.from_module(algo.get_module("warm")),
        new_agent_to_module_mapping_fn=lambda agent, *_: "newcomer",
    )
    algo.save_to_path(tmp_path / "league")
    algo.stop()
    monkeypatch.delattr(acting_envs, "TeamDiary")
    _, state = load_policy(tmp_path / "league").predict({"red": np.zeros(3)})
    assert state.histories[0].module_for("red") == "newcomer"


FILES = [WEIGHTS, f"{PIPELINE}/class_and_ctor_args.pkl", f"{PIPELINE}/MeanStdFilter/state.pkl"]


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_missing_file_is_named(checkpoint, name):
    file = checkpoint / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        load_policy(checkpoint)
    file.unlink()
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        load_policy(checkpoint)


def test_missing_pipelines_are_not_replaced_by_defaults(checkpoint):
    shutil.rmtree(checkpoint / "env_runner")
    with pytest.raises(CheckpointError, match=f"{PIPELINE} is missing"):
        load_policy(checkpoint)


def test_weights_of_another_network_are_refused(checkpoint):
    (checkpoint / WEIGHTS).write_bytes(pickle.dumps({"other.weight": np.zeros(1)}))
    with pytest.raises(CheckpointError, match="do not fit"):
        load_policy(checkpoint)


@pytest.mark.oldest
def test_a_module_whose_layer_was_renamed_is_refused(recorded, monkeypatch):
    folder = recorded("custom module")[0]
    monkeypatch.setattr(
        HandMade, "setup", lambda self: setattr(self, "body", torch.nn.Linear(3, 4))
    )
    with pytest.raises(CheckpointError, match=r"do not fit HandMade.*body\.weight"):
        load_policy(folder)


def test_an_old_stack_checkpoint_says_how_to_use_it(no_cluster, tmp_path):
    config = PPOConfig().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    algo = config.environment("CartPole-v1").env_runners(num_env_runners=0).build_algo()
    algo.save(str(tmp_path / "old"))
    algo.stop()
    with pytest.raises(CheckpointError, match=r"old API stack.*load_checkpoint"):
        load_policy(tmp_path / "old")


def test_another_trainables_checkpoint_cannot_act(tmp_path):
    with pytest.raises(CheckpointError, match="not the checkpoint of an RLlib algorithm"):
        load_policy(tmp_path)
