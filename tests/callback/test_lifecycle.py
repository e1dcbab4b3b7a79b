"""Crashes, restores, schedulers and stoppers, through real Tune."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining

from rl_tracking.registry._versions import read_versions
from tests.support.journals import send
from tests.support.sweeps import history, runs, scores, tuner, warnings, weights
from tests.support.trainables import Climber, Releasing, Scripted


def crashing(tmp_path):
    return {"scores": [1, 2, 3, 4], "crash_at": 4, "crash_marker": str(tmp_path / "crashed")}


def statuses(client):
    return [run.info.status for run in runs(client, kind="sweep") + runs(client)]


@pytest.mark.oldest
def test_a_restore_continues_the_same_run(callback, fit, client, tmp_path):
    space = crashing(tmp_path) | {"scores": [1, 5, 0, 4]}
    fit(Scripted, space, callback(keep_top_k=2))  # Its last checkpoint is at 2, its last result 3.
    (failed,) = runs(client)
    assert statuses(client) == ["FAILED", "FAILED"]
    assert "RuntimeError: boom at 4" in failed.data.tags["error"]
    traceback = next(Path("mlruns").rglob("error.txt")).read_text()
    assert ", in step" in traceback
    assert "\x1b" not in traceback

    tune.Tuner.restore(str(tmp_path / "tune/sweep"), Scripted, resume_errored=True).fit()
    send(Path("journals"))
    (run,) = runs(client)
    assert run.info.run_id == failed.info.run_id
    assert statuses(client) == ["FINISHED", "FINISHED"]
    assert history(client, run, "eval/score") == [(1, 1), (2, 5), (3, 0), (4, 4)]
    assert scores(client) == [5, 4]


def test_a_retry_repeats_no_point_and_its_error_leaks_no_secret(callback, client, tmp_path, caplog):
    secrets = {"api_key": "hunter2", "db": "pg://me:hunter3@db"}
    space = crashing(tmp_path) | {"scores": [1, 5, 0, 4]} | secrets
    tracking = callback(keep_top_k=2, save_artifact=True, tracking_token="hunter4")
    tuner(Scripted, space, tracking, failure_config=tune.FailureConfig(max_failures=1)).fit()

    def leaks(secret, *folders):
        files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
        assert files
        return [path for path in files if secret in path.read_bytes()]

    assert not leaks(b"hunter", "journals")
    assert not leaks(b"hunter4", "tune")
    send(Path("journals"))
    assert not leaks(b"hunter", "mlruns")
    assert b"hunter" not in Path("mlflow.db").read_bytes()
    assert "hunter" not in str(warnings(caplog))
    (run,) = runs(client)
    assert run.data.params["api_key"] == "***"
    assert "boom at 4 ***" in run.data.tags["error"]
    assert (run.info.status, run.data.tags["failures"]) == ("FINISHED", "1")
    assert history(client, run, "eval/score") == [(1, 1), (2, 5), (3, 0), (4, 4)]
    assert scores(client) == [5, 4]


def population(name, **options):
    common = options | {
        "time_attr": "training_iteration",
        "perturbation_interval": 2,
        "quantile_fraction": 0.5,
    }
    if name == "pb2":
        from ray.tune.schedulers.pb2 import PB2

        return PB2(**common, synch=True, hyperparam_bounds={"lr": [0.01, 2.0]})
    mutations = {"lr": tune.uniform(0.5, 2)}
    return PopulationBasedTraining(**common, synch=name == "synch", hyperparam_mutations=mutations)


@pytest.mark.parametrize("name", ["synch", "asynch", "pb2"])
def test_a_population_shows_who_copied_whom_and_each_value(callback, fit, client, store, name):
    settings = tune.TuneConfig(
        metric="height",
        mode="max",
        scheduler=population(name),
        reuse_actors=True,
        max_concurrent_trials=2,
    )
    space = {"lr": tune.grid_search([1.0, 0.01])}
    stop = {"training_iteration": 6}
    one_at_a_time = tune.with_resources(Climber, {"cpu": 6})  # So the strong trial goes first.
    results = fit(one_at_a_time, space, callback(metric="height"), settings, stop=stop)
    assert not results.errors
    strong, weak = runs(client)
    assert weak.data.params["lr"] == "0.01"
    exploits = [tag for tag in weak.data.tags if tag.startswith("pbt_exploit_at_")]
    first = min((json.loads(weak.data.tags[tag]) for tag in exploits), key=lambda e: e["step"])
    assert first["donor"] == strong.data.tags["trial_id"]
    assert first["step"] == (40 if name == "asynch" else 20)  # Unsynchronised, it needs a round.
    assert first["changes"]["lr"][0] == 0.01
    used = history(client, weak, "used_lr")
    # The first value is drawn as a flat line up to the copy, and then each result has its point.
    assert history(client, weak, "config/lr") == [used[0], *used[first["step"] // 10 - 1 :]]
    assert [step for step, _ in used] == list(range(10, 10 * len(used) + 1, 10))
    for version in read_versions(client, "toy"):
        assert weights(version.uri, store)["score"] == version.score
    assert statuses(client) == ["FINISHED"] * 3


@pytest.mark.parametrize(
    "scheduler", [ASHAScheduler(max_t=4), HyperBandScheduler(max_t=4, reduction_factor=2)]
)
def test_trials_that_are_paused_or_stopped_early_finish(callback, fit, client, scheduler):
    settings = tune.TuneConfig(metric="height", mode="max", scheduler=scheduler, reuse_actors=True)
    space = {"lr": tune.grid_search([6, 5, 4, 3, 2, 1])}
    trainable = tune.with_resources(Climber, {"cpu": 6})
    results = fit(trainable, space, callback(metric="height"), settings)
    lengths = [result.metrics["training_iteration"] for result in results]
    assert min(lengths) < max(lengths)
    assert [len(history(client, run, "height")) for run in runs(client)] == lengths
    assert statuses(client) == ["FINISHED"] * 7


def test_a_trial_that_fails_with_no_hook_is_no_interruption(callback, fit, client):
    class Stubborn(Climber):
        def reset_config(self, config):
            return config["lr"] == 1 and super().reset_config(config)  # The first cannot go on.

    # Nor can its copy, so whichever of them Tune gives a used actor fails.
    scheduler = population("synch", custom_explore_fn=lambda config: config | {"lr": 2})
    settings = tune.TuneConfig(metric="height", mode="max", scheduler=scheduler, reuse_actors=True)
    space, stop = {"lr": tune.grid_search([2, 1])}, {"training_iteration": 4}
    trainable = tune.with_resources(Stubborn, {"cpu": 6})
    results = fit(trainable, space, callback(metric="height"), settings, stop=stop)
    assert len(results.errors) == 1
    assert sorted(statuses(client)) == ["FAILED", "FINISHED", "FINISHED"]


def test_stop_all_finishes_runs_and_a_callback_serves_twice(callback, fit, client):
    class StopAll(tune.Stopper):
        seen = 0

        def __call__(self, trial_id, result):
            self.seen += 1
            return False

        def stop_all(self):
            return self.seen >= 3

    same = callback(metric="height", keep_top_k=1, log_params_on_trial_end=True)
    fit(Climber, {"lr": 1}, same, stop=StopAll())
    fit(Climber, {"lr": 2}, same, stop=StopAll(), name="second")
    parents = runs(client, kind="sweep")
    assert sorted(parent.info.run_name for parent in parents) == ["second", "sweep"]
    assert set(statuses(client)) == {"FINISHED"}
    assert sorted(run.data.params["lr"] for run in runs(client)) == ["1", "2"]
    assert sorted(scores(client)) == [2, 4]  # Each sweep has a top k of its own.


def test_a_time_budget_finishes_its_runs(callback, fit, client, tmp_path, monkeypatch):
    class Budget(tune.Callback):
        """The budget runs out after the second result, however long the actor took to start."""

        def on_trial_result(self, result, **info):
            if result["training_iteration"] == 2:
                clock.time = lambda: time.time() + 10_000

    clock = SimpleNamespace(time=time.time)
    space = {"scores": [2, 1, 3], "wait_at": 3, "wait_for": str(tmp_path / "released")}
    monkeypatch.setattr("ray.tune.stopper.timeout.time", clock)
    settings = tune.TuneConfig(time_budget_s=1000)
    fit(Scripted, space, callback(keep_top_k=1), settings, also=[Budget(), Releasing()])
    assert statuses(client) == ["FINISHED", "FINISHED"]
    assert history(client, runs(client)[0], "eval/score") == [(1, 2), (2, 1)]
    assert scores(client) == [2]


def test_a_crash_of_tune_itself_fails_the_sweep(callback, client):
    settings = tune.TuneConfig(metric="absent", mode="max")
    with pytest.raises(Exception, match="absent"):
        tuner(Climber, {"lr": 1}, callback(), settings).fit()
    send(Path("journals"))
    assert statuses(client) == ["FAILED", "KILLED"]
    assert "absent" in runs(client, kind="sweep")[0].data.tags["error"]
