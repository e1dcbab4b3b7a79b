"""Sweep a Flappy Bird agent, and keep its checkpoints by the pipes it passes on unseen levels.

Needs `pip install flappy-bird-gymnasium`.
"""

import sys

import gymnasium as gym
import numpy as np
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import MLflowRLCallback, instrument, list_models, load_best_model

quick = "--quick" in sys.argv
TRAINING_LEVELS = range(10_000)
UNSEEN_LEVELS = range(10_000, 10_010)


class FlappyLevels(gym.Wrapper):
    """Plays its levels in turn. A level is the seed that places the pipes."""

    def __init__(self, config):
        env = gym.make("flappy_bird_gymnasium:FlappyBird-v0", use_lidar=False, score_limit=50)
        super().__init__(env.unwrapped)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        self.levels = range(*config["levels"])
        self.played = 0

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=self.levels[self.played % len(self.levels)])
        self.played += 1
        return observation.astype(np.float32), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation.astype(np.float32), *rest


def levels(span):
    return {"levels": (span.start, span.stop)}


config = (
    PPOConfig()
    .environment(FlappyLevels, env_config=levels(TRAINING_LEVELS))
    .env_runners(num_env_runners=0)
    .training(
        lr=tune.grid_search([1e-3] if quick else [3e-4, 1e-3]),
        train_batch_size_per_learner=200 if quick else 4000,
        num_epochs=1 if quick else 10,
    )
    .rl_module(model_config={"fcnet_hiddens": [64, 64]})
    .evaluation(
        evaluation_interval=2 if quick else 5,
        evaluation_duration=len(UNSEEN_LEVELS),  # So each evaluation plays each level once.
        evaluation_config={"explore": False, "env_config": levels(UNSEEN_LEVELS)},
    )
)
config = instrument(
    config, episode_metrics={"pipes": lambda episode: episode.get_infos(-1)["score"]}
)
tracking = MLflowRLCallback(
    experiment_name="flappy-bird",
    metric="evaluation/env_runners/custom_metrics/pipes_mean",
    keep_top_k=3,
)
run_config = tune.RunConfig(
    stop={"training_iteration": 2 if quick else 50}, callbacks=[tracking], verbose=0
)
tune.Tuner("PPO", param_space=config, run_config=run_config).fit()

print(list_models("flappy-bird")[["version", "stage", "score", "env_steps", "trial_id"]])
policy = load_best_model("flappy-bird", stage="Staging")
env = FlappyLevels(levels(UNSEEN_LEVELS))
pipes = []
for _ in UNSEEN_LEVELS:
    (observation, info), done = env.reset(), False
    while not done:
        action, _ = policy.predict(observation)
        observation, _, terminated, truncated, info = env.step(action)
        done = terminated or truncated
    pipes.append(info["score"])
print(f"The staged policy passes {np.mean(pipes):g} pipes on the unseen levels.")
