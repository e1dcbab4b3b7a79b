"""What tracking costs a real PPO sweep: its CPU time, its sender's memory, and the wall time.

Two trials keep both cores busy, so all that tracking computes is taken from training. Each sweep
has a fresh process and a new SQLite store. Arguments choose the sweeps: none, ours (without the
playoff), ray. After each of ours comes its floor: a bare process that imports MLflow, creates the
database and logs the same points. It needs Linux.
"""

import compileall
import json
import os
import re
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

ITERATIONS = int(os.environ.get("ITERATIONS", 16))
ROOT = Path(__file__).absolute().parents[1]
FLOOR = """
import json, pathlib, re
from mlflow import MlflowClient
from mlflow.entities import Metric

client = MlflowClient("sqlite:///floor.db")
experiment = client.create_experiment("floor")
for points in json.loads(pathlib.Path("points.json").read_text()):
    run_id = client.create_run(experiment).info.run_id
    client.log_batch(run_id, [Metric(*point) for point in points])
    client.set_terminated(run_id)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def watch_senders_memory(cost):
    """`ru_maxrss` will not do: a child's starts at the size of its parent, here the driver."""
    while True:
        time.sleep(0.05)
        for child in psutil.Process().children():
            with suppress(psutil.Error, OSError):
                if "rl_tracking.delivery.sender" in child.cmdline():
                    status = Path(f"/proc/{child.pid}/status")
                    while peak := re.search(r"VmHWM:\s*(\d+)", status.read_text()):
                        cost["sender MB"] = int(peak[1]) / 1000
                        time.sleep(0.05)
                    return


def timed_callback(cost):
    """Our callback, which adds up its CPU time: in its import, its hooks, threads and children."""
    began = time.thread_time()
    from rl_tracking import MLflowRLCallback

    def timed(hook):
        def call(self, *args, **info):
            began = time.thread_time()
            if hook.__name__ == "on_experiment_end":
                ours = (t for t in threading.enumerate() if t.name.startswith("rl_tracking"))
                clocks = [time.pthread_getcpuclockid(thread.ident) for thread in ours]
                cost["driver"] += sum(map(time.clock_gettime, clocks))
            outcome = hook(self, *args, **info)
            cost["driver"] += time.thread_time() - began
            cost["sender"] = children_cpu() - children
            return outcome

        return call

    names = [name for name in vars(MLflowRLCallback) if name.startswith(("on_", "get_state"))]
    Timed = type("Timed", (MLflowRLCallback,), {"__reduce__": lambda self: (list, ())})
    for name in names:
        setattr(Timed, name, timed(getattr(MLflowRLCallback, name)))
    callback = Timed(journal_dir="journals", confirm=False)
    cost["driver"] = time.thread_time() - began
    children = children_cpu()
    threading.Thread(target=watch_senders_memory, args=[cost], daemon=True).start()
    return callback


def sweep(logger):
    import ray
    from ray import tune
    from ray.rllib.algorithms.ppo import PPOConfig

    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(lr=tune.grid_search([5e-5, 1e-4]), num_epochs=10)
        # By steps, so that a better policy does not mean more work.
        .evaluation(
            evaluation_interval=3, evaluation_duration=1000, evaluation_duration_unit="timesteps"
        )
        .debugging(seed=0)
    )
    ray.init(num_cpus=2, include_dashboard=False)
    began, callbacks, cost = time.perf_counter(), [], {}
    if logger == "ours":
        callbacks = [timed_callback(cost)]
    elif logger == "ray":
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        callbacks = [MLflowLoggerCallback("sqlite:///mlflow.db", experiment_name="ray")]
    run_config = tune.RunConfig(
        storage_path=str(Path("tune").absolute()),
        stop={"training_iteration": ITERATIONS},
        callbacks=callbacks,
        verbose=0,
    )
    assert not tune.Tuner("PPO", param_space=config, run_config=run_config).fit().errors
    assert not list(Path().glob("journals/*"))
    Path("cost").write_text(json.dumps(cost | {"wall": time.perf_counter() - began}))


def floor(folder):
    """The cost of logging the points of the folder's store again, in one batch for each run."""
    by_run = {}
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        query = "SELECT run_uuid, key, value, timestamp, step FROM metrics"
        for run, *point in database.execute(query):
            by_run.setdefault(run, []).append(point)
    (folder / "points.json").write_text(json.dumps(list(by_run.values())))
    began = children_cpu()
    command = [sys.executable, "-c", FLOOR]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return {"floor": children_cpu() - began, "floor MB": int(done.stdout.split()[-1]) / 1000}


def measure(logger):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).absolute(), "--one", logger]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        cost = json.loads(Path(folder, "cost").read_text())
        return cost | floor(Path(folder)) if logger == "ours" else cost


def main(order):
    compileall.compile_dir(ROOT / "rl_tracking", quiet=1)
    costs = {}
    for logger in order:
        cost = measure(logger)
        costs.setdefault(logger, []).append(cost)
        print(f"{logger}: " + ", ".join(f"{k} {v:.2f}" for k, v in cost.items()), flush=True)
    for logger, own in costs.items():
        mean = {name: statistics.mean(each[name] for each in own) for name in own[0]}
        print(f"Mean of {logger}: {mean['wall']:.1f} s")
        if logger == "ours":
            cpu = mean["driver"] + mean["sender"]
            print(
                f"  CPU time: {cpu:.2f} s, which is {cpu / mean['floor']:.2f} times the floor's "
                f"{mean['floor']:.2f} s, and {cpu / mean['wall'] / os.cpu_count():.1%} of all cores"
            )
            print(f"  Peak memory: {mean['sender MB']:.0f} MB against {mean['floor MB']:.0f} MB")


if sys.argv[1:2] == ["--one"]:
    sweep(sys.argv[2])
else:
    main(sys.argv[1:] or ["none", "ours", "ours", "none"])
