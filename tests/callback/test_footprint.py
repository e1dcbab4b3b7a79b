"""What stays in Tune's storage of the checkpoints that we ask for."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray import tune

from tests.support.sweeps import one_actor_for, scores, warnings, weights
from tests.support.trainables import Moody, Scripted


def on_disk():
    """The iterations that have a checkpoint."""
    return sorted(
        json.loads(p.read_text())["iteration"] for p in Path("tune").rglob("weights.json")
    )


def listed(result):
    return [metrics["training_iteration"] for _, metrics in result.best_checkpoints]


def saving(**options):
    return {"checkpoint_config": tune.CheckpointConfig(**{"checkpoint_at_end": False} | options)}


def test_a_run_that_keeps_improving_keeps_few_checkpoints(callback, fit, client, monkeypatch):
    class Count(tune.Callback):
        def on_trial_save(self, **info):
            counts.append(len(on_disk()))

    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0.3")
    chance, counts = random.Random(0), []
    values = [step + 4 * chance.random() for step in range(100)] + [99.5, 0]
    (result,) = fit(Scripted, {"scores": values}, callback(), also=[Count()], **saving())
    assert len(counts) > 80
    assert max(counts) <= 6
    assert on_disk() == listed(result) == [values.index(max(values)) + 1, 101]
    best, _ = max(result.best_checkpoints, key=lambda pair: pair[1]["eval"]["score"])
    assert json.loads(Path(best.path, "weights.json").read_text())["score"] == max(values)
    assert Path(result.checkpoint.path).is_dir()
    assert sorted(scores(client)) == sorted(values)[-5:]


def test_the_users_own_checkpoints_stay_however_they_asked(callback, fit):
    class Asks(tune.Callback):
        def on_trial_result(self, result, **info):
            if result["training_iteration"] == 3:
                result["should_checkpoint"] = True

    space = {"scores": [1, 2, 3, 4, 5, 6, 9, 7, 8], "asks_at": [1]}
    (result,) = fit(Moody, space, callback(), also=[Asks()], **saving(checkpoint_frequency=5))
    assert on_disk() == listed(result) == [1, 3, 5, 7, 9]


@pytest.mark.parametrize(
    ("options", "users"),
    [
        pytest.param({}, [6, 9], marks=pytest.mark.oldest),
        ({"checkpoint_score_attribute": "eval/score", "checkpoint_score_order": "min"}, [6, 3]),
    ],
)
def test_ours_never_push_the_users_out_of_num_to_keep(callback, fit, options, users):
    space = {"scores": [1, 2, 3, 4, 5, 6, 7, 8, 9, 20, 10]}
    config = saving(checkpoint_frequency=3, num_to_keep=2, **options)
    # Without a mode of our own, theirs would be ours, and so would their best.
    (result,) = fit(Scripted, space, callback(mode="max"), **config)
    assert listed(result) == users
    best_by_their_measure = [1] if options else []
    # Also the user's latest, and our best and latest.
    assert on_disk() == sorted({*users, *best_by_their_measure, 9, 10, 11})


def test_without_a_top_k_nothing_is_deleted(callback, fit, client):
    fit(Scripted, {"scores": [1, 2, 3, 4]}, callback(keep_top_k=None), **saving())
    assert on_disk() == scores(client) == [1, 2, 3, 4]


def test_a_restore_goes_on_even_if_tunes_state_names_a_checkpoint_that_is_gone(
    callback, fit, client, tmp_path
):
    space = {"scores": [1, 9, 3, 4, 5], "crash_at": 5, "crash_marker": str(tmp_path / "crashed")}
    (failed,) = fit(Scripted, space, callback(), **saving())
    assert on_disk() == [2, 4]
    shutil.rmtree(failed.checkpoint.path)
    moved = shutil.move("tune/sweep", "tune/moved")
    (result,) = tune.Tuner.restore(str(tmp_path / moved), Scripted, resume_errored=True).fit()
    assert not result.error
    assert on_disk() == listed(result) == [2, 5]


@pytest.mark.oldest
def test_a_save_that_fails_or_would_do_harm_costs_no_trial_and_leaves_nothing(
    callback, fit, client, tmp_path, caplog
):
    cases = {  # Each env is ranked apart.
        "often": {
            "scores": [*range(1, 21), 0],
            "failing": range(3, 15),
            "save_log": tmp_path / "saves",
        },
        "best": {"scores": [1, 2, 30, 4], "failing": [3]},
        "storage": {"scores": [9, 2, 3], "blocked_at": 2},
        "never": {"scores": [0, 1, 2], "failing": [1, 2, 3]},
        # Saving patches msgpack in the trial's process, and the next result then crashes Tune.
        "msgpack": {
            "scores": [1, 2],
            "_use_msgpack_checkpoints": True,
            "save_log": tmp_path / "harmful",
        },
    }
    points = [{"env": env} | case for env, case in cases.items()]
    results = fit(Moody, {}, callback(keep_top_k=3), one_actor_for(points), **saving())
    assert not results.errors

    attempts = [int(line) for line in Path("saves").read_text().split()]
    # We ask again, but less often.
    assert [iteration for iteration in attempts if iteration < 15] == [1, 2, 3, 4, 6, 8, 11, 14]
    assert max(scores(client)) == 20
    (gap,) = (text for text in warnings(caplog) if "has no checkpoint" in text)
    assert "The best score on best, 30, has no checkpoint" in gap
    left = Path(results[2].path).glob("checkpoint_*/*")
    assert [path.name for path in left] == ["weights.json"] * 2
    assert scores(client, "toy-storage") == [9, 3]
    assert results[3].metrics["training_iteration"] == 3
    assert "No checkpoint on never came with a score, so nothing is staged" in caplog.text
    assert not Path("harmful").exists()
    assert caplog.text.count("With _use_msgpack_checkpoints") == 1


def test_on_a_small_disk_the_users_checkpoints_come_first(callback, fit, caplog, monkeypatch):
    size = len(json.dumps({"score": 100, "iteration": 10}))
    capacity, peaks = int(3.5 * size), []

    def disk_usage(path):
        used = size * len(on_disk())
        return SimpleNamespace(total=capacity, used=used, free=capacity - used)

    class Count(tune.Callback):
        def on_checkpoint(self, **info):
            peaks.append(disk_usage("tune").used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    config = saving(checkpoint_frequency=4, num_to_keep=1)
    space = {"scores": [100, 101, 900, *range(102, 111)]}
    (result,) = fit(Scripted, space, callback(), also=[Count()], **config)
    assert max(peaks) <= capacity
    assert listed(result) == [12]
    assert caplog.text.count("nearly full") == 1


def test_a_class_that_cannot_load_is_retried_from_the_start(callback, fit, store, tmp_path):
    class Forgetful(Scripted):
        load_checkpoint = tune.Trainable.load_checkpoint

    space = {"scores": [1, 9, 3, 4], "crash_at": 3, "crash_marker": str(tmp_path / "crashed")}
    results = fit(Forgetful, space, callback(), failure_config=tune.FailureConfig(1), **saving())
    assert not results.errors
    assert weights("models:/toy/Staging", store)["score"] == 9
