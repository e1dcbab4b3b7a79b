"""Importing a folder again: after it has changed, or as a warning advises."""

import re
import shlex
import shutil
from collections import Counter

import pytest
from click.testing import CliRunner

from rl_tracking.cli import main
from rl_tracking.store import connect
from tests.support.sweeps import history, runs, scores, weights
from tests.support.tune_folders import EPOCH, WARNING, run_import, scored, write_trial

BY_SCORE = ("--metric", "score")


def advised_metric(said):
    return shlex.split(re.search(r"--metric \S+?(?=\.\s)", said)[0])


def as_the_release_left_it(client):
    client.delete_tag(runs(client, kind="sweep")[0].info.run_id, "rl_tracking_imported_files")


@pytest.mark.parametrize("by_the_release", [False, True])
def test_checkpoints_that_are_copied_in_later_are_registered(
    tmp_path, store, client, by_the_release
):
    trial = write_trial(tmp_path / "sweep" / "a", scored([1, 9]))
    away = [shutil.move(path, tmp_path) for path in sorted(trial.glob("checkpoint_*"))]
    run_import(trial, store, *BY_SCORE)

    for path, expected in zip(away, ([1], [1, 9]), strict=True):
        if by_the_release:
            as_the_release_left_it(client)
            assert "is imported already" in run_import(trial, store, *BY_SCORE)
        shutil.move(path, trial)
        run_import(trial, store, *BY_SCORE)
        assert scores(client) == expected

    assert weights("models:/toy@staging", store)["score"] == 9


def test_a_file_store_gets_each_point_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    store, folder = (tmp_path / "files").as_uri(), tmp_path / "sweep"
    write_trial(folder / "a", scored([1, 2]))
    write_trial(folder / "b", scored([3, 4], "abcde_00001"))
    run_import(folder, store, *BY_SCORE, "--keep-top-k", "0", "--exclude", "time_total_s")
    write_trial(folder / "a", scored([1, 2, 7]))

    run_import(folder, store, *BY_SCORE, "--keep-top-k", "1")

    client = connect(store, store)
    (grown, other), (sweep,) = runs(client), runs(client, kind="sweep")
    assert history(client, grown, "score") == [(1, 1), (2, 2), (3, 7)]
    assert history(client, other, "time_total_s") == [(1, 10.25), (2, 20.5)]
    assert [value for _, value in history(client, sweep, "best_score")] == [1, 2, 3, 4, 7]
    for run in (grown, other, sweep):
        keys = run.data.metrics
        points = Counter((key, point) for key in keys for point in history(client, run, key))
        assert [point for point, count in points.items() if count > 1] == []


def test_files_that_turn_up_later_join_the_same_runs(tmp_path, store, client):
    folder, late = tmp_path / "sweep", "train_abcde_00001_1_lr=0.1"
    results = [r | {"timestamp": r["timestamp"] + 99} for r in scored([1, 2], "abcde_00001")]
    results[1]["late"] = 5
    write_trial(folder / late, results, files=["progress.csv"])
    run_import(folder, store, *BY_SCORE, "--keep-top-k", "0")

    write_trial(folder / late, results, {"lr": 0.1})
    run_import(folder, store, *BY_SCORE, "--keep-top-k", "0")
    write_trial(folder / "earlier", scored([3]))
    run_import(folder, store, *BY_SCORE, "--keep-top-k", "0")

    (_, run), (_,) = runs(client), runs(client, kind="sweep")
    assert (history(client, run, "late"), run.data.params) == ([(2, 5)], {"lr": "0.1"})


@pytest.mark.parametrize(
    "mistake",
    [
        ("--keep-top-k", "1"),
        ("--metric", "scroe", "--keep-top-k", "1"),
        ("--metric", "scroe", "--keep-top-k", "0"),
    ],
)
def test_the_metric_that_a_warning_advises_scores_the_runs(tmp_path, store, client, mistake):
    trial = write_trial(tmp_path / "sweep" / "a", scored([1, 9]))
    said = run_import(trial, store, *mistake)
    assert WARNING in said and "nothing is staged" in said

    assert WARNING not in run_import(trial, store, *advised_metric(said), "--keep-top-k", "1")

    for key in ("score", "checkpoint_score"):
        assert history(client, runs(client)[0], key) == [(1, 1), (2, 9)]
    assert scores(client) == [9]
    assert weights("models:/toy@staging", store)["score"] == 9


