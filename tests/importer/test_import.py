"""The command, on folders written from known and from recorded results."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from rl_tracking import learning_curves
from rl_tracking.cli import main
from rl_tracking.registry._versions import read_versions
from tests.support.recorded import real_results
from tests.support.sweeps import history, runs, scores, snapshot, weights
from tests.support.tune_folders import EPOCH, run_import, scored, write_trial

BY_SCORE = ("--metric", "score")
TRIAL = "train_abcde_00000_0_lr=0.1000_2023-11-14_22-13-20"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_nlink) for path in files
    }


@pytest.fixture
def folder(tmp_path):
    write_trial(tmp_path / "sweep" / TRIAL, scored([9, 100, 20]), {"lr": 0.1, "api_key": "hunter2"})
    return tmp_path / "sweep"


def test_runs_keep_their_own_times_and_the_folder_is_untouched(folder, store, client):
    before = contents(folder)

    said = run_import(folder, store, *BY_SCORE, "--keep-top-k", "2")

    (run,), (parent,) = runs(client), runs(client, kind="sweep")
    assert "Trials: 1, results: 3, checkpoints: 3, registered: 2" in said
    assert (run.info.run_name, run.data.tags["trial_name"]) == ("lr=0.1 #0", "train_abcde_00000")
    assert run.data.params == {"lr": "0.1", "api_key": "***"}
    assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert "ray_version" not in run.data.tags
    points = client.get_metric_history(run.info.run_id, "score")
    assert [point.timestamp for point in points] == [1000 * (EPOCH + s) for s in (10, 20, 30)]
    for each in (run, parent):
        assert (each.info.start_time, each.info.end_time) == (
            1000 * EPOCH - 250,
            points[-1].timestamp,
        )
        assert each.info.status == "KILLED"
    assert scores(client) == [100, 20]
    assert contents(folder) == before


def test_importing_again_adds_nothing_and_leaves_a_moved_stage(folder, tmp_path, store, client):
    run_import(folder, store, *BY_SCORE)
    client.set_registered_model_alias("toy", "staging", "1")
    client.delete_model_version("toy", "3")
    before = snapshot(client, "toy")

    said = run_import(shutil.copytree(folder, tmp_path / "moved" / "renamed"), store, *BY_SCORE)

    assert "is imported already" in said
    assert snapshot(client, "toy") == before
    assert "is imported already" in run_import(folder, store)  # It keeps its metric.
    said = run_import(folder, store, *BY_SCORE, "--mode", "min", exit_code=1)
    assert "was imported with --metric score and --mode max" in said


def test_a_folder_that_grew_adds_only_what_is_new(folder, store, client):
    run_import(folder, store, *BY_SCORE)
    client.set_registered_model_alias("toy", "staging", "1")
    results = scored([9, 100, 20, 50])
    results[-1]["done"] = True
    write_trial(folder / TRIAL, results, {"lr": 0.1, "api_key": "hunter2"})

    run_import(folder, store, *BY_SCORE)

    (run,) = runs(client)
    assert history(client, run, "score") == [(1, 9), (2, 100), (3, 20), (4, 50)]
    assert run.info.status == "FINISHED"
    assert scores(client) == [9, 100, 20, 50]
    assert weights("models:/toy@staging", store)["score"] == 9


def test_an_import_that_broke_off_is_completed(folder, store, client):
    run_import(folder, store, *BY_SCORE)
    whole = snapshot(client, "toy")
    client.delete_tag(runs(client, kind="sweep")[0].info.run_id, "rl_tracking_imported")
    client.delete_model_version("toy", "2")

    run_import(folder, store, *BY_SCORE)

    assert snapshot(client, "toy") == whole


def test_import_and_report_through_a_server(folder, server):
    run_import(folder, server, *BY_SCORE, experiment="imported")
    assert "imported already" in run_import(folder, server, *BY_SCORE, experiment="imported")
    command = ["report", "imported", "--tracking-uri", server]
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    assert "which holds Staging" in Path("report.html").read_text("utf-8")
    assert list(learning_curves("imported", tracking_uri=server)["mean"]) == [9, 100, 20]


def test_a_sweep_that_the_user_deleted_stays_deleted(folder, store, client):
    run_import(folder, store, *BY_SCORE, "--keep-top-k", "0")
    client.delete_run(runs(client, kind="sweep")[0].info.run_id)
    assert "deleted in MLflow" in run_import(folder, store, *BY_SCORE)
    assert runs(client, kind="sweep") == []


def test_a_damaged_experiment_does_not_stop_its_neighbours(tmp_path, store, client):
    root = tmp_path / "ray_results"
    write_trial(root / "first" / TRIAL, scored([1]))
    failed = root / "first" / "train_abcde_00001_1_2023-11-14_22-13-20"
    write_trial(failed, []).joinpath("error.txt").write_text("Traceback\nValueError: no env")
    broken = write_trial(root / "second" / TRIAL, scored([1, 2])) / "result.json"
    broken.write_text(broken.read_text().replace('"score": 2', '"score": two'))
    later = [result | {"timestamp": EPOCH + 99} for result in scored([5])]
    write_trial(root / "team" / "third" / TRIAL, later)

    said = run_import(root, store, *BY_SCORE, exit_code=1)

    assert f"{broken}, line 2, is not a result" in said
    assert sorted(run.info.run_name for run in runs(client, kind="sweep")) == ["first", "third"]
    assert [run.info.status for run in runs(client)] == ["KILLED", "KILLED", "FAILED"]
    assert runs(client)[-1].data.tags["error"].endswith("no env")
    assert weights("models:/toy@staging", store)["score"] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["s3://bucket/sweep"], "must be downloaded first"),
        (["."], "has a result.json or a progress.csv"),
        ([".", "--stage", "latest"], "cannot be a stage"),
    ],
)
def test_bad_arguments_name_the_fix_and_create_no_store(arguments, message):
    assert message in run_import(arguments[0], "sqlite:///new.db", *arguments[1:], exit_code=1)
    assert not Path("new.db").exists()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_is_run(folder, tmp_path, store, client):
    trap = pickle.dumps(Touches(tmp_path / "ran"))
    (folder / TRIAL / "checkpoint_000007").mkdir()
    for name in (
        "tuner.pkl",
        f"{TRIAL}/params.pkl",
        f"{TRIAL}/checkpoint_000007/algorithm_state.pkl",
    ):
        (folder / name).write_bytes(trap)
    (folder / TRIAL / "checkpoint_000007" / "weights.json").touch()
    blob = {"_type": "CLOUDPICKLE_FALLBACK", "value": trap.hex()}
    trial = {"trial_id": "abcde_00000", "trainable_name": "train", "relative_logdir": TRIAL}
    records = [trial | {"status": "TERMINATED", "storage": blob}, {"checkpoint_manager": blob}]
    state = {"trial_data": [[json.dumps(record) for record in records]]}
    (folder / "experiment_state-2023-11-14_22-13-20.json").write_text(json.dumps(state))

    run_import(folder, store, *BY_SCORE)

    assert runs(client)[0].info.status == "FINISHED"
    assert not (tmp_path / "ran").exists()


def rllib_trial(tmp_path, results, config, **options):
    """As Ray before 2.7 wrote it: a checkpoint's name is its iteration."""
    trial = tmp_path / "sweep" / f"PPO_CartPole-v1_{results[0].get('trial_id')}_0_2022-01-01"
    write_trial(trial, results, {"env": "CartPole-v1", **config}, **options)
    for result in results:
        checkpoint = trial / f"checkpoint_{result['training_iteration']:06d}"
        checkpoint.mkdir()
        (checkpoint / ".is_checkpoint").touch()
    return trial.parent


