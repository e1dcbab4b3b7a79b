"""See each agent's reward in a game where the headline return, a sum, hides who is winning.

Two agents try to cover a landmark while an adversary works out which one it is. Needs `mpe2`.
"""

import sys

from mpe2 import simple_adversary_v3
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

from rl_tracking import MLflowRLCallback

iterations, batch = (2, 250) if "--quick" in sys.argv else (20, 2000)

tune.register_env("adversary", lambda _: ParallelPettingZooEnv(simple_adversary_v3.parallel_env()))
config = (
    PPOConfig()
    .environment("adversary")
    .env_runners(num_env_runners=0)
    .multi_agent(
        policies={"adversary", "team"},
        policy_mapping_fn=lambda agent, _: "team" if agent.startswith("agent") else "adversary",
    )
    .training(lr=1e-3, train_batch_size_per_learner=batch, minibatch_size=125, num_epochs=4)
    .rl_module(model_config={"fcnet_hiddens": [64, 64]})
)
[trial] = tune.Tuner(
    "PPO",
    param_space=config,
    run_config=tune.RunConfig(
        stop={"training_iteration": iterations},
        callbacks=[MLflowRLCallback()],  # It adds the metrics below; there is no class to write.
        verbose=0,
    ),
).fit()

metrics = trial.metrics["env_runners"]
print(f"Mean returns over the last iteration's {metrics['episodes']['count']} episodes:")
print(f"  {'all agents, summed':24}{metrics['episodes']['return_mean']:8.1f}")
for group in ("agents", "modules"):
    for name, returns in sorted(metrics[group].items()):
        label = f"{group}/{name}"
        print(f"  {label:24}{returns['return_mean']:8.1f}  (std {returns['return_std']:.1f})")
print("For the curves, run `mlflow ui` here and search the metrics for env_runners/agents.")
