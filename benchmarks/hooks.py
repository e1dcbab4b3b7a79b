"""The time that one PPO result blocks Tune: ours beside Ray's MLflowLoggerCallback, on SQLite."""

import os
import statistics
import tempfile
import time

import ray
from _replay import results, trials
from ray.air.integrations.mlflow import MLflowLoggerCallback

from rl_tracking import MLflowRLCallback


def median_seconds(callback, folder, count):
    (trial,) = trials(1, folder)
    callback.setup()
    callback.on_trial_start(iteration=0, trials=[trial], trial=trial)
    times = []
    for result in results(count):
        time.sleep(0.1)  # In a sweep, hooks run on cold caches and beside a working sender.
        began = time.perf_counter()
        callback.on_trial_result(iteration=0, trials=[trial], trial=trial, result=result)
        times.append(time.perf_counter() - began)
    callback.on_trial_complete(iteration=0, trials=[trial], trial=trial)
    callback.on_experiment_end(trials=[trial])
    return statistics.median(times)


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    ray.init(num_cpus=1, include_dashboard=False)
    store = f"sqlite:///{folder}/mlflow.db"
    callback = MLflowRLCallback(store, journal_dir="journals", instrument=False)
    ours = median_seconds(callback, folder, 100)
    theirs = median_seconds(MLflowLoggerCallback(store, experiment_name="ray"), folder, 15)
print(f"Ray's logger {theirs * 1000:.0f} ms, ours {ours * 1000:.3f} ms: {theirs / ours:.0f} times")
