"""Evaluate every checkpoint of a run in parallel, then pick the best with evidence."""

import sys
from pathlib import Path

import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import evaluate_checkpoints, load_model, select_best

iterations, budget = (2, 24) if "--quick" in sys.argv else (40, 600)

# Any folder of RLlib checkpoints will do, such as a Tune experiment's.
algo = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    .training(train_batch_size_per_learner=512, num_epochs=4, lr=5e-4)
    .rl_module(model_config={"fcnet_hiddens": [32, 32]})
    .debugging(seed=0)
    .build_algo()
)
for iteration in range(iterations):
    algo.train()
    algo.save_to_path(Path(f"checkpoints/checkpoint_{iteration:06d}").absolute())
algo.stop()


def drift(episode):
    """A metric that training never measured: how far the cart strays from the middle."""
    return np.abs(np.array(episode.get_observations())[:, 0]).max()


print("Every checkpoint on the same 10 seeds:")
board = evaluate_checkpoints("checkpoints", episodes=10, episode_metrics={"drift": drift})
print(board)
board.to_csv("leaderboard.csv")

print(f"\nThe best within {budget} episodes, measured again on unused seeds:")
selection = select_best("checkpoints", budget=budget, seed=1000)
winner = selection.best
print(
    f"{Path(winner.checkpoint).name}: {winner.mean:.1f}, 95% interval "
    f"[{winner.ci_low:.1f}, {winner.ci_high:.1f}] (in selection: {winner.selection_mean:.1f})"
)

version = selection.register_best("cartpole")
action, _ = load_model(f"models:/cartpole/{version}").predict([0.0, 0.0, 0.1, 0.5])
print(f"It is version {version} of cartpole. With the pole falling right, its action is {action}.")