def scores_by_iteration(client, name="toy"):
    return {int(v.tags["training_iteration"]): v.score for v in read_versions(client, name)}


def evaluation_return(result):
    runners = result["evaluation"]["env_runners"]
    return runners["episode_return_mean"]


FEW_METRICS = ("--include", "*episode_return_mean")


@pytest.mark.parametrize("file", ["result.json", "progress.csv"])
@pytest.mark.parametrize(
    ("name", "interval"),
    [("tune_ppo_flappy_eval_interval3", 3), ("oldstack_ppo_eval_interval2", 2)],
)
def test_a_stale_evaluation_scores_no_checkpoint(tmp_path, store, client, name, interval, file):
    results, config = real_results(name)[:5], {"evaluation_interval": interval}
    folder = rllib_trial(tmp_path, results, config, files=[file], every_column=True)

    run_import(folder, store, *FEW_METRICS)

    fresh = results[interval - 1 :: interval]
    assert scores_by_iteration(client) == {
        r["training_iteration"]: evaluation_return(r) for r in fresh
    }
    logged = history(client, runs(client)[0], "evaluation/env_runners/episode_return_mean")
    steps = [result["num_env_steps_sampled_lifetime"] for result in fresh]
    assert logged == list(zip(steps, map(evaluation_return, fresh), strict=True))


def test_a_parallel_evaluation_scores_the_checkpoint_before(tmp_path, store, client):
    results = real_results("ppo_eval_parallel")[:4]
    config = {"evaluation_interval": 2, "evaluation_parallel_to_training": True}
    run_import(rllib_trial(tmp_path, results, config), store, *FEW_METRICS)
    assert scores_by_iteration(client) == {1: 1002, 3: 1005}


def test_a_csv_that_lost_its_evaluation_is_ranked_by_training(tmp_path, store, client):
    results = real_results("tune_ppo_flappy_eval_interval3")[:3]
    folder = rllib_trial(tmp_path, results, {"evaluation_interval": 3}, files=["progress.csv"])
    assert "ranked by training return" in run_import(folder, store, *FEW_METRICS)
    assert {v.tags["score_source"] for v in read_versions(client, "toy")} == {"training"}


def test_an_old_release_that_does_not_mark_fresh_evaluations(tmp_path, store, client):
    results = [
        {
            "episode_reward_mean": 1.0,
            "timesteps_total": 100 * iteration,
            "num_healthy_workers": 2,
            "training_iteration": iteration,
            "evaluation": {"episode_reward_mean": value},
        }
        for iteration, value in enumerate([float("nan"), 7, 7, 4], 1)
    ]
    run_import(rllib_trial(tmp_path, results, {"evaluation_interval": 2}), store)
    assert scores_by_iteration(client) == {2: 7, 4: 4}
