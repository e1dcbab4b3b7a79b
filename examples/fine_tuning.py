"""Train on CartPole, then fine-tune the staged policy for a longer pole, in a sweep over lr.

The two halves could run on different machines: the second needs only MLflow.
"""

import sys

import gymnasium as gym
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_tracking import MLflowRLCallback, list_models, start_run, warm_start

first_iterations, more_iterations = (1, 1) if "--quick" in sys.argv else (8, 3)


def long_pole(config):
    env = gym.make("CartPole-v1")
    env.unwrapped.length *= 4
    env.unwrapped.polemass_length *= 4
    return env


def ppo(env):
    return (
        PPOConfig()
        .environment(env)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .training(train_batch_size_per_learner=2000, num_epochs=6)
    )


config = (
    ppo("CartPole-v1")
    .env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    .rl_module(model_config={"fcnet_hiddens": [64, 64]})
    .training(lr=1e-3)
)
algo = config.build_algo()
with start_run(algo, experiment_name="pole") as run:
    for _ in range(first_iterations):
        run.log(algo.train())
algo.stop()

# The network, the filter and their state come from the version. The env and the rates are new.
tune.register_env("long-pole", long_pole)
config = ppo("long-pole").training(lr=tune.grid_search([1e-4, 1e-3]))
results = tune.Tuner(
    "PPO",
    param_space=warm_start(config, "models:/pole/Staging"),
    run_config=tune.RunConfig(
        stop={"training_iteration": more_iterations},
        callbacks=[MLflowRLCallback(experiment_name="long-pole")],
        verbose=0,
    ),
).fit()

for result in results:
    returns = result.metrics_dataframe["env_runners/episode_return_mean"].round().tolist()
    print(f"lr={result.config['lr']}, from {result.config['warm_start_from']}: returns {returns}")
print(list_models("long-pole")[["version", "stage", "score", "env_steps", "trial_id"]])
