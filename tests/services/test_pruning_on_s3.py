"""In a bucket, `model` is a prefix of `model_final`, and MLflow 3.1 deletes by prefix."""

from pathlib import Path

import pytest
from pyarrow.fs import FileSelector

from rl_tracking import log_model
from rl_tracking.store import connect
from tests.support.journals import command_here, following
from tests.support.proxy import proxy_to, without_logged_models
from tests.support.servers import mlflow_server, wait_for
from tests.support.sweeps import (
    files_under,
    finish,
    open_tracker,
    report_scores,
    runs,
    scores,
    weights,
)

pytestmark = pytest.mark.services


@pytest.fixture(params=["direct", "through a server"])
def uri(request, s3, store, name, tmp_path, monkeypatch):
    """A store whose experiment `name` keeps its files in the bucket's folder `name`."""
    for variable, value in s3.environment.items():
        monkeypatch.setenv(variable, value)
    place, is_direct = f"s3://bucket/{name}", request.param == "direct"
    server = mlflow_server(tmp_path, store, "--artifacts-destination", place)
    with server as url, proxy_to(url) as proxy:
        proxy.rule = without_logged_models
        connect(url).create_experiment(name, place if is_direct else None)
        yield proxy.url


def folders_with_weights(s3, name):
    found = s3.filesystem.get_file_info(FileSelector(f"bucket/{name}", recursive=True))
    return sorted(info.path.split("/")[-3] for info in found if info.base_name == "weights.json")


def test_only_a_versions_own_files_go(uri, s3, name):
    client = connect(uri)
    run_id = client.create_run(client.get_experiment_by_name(name).experiment_id).info.run_id
    Path("checkpoint").mkdir()
    for folder in ("model", "model_final"):
        Path("checkpoint/weights.json").write_text(f'"{folder}"')
        log_model("checkpoint", folder, run_id=run_id, registered_model_name="m", tracking_uri=uri)
    client.log_artifact(run_id, str(Path("checkpoint/weights.json").rename("model.txt")))

    command_here("prune", "m", "--keep", "1", "--yes", "--tracking-uri", uri)

    assert weights("models:/m/2", uri) == "model_final"
    left = {path.split("/")[0] for path in files_under(client, client.get_run(run_id))}
    assert left == {"model_final", "model.txt"}


def test_a_sweep_prunes_only_its_own_files(uri, s3, name):
    client = connect(uri)
    tracker = open_tracker(uri, experiment_name=name, metric="score", keep_top_k=1)
    with following(tracker.journal):
        report_scores(tracker, [1])
        (run,) = wait_for(lambda: runs(client, name))
        wait_for(lambda: client.search_model_versions(f"name = '{name}'"))
        (first,) = folders_with_weights(s3, name)
        Path("notes.txt").write_text("mine")
        client.log_artifact(run.info.run_id, "notes.txt", f"checkpoints/{first}_notes")
        report_scores(tracker, [2], first_iteration=2)
        finish(tracker)
    assert scores(client, name) == [2]
    (kept,) = folders_with_weights(s3, name)
    assert kept != first and f"checkpoints/{first}_notes/notes.txt" in files_under(client, run)
