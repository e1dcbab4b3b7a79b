"""Points a second into MLflow: a journal's drain beside a bare log_batch loop and Ray's logger.

On SQLite, and over HTTP to PostgreSQL (see scripts/install-services). Ray's logger is timed on
three results, and credited with every point that it stores.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ray
from _replay import results, trials
from mlflow import MlflowClient
from mlflow.entities import Metric
from ray.air.integrations.mlflow import MLflowLoggerCallback

sys.path.insert(0, str(Path(__file__).parents[1]))
from rl_tracking import MLflowRLCallback
from rl_tracking.delivery.journal._events import Log, decode
from rl_tracking.delivery.journal._journal import find_journals
from tests.support.journals import drain
from tests.support.servers import mlflow_server, postgres

TRIALS, RESULTS, ROUNDS = 2, 120, 3


def write_journal(uri):
    callback = MLflowRLCallback(uri, journal_dir="j", offline=True, instrument=False, keep_top_k=0)
    callback.setup()
    sweep = trials(TRIALS, Path.cwd())
    for result in results(RESULTS):
        for trial in sweep:
            callback.on_trial_result(iteration=0, trials=sweep, trial=trial, result=result)
    callback.on_experiment_end(trials=sweep)
    return find_journals(Path("j"))[0]


def bare_loop(client, logs):
    """The same points, with none of the params, tags or artifacts that the drain also sends."""
    for key in {log.run for log in logs}:
        run_id = client.create_run("0").info.run_id
        points = [
            Metric(name, value, log.time_ms, log.step)
            for log in logs
            if log.run == key
            for name, value in log.metrics.items()
        ]
        for start in range(0, len(points), 1000):
            client.log_batch(run_id, points[start : start + 1000])
        client.set_terminated(run_id)


def rays_rate(uri, client):
    callback = MLflowLoggerCallback(uri, experiment_name="ray")
    (trial,) = trials(1, Path.cwd())
    callback.setup()
    callback.on_trial_start(iteration=0, trials=[trial], trial=trial)
    began = time.perf_counter()
    for result in results(3):
        callback.on_trial_result(iteration=0, trials=[trial], trial=trial, result=result)
    seconds = time.perf_counter() - began
    (run,) = client.search_runs([client.get_experiment_by_name("ray").experiment_id])
    stored = sum(len(client.get_metric_history(run.info.run_id, key)) for key in run.data.metrics)
    callback.on_trial_complete(iteration=0, trials=[trial], trial=trial)
    return stored / seconds


def timed(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def compare(name, uri):
    client, ours, bare = MlflowClient(uri, uri), [], []
    for _ in range(ROUNDS):
        journal = write_journal(uri)
        events = (decode(line) for line, _, _ in journal.lines("runs", journal.cursor("runs")))
        logs = [event for event in events if isinstance(event, Log)]
        points = sum(len(log.metrics) for log in logs)
        bare.append(points / timed(bare_loop, client, logs))
        ours.append(points / timed(drain, journal))
        assert not journal.exists()
    ours, bare, theirs = statistics.median(ours), statistics.median(bare), rays_rate(uri, client)
    print(
        f"{name}, {points} points: ours {ours:.0f}/s, bare loop {bare:.0f}/s ({ours / bare:.2f}), "
        f"Ray's logger {theirs:.0f}/s ({ours / theirs:.0f} times)"
    )


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    ray.init(num_cpus=1, include_dashboard=False)
    compare("SQLite", f"sqlite:///{folder}/mlflow.db")
    with postgres() as database, mlflow_server(folder, database) as url:
        compare("HTTP to PostgreSQL", url)
