"""An env whose infos are as untidy as real ones."""

import gymnasium as gym
import numpy as np

from tests.support.known_envs import CLOCK


class Tolls(gym.Env):
    """Episodes of one step and of five, in turn. Only the long ones have a crash, or two."""

    observation_space = CLOCK
    action_space = gym.spaces.Discrete(2)
    costs = (2.5, np.float32(0), np.float64(4), 0, 0.75)

    def __init__(self, config):
        self.lengths = list(config.get("lengths", [1, 5]))
        self.key = config.get("key", "cost")
        self.info = {}  # It is used again at every step.

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {self.key: 1000.0, "at_reset": 1}

    def step(self, action):
        self.info.clear()
        self.info[self.key] = self.costs[self.t]
        self.t += 1
        if self.t in (2, 4):
            self.info["crashed"] = np.True_
        done = self.t == self.lengths[0]
        if done:
            self.info["won"] = self.t == 5
            self.lengths.append(self.lengths.pop(0))
        return np.array([self.t], np.float32), float(action), done, False, self.info
