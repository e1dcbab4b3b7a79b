"""Outages and hosted limits, on a proxy in front of a real MLflow server."""

import re
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import Engine, event

from rl_tracking import load_checkpoint, promote, rollback
from rl_tracking.delivery.journal._journal import Journal
from rl_tracking.delivery.sender._drain import Drain, Outcome
from rl_tracking.delivery.sender._playoffs import Rival, RivalRequest
from rl_tracking.registry._versions import read_versions
from tests.support.journals import drain, draw_nothing, following, send, senders
from tests.support.proxy import DROP, INVALID, Reply
from tests.support.servers import free_port, wait_for
from tests.support.sweeps import (
    finish,
    history,
    open_tracker,
    report,
    report_scores,
    runs,
    scores,
    trial,
    warnings,
    weights,
    write_sweep,
)

JOURNALS = Path("journals")


def test_training_goes_on_through_an_outage_and_everything_arrives(proxy, remote, name, caplog):
    proxy.rule = lambda request: Reply(500)
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score", offline=False)
    report_scores(tracker, [1, 2])
    wait_for(lambda: any("is not answering" in message for message in warnings(caplog)))
    assert not runs(remote, name)

    proxy.rule = lambda request: time.sleep(0.1)
    wait_for(lambda: remote.search_model_versions(f"name = '{name}'"))  # While training runs.
    proxy.rule = lambda request: DROP
    report_scores(tracker, [3], first_iteration=3)
    seen = len(proxy.requests)
    wait_for(lambda: len(proxy.requests) > seen + 2)
    proxy.rule = lambda request: None
    finish(tracker)
    assert history(remote, runs(remote, name)[0], "score") == [(1, 1), (2, 2), (3, 3)]
    assert sorted(scores(remote, name)) == [1, 2, 3]
    assert len(warnings(caplog)) == 1
    assert not list(JOURNALS.iterdir())
    assert not senders()


def test_a_drain_that_times_out_shows_what_is_left_and_how_to_send_it(proxy, remote, name, caplog):
    hung = threading.Event()
    proxy.rule = lambda request: hung.wait(60) and DROP
    tracker = open_tracker(
        proxy.url, experiment_name=name, metric="score", offline=False, drain_timeout=0.2
    )
    report_scores(tracker, [1])
    wait_for(lambda: proxy.requests)
    tracker.end_trial("a", "FINISHED")
    tracker.close("FINISHED")
    (message,) = warnings(caplog)
    assert "1 of them checkpoints" in message
    assert message.endswith(f"rl-tracking sync {tracker.journal.folder}")
    assert not senders()
    proxy.rule = lambda request: None
    hung.set()
    send(JOURNALS)
    assert scores(remote, name) == [1]


def test_retry_after_is_honoured(proxy, remote, name):
    def batches():
        sent = (request for request in proxy.requests if "log-batch" in request.path)
        return [request for request in sent if b"model_id" not in request.body]  # The other lane's

    busy = Reply(429, headers={"Retry-After": "1"})
    proxy.rule = lambda request: busy if batches() == [request] else None
    write_sweep(proxy.url, [1], experiment_name=name)
    send(JOURNALS)
    refused, again = batches()[:2]
    assert again.time - refused.time >= 1
    assert scores(remote, name) == [1]


def test_a_backlog_gets_through_a_server_that_fails_every_tenth_request(proxy, remote, name):
    proxy.rule = lambda request: Reply(429) if len(proxy.requests) % 10 == 0 else None
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score", keep_top_k=1)
    for index in range(8):
        tracker.start_trial(trial(f"t{index}"))
        report(tracker, {"training_iteration": 1, "score": index}, f"t{index}")
    finish(tracker)
    send(JOURNALS, stall_timeout=20)
    assert [run.info.status for run in runs(remote, name)] == ["FINISHED"] * 9
    assert scores(remote, name) == [7]


def test_a_busy_database_and_a_refused_run_set_nothing_aside(proxy, remote, name):
    journal = write_sweep(proxy.url, [1], experiment_name=name)
    proxy.rule = lambda request: INVALID if "runs/create" in request.path else None
    assert drain(journal) == Outcome(delivered=False, rejected=0)
    busy = iter([Reply(400, "BAD_REQUEST", message="QueuePool limit of size 5 reached")])
    proxy.rule = lambda request: next(busy, None) if b'"best_score"' in request.body else None
    assert drain(journal) == Outcome(delivered=True, rejected=0)
    assert scores(remote, name) == [1]


