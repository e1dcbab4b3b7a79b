"""Errors that waiting does not mend: each is said at once, keeps its events and blocks nothing."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rl_tracking.delivery import find_journals, status_of
from rl_tracking.registry._versions import read_versions
from tests.support.journals import command_here, drain, following, send
from tests.support.proxy import INVALID, Reply
from tests.support.servers import free_port, wait_for
from tests.support.sweeps import (
    finish,
    history,
    open_tracker,
    report_scores,
    runs,
    scores,
    warnings,
    weights,
    write_sweep,
)
from tests.support.tune_folders import run_import, scored, write_trial

JOURNALS = Path("journals")
FOR_EVER = 1000  # A test that waited this long would time out.


def score_and_send(tracker, first, last):
    report_scores(tracker, range(first, last + 1), first_iteration=first)
    return drain(tracker.journal, stall_timeout=FOR_EVER)


def assert_all_forty_arrived(client):
    (run,), (parent,) = runs(client), runs(client, kind="sweep")
    assert history(client, run, "score") == [(step, step) for step in range(1, 41)]
    assert parent.data.tags["best_score"] == "40.0"
    assert "Toy" in parent.data.tags["mlflow.note.content"]
    assert run.info.status == parent.info.status == "FINISHED"


@pytest.mark.parametrize("what", ["runs", "experiment"])
def test_what_is_deleted_and_restored_during_a_sweep_gets_everything(store, client, caplog, what):
    tracker = open_tracker(store, metric="score", keep_top_k=0)
    with following(tracker.journal):
        report_scores(tracker, range(1, 5))
        wait_for(lambda: tracker.journal.is_delivered("runs"))
        both = runs(client) + runs(client, kind="sweep")
        ids = [run.info.run_id if what == "runs" else run.info.experiment_id for run in both]
        for number in set(ids):
            getattr(client, f"delete_{what.rstrip('s')}")(number)
        report_scores(tracker, range(5, 8), first_iteration=5)
        wait_for(lambda: warnings(caplog))
        for number in set(ids):
            getattr(client, f"restore_{what.rstrip('s')}")(number)
        report_scores(tracker, range(8, 41), first_iteration=8)
        finish(tracker)
    assert_all_forty_arrived(client)
    assert not list(JOURNALS.iterdir())


def test_set_aside_events_that_are_sent_later_replace_nothing_newer(store, client):
    tracker = open_tracker(store, metric="score", keep_top_k=0)
    score_and_send(tracker, 1, 4)
    ids = [run.info.run_id for run in runs(client) + runs(client, kind="sweep")]
    for run_id in ids:
        client.delete_run(run_id)
    assert score_and_send(tracker, 5, 7).rejected
    shutil.move(next(JOURNALS.glob("*.rejected")), "old.rejected")
    for run_id in ids:
        client.restore_run(run_id)
    score_and_send(tracker, 8, 40)
    finish(tracker)
    send(JOURNALS)
    send(Path("old.rejected"))
    assert_all_forty_arrived(client)


@pytest.mark.parametrize(
    ("target", "refusal", "left"),
    [
        ("mlflow-artifacts", Reply(405), [3]),
        ("mlflow-artifacts", Reply(500), [3]),
        ("model-versions/delete", Reply(403, "PERMISSION_DENIED"), [1, 2, 3]),
    ],
)
def test_a_failed_deletion_holds_up_no_checkpoint(
    proxy, remote, name, caplog, target, refusal, left
):
    proxy.rule = lambda r: refusal if r.method == "DELETE" and target in r.path else None
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score", keep_top_k=1)
    with following(tracker.journal) as outcome:
        for score in (1, 2, 3):
            report_scores(tracker, [score], first_iteration=score)
            wait_for(lambda: tracker.journal.is_delivered("files"))
        finish(tracker)
    assert outcome.result().delivered
    assert scores(remote, name) == left
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 3
    (message,) = warnings(caplog)
    assert "cannot be deleted" in message
    assert ("credentials" in message) == (refusal.status == 403)


@pytest.mark.parametrize("refusal", [Reply(403), Reply(500)])
def test_a_failed_stage_move_holds_up_no_checkpoint_and_is_made_later(
    proxy, remote, name, caplog, refusal
):
    proxy.rule = lambda r: refusal if r.method == "POST" and r.path.endswith("/alias") else None
    drain(write_sweep(proxy.url, [3, 1, 2], experiment_name=name), stall_timeout=5)
    assert scores(remote, name) == [3, 1, 2]
    assert any("Staging could not be moved" in message for message in warnings(caplog))
    assert not any(tag.startswith("stage_move") for tag in read_versions(remote, name)[0].tags)
    proxy.rule = lambda request: None
    send(JOURNALS)
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 3
    assert not list(JOURNALS.iterdir())


def test_a_refused_checkpoint_is_tried_again_while_the_sweep_runs(proxy, remote, name, caplog):
    proxy.rule = lambda request: INVALID if "versions/create" in request.path else None
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score")
    with following(tracker.journal):
        report_scores(tracker, [1])
        wait_for(lambda: warnings(caplog))
        proxy.rule = lambda request: None
        wait_for(lambda: scores(remote, name) == [1])
        finish(tracker)
    assert not list(JOURNALS.iterdir())


def test_a_server_that_ignores_filters_keeps_other_peoples_runs_untouched(proxy, remote, name):
    def drop_the_filter(request):
        if request.path.endswith("runs/search"):
            query = {key: value for key, value in request.json.items() if key != "filter"}
            request.body = json.dumps(query | {"max_results": 2}).encode()
            request.headers["Content-Length"] = str(len(request.body))

    proxy.rule = drop_the_filter
    experiment = remote.create_experiment(name)
    theirs = [remote.create_run(experiment, tags={"owner": "them"}) for _ in range(3)]
    journal = write_sweep(proxy.url, [1, 2], experiment_name=name)
    shutil.copytree(journal.folder, "again")
    send(JOURNALS)
    send(Path("again"))
    write_trial(Path("old/trial"), scored([5]))
    run_import(Path("old"), proxy.url, "--metric", "score", experiment=name)
    assert [history(remote, run, "checkpoint_score")[-1][1] for run in runs(remote, name)] == [2, 5]
    for run in theirs:
        assert remote.get_run(run.info.run_id).to_dictionary() == run.to_dictionary()


@pytest.mark.parametrize(
    "error", [KeyError("kind"), OSError(errno.ENOSPC, "No space left on device")], ids=repr
)
def test_a_fault_of_ours_or_of_the_local_disk_shows_its_real_cause(
    store, client, caplog, monkeypatch, error
):
    def fail(*arguments, **options):
        raise error

    journal = write_sweep(store, [1])
    with monkeypatch.context() as patch:
        patch.setattr("rl_tracking.flavor.write_metadata", fail)
        assert drain(journal).rejected == 1
    (aside,) = find_journals(JOURNALS)
    for said in (warnings(caplog)[0], status_of(aside).why):
        assert f"failed: {type(error).__name__}: {error}" in said
        assert "MLflow rejected" not in said
    send(JOURNALS)
    assert scores(client) == [1]


def older_database(store, client):
    with closing(sqlite3.connect(shutil.copy("mlflow.db", "old.db"))) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'cbc13b556ace'")
    return "sqlite:///old.db", "mlflow db upgrade"


def no_database(store, client):
    Path("notes.db").write_text("These are my notes, and they are long enough. " * 10)
    return "sqlite:///notes.db", "not a database"


def old_mlruns(store, client):
    Path("mlflow.db").unlink()
    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").write_text("experiment_id: '0'\nname: Default\n")
    return None, "MLFLOW_ALLOW_FILE_STORE"


def files_behind_a_server(store, client):
    client.create_experiment("toy", "mlflow-artifacts:/1")
    return store, "its http:// address as tracking_uri"


def files_on_s3(store, client):
    client.create_experiment("toy", "s3://bucket/toy")
    return store, "AWS_ACCESS_KEY_ID"


@pytest.mark.parametrize(
    "set_up", [older_database, no_database, old_mlruns, files_behind_a_server, files_on_s3]
)
def test_a_wrong_set_up_is_named_at_once_and_all_is_kept(
    store, client, caplog, monkeypatch, set_up
):
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    for variable in [name for name in os.environ if name.startswith(("AWS_ACCESS", "AWS_SECRET"))]:
        monkeypatch.delenv(variable)
    uri, fix = set_up(store, client)
    outcome = drain(write_sweep(uri, [1, 2]), stall_timeout=FOR_EVER)
    assert outcome.rejected or not outcome.delivered
    assert fix in warnings(caplog)[0]
    assert "not answering" not in caplog.text
    assert "MLFLOW_TRACKING_TOKEN" not in caplog.text
    assert len(list(JOURNALS.glob("*/staged/*/weights.json"))) == 2
    assert sum(journal.events_left() for journal in find_journals(JOURNALS)) >= 3


def test_sync_tries_set_aside_events_without_being_told_their_folder(proxy, remote, name, caplog):
    proxy.rule = lambda request: Reply(405) if request.method == "PUT" else None
    write_sweep(proxy.url, [1, 2], experiment_name=name)
    assert "set aside" in command_here("sync", JOURNALS, code=1)
    assert "405" in warnings(caplog)[0]
    assert len(history(remote, runs(remote, name)[0], "score")) == 2
    proxy.rule = lambda request: None
    command_here("sync", JOURNALS)
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 2
    assert not list(JOURNALS.iterdir())
