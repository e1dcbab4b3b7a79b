"""Loops, Tune's trials and a searcher's repeats of one config are one configuration."""

import re

import pytest
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig

from rl_tracking import MLflowRLCallback, learning_curves, start_run
from tests.support.sweeps import runs, tuner


class OneLr(tune.search.Searcher):
    def suggest(self, trial_id):
        return {"lr": 0.001}

    def on_trial_complete(self, *arguments, **options):
        pass


def config(lr=0.001, seed=None):
    return (
        DQNConfig()
        .environment("CartPole-v1")
        .env_runners(rollout_fragment_length=100)
        .reporting(min_sample_timesteps_per_iteration=100, min_time_s_per_iteration=0)
        .training(lr=lr)
        .debugging(seed=seed)
    )


@pytest.mark.slow
def test_one_config_pools_however_it_was_trained(ray_session, store, client):
    options = {"experiment_name": "toy", "keep_top_k": 0}
    repeats = tune.TuneConfig(
        search_alg=tune.search.Repeater(OneLr("training_iteration", "max"), 2), num_samples=2
    )
    for space, search in ((config(seed=1), None), (config(lr=0.5), repeats)):
        callback = MLflowRLCallback(store, **options)
        tuner("DQN", space, callback, search, name=None, stop={"training_iteration": 1}).fit()
    for lr, seed in ((0.001, 2), (0.001, 3), (0.002, 2)):
        algo = config(lr, seed).build_algo()
        with start_run(algo, store, **options) as run:
            run.log(algo.train())
        algo.stop()

    curves = learning_curves("toy", tracking_uri=store)

    seeds = dict(zip(curves["configuration"], curves["seeds"], strict=True))
    assert seeds == {"lr=0.001": 5, "lr=0.002": 1}
    every = runs(client)
    loops = [run for run in every if "mlflow.parentRunId" not in run.data.tags]
    assert sorted(re.sub(r"#\w{4}$", "#", run.info.run_name) for run in loops) == [
        *("lr=0.001 s=2 DQN #", "lr=0.001 s=3 DQN #", "lr=0.002 s=2 DQN #")
    ]
    assert len({frozenset(run.data.params) - {"seed", "_trial_index__"} for run in every}) == 1
    seeded = [r for r in every if r.data.params["lr"] == "0.001" and "seed" in r.data.params]
    assert len({run.data.tags["configuration"] for run in seeded}) == 1
