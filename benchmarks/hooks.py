"""The time that one PPO result blocks Tune: ours with everything on, beside three peers on SQLite.

The peers are Tune's TensorBoard logger, MLflow's async logging, and Ray's MLflowLoggerCallback.
"""

import os
import statistics
import tempfile
import time

import ray
from _replay import results, trials
from mlflow import MlflowClient
from mlflow.entities import Metric
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune import Callback
from ray.tune.logger import TBXLoggerCallback
from ray.tune.utils import flatten_dict

from rl_tracking import MLflowRLCallback


class AsyncLogging(Callback):
    """The least that a callback with MLflow's async logging must do."""

    def __init__(self, store):
        self.client = MlflowClient(store)
        self.run_id = self.client.create_run("0").info.run_id

    def on_trial_result(self, iteration, trials, trial, result, **info):
        flat = flatten_dict({key: value for key, value in result.items() if key != "config"})
        now, step = int(time.time() * 1000), result["training_iteration"]
        metrics = [Metric(k, v, now, step) for k, v in flat.items() if isinstance(v, int | float)]
        self.last = self.client.log_batch(self.run_id, metrics, synchronous=False)

    def on_experiment_end(self, trials, **info):
        self.last.wait()


def seconds(callback, folder, count):
    """The time of each result's hook."""
    (trial,) = trials(1, folder)
    trial.init_local_path()
    step = {"iteration": 0, "trials": [trial]}
    callback.setup()
    callback.on_trial_start(**step, trial=trial)
    times = []
    for result in results(count):
        # With all that the health rules read, and so many steps that they judge the score.
        result["num_env_steps_sampled_lifetime"] *= 10
        result["env_runners"]["scale"] = {"observation": 1.0, "reward_min": -1.0, "reward_max": 1.0}
        result["env_runners"]["seconds"] = {"env": 0.1, "inference": 0.2}
        time.sleep(0.1)  # In a sweep, hooks run on cold caches and beside a working sender.
        began = time.perf_counter()
        callback.on_trial_result(**step, trial=trial, result=result)
        times.append(time.perf_counter() - began)
        callback.on_step_end(**step)
    callback.on_trial_complete(**step, trial=trial)
    callback.on_experiment_end(trials=[trial])
    return times


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    ray.init(num_cpus=1, include_dashboard=False)
    store = f"sqlite:///{folder}/mlflow.db"
    loggers = {
        "ours": (lambda: MLflowRLCallback(store, journal_dir="journals", notify=len), 100),
        "TensorBoard": (TBXLoggerCallback, 100),
        "MLflow's async logging": (lambda: AsyncLogging(store), 100),
        "Ray's MLflow logger": (lambda: MLflowLoggerCallback(store, experiment_name="ray"), 5),
    }
    times = {name: [] for name in loggers}
    for _ in range(3):  # In turns, so that a slow minute hits them all.
        for name, (create, count) in loggers.items():
            times[name] += seconds(create(), folder, count)
ours = statistics.median(times["ours"])
for name, own in times.items():
    median, mean = statistics.median(own), 1000 * statistics.fmean(own)
    print(f"{name}: {median * 1000:.3f} ms, {median / ours:.1f} times ours; mean {mean:.3f} ms")
