"""The wall time of a real PPO sweep, final drain included: with no logger and with ours.

The playoff is evaluation and no overhead of tracking, so its seconds stand apart.

Two trials keep both cores busy, so all that the sender computes is taken from training. Each sweep
has a fresh process and a new SQLite store. Arguments choose the sweeps: none, ours, ray.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ITERATIONS = 16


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
    began = time.perf_counter()
    callbacks, playoff = [], [0.0]
    if logger == "ours":
        from rl_tracking import MLflowRLCallback, _recording

        def timed_playoff(endings, *others, hold=_recording.hold_playoffs):
            started = time.perf_counter()
            hold(endings, *others)
            playoff[:] = time.perf_counter() - started, endings[0].verdict.episodes

        _recording.hold_playoffs = timed_playoff

        class Timed(MLflowRLCallback):
            def on_experiment_end(self, **info):
                ended = time.perf_counter()
                super().on_experiment_end(**info)
                sender = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                drain = time.perf_counter() - ended - playoff[0]
                Path("note").write_text(
                    f", final drain {drain:.1f} s, sender's CPU {sender:.1f} s; "
                    f"apart from that, a playoff of {playoff[1]} episodes in {playoff[0]:.1f} s"
                )

        callbacks = [Timed(journal_dir="journals")]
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
    Path("seconds").write_text(str(time.perf_counter() - began - playoff[0]))


def main(order):
    seconds = {}
    for logger in order:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, Path(__file__).absolute(), "--one", logger]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            seconds.setdefault(logger, []).append(float(Path(folder, "seconds").read_text()))
            note = Path(folder, "note").read_text() if logger == "ours" else ""
        print(f"{logger}: {seconds[logger][-1]:.1f} s{note}", flush=True)
    baseline = statistics.mean(seconds.pop("none"))
    for logger, times in seconds.items():
        print(f"{logger}: {statistics.mean(times) / baseline:.3f} times as long as with no logger")


if sys.argv[1:2] == ["--one"]:
    sweep(sys.argv[2])
else:
    main(sys.argv[1:] or ["none", "ours", "ours", "none"])
