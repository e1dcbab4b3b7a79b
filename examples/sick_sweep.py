"""A sweep in which one trial learns and the others are sick, each in its own way.

The terminal, each run's page and `diagnose` say what is wrong with them, and what to try.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import MLflowRLCallback, diagnose


class Pole(gym.Wrapper):
    """CartPole, with a mistake that envs often have."""

    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.mistake, self.steps = config["mistake"], 0

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.observe(observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.mistake == "0 by 0" and self.steps == 300:
            reward = np.nan
        if self.mistake == "crash" and self.steps == 300:
            raise ConnectionError("the simulator hung up")
        return self.observe(observation), reward, *rest

    def observe(self, observation):
        return observation + 5000 if self.mistake == "raw units" else observation


mistakes = ["raw units"] if "--quick" in sys.argv else ["none", "raw units", "0 by 0", "crash"]
config = (
    PPOConfig()
    .environment(Pole, env_config={"mistake": tune.grid_search(mistakes)})
    .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    .training(lr=1e-3, train_batch_size_per_learner=800, minibatch_size=400, num_epochs=5)
    .rl_module(model_config={"fcnet_hiddens": [32, 32]})
    .debugging(seed=0)
)
callback = MLflowRLCallback(
    experiment_name="sick",
    task="pole",
    keep_top_k=0,
    notify=lambda notice: print("For the chat:", notice["text"]),  # Or a webhook's URL
)
tune.Tuner(
    "PPO",
    param_space=config,
    run_config=tune.RunConfig(
        stop={"training_iteration": 12},
        callbacks=[callback],
        storage_path=Path("results").absolute(),
        verbose=0,
    ),
).fit()

# In a shell: rl-tracking diagnose sick
for finding in diagnose("sick").itertuples():
    print(f"{finding.trial}: {finding.kind} at step {finding.step}\n  {finding.message}")
