"""Small envs for record_health.py, and the faults that can be planted in any of them."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.env.multi_agent_env import MultiAgentEnv, make_multi_agent


class Reach(gym.Env):
    """Steer a point to the origin in 20 steps."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-2, 2, 2).astype(np.float32), 0
        return self.place.copy(), {}

    def step(self, action):
        self.place, self.steps = (self.place + 0.4 * action).astype(np.float32), self.steps + 1
        return self.place.copy(), -float(np.linalg.norm(self.place)), False, self.steps == 20, {}


class Shop(gym.Env):
    """Order 0 to 4 units on each of 15 days, for a demand that is announced."""

    observation_space = Dict(stock=Box(0, 9, (1,), np.float32), demand=Box(0, 9, (1,), np.float32))
    action_space = Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day = 0, 0
        return self.observe(), {}

    def observe(self):
        self.demand = int(self.np_random.integers(5))
        values = {"stock": self.stock / 4, "demand": self.demand / 2}
        return {name: np.array([value], np.float32) for name, value in values.items()}

    def step(self, action):
        sold = min(self.stock + action, self.demand)
        self.stock, self.day = min(self.stock + action - sold, 8), self.day + 1
        reward = (2 * sold - action - self.stock) / 4
        return self.observe(), float(reward), self.day == 15, False, {}


class Corridor(gym.Env):
    """Only the far end pays. One action leads on, and two lead back."""

    observation_space = Box(0, 1, (1,), np.float32)
    action_space = Discrete(3)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.steps = max(self.place + (1 if action == 0 else -1), 0), self.steps + 1
        arrived, seen = self.place == self.length, np.array([self.place / self.length], np.float32)
        return seen, float(arrived), arrived, self.steps == 3 * self.length, {}


class RockPaperScissors(MultiAgentEnv):
    """Ten rounds. Against itself, a policy's return stays 0 however well it learns."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = [0, 1]
        self.observation_spaces = dict.fromkeys(self.agents, Box(0, 1, (3,), np.float32))
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))

    def reset(self, *, seed=None, options=None):
        self.round = 0
        return {agent: np.zeros(3, np.float32) for agent in self.agents}, {}

    def step(self, actions):
        self.round += 1
        won = 10.0 * (0, 1, -1)[(actions[0] - actions[1]) % 3]
        seen = {agent: np.eye(3, dtype=np.float32)[actions[1 - agent]] for agent in self.agents}
        return seen, {0: won, 1: -won}, {"__all__": self.round == 10}, {"__all__": False}, {}


class Faulty(gym.Wrapper):
    """Plants what the env config asks for. `at` is the step of a fault that comes once."""

    def __init__(self, env, config):
        super().__init__(env)
        self.config, self.steps, self.hoard = config, 0, []
        if isinstance(env.observation_space, Box):
            self.observation_space = Box(-np.inf, np.inf, env.observation_space.shape, np.float32)

    def seen(self, observation):
        if isinstance(observation, dict):
            return {name: self.seen(part) for name, part in observation.items()}
        return observation * self.config.get("observations", 1) + self.config.get("offset", 0)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.seen(observation), info

    def step(self, action):
        config, self.steps = self.config, self.steps + 1
        observation, reward, ended, cut, info = self.env.step(action)
        observation, reward = self.seen(observation), reward * config.get("rewards", 1)
        fault = config.get("fault") if self.steps == config.get("at") else None
        if fault == "reward":
            reward = np.nan
        elif fault == "observation":
            observation[-1] = config["value"]
        elif fault == "exit":
            os._exit(1)
        elif fault == "error":
            raise ConnectionError("the simulator hung up")
        if "leak" in config:
            self.hoard.append(np.ones(config["leak"], np.uint8))
        if "slow" in config:
            time.sleep(config["slow"])
        if config.get("endless"):
            ended = cut = False
        return observation, reward, ended, cut, info


def make(config):
    own = {"Reach": Reach, "Shop": Shop, "Corridor": lambda: Corridor(config.get("length", 4))}
    name = config["name"]
    env = Faulty(own[name]() if name in own else gym.make(name), config)
    return gym.wrappers.TimeLimit(env, config["limit"]) if "limit" in config else env


TwoAgents = make_multi_agent(make)
