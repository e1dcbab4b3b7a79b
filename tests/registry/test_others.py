"""The registry stays right while others copy, promote and delete."""

import itertools
import threading
from pathlib import Path

import pytest
from mlflow import MlflowClient

from rl_tracking import NotFoundError, load_best_model, promote, rollback, stage_history
from rl_tracking.delivery.sender import _registrar
from rl_tracking.registry._versions import read_versions
from tests.support.journals import following, send
from tests.support.proxy import INVALID, Reply, without_logged_models
from tests.support.servers import wait_for
from tests.support.sweeps import (
    finish,
    open_tracker,
    report_scores,
    warnings,
    weights,
    write_sweep,
)

pytestmark = pytest.mark.slow

JOURNALS = Path("journals")


def sweep(uri, name="toy", **options):
    """A function that gives a running sweep its next score, and sends it."""
    tracker, iterations = (
        open_tracker(uri, experiment_name=name, metric="score", **options),
        itertools.count(1),
    )

    def score(value):
        report_scores(tracker, [value], first_iteration=next(iterations))
        send(JOURNALS)

    return tracker, score


def once(proxy, is_the_moment, action):
    """Do something just before one request reaches the server."""

    def rule(request):
        if is_the_moment(request):
            proxy.rule = lambda request: None
            action()

    proxy.rule = rule


@pytest.mark.oldest
@pytest.mark.parametrize("target", ["released", "toy"])
def test_a_copy_loads_after_its_original_falls_out(store, client, target):
    tracker, score = sweep(store, keep_top_k=1)
    score(1)
    copy = (
        MlflowClient(store, store)
        ._get_registry_client()
        .copy_model_version(client.get_model_version("toy", "1"), target)
    )
    score(2)
    score(3)
    finish(tracker)
    assert weights(f"models:/{target}/{copy.version}", store)["score"] == 1
    assert [version.score for version in read_versions(client, "toy") if not version.is_copy] == [3]
    assert len(list(Path("mlruns").rglob("weights.json"))) == 2
    assert list(stage_history(target, tracking_uri=store).version) == (
        [4] if target == "toy" else []
    )


@pytest.mark.parametrize("knows_like", [True, False])
def test_files_stay_for_a_copy_of_a_copy_and_for_a_version_made_from_the_run(
    proxy, server, remote, name, knows_like
):
    def rule(request):
        if "LIKE" in request.path and not knows_like:
            return INVALID
        return without_logged_models(request)

    proxy.rule = rule
    tracker, score = sweep(proxy.url, name, keep_top_k=2)
    score(1)
    score(2)
    first, second = read_versions(remote, name)
    remote.create_registered_model(theirs := f"{name}-theirs")
    for source in (first.uri, f"models:/{theirs}/1"):
        remote.create_model_version(theirs, source, first.run_id)
    remote.delete_model_version(theirs, "1")
    path = second.source.partition("/artifacts/")[2]
    remote.create_model_version(theirs, f"runs:/{second.run_id}/{path}", second.run_id)
    for value in (3, 4, 5):
        score(value)
    finish(tracker)
    assert [version.score for version in read_versions(remote, name)] == [4, 5]
    assert len(remote.list_artifacts(first.run_id, "checkpoints")) == 4
    assert weights(f"models:/{theirs}/2", server)["score"] == 1


@pytest.mark.parametrize("moment", ["model-versions/set-tag", "model-versions/delete"])
def test_a_promotion_between_prunings_look_and_its_deletion(proxy, server, name, moment):
    tracker, score = sweep(proxy.url, name, keep_top_k=1)
    score(1)
    promotions = []
    once(
        proxy,
        lambda request: request.path.endswith(moment) and request.json["version"] == "1",
        lambda: promotions.append(promote(name, "Production", version=1, tracking_uri=server)),
    )
    score(2)
    score(3)
    finish(tracker)
    assert weights(f"models:/{name}/Production", server)["score"] == 1
    (promotion,) = promotions
    assert list(stage_history(name, "Production", tracking_uri=server).version) == [
        promotion.version
    ]
    assert promotion.version == (1 if "tag" in moment else 3)


@pytest.mark.parametrize("stage", ["Production", "champion"])
@pytest.mark.parametrize(("moment", "winner"), [("alias", 2), ("record", 3)])
def test_two_promotions_at_once(proxy, server, remote, name, stage, moment, winner):
    send(write_sweep(server, [1, 2, 3], experiment_name=name, stage=None).folder)
    promote(name, stage, version=1, tracking_uri=server)

    def is_the_moment(request):
        sign = b'"alias"' if moment == "alias" else b"stage_move_"
        return request.method == "POST" and sign in request.body

    once(proxy, is_the_moment, lambda: promote(name, stage, version=3, tracking_uri=server))
    promote(name, stage, version=2, tracking_uri=proxy.url)
    versions = read_versions(remote, name)
    assert [version.number for version in versions if version.aliases] == [winner]
    in_production = [version.number for version in versions if version.stage == "Production"]
    assert in_production == ([winner] if stage == "Production" else [])
    moves = stage_history(name, stage, tracking_uri=server)
    assert list(moves.version) == [1, 5 - winner, winner]
    assert list(moves.previous[1:]) == [1, 5 - winner]
    assert rollback(name, stage, tracking_uri=server).version == 5 - winner


