"""Your own env, driven by a data file, with the one line and no evaluation configured.

A battery trades on a year of hourly prices. Each reset moves on to the next recorded day, whatever
the seed. The playoff plays such an env as RLlib does, so its score is the one that you get.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import MLflowRLCallback, list_models, load_best_model

DAYS, HOURS, CAPACITY = 365, 24, 4


class Battery(gym.Env):
    """Each hour it sells a unit, waits or buys one. What is left at midnight is lost."""

    observation_space = gym.spaces.Box(-5, 5, (4,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, config):
        self.prices = np.loadtxt(config["prices"], delimiter=",")
        self.day = -1

    def reset(self, *, seed=None, options=None):
        self.day, self.hour, self.charge = (self.day + 1) % len(self.prices), 0, 0
        return self.observe(), {}

    def step(self, action):
        bought = int(np.clip(action - 1, -self.charge, CAPACITY - self.charge))
        reward = -bought * self.prices[self.day, self.hour]
        self.charge, self.hour = self.charge + bought, self.hour + 1
        return self.observe(), reward, self.hour == HOURS, False, {}

    def observe(self):
        price, angle = self.prices[self.day, self.hour % HOURS], 2 * np.pi * self.hour / HOURS
        return np.array([price, self.charge / CAPACITY, np.sin(angle), np.cos(angle)], np.float32)


# Made-up prices: cheap at night and dear in the evening, more so on some days than on others.
random, prices = np.random.default_rng(0), Path("prices.csv").absolute()
swing = random.uniform(0.2, 1, (DAYS, 1)) * np.sin(2 * np.pi * np.arange(HOURS) / HOURS)
np.savetxt(prices, 1 - swing + random.normal(0, 0.1, swing.shape), "%.3f", ",")

config = (
    PPOConfig()
    .environment(Battery, env_config={"prices": str(prices)})
    .env_runners(num_env_runners=0)
    .training(lr=2e-3, train_batch_size_per_learner=2400, minibatch_size=400, num_epochs=8)
    .training(lambda_=0.9, vf_clip_param=100)
    .rl_module(model_config={"fcnet_hiddens": [32, 32]})
)
tune.Tuner(
    "PPO",
    param_space=config,
    run_config=tune.RunConfig(
        stop={"training_iteration": 5 if "--quick" in sys.argv else 20},
        callbacks=[MLflowRLCallback()],  # The one line.
        verbose=0,
    ),
).fit()

winner = list_models("Battery").iloc[0]
policy, env, profit = load_best_model("Battery", "Staging"), Battery({"prices": prices}), 0.0
for _ in range(DAYS):
    (observation, _), done = env.reset(), False
    while not done:
        observation, reward, done, *_ = env.step(policy.predict(observation)[0])
        profit += reward / DAYS

low, high = winner.eval_ci_low, winner.eval_ci_high
print(f"The closing line says {winner.eval_mean:.2f} a day [{low:.2f}, {high:.2f}].")
print(f"In our own loop over the whole year, the staged policy earns {profit:.2f} a day.")
