"""Is the policy fit to ship? A shop's orders, against a rule of thumb, in three scenarios.

Running out of stock costs the shop little, so a well-paid policy may often let that happen. The
limit on `stockouts` allows three such days in twenty, even if demand surges or deliveries are late.
"""

import sys

import gymnasium as gym
import numpy as np
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import MLflowRLCallback, instrument, promote

DAYS, LARGEST_ORDER = 20, 10


class Shop(gym.Env):
    """Each morning it orders, and sees its stock, what is on the way, and the expected demand."""

    observation_space = gym.spaces.Box(0, 100, (3,), np.float32)
    action_space = gym.spaces.Discrete(LARGEST_ORDER + 1)

    def __init__(self, config):
        self.demand, self.late = config.get("demand"), config.get("late", 0.1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.expected = self.demand or self.np_random.uniform(2, 6)
        self.day, self.stock, self.on_the_way = 0, 10, 0
        return self.observe(), {}

    def step(self, order):
        wanted, is_late = self.np_random.poisson(self.expected), self.np_random.random() < self.late
        self.stock += self.on_the_way + (0 if is_late else order)
        self.on_the_way = order if is_late else 0
        sold = min(wanted, self.stock)
        self.day, self.stock = self.day + 1, self.stock - sold
        profit = (sold - 0.1 * self.stock) / 10
        return self.observe(), profit, self.day == DAYS, False, {"stockouts": sold < wanted}

    def observe(self):
        return np.array([self.stock, self.on_the_way, self.expected], np.float32) / 10


def fill_the_shelf(observation):
    """The shop's rule of thumb: order up to 16, whatever the demand."""
    stock, on_the_way, _ = 10 * observation
    return round(np.clip(16 - stock - on_the_way, 0, LARGEST_ORDER))


terms = {
    "baselines": {"rule of thumb": fill_the_shelf, "chance": "random"},
    "scenarios": {"quiet": {"demand": 2}, "surge": {"demand": 6}, "late": {"late": 0.3}},
    "require": {"stockouts": "<= 3"},
}
config = (
    PPOConfig()
    .environment(Shop)
    .env_runners(num_env_runners=0, num_envs_per_env_runner=20)
    .training(lr=3e-3, gamma=0.7, train_batch_size_per_learner=2000, minibatch_size=500)
    .training(num_epochs=8)
    .rl_module(model_config={"fcnet_hiddens": [32, 32]})
    .debugging(seed=0)
)
tune.Tuner(
    "PPO",
    param_space=instrument(config, info_keys={"stockouts": "sum"}),
    run_config=tune.RunConfig(
        stop={"training_iteration": 12 if "--quick" in sys.argv else 30},
        callbacks=[MLflowRLCallback(confirm=terms)],
        verbose=0,
    ),
).fit()

# What a CI job asks before the policy goes into production. It moves nothing.
print(promote("Shop", "Production", dry_run=True, **terms))
