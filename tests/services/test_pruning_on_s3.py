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


@pytest.fixture(scope="module")
def url(s3, new_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruning")
    arguments = "--artifacts-destination", "s3://bucket"
    with mlflow_server(folder, new_store(folder), *arguments, env=s3.environment) as url:
        yield url


@pytest.fixture(params=["s3://bucket", "mlflow-artifacts:"], ids=["direct", "through a server"])
def uri(request, url, s3, name, monkeypatch):
    """A store whose experiment `name` keeps its files in the bucket's folder `name`."""
    for variable, value in s3.environment.items():
        monkeypatch.setenv(variable, value)
    connect(url).create_experiment(name, f"{request.param}/{name}")
    with proxy_to(url) as proxy:
        proxy.rule = without_logged_models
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
        log_model("checkpoint", folder, run_id=run_id, registered_model_name=name, tracking_uri=uri)
    client.log_artifact(run_id, str(Path("checkpoint/weights.json").rename("model.txt")))

    command_here("prune", name, "--keep", "1", "--yes", "--tracking-uri", uri)

    assert weights(f"models:/{name}/2", uri) == "model_final"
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
