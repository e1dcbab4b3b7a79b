"""Checkpoints as logged models, and on servers that have none."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from rl_tracking import ArgumentError, NotFoundError, load_checkpoint, log_model, promote
from rl_tracking.registry._folded_tags import folded, unfolded
from rl_tracking.registry._versions import read_versions
from rl_tracking.store import connect, logged_model_id
from tests.support.journals import send
from tests.support.proxy import LOSE_REPLY, Reply
from tests.support.servers import mlflow_server
from tests.support.sweeps import finish, open_tracker, report_scores, runs, trial, warnings, weights

JOURNALS = Path("journals")


def sweep(uri, name="toy", scores=(1, 2, 3), between=lambda: None):
    info = trial(config={"lr": 0.1}, searched=["lr"])
    tracker = open_tracker(uri, info, experiment_name=name, metric="score", keep_top_k=2)
    for iteration, score in enumerate(scores, 1):
        report_scores(tracker, [score], first_iteration=iteration)
        send(JOURNALS)
        between()
    finish(tracker)
    send(JOURNALS)


def models(client, name="toy"):
    by_score = [{"field_name": "metrics.`registered/score`", "ascending": False}]
    experiment = client.get_experiment_by_name(name).experiment_id
    return client.search_logged_models([experiment], order_by=by_score)


@pytest.mark.oldest
def test_they_are_ranked_pruned_and_outlive_their_run(store, client, monkeypatch):
    from mlflow.cli import gc

    sweep(store)
    best, second = models(client)
    assert [(m.metrics[0].value, m.params, m.status) for m in (best, second)] == [
        (score, {"lr": "0.1"}, "READY") for score in (3, 2)
    ]
    assert json.loads(best.tags["mlflow.modelVersions"]) == [{"name": "toy", "version": "3"}]
    assert {path.name for path in Path("mlruns/1/models").iterdir()} == {
        best.model_id,
        second.model_id,
    }
    assert len(client.get_model_version("toy", "3").tags) <= 13

    (run,) = runs(client)
    address = f"runs:/{run.info.run_id}/checkpoints/{best.name}"
    with pytest.raises(NotFoundError, match="by its version, as models:/NAME/3"):
        load_checkpoint(address, tracking_uri=store)

    promote("toy", "Production", tracking_uri=store)
    client.delete_run(run.info.run_id)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    done = CliRunner().invoke(gc, ["--backend-store-uri", store], catch_exceptions=False)
    assert run.info.run_id in done.output
    assert weights("models:/toy/Production", store)["score"] == 3


@pytest.mark.parametrize(
    "reply", [Reply(404, "ENDPOINT_NOT_FOUND"), Reply(403, "PERMISSION_DENIED")]
)
def test_a_server_without_them_keeps_the_files_on_the_run(proxy, remote, name, caplog, reply):
    proxy.rule = lambda request: reply if "logged-models" in request.path else None
    sweep(proxy.url, name)
    versions = read_versions(remote, name)
    assert [version.score for version in versions] == [2, 3]
    assert len(remote.list_artifacts(versions[0].run_id, "checkpoints")) == 2
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 3
    path = remote.list_artifacts(versions[1].run_id, "checkpoints")[1].path
    assert weights(f"runs:/{versions[1].run_id}/{path}", proxy.url)["score"] == 3
    assert not models(remote, name) and not warnings(caplog)


def test_log_model_stores_its_files_once_and_under_a_name_that_is_free(store, client):
    Path("checkpoint").mkdir()
    Path("checkpoint/weights.json").write_text('{"score": 4}')
    logged = log_model("checkpoint", registered_model_name="mine", tracking_uri=store)
    assert logged.model_uri == "models:/mine/1"
    assert len(list(Path("mlruns").rglob("weights.json"))) == 1

    same_run = {"run_id": logged.run_id, "tracking_uri": store}
    plain = log_model("checkpoint", "plain", **same_run)
    assert plain.model_uri == f"runs:/{logged.run_id}/plain"
    assert weights(logged.model_uri, store) == weights(plain.model_uri, store) == {"score": 4}
    for taken in ("model", "plain"):
        with pytest.raises(ArgumentError, match="Pass another name"):
            log_model("checkpoint", taken, registered_model_name="mine", **same_run)


@pytest.mark.oldest
def test_a_lost_reply_makes_no_twin_and_a_model_that_is_registered_again_stays(proxy, remote, name):
    def is_creation(request):
        return request.method == "POST" and request.path.endswith("/logged-models")

    def register_the_first_elsewhere():
        if len(versions := read_versions(remote, name)) == 1:
            remote.create_registered_model(f"{name}-theirs")
            model_id = logged_model_id(versions[0].source)
            remote.create_model_version(f"{name}-theirs", f"models:/{model_id}", model_id=model_id)

    proxy.rule = lambda r: LOSE_REPLY if list(filter(is_creation, proxy.requests)) == [r] else None
    sweep(proxy.url, name, (1, 2, 3, 4), register_the_first_elsewhere)
    assert [model.metrics[0].value for model in models(remote, name)] == [4, 3, 1]
    assert weights(f"models:/{name}-theirs/1", proxy.url)["score"] == 1


def test_folding_keeps_every_tag_within_the_limit():
    tags = {"score": "1", "rl_tracking_task": '"' * 4000, "score_actions": "greedy"}
    stored = folded(tags, {})
    assert unfolded(stored) == tags and "score_actions" not in stored
    assert max(map(len, stored.values())) <= 5000
    assert folded(tags, tags) == tags  # As an earlier version has them
    assert unfolded({"rl_tracking_details": "edited", "score": "1"}) == {"score": "1"}


def check_a_sweep_on_files(uri, name, caplog):
    sweep(uri, name)
    assert not warnings(caplog)
    promote(name, "Production", version=2, tracking_uri=uri)
    assert [each.stage for each in read_versions(connect(uri), name)] == ["Production", "Staging"]
    assert weights(f"models:/{name}/Staging", uri)["score"] == 3


@pytest.mark.oldest
def test_a_file_store_that_is_also_the_global_one_moves_stages(caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := Path("mlruns").absolute().as_uri())
    check_a_sweep_on_files(uri, "toy", caplog)


@pytest.mark.oldest
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_no_thread_reads_what_another_has_half_written_to_a_file_store(monkeypatch, scheme):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = connect(f"{scheme}{Path('mlruns').absolute()}", create=True)
    run_id = client.create_run(client.create_experiment("toy"), tags={"note": "whole"}).info.run_id
    client.create_registered_model("toy", {"note": "whole"})

    def write():
        for _ in range(100):
            client.set_tag(run_id, "note", "whole")
            client.set_registered_model_tag("toy", "note", "whole")

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        for _ in range(100):
            assert client.get_run(run_id).data.tags["note"] == "whole"
            assert client.get_registered_model("toy").tags["note"] == "whole"
        writing.result()


@pytest.mark.slow
@pytest.mark.oldest
def test_a_server_with_a_file_store_moves_stages_wherever_its_artifacts_are(tmp_path, caplog):
    allowed = {"MLFLOW_ALLOW_FILE_STORE": "true"}
    with mlflow_server(tmp_path, tmp_path / "mlruns", env=allowed) as url:
        check_a_sweep_on_files(url, "served", caplog)
        assert [model.metrics[0].value for model in models(connect(url), "served")] == [3, 2]
        connect(url).create_experiment("local", str(tmp_path / "artifacts"))
        check_a_sweep_on_files(url, "local", caplog)
