"""Results with RLlib's keys and a planted symptom, and envs with a planted fault."""

import math
import random
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.env.multi_agent_env import MultiAgentEnv

STEPS = 1000
# RLlib's PPO on CartPole has these while it learns well.
CLIPPED = {
    "vf_loss": 9.8,
    "vf_loss_unclipped": 400.0,
    "vf_explained_var": 0.0,
    "total_loss": 9.8,
    "entropy": 0.6,
    "mean_kl_loss": 0.01,
    "default_optimizer_learning_rate": 0.0003,
    "num_module_steps_trained": 1000,
}
SOUND = CLIPPED | {"vf_loss": 1.0, "vf_loss_unclipped": 1.0, "vf_explained_var": 0.9}


def episodes(mean, spread, count=20):
    extremes = {"return_min": mean - 2 * spread, "return_max": mean + 2 * spread}
    return {"count": count, "return_mean": mean, "return_std": spread, **extremes}


def results(returns, learner=CLIPPED, *, spread=5.0, seed=0, first=1, **sections):
    """One result for each mean return, with the noise that 20 episodes have."""
    noise = random.Random(seed)
    for iteration, mean in enumerate(returns, first):
        mean += noise.gauss(0, spread / math.sqrt(20))
        yield {
            "training_iteration": iteration,
            "num_env_steps_sampled_lifetime": STEPS * iteration,
            "fault_tolerance": {"num_healthy_workers": 0},
            "env_runners": {"episodes": episodes(mean, spread)},
            "learners": {"default_policy": learner},
            **sections,
        }


class Sensor(gym.Env):
    """Ten steps that pay their number. At step `at` of its life it has the `fault`."""

    observation_space = Dict(speed=Box(-np.inf, np.inf, (1,)), lidar=Box(-np.inf, np.inf, (3,)))
    action_space = Discrete(2)

    def __init__(self, config):
        self.config, self.age, self.hoard = config, 0, []
        if config.get("fault") == "constructor":
            raise FileNotFoundError("track.xml")

    def observe(self):
        return {"speed": np.array([-700], np.float32), "lidar": np.ones(3, np.float32)}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time, self.age = self.time + 1, self.age + 1
        seen, reward = self.observe(), float(self.time)
        fault = self.config.get("fault") if self.age == self.config.get("at") else None
        if fault == "observation":
            seen["lidar"][2] = np.nan
        elif fault == "reward":
            reward = np.inf
        elif fault == "kill":
            signal.raise_signal(signal.SIGKILL)
        elif fault == "error":
            raise ConnectionError("the simulator hung up")
        if "sleep" in self.config:
            time.sleep(self.config["sleep"])
        if "leak" in self.config:
            self.hoard.append(np.ones(self.config["leak"], np.uint8))
        return seen, reward, self.time == 10, False, {}


class Pair(MultiAgentEnv):
    """Two agents. The second sees large numbers, and gets a NaN reward in the third step."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["near", "far"]
        self.observation_spaces = dict.fromkeys(self.agents, Box(-np.inf, np.inf, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, Discrete(2))

    def observe(self):
        return {"near": np.full(2, 0.5, np.float32), "far": np.full(2, 900, np.float32)}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, actions):
        self.time += 1
        rewards = {"near": 1.0, "far": math.nan if self.time == 3 else 2.0}
        return self.observe(), rewards, {"__all__": self.time == 5}, {"__all__": False}, {}
