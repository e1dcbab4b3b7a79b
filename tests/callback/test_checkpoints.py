"""Checkpoints through real Tune."""

import shutil
from pathlib import Path

import pytest
from ray import tune

from rl_tracking import MLflowRLCallback
from rl_tracking.registry._versions import read_versions
from rl_tracking.store import connect
from tests.support.journals import send
from tests.support.proxy import proxy_to
from tests.support.servers import wait_for
from tests.support.sweeps import history, runs, scores, tuner, warnings, weights
from tests.support.trainables import NeverSaves, Scripted, scripted_function


def assert_scores_belong_to_their_weights(client, store):
    for version in read_versions(client, "toy"):
        assert weights(version.uri, store)["score"] == version.score


@pytest.mark.oldest
def test_tune_run_asks_for_the_top_k_alone_and_needs_no_checkpoint_config(callback, client, store):
    tune.run(
        Scripted,
        config={"scores": [5, 9, 1, 7, 2], "sizes": {"a": tune.grid_search([3])}},
        callbacks=[callback(keep_top_k=2, tags={"team": "red"}, save_artifact=True)],
        storage_path=str(Path("tune").absolute()),
        verbose=0,
    )
    # Three were asked for, and the first is neither the best nor the latest.
    saved = sorted(path.parent.name for path in Path("tune").rglob("weights.json"))
    assert saved == ["checkpoint_000001", "checkpoint_000002"]
    shutil.rmtree("tune")
    send(Path("journals"))
    assert scores(client) == [9, 7]
    assert_scores_belong_to_their_weights(client, store)
    (run,) = runs(client)
    assert history(client, run, "eval/score") == [(1, 5), (2, 9), (3, 1), (4, 7), (5, 2)]
    assert run.data.params == {"sizes/a": "3", "scores": "[5, 9, 1, 7, 2]"}
    assert run.data.tags["team"] == "red"
    assert {"config.json", "result.json"} <= {
        a.path for a in client.list_artifacts(run.info.run_id)
    }


def test_each_checkpoint_registers_once(callback, fit, client):
    saving = tune.CheckpointConfig(checkpoint_frequency=2, checkpoint_at_end=True)
    fit(Scripted, {"scores": [1, 2, 3]}, callback(keep_top_k=None), checkpoint_config=saving)
    assert [v.tags["training_iteration"] for v in read_versions(client, "toy")] == ["2", "3"]


def test_checkpoints_that_tune_deletes_before_or_during_their_upload_are_complete(
    ray_session, server, tmp_path
):
    uploading, deleted = tmp_path / "uploading", tmp_path / "deleted"

    class Deletion(tune.Callback):
        def on_trial_complete(self, **info):
            deleted.touch()

    def hold_up_the_first_checkpoint(request):
        if request.method == "PUT" and "/models/m-" in request.path:
            uploading.touch()
            wait_for(deleted.exists)

    space = {"scores": [1, 2, 3], "wait_at": 2, "wait_for": str(uploading)}
    saving = tune.CheckpointConfig(num_to_keep=1)
    with proxy_to(server) as proxy:
        proxy.rule = hold_up_the_first_checkpoint
        slow = MLflowRLCallback(
            proxy.url, experiment_name="slow-uploads", metric="eval/score", journal_dir="journals"
        )
        tuner(Scripted, space, slow, also=[Deletion()], checkpoint_config=saving).fit()
    assert len(list(Path("tune").rglob("weights.json"))) == 1
    versions = read_versions(connect(server, server), "slow-uploads")
    pairs = [(version.score, weights(version.uri, server)["score"]) for version in versions]
    assert sorted(pairs) == [(1, 1), (2, 2), (3, 3)]


def test_a_function_registers_the_checkpoints_that_it_reports(callback, fit, client, store):
    fit(scripted_function, {"scores": [1, 9, 3], "saves_at": [1, 3]}, callback())
    assert scores(client) == [1, 3]
    assert_scores_belong_to_their_weights(client, store)
    assert len(history(client, runs(client)[0], "eval/score")) == 3


def test_buffered_results_never_lend_a_score(callback, fit, client, store, monkeypatch, caplog):
    monkeypatch.setenv("TUNE_RESULT_BUFFER_LENGTH", "3")
    monkeypatch.setenv("TUNE_RESULT_BUFFER_MIN_TIME_S", "100")
    saving = tune.CheckpointConfig(checkpoint_frequency=3, checkpoint_at_end=False)
    fit(Scripted, {"scores": [9, 1, 2, 8, 3, 4]}, callback(), checkpoint_config=saving)
    assert scores(client) in ([2], [4], [2, 4])  # Tune may stop the trial with a save in flight.
    assert_scores_belong_to_their_weights(client, store)
    assert sum("TUNE_RESULT_BUFFER_LENGTH" in message for message in warnings(caplog)) == 1


def test_a_class_that_cannot_save_is_not_asked_to(callback, fit, client, caplog):
    saving = tune.CheckpointConfig(checkpoint_at_end=False)
    results = fit(NeverSaves, {}, callback(), checkpoint_config=saving)
    assert not results.errors
    assert history(client, runs(client)[0], "eval/score") == [(1, 0), (2, 1), (3, 2)]
    assert any("nothing is staged" in message for message in warnings(caplog))