def test_a_dead_server_keeps_the_journal(caplog):
    journal = write_sweep(f"http://me:hunter2@127.0.0.1:{free_port()}", [1])
    before = journal.events_left()
    assert not drain(journal, stall_timeout=0.8).delivered
    assert journal.events_left() == before
    assert "hunter2" not in caplog.text + (journal.folder / "journal.json").read_text()


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_credential_is_reported_at_once_and_nothing_is_lost(
    proxy, remote, name, caplog, monkeypatch, status
):
    proxy.rule = lambda r: (
        None if r.headers.get("Authorization") == "Bearer good" else Reply(status)
    )
    journal = write_sweep(proxy.url, [1], experiment_name=name)
    assert not drain(journal, stall_timeout=1000).delivered
    assert "MLFLOW_TRACKING_TOKEN" in warnings(caplog)[0]
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "good")
    send(JOURNALS)
    assert scores(remote, name) == [1]


@pytest.mark.parametrize("refusal", [INVALID, Reply(413)])
def test_batches_are_split_to_the_servers_limit(proxy, remote, name, refusal):
    proxy.rule = lambda request: refusal if len(request.json.get("metrics", ())) > 250 else None
    tracker = open_tracker(proxy.url, experiment_name=name, keep_top_k=0)
    for iteration in range(1, 5):
        report(tracker, {"training_iteration": iteration, "m": dict.fromkeys(range(499), 1.0)})
    finish(tracker)
    assert send(JOURNALS)[0].rejected == 0
    sizes = [len(request.json.get("metrics", ())) for request in proxy.requests]
    assert sum(size for size in sizes if size <= 250) == 2000
    assert sum(size > 250 for size in sizes) == 3  # The limit is learnt once.
    assert len(history(remote, runs(remote, name)[0], "m/498")) == 4


def test_searched_params_go_first_on_a_server_that_takes_200(proxy, remote, name):
    stored = set()

    def limit(request):
        keys = {param["key"] for param in request.json.get("params", ())}
        if len(stored | keys) > 200:
            return INVALID
        stored.update(keys)

    proxy.rule = limit
    config = {f"p{index}": index for index in range(210)} | {"z_lr": 0.1}
    finish(open_tracker(proxy.url, trial(config=config, searched=["z_lr"]), experiment_name=name))
    assert send(JOURNALS)[0].rejected == 11
    (run,) = runs(remote, name)
    assert (len(run.data.params), run.data.params["z_lr"]) == (200, "0.1")
    assert [item.path for item in remote.list_artifacts(run.info.run_id)] == ["config.json"]


def test_what_is_rejected_is_set_aside_blocks_nothing_and_can_be_sent_later(
    proxy, remote, name, caplog
):
    def reject(request):
        is_bad = b'"bad"' in request.body or (
            "versions/create" in request.path and b'"1.0"' in request.body
        )
        return INVALID if is_bad else None

    proxy.rule = reject
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score")
    for iteration in (1, 2):
        report(tracker, {"training_iteration": iteration, "score": iteration, "bad": 7})
    finish(tracker)
    assert send(JOURNALS)[0].rejected == 3
    (run,), (aside,) = runs(remote, name), JOURNALS.iterdir()
    assert (run.info.status, scores(remote, name)) == ("FINISHED", [2])
    assert any("'bad'" in message and aside.name in message for message in warnings(caplog))
    assert "MLflow rejected the checkpoint" in (aside / "reasons.txt").read_text()

    proxy.rule = lambda request: None
    drain(Journal(aside))
    assert history(remote, run, "bad") == [(1, 7), (2, 7)]
    assert scores(remote, name) == [2, 1]


