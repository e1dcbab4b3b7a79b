"""What tracking costs a real PPO sweep: its CPU time, and the sweep's wall time with the drain.

Two trials keep both cores busy, so all that tracking computes is taken from training. Each sweep
has a fresh process and a new SQLite store. Arguments choose the sweeps: none, ours (without the
playoff), released (commit 256e826, from git), ray.
"""

import compileall
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ITERATIONS = int(os.environ.get("ITERATIONS", 16))
ROOT = Path(__file__).absolute().parents[1]


def timed_callback(cost, **options):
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
            cost["sender"] = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - children
            return outcome

        return call

    names = [name for name in vars(MLflowRLCallback) if name.startswith(("on_", "get_state"))]
    Timed = type("Timed", (MLflowRLCallback,), {"__reduce__": lambda self: (list, ())})
    for name in names:
        setattr(Timed, name, timed(getattr(MLflowRLCallback, name)))
    callback = Timed(journal_dir="journals", **options)
    cost["driver"] = time.thread_time() - began
    children = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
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
    if logger in ("ours", "released"):
        callbacks = [timed_callback(cost, **({"confirm": False} if logger == "ours" else {}))]
        assert (ROOT in Path(sys.modules["rl_tracking"].__file__).parents) == (logger == "ours")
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


def measure(logger):
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "released") if logger == "released" else ROOT
        if logger == "released":
            archive = ["git", "archive", "--prefix=released/", "256e826", "rl_tracking"]
            tar = subprocess.check_output(archive, cwd=ROOT)
            subprocess.run(["tar", "-x"], input=tar, cwd=folder, check=True)
        compileall.compile_dir(code / "rl_tracking", quiet=1)
        command = [sys.executable, Path(__file__).absolute(), "--one", logger]
        environment = os.environ | {"PYTHONPATH": str(code)}
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        return json.loads(Path(folder, "cost").read_text())


def main(order):
    costs = {}
    for logger in order:
        costs.setdefault(logger, []).append(cost := measure(logger))
        print(f"{logger}: " + ", ".join(f"{k} {v:.2f} s" for k, v in cost.items()), flush=True)
    for logger, own in costs.items():
        wall = statistics.mean(each["wall"] for each in own)
        cpu = statistics.mean(each.get("driver", 0) + each.get("sender", 0) for each in own)
        share = f", {cpu:.2f} s of CPU or {cpu / wall / os.cpu_count():.1%}" if cpu else ""
        print(f"Mean of {logger}: {wall:.1f} s{share}")


if sys.argv[1:2] == ["--one"]:
    sweep(sys.argv[2])
else:
    main(sys.argv[1:] or ["none", "released", "ours", "ours", "released", "none"])
