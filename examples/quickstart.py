"""Track a PPO sweep with one line, then load the winner of its playoff by stage and let it act.

Afterwards, `mlflow ui` in the same folder shows the runs.
"""

import sys

import gymnasium as gym
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import MLflowRLCallback, list_models, load_best_model

iterations, batch = (2, 128) if "--quick" in sys.argv else (10, 2000)

config = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    .training(lr=tune.grid_search([3e-4, 1e-3]), train_batch_size_per_learner=batch, num_epochs=6)
    .rl_module(model_config={"fcnet_hiddens": [64, 64]})
    .evaluation(
        evaluation_interval=2,
        evaluation_duration=5,
        evaluation_config={"explore": False, "num_envs_per_env_runner": 1},
    )
)
tune.Tuner(
    "PPO",
    param_space=config,
    run_config=tune.RunConfig(
        stop={"training_iteration": iterations},
        callbacks=[MLflowRLCallback()],  # The one line.
        verbose=0,
    ),
).fit()

# The rest works in any later process. The model is named after the env.
versions = list_models("CartPole-v1")  # `score` is from training, and `eval_mean` from the playoff.
print(
    versions[["version", "stage", "eval_mean", "eval_episodes", "score", "env_steps", "trial_id"]]
)
policy = load_best_model("CartPole-v1", stage="Staging")

env = gym.make("CartPole-v1")
observation, _ = env.reset(seed=0)
episode_return, state, done = 0.0, None, False
while not done:
    action, state = policy.predict(observation, state)
    observation, reward, terminated, truncated, _ = env.step(action)
    episode_return += reward
    done = terminated or truncated
print(f"The staged policy scored {episode_return:.0f}.")

winner = versions.iloc[0]
if winner.eval_ranks:
    print(
        f"The confirmed winner is version {winner.version}: {winner.eval_mean:.0f} on average "
        f"(95% interval {winner.eval_ci_low:.0f} to {winner.eval_ci_high:.0f}), over "
        f"{winner.eval_episodes} new episodes with {winner.eval_actions} actions."
    )
