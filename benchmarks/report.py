"""The report at 200 trials, a sweep's page at 2 to 1,000, and importing a long trial.

Each is measured beside the least that MLflow or the file format needs for the same data. The
report's trials are 40 configurations of 5 seeds. The pictures are timed in a process that is
already connected, as the sender is, and include matplotlib's import. Unlike the bare loop, the
import also imports RLlib once, to learn the default params.
"""

import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Param

TRIALS, POINTS, OTHER_METRICS = 200, 1000, 200
IMPORTED_RESULTS = 150
RECORDED = Path(__file__).parents[1] / "tests/data/results/ppo_eval_interval3_two_remote.jsonl"

FETCH = """
import sys
from mlflow import MlflowClient
client = MlflowClient()
for run in client.search_runs([client.get_experiment_by_name(sys.argv[1]).experiment_id]):
    client.get_metric_history(run.info.run_id, "checkpoint_score")
"""
PICTURES = """
import sys, time
from rl_tracking.report import illustrate
from rl_tracking.store import connect
client = connect()
client.get_run(sys.argv[1])  # A sender is connected by now.
began = time.perf_counter()
illustrate(client, sys.argv[1], "sweep")
print(time.perf_counter() - began)
"""
LOG_BATCH = """
import json, sys
from mlflow import MlflowClient
from mlflow.entities import Metric
from rl_tracking.results._flatten import Flattener
from rl_tracking.results._readings import fresh_metrics
client, flatten, points = MlflowClient(), Flattener(), []
run_id = client.create_run("0").info.run_id
for step, line in enumerate(open(sys.argv[1])):
    metrics = fresh_metrics(json.loads(line), flatten)
    points += [Metric(key, value, 1, step) for key, value in metrics.items()]
for start in range(0, len(points), 1000):
    client.log_batch(run_id, points[start : start + 1000])
print(len(points))
"""


def timed(*arguments):
    """Seconds, peak megabytes and output of a fresh Python process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    return time.perf_counter() - began, usage.ru_maxrss / 1024, output


def write_sweep(client, name, trials, points):
    """Five seeds of each configuration. SQL writes the metrics, since the client takes minutes."""
    rng, experiment = random.Random(0), client.create_experiment(name)
    tags = {"rl_tracking_kind": "sweep", "score_metric": "env_runners/episodes/return_mean"}
    parent = client.create_run(experiment, tags=tags, run_name="sweep").info.run_id
    history, latest = [], []
    for number in range(trials):
        if number % 5 == 0:
            lr, gamma = 10 ** rng.uniform(-5, -2), rng.uniform(0.9, 1)
        tags = {"rl_tracking_kind": "trial", "mlflow.parentRunId": parent, "trial_id": str(number)}
        tags |= {"searched_params": '["lr", "gamma", "seed"]', "env": "CartPole-v1"}
        run_id = client.create_run(experiment, tags=tags).info.run_id
        params = {"lr": lr, "gamma": gamma, "seed": number % 5}
        client.log_batch(run_id, params=[Param(name, str(value)) for name, value in params.items()])
        client.set_terminated(run_id)
        pace = lr**0.4 * rng.uniform(0.05, 0.1)
        for point in range(1, points + 1):
            score = 500 * gamma * (1 - (1 - pace) ** point) + rng.gauss(0, 8)
            history.append(("checkpoint_score", score, 4000 * point, run_id))
        keys = ["checkpoint_score", "best_score", "num_env_steps_sampled_lifetime"]
        keys += [f"learners/metric_{other}" for other in range(OTHER_METRICS)]
        latest += [(key, score, 4000 * points, run_id) for key in keys]
    columns = "(key, value, step, run_uuid, timestamp, is_nan) VALUES (?, ?, ?, ?, 1, 0)"
    with sqlite3.connect("mlflow.db") as database:
        database.executemany(f"INSERT INTO metrics {columns}", history)
        database.executemany(f"INSERT INTO latest_metrics {columns}", latest)
    return parent


def write_trial(name, results, padding=0):
    folder = Path(name, f"PPO_{name}")
    folder.mkdir(parents=True)
    recorded = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    with (folder / "result.json").open("w") as file:
        for n in range(1, results + 1):
            counters = {"training_iteration": n, "iterations_since_restore": n, "trial_id": name}
            counters |= {"num_env_steps_sampled_lifetime": 4000 * n, "config": {"a": "x" * padding}}
            file.write(json.dumps(recorded[n % len(recorded)] | counters) + "\n")
    return folder / "result.json"


def measure_report():
    client = MlflowClient()
    parents = {trials: write_sweep(client, str(trials), trials, 100) for trials in (2, 200, 1000)}
    experiment = "report"
    write_sweep(client, experiment, TRIALS, POINTS)

    fetch, _, _ = timed("-c", FETCH, experiment)
    report, _, _ = timed("-m", "rl_tracking", "report", experiment)
    size = Path("report.html").stat().st_size / 1e6
    print(f"Report, {TRIALS} trials x {POINTS} scores: {report:.1f} s, {size:.1f} MB")
    print(f"  only fetching the runs and histories: {fetch:.1f} s ({report / fetch:.2f}x)")

    for trials, parent in parents.items():
        print(f"Pictures, {trials} trials: {float(timed('-c', PICTURES, parent)[2]):.2f} s")


def measure_import():
    timed("-c", "import mlflow; mlflow.MlflowClient().search_experiments()")
    bare, _, points = timed("-c", LOG_BATCH, write_trial("small", IMPORTED_RESULTS))
    command = ["-m", "rl_tracking", "import", "--experiment", "imported"]
    seconds, small_peak, _ = timed(*command, "small")
    print(f"Import, {IMPORTED_RESULTS} results, {int(points)} points: {seconds:.1f} s")
    print(f"  only log_batch of the same points: {bare:.1f} s ({seconds / bare:.2f}x)")
    size = write_trial("large", IMPORTED_RESULTS, 2_000_000).stat().st_size / 1e6
    _, large_peak, _ = timed(*command, "large")
    print(f"  peak memory: {small_peak:.0f} MB; padded to {size:.0f} MB: {large_peak:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch}/mlflow.db"
        measure_import()  # First: a child's peak memory counts this process's too.
        measure_report()
