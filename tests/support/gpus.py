"""An env and a module that compute on a GPU, and the mark for the tests that need one."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.support.acting_envs import HandMade

GPU = "cuda"
needs_a_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


class Lottery(gym.Env):
    """Draws its rewards from torch's global generator for the GPU."""

    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        return np.ones(3, np.float32), {}

    def step(self, action):
        return np.ones(3, np.float32), torch.rand((), device=GPU).item(), True, False, {}


class MovesItself(HandMade):
    def setup(self):
        super().setup()
        self.to(GPU)
