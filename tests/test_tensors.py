"""Tensors that NumPy refuses, wherever the user's code can hand us one."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_tracking import ArgumentError, instrument, shape_rewards
from rl_tracking.evaluation._watching import CompressedFrames
from rl_tracking.evaluation.episodes._env_groups import SeparateEnvs
from rl_tracking.results import flatten
from rl_tracking.rllib._videos import _shrunk
from rl_tracking.runtime import conform
from rl_tracking.scores import Task
from tests.support.acting_checkpoints import ppo
from tests.support.gpus import needs_a_gpu

KINDS = [
    pytest.param({"requires_grad": True}, id="gradient"),
    pytest.param({"dtype": torch.bfloat16}, id="bfloat16"),
    pytest.param({"device": "cuda"}, id="gpu", marks=needs_a_gpu),
]


@pytest.fixture(params=KINDS)
def tensor(request):
    return partial(torch.tensor, **request.param)


class Simulator(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        self.tensor = config["tensor"]

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.steps == 4, False, {"cost": self.tensor(0.5)}

    def render(self):
        return self.tensor(np.full((4, 4, 3), 7.0))


def test_infos_and_episode_metrics_count(build, tensor):
    metrics = {"two": lambda episode: tensor([2.0])}
    config = ppo(Simulator, {"tensor": tensor})
    algo = build(instrument(config, info_keys={"cost": "sum"}, episode_metrics=metrics))
    custom = algo.train()["env_runners"]["custom_metrics"]
    assert (custom["cost_mean"], custom["two_mean"]) == (2, 2)


def test_shaped_rewards_reach_the_learner(build, tensor):
    def loss(convert):
        config = ppo("CartPole-v1")
        shape_rewards(config, lambda episode: convert([0.25] * len(episode)))
        return build(config).train()["learners"]["default_policy"]["vf_loss"]

    assert loss(tensor) == pytest.approx(loss(np.array))


def test_frames_are_filmed(tensor):
    env, frames = Simulator({"tensor": tensor}), CompressedFrames()
    np.testing.assert_array_equal(_shrunk(env.render()), np.full((4, 4, 3), 7))
    envs = SeparateEnvs([env], close=lambda: None)
    frames.film(envs)
    envs.on_step()
    np.testing.assert_array_equal(frames[0], np.full((4, 4, 3), 7))


def test_a_result_has_their_statistics(tensor):
    row = tensor([1.0, 3.0])
    flat = flatten({"one": tensor(1.5), "row": row, "rows": [row, row]})
    assert (flat["one"], flat["row/mean"], flat["rows/mean"], flat["rows/count"]) == (1.5, 2, 2, 4)


def test_a_task_depends_only_on_their_values(tensor):
    def task(goal):
        return Task.of("Maze", {"goal": goal}).name

    assert task(tensor([1.0, 2.0])) == task(torch.tensor([1.0, 2.0])) != task(tensor([1.0, 3.0]))


def test_an_observation_on_another_device_is_refused_with_the_fix():
    with pytest.raises(ArgumentError, match=r"Tensor.cpu\(\)"):
        conform(Simulator.observation_space, torch.zeros(1, device="meta"))
