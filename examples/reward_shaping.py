"""Shape rewards between the rollout and the update, while scores stay those of the env.

MountainCar pays -1 a step until the flag, so an untrained policy sees no signal. A bonus for speed
gives it one.
"""

import sys

import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import shape_rewards, start_run

iterations, batch = (2, 1600) if "--quick" in sys.argv else (30, 4800)


def with_speed_bonus(episode):
    velocities = episode.get_observations()[1:, 1]  # Row 0 precedes the first step.
    return episode.get_rewards() + 15 * np.abs(velocities)


config = (
    PPOConfig()
    .environment("MountainCar-v0")
    .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    .training(lr=3e-3, gamma=0.98, lambda_=0.9, vf_clip_param=1e4)
    .training(train_batch_size_per_learner=batch, minibatch_size=400, num_epochs=8)
    .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
    .debugging(seed=0)
)
algo = shape_rewards(config, with_speed_bonus).build_algo()

print("env's return  shaped return")
with start_run(algo) as run:  # Checkpoints are ranked by the left column.
    for _ in range(iterations):
        result = run.log(algo.train())
        raw = result["env_runners"]["episodes"]["return_mean"]
        shaped = result["learners"]["__all_modules__"]["shaping"]["shaped_return_mean"]
        print(f"{raw:12.1f}{shaped:15.1f}")
algo.stop()
