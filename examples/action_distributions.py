"""Watch the distribution of actions change over training, from a plain `algo.train()` loop.

Afterwards, `mlflow ui` in the same folder shows the shares as metrics, and the histograms over time
as the run's artifact actions/actions.png.
"""

import sys

from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import start_run

iterations, batch = (2, 1000) if "--quick" in sys.argv else (20, 4000)

algo = (
    PPOConfig()
    .environment("Acrobot-v1")
    .env_runners(num_env_runners=0, num_envs_per_env_runner=2)
    .training(lr=1e-3, train_batch_size_per_learner=batch, minibatch_size=250, num_epochs=6)
    .rl_module(model_config={"fcnet_hiddens": [64, 64]})
    .build_algo()
)

print(" return   left  coast  right  entropy")
with start_run(algo) as run:
    for _ in range(iterations):
        metrics = run.log(algo.train())["env_runners"]
        actions = metrics["actions"]
        shares = "".join(f"{share:7.0%}" for share in actions["share"].values())
        print(f"{metrics['episodes']['return_mean']:7.0f}{shares}{actions['entropy']:9.2f}")
algo.stop()
