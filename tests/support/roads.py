"""An env in which speed pays and is dangerous, so that every mean follows from arithmetic."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 2
DENTS = {"dents": "sum"}


class Road(gym.Env):
    """The action is a speed. Each step pays it, less `wind` times its square, and some luck.

    From speed 4 on, each step makes a dent for each unit above 3. At speed 3, a share `risk` of
    the episodes ends in a crash of 100 dents.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(7)
    resets: ClassVar[list] = []

    def __init__(self, config):
        self.config = config

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append(seed)
        self.time, self.luck = 0, luck_of(self.np_random)
        return np.array([self.luck, 0], np.float32), {}

    def step(self, speed):
        self.time += 1
        is_over = self.time == STEPS
        crashes = is_over and speed == 3 and self.np_random.random() < self.config.get("risk", 0)
        pay = speed - self.config.get("wind", 0) * speed**2 + self.luck
        info = {"dents": 100 * crashes + max(0, speed - 3)}
        return np.array([self.luck, self.time], np.float32), pay, is_over, False, info


def luck_of(random):
    return random.normal(0, 0.2)


def mean_luck(seeds):
    return STEPS * np.mean([luck_of(np.random.default_rng(seed)) for seed in seeds])


def crawl(observation):
    return 1


def race(observation):
    return 6


class Accelerating:
    """Drives at 1, and then at 2."""

    speed = 0

    def __call__(self, observation):
        self.speed += 1
        return self.speed


def steps(episode):
    return len(episode)