def evaluated_at(iteration, values, trial_id="abcde_00000"):
    """RLlib's results on the old stack, with one evaluation."""
    evaluation = {"evaluation": {"episode_reward_mean": 50, "num_healthy_workers": 0}}
    return [
        result
        | {"episode_reward_mean": result["score"], "num_healthy_workers": 0}
        | (evaluation if result["training_iteration"] == iteration else {})
        for result in scored(values, trial_id)
    ]


def test_a_sweep_that_grows_to_its_first_evaluation_mixes_no_scores(tmp_path, store, client):
    folder, config = tmp_path / "sweep", {"evaluation_interval": 2}
    for name, trial_id in (("a", "abcde_00000"), ("b", "abcde_00001")):
        write_trial(folder / name, evaluated_at(2, [1], trial_id), config)
    said = run_import(folder, store)
    assert "because a, b ended before the first evaluation, which was due at iteration 2" in said
    assert "progress.csv" not in said
    write_trial(folder / "a", evaluated_at(2, [1, 2]), config)

    assert "import it into another experiment." in run_import(folder, store)
    said = run_import(folder, store, experiment="evaluated")

    assert (scores(client), scores(client, "evaluated")) == ([1, 1, 2], [50])
    assert "some trials have no score: b ended before" in said
    run_import(folder, store, *advised_metric(said), experiment="trained")
    assert sorted(scores(client, "trained")) == [1, 2]


def test_both_ways_past_a_holder_that_does_not_compare(tmp_path, store):
    small, large = ({"env": "maze", "env_config": {"size": size}} for size in (4, 8))
    write_trial(tmp_path / "all" / "first" / "a", scored([1]), small)
    later = [scored([2])[0] | {"timestamp": EPOCH + 99}]
    second = write_trial(tmp_path / "all" / "second" / "a", later, large)
    said = run_import(tmp_path / "all", store, *BY_SCORE)
    assert "promote MODEL STAGE --version N" in said and "another --model-name" in said
    assert "model_name" not in said

    run_import(second, store, *BY_SCORE, "--model-name", "own")
    command = ["promote", "toy", "Staging", "--version", "2", "--tracking-uri", store]
    CliRunner().invoke(main, command, catch_exceptions=False)

    assert [weights(f"models:/{name}@staging", store)["score"] for name in ("own", "toy")] == [2, 2]


def test_settings_that_are_ranked_as_one_can_be_imported_apart(tmp_path, store, client):
    for number in (0, 1):
        config = {"env": "maze", "env_config": {"size": number}}
        write_trial(tmp_path / "sweep" / f"t{number}", scored([number], f"id{number}"), config)
    said = run_import(tmp_path / "sweep", store, *BY_SCORE)
    assert "an --experiment of its own" in said and "task=" not in said
    assert WARNING not in run_import(tmp_path / "sweep/t0", store, *BY_SCORE, experiment="small")
    assert scores(client, "small") == [0]


def test_a_link_to_a_folder_above_brings_in_no_other_sweep(tmp_path, store, client):
    trial = write_trial(tmp_path / "results" / "sweep" / "a", scored([1]))
    write_trial(tmp_path / "results" / "other" / "b", scored([9], "fghij_00000"))
    (trial / "project").symlink_to(tmp_path)
    run_import(trial.parent, store, *BY_SCORE)
    assert scores(client) == [1]


def test_a_lower_score_against_new_opponents_becomes_the_sweeps_best(tmp_path, store, client):
    config = {"policies": ["main", "old"], "policies_to_train": ["main"]}
    results = scored([9, 3])
    for result, opponent in zip(results, ("weak", "strong"), strict=True):
        returns = {"main": result["score"], "old": -result["score"]}
        result["env_runners"] = {"module_episode_returns_mean": returns}
        result["rl_tracking"] = {"opponents": {"old": opponent}}
    for count in (1, 2):
        folder = write_trial(tmp_path / "sweep" / "a", results[:count], config)
        run_import(folder, store, "--metric", "env_runners/module_episode_returns_mean/main")
    (parent,) = runs(client, kind="sweep")
    assert [value for _, value in history(client, parent, "best_score")] == [9, 3]
    assert weights("models:/toy@staging", store)["score"] == 3
