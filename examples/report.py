"""Bring a Tune folder that no tracker saw into MLflow, and report on it over seeds.

It leaves report.html in the working folder.
"""

import random
import subprocess
import sys
from pathlib import Path

from ray import tune

from rl_tracking import learning_curves

seeds = 2 if "--quick" in sys.argv else 5


def play_bandit(config):
    """An epsilon-greedy player of ten arms."""
    rng = random.Random(config["seed"])
    payouts = [arm / 10 for arm in range(10)]
    values, pulls = [0.0] * 10, [0] * 10
    for iteration in range(1, 21):
        episode_return = 0.0
        for _ in range(100):
            explores = rng.random() < config["epsilon"]
            arm = rng.randrange(10) if explores else values.index(max(values))
            reward = float(rng.random() < payouts[arm])
            pulls[arm] += 1
            values[arm] += (reward - values[arm]) / pulls[arm]
            episode_return += reward
        tune.report({"episode_return_mean": episode_return, "timesteps_total": 100 * iteration})


# This stands for a sweep from last year: it has no callback.
tune.Tuner(
    play_bandit,
    param_space={
        "epsilon": tune.grid_search([0.01, 0.1]),
        "seed": tune.grid_search(range(seeds)),
    },
    tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
    run_config=tune.RunConfig(name="bandit", storage_path=Path("old").absolute(), verbose=0),
).fit()

# In a shell: rl-tracking import old --experiment bandit, and so on.
rl_tracking = [sys.executable, "-m", "rl_tracking"]
subprocess.run([*rl_tracking, "import", "old", "--experiment", "bandit"], check=True)
subprocess.run([*rl_tracking, "report", "bandit", "--output", "report.html"], check=True)

curves = learning_curves("bandit")
print(curves[curves["step"] == 2000][["configuration", "mean", "ci_low", "ci_high", "seeds"]])
