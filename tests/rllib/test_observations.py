"""`episode_metrics` on images: the env's own observations, without a second copy of them."""

import tracemalloc
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.multi_agent_env import make_multi_agent

from rl_tracking import instrument
from tests.support.known_envs import sharing_a_module, tiny

PIXELS = 5000


class Frames(gym.Env):
    """Step t shows a frame full of t. With `reuse`, it is always the same array."""

    observation_space = gym.spaces.Box(0, 1e6, (PIXELS,), np.float32)
    action_space = gym.spaces.Discrete(2)
    metadata: ClassVar = {}

    def __init__(self, config):
        self.length, self.reuse = config["length"], config.get("reuse")
        self.frame = np.zeros(PIXELS, np.float32)

    def show(self):
        self.frame[:] = self.t
        return self.frame if self.reuse else self.frame.copy()

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show(), {}

    def step(self, action):
        self.t += 1
        return self.show(), 1.0, self.t == self.length, False, {}


def is_in_order(episode):
    own = next(iter(getattr(episode, "agent_episodes", {0: episode}).values()))
    return [frame[-1] for frame in own.get_observations()] == list(range(len(own) + 1))


def measured(algo, iterations):
    sections = [algo.train()["env_runners"] for _ in range(iterations)]
    return [s["custom_metrics"]["in_order_min"] for s in sections if s["episodes"]["count"]]


@pytest.mark.oldest
@pytest.mark.parametrize("agents", [0, 1])
def test_a_long_episode_of_images_is_not_held_twice(build, agents):
    config = tiny("PPO", make_multi_agent(Frames) if agents else Frames, length=420)
    config = sharing_a_module(config) if agents else config
    algo = build(instrument(config, episode_metrics={"in_order": is_in_order}))
    tracemalloc.start()
    try:
        algo.env_runner.sample(num_timesteps=1)
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(4):
            algo.env_runner.sample(num_timesteps=100)
        held = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
    assert held < 1.4 * 400 * PIXELS * 4
    assert measured(algo, 2) == [1]


@pytest.mark.parametrize("cause", ["filter", "reuse"])
def test_observations_that_rllib_holds_differently_are_still_the_envs_own(build, cause):
    if cause == "filter":
        config = tiny("PPO", Frames, length=25)
        config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    else:
        config = sharing_a_module(tiny("PPO", make_multi_agent(Frames), length=25, reuse=True))
    assert measured(build(instrument(config, episode_metrics={"in_order": is_in_order})), 1) == [1]


def test_observations_that_the_learner_overwrites_never_reach_a_metric(build, caplog):
    class Blank(ConnectorV2):
        def __call__(self, *, batch, episodes, **_):
            for episode in episodes:
                episode.observations.data[:] = 0
            return batch

    config = tiny("PPO", Frames, length=70).learners(learner_connector=lambda *_: Blank())
    algo = build(instrument(config, episode_metrics={"in_order": is_in_order}))
    first, *later = measured(algo, 4)
    assert np.isnan(first)
    assert later == [1, 1]
    assert "changed its observations" in caplog.text