def test_a_promotion_that_fails_leaves_no_record(proxy, server, name):
    send(write_sweep(server, [1], experiment_name=name, stage=None).folder)
    refusal = Reply(403, "PERMISSION_DENIED")
    proxy.rule = lambda r: refusal if r.method == "POST" and b'"alias"' in r.body else None
    with pytest.raises(Exception, match="PERMISSION_DENIED"):
        promote(name, "Production", version=1, tracking_uri=proxy.url)
    assert stage_history(name, tracking_uri=server).empty


@pytest.mark.parametrize("keep", [5, None])
def test_the_next_best_takes_the_stage_of_a_deleted_version(
    store, client, caplog, monkeypatch, keep
):
    monkeypatch.setattr(_registrar, "_WATCH_S", 0)

    def staged():
        return [version.score for version in read_versions(client, "toy") if version.aliases]

    tracker = open_tracker(store, metric="score", keep_top_k=keep)
    with following(tracker.journal):
        report_scores(tracker, [1, 9, 2])
        wait_for(lambda: tracker.journal.is_delivered("files"))
        client.delete_model_version("toy", "2")
        wait_for(lambda: staged() == [2])
        report_scores(tracker, [5], first_iteration=4)  # Not the sweep's best, but the best left
        wait_for(lambda: tracker.journal.is_delivered("files"))
        assert staged() == [5]
        monkeypatch.setattr(_registrar, "_WATCH_S", 1000)
        client.delete_model_version("toy", "4")
        finish(tracker)
    assert staged() == [2]
    assert "takes it: version 3" in warnings(caplog)[0]


@pytest.mark.parametrize("action", ["version", "model", "withdrawal"])
def test_a_stage_that_stays_empty(store, client, caplog, action):
    tracker = open_tracker(store, metric="score", keep_top_k=1)
    with following(tracker.journal):
        report_scores(tracker, [9])
        wait_for(lambda: tracker.journal.is_delivered("files"))
        if action == "version":
            client.delete_model_version("toy", "1")
        elif action == "model":
            client.delete_registered_model("toy")
        else:
            client.transition_model_version_stage("toy", "1", "Archived")
            client.delete_registered_model_alias("toy", "staging")
        finish(tracker)
    with pytest.raises(NotFoundError):
        weights("models:/toy/Staging", store)
    assert ["has been deleted" in text for text in warnings(caplog)] == [True] * (
        action != "withdrawal"
    )


def test_a_sweep_leaves_a_stage_where_a_person_put_it(store, client):
    tracker, score = sweep(store)
    score(1)
    score(9)
    promote("toy", "Staging", version=1, tracking_uri=store)
    score(5)
    finish(tracker)
    send(JOURNALS)
    assert weights("models:/toy/Staging", store)["score"] == 1


def test_a_new_best_a_promotion_and_a_load_read_no_more_of_a_large_model(
    store, client, monkeypatch
):
    """It counts the rows that MLflow loads, which is what grows with the versions."""
    from mlflow.store.model_registry.dbmodels.models import SqlModelVersion
    from sqlalchemy import event

    monkeypatch.setattr("rl_tracking.delivery.sender._descriptions.LARGE_MODEL", 1)
    monkeypatch.setattr("rl_tracking.delivery.sender._descriptions._SMALL_MODEL", 0)
    loaded, lock = [], threading.Lock()

    def note(*_):
        with lock:
            loaded.append(1)

    def rows(value):
        loaded.clear()
        score(value)
        best = client.get_model_version_by_alias("toy", "staging").version
        promote("toy", "champion", version=best, tracking_uri=store)
        assert weights("models:/toy/Staging", store)["score"] == value
        return len(loaded)

    tracker, score = sweep(store, keep_top_k=1)
    event.listen(SqlModelVersion, "load", note)
    try:
        rows(1)
        few = rows(2)
        run_id = read_versions(client, "toy")[0].run_id
        for _ in range(60):
            client.create_model_version("toy", "elsewhere", run_id, tags={"score": "0"})
        assert few <= rows(3) < few + 20
    finally:
        event.remove(SqlModelVersion, "load", note)
    finish(tracker)


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["store", "server"])
def test_a_version_whose_files_are_gone_says_so(request, name, where):
    from rl_tracking.store import connect
    from rl_tracking.store._artifacts import delete_files

    uri = request.getfixturevalue(where)
    send(write_sweep(uri, [1], experiment_name=name).folder)
    client = connect(uri, uri)
    delete_files(client, read_versions(client, name)[0].source)
    with pytest.raises(NotFoundError, match=rf"files of models:/{name}/1 are missing"):
        load_best_model(name, "Staging", tracking_uri=uri)
