"""Folders that the installed Tune wrote."""

import json
import shutil

import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from rl_tracking import MLflowRLCallback, load_best_model
from rl_tracking.registry._versions import read_versions
from tests.support.journals import send
from tests.support.known_envs import scheduled
from tests.support.sweeps import history, runs, weights
from tests.support.tune_folders import Climber, reporting, run_import, scored, write_trial

pytestmark = pytest.mark.usefixtures("ray_session")


def fit(folder, trainable, space, tune_config=None, **options):
    run_config = tune.RunConfig(name=folder.name, storage_path=folder.parent, verbose=0, **options)
    tune.Tuner(trainable, param_space=space, tune_config=tune_config, run_config=run_config).fit()
    return folder


def registered(client, store, name="toy"):
    """(iteration, score) of each version, after checking them against its own files."""
    found = []
    for version in read_versions(client, name):
        iteration = int(version.tags["training_iteration"])
        assert weights(version.uri, store) == {"score": version.score, "iteration": iteration}
        found.append((iteration, version.score))
    return sorted(found)


def test_a_function_keeps_the_checkpoints_that_num_to_keep_left(tmp_path, store, client):
    space = {"scores": [1, 90, 2, 30, 100, 20, 3], "lr": tune.grid_search([0.1])}
    keep = tune.CheckpointConfig(num_to_keep=2)
    folder = fit(tmp_path / "sweep", reporting, space, checkpoint_config=keep)

    run_import(folder, store, "--metric", "score")

    (run,) = runs(client)
    assert registered(client, store) == [(4, 30), (6, 20)]
    assert weights("models:/toy@staging", store)["score"] == 30
    assert run.info.status == "FINISHED"
    assert run.data.tags["trial_name"] == f"reporting_{run.data.tags['trial_id']}"
    assert json.loads(run.data.tags["searched_params"]) == ["lr"]
    assert history(client, run, "score") == list(enumerate(space["scores"], 1))


@pytest.mark.oldest
def test_a_class_is_paired_through_a_retry(tmp_path, store, client):
    """Iteration 3 comes twice, with another score; only the second has a checkpoint."""
    folder = fit(
        tmp_path / "sweep",
        Climber,
        {"rate": 1, "crash_at": 4},
        stop={"training_iteration": 5},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=2, checkpoint_at_end=True),
        failure_config=tune.FailureConfig(max_failures=1),
    )

    run_import(folder, store, "--metric", "score", "--keep-top-k", "all")

    (run,) = runs(client)
    assert registered(client, store) == [(2, 2), (4, 5), (5, 6.5)]
    assert history(client, run, "score") == [(1, 1), (2, 2), (3, 3), (4, 5), (5, 6.5)]
    assert run.info.status == "FINISHED"
    assert "a planned crash" in run.data.tags["error"]

    for state in folder.glob("experiment_state-*.json"):
        state.unlink()
    said = run_import(folder, store, "--metric", "score", experiment="stateless")
    assert "not traceable to one result: checkpoint_000000" in said
    assert "registered: 0" in said


def test_a_population_reads_as_if_it_had_been_tracked_live(tmp_path, store, client):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"rate": tune.uniform(1, 9)},
        resample_probability=0,
        quantile_fraction=0.5,
        synch=True,
    )
    live = MLflowRLCallback(
        store, experiment_name="live", metric="score", offline=True, journal_dir="journals"
    )
    folder = fit(
        tmp_path / "sweep",
        tune.with_resources(Climber, {"cpu": 6}),  # One at a time, or PBT races with its own saves.
        {"rate": tune.grid_search([1.0, 8.0])},
        tune.TuneConfig(metric="score", mode="max", scheduler=scheduler, reuse_actors=True),
        stop={"training_iteration": 3},
        callbacks=[live],
    )
    send(tmp_path / "journals")

    run_import(folder, store, "--metric", "score", "--keep-top-k", "all")

    def summary(run):
        tags = run.data.tags
        return (
            run.info.run_name,
            run.data.params,
            {tag: text for tag, text in tags.items() if tag.startswith("pbt_")},
            [history(client, run, key) for key in ("score", "config/rate")],
        )

    assert "pbt_donor" in runs(client)[0].data.tags
    assert list(map(summary, runs(client))) == list(map(summary, runs(client, "live")))
    assert len(registered(client, store)) >= 3


def test_rllib_checkpoints_get_their_own_evaluation_and_act(tmp_path, store, client):
    folder = fit(
        tmp_path / "sweep",
        "PPO",
        scheduled([7, 3], interval=2).training(lr=tune.grid_search([0.01])),
        stop={"training_iteration": 5},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    )
    # As after a kill: the state is lost, and the last checkpoint is half written.
    killed = shutil.copytree(folder, tmp_path / "killed")
    next(killed.glob("experiment_state-*.json")).unlink()
    shutil.rmtree(next(killed.glob("*/checkpoint_000004/learner_group")))

    run_import(folder, store)
    said = run_import(killed, store, "--include", "none", experiment="killed")

    for name in ("toy", "killed"):
        versions = read_versions(client, name)
        assert [(v.tags["training_iteration"], v.score) for v in versions] == [("2", 7), ("4", 3)]
        (run,) = runs(client, name)
        assert run.data.tags["algorithm"] == "PPO"
        assert json.loads(run.data.tags["searched_params"]) == ["lr"]
        assert run.data.params["lr"] == "0.01"
        assert len(run.data.params) < 30, "RLlib's defaults are no params"
    assert "checkpoint_000004" in said
    policy = load_best_model("toy", "Staging", tracking_uri=store)
    assert policy.predict(np.zeros(1, np.float32))[0] in (0, 1)


def test_a_sweep_that_was_tracked_is_not_imported_beside_itself(tmp_path, store, client):
    options = {"experiment_name": "toy", "metric": "score", "journal_dir": "j", "offline": True}
    space = {"scores": [1, 2], "seed": tune.grid_search([0, 1])}
    one_actor = tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1)
    folder = fit(
        tmp_path / "sweep",
        reporting,
        space,
        one_actor,
        callbacks=[MLflowRLCallback(store, **options)],
    )
    send(tmp_path / "j")
    moved = shutil.move(folder, tmp_path / "archive")

    assert "was tracked while it ran" in run_import(moved, store, "--metric", "score")
    assert len(runs(client)) == len(read_versions(client, "toy")) == 2

    write_trial(moved / "later", scored([7]))
    for _ in range(2):
        assert "2 trials of archive were tracked" in run_import(moved, store, "--metric", "score")
        assert len(runs(client)) == 3
    run_import(moved, store, "--metric", "score", experiment="whole")
    assert len(runs(client, "whole")) == 3