@pytest.mark.oldest
def test_a_registry_with_no_stages_plain_tag_names_and_no_logged_models(proxy, remote, name):
    def hosted(request):
        if "logged-models" in request.path or "transition-stage" in request.path:
            return Reply(404, "ENDPOINT_NOT_FOUND")
        if "model-versions" in request.path:
            tags = [tag["key"] for tag in request.json.get("tags", ())]
            if not all(re.fullmatch(r"\w+", key) for key in [*tags, request.json.get("key", "k")]):
                return INVALID
            return INVALID if "tags." in request.path else None

    proxy.rule = hosted
    write_sweep(proxy.url, [1, 2], experiment_name=name)
    assert send(JOURNALS)[0].rejected == 0
    promote(name, "Production", version=1, tracking_uri=proxy.url)
    promote(name, "Production", tracking_uri=proxy.url)
    rollback(name, "Production", tracking_uri=proxy.url)
    assert [version.stage for version in read_versions(remote, name)] == [None, None]
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 2
    assert weights(f"models:/{name}@production", proxy.url)["score"] == 1
    model = Path(load_checkpoint(f"models:/{name}/1", tracking_uri=proxy.url).path).parent
    assert re.search(r"signature:\s+inputs:.*outputs:", (model / "MLmodel").read_text(), re.S)


def test_an_upload_holds_up_no_metric_and_a_displaced_checkpoint_is_not_sent(proxy, remote, name):
    go_on = threading.Event()
    proxy.rule = lambda request: (request.method == "PUT" and go_on.wait(100) and None) or None
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score", keep_top_k=1)
    report_scores(tracker, [1, 2, 3])
    finish(tracker)
    assert len(list(JOURNALS.rglob("weights.json"))) == 1
    sender = threading.Thread(target=drain, args=[tracker.journal])
    sender.start()
    try:
        wait_for(lambda: [r for r in runs(remote, name) if r.data.metrics.get("score") == 3])
    finally:
        go_on.set()
        sender.join()
    assert sum(request.path.endswith("weights.json") for request in proxy.requests) == 1
    assert scores(remote, name) == [3]


def test_two_sweeps_at_once_leave_the_better_one_staged(proxy, server, remote, name):
    """The worse sweep decides first, and its write lands last."""
    write_sweep(server, [9], experiment_name=name, journal_dir="better")
    write_sweep(proxy.url, [5], experiment_name=name, journal_dir="worse")

    def overtake(request):
        if "registered-models/alias" in request.path and list(Path("better").iterdir()):
            send(Path("better"))

    proxy.rule = overtake
    send(Path("worse"))
    staged = [(v.score, v.stage, v.aliases) for v in read_versions(remote, name)]
    assert staged == [(5, None, ()), (9, "Staging", ("staging",))]


def test_a_request_that_the_server_timed_out_is_sent_again(proxy, remote, name, caplog):
    timeouts = [Reply(408)] * 2
    proxy.rule = lambda r: timeouts.pop() if timeouts and "log-batch" in r.path else None
    (outcome,) = send(write_sweep(proxy.url, [1, 2], experiment_name=name).folder)
    assert not timeouts
    assert not outcome.rejected
    assert history(remote, runs(remote, name)[0], "score") == [(1, 1), (2, 2)]
    assert not warnings(caplog)


def test_the_registry_is_not_asked_during_the_first_search_for_runs(proxy, name):
    """The two together can break a server of MLflow 3.19 that has just started."""
    searched, too_early = threading.Event(), []

    def search_slowly(request):
        if request.path.endswith("runs/search") and not searched.wait(0.5):
            searched.set()
        elif "registered-models" in request.path and not searched.is_set():
            too_early.append(request.path)

    proxy.rule = search_slowly
    sending = Drain(write_sweep(proxy.url, [1], experiment_name=name), draw=draw_nothing)
    with ThreadPoolExecutor(1) as driver:
        rival = driver.submit(sending.fetch_rival, RivalRequest(None, {}, [], "rival"))
        assert sending.run().delivered
    assert rival.result() == Rival(name)
    assert not too_early


@pytest.fixture
def impatient_sqlite():
    """MLflow has SQLite wait 20 s for a lock, whatever the URI says."""

    def shorten(connection, cursor, statement, parameters, context, many):
        return statement.replace("busy_timeout = 20000", "busy_timeout = 100"), parameters

    event.listen(Engine, "before_cursor_execute", shorten, retval=True)
    yield
    event.remove(Engine, "before_cursor_execute", shorten)


def test_a_busy_database_is_waited_for(store, client, impatient_sqlite, caplog):
    journal = write_sweep(store, [1, 2])
    with closing(sqlite3.connect("mlflow.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with following(journal):
            wait_for(lambda: warnings(caplog))
            other.rollback()
    assert "database is locked" in warnings(caplog)[0]
    assert "not answering" in warnings(caplog)[0]
    assert history(client, runs(client)[0], "score") == [(1, 1), (2, 2)]
    assert not list(journal.folder.parent.iterdir())
