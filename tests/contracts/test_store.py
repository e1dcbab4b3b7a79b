"""What `store/_mlflow_internals.py` relies on, and what happens without each of those names."""

import inspect
import sys
import threading
from http.client import HTTPConnection
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.tracking import fluent

from rl_tracking.store import _mlflow_internals as internals
from rl_tracking.store import connect, watching_replies

pytestmark = pytest.mark.oldest


def test_a_client_reads_the_whole_model_in__raise_if_prompt(store, client):
    assert "get_registered_model" in inspect.getsource(MlflowClient._raise_if_prompt)
    assert "_raise_if_prompt" in inspect.getsource(MlflowClient.set_model_version_tag)
    assert "_raise_if_prompt" not in vars(MlflowClient(store, store))  # Only ours lack the check.


def test_a_client_has_its_registry_in__registry_uri(store, monkeypatch):
    monkeypatch.setattr("mlflow.tracking._model_registry.utils._registry_uri", "sqlite:///other.db")
    assert internals.new_client(store, None)[1] == "sqlite:///other.db"


def test_a_clients_database_is_closed_through__tracking_client(store):
    client = MlflowClient(store, store)
    client.search_experiments()
    assert client._tracking_client.store.engine.pool.checkedin()
    internals.close_database(client)
    assert not client._tracking_client.store.engine.pool.checkedin()
    internals.close_database(object())


def test_set_experiment_is_kept_in__active_experiment_id(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    monkeypatch.setattr(fluent, "_active_experiment_id", None)
    chosen = mlflow.set_experiment("chosen").experiment_id
    with internals.lending_experiment("77"):
        pass
    assert internals.active_experiment_id() == chosen
    monkeypatch.delattr(fluent, "_active_experiment_id")
    assert internals.active_experiment_id() is None


def test_every_threads_runs_are_kept_in__active_run_stack(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    opened, seen = threading.Event(), threading.Event()

    def train():
        with mlflow.start_run(experiment_id="0"):
            opened.set()
            seen.wait(60)

    thread = threading.Thread(target=train)
    thread.start()
    is_seen = opened.wait(60) and internals.any_thread_has_a_run()
    seen.set()
    thread.join()
    assert is_seen and not internals.any_thread_has_a_run()
    monkeypatch.delattr(fluent, "_active_run_stack")
    assert not internals.any_thread_has_a_run()


def test_the_global_store_is_in__tracking_uri_and__registry_uri_and_is_given_back():
    before = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
    with internals.lending_uris("sqlite:///runs.db", "sqlite:///models.db"):
        assert mlflow.get_tracking_uri() == "sqlite:///runs.db"
        assert mlflow.get_registry_uri() == "sqlite:///models.db"
    assert (mlflow.get_tracking_uri(), mlflow.get_registry_uri()) == before


def test_get_artifact_repository_takes_our_store_and_deletes():
    served = internals.artifact_repository("mlflow-artifacts:/1/run", "http://127.0.0.1:1")
    assert served.artifact_uri.startswith("http://127.0.0.1:1/api/2.0/mlflow-artifacts/")
    Path("files/old").mkdir(parents=True)
    files = internals.artifact_repository(str(Path("files").absolute()), "sqlite:///unused.db")
    files.delete_artifacts("old")
    assert not list(Path("files").iterdir())


def test_http_request_asks_once_with_get_default_host_creds(proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "mine")
    assert internals.ask_server_once(proxy.url, 30).status_code == 200
    assert [request.headers["Authorization"] for request in proxy.requests] == ["Bearer mine"]


def test_without_http_request_a_server_is_not_probed(proxy, monkeypatch):
    with monkeypatch.context() as patch:
        MlflowClient(proxy.url, proxy.url)
        patch.setitem(sys.modules, "mlflow.utils.rest_utils", None)
        client = connect(proxy.url, proxy.url)
    assert not proxy.requests
    assert client.get_experiment("0").name == "Default"


@pytest.mark.parametrize(
    "name",
    [
        "databricks_utils.get_databricks_host_creds",
        "databricks_utils.get_databricks_env_vars",
        "rest_utils.verify_rest_response",
    ],
)
def test_databricks_is_asked_through(name):
    module, function = name.split(".")
    assert callable(getattr(sys.modules[f"mlflow.utils.{module}"], function))


def test_without_those_databricks_names_no_user_and_lends_no_login(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow.utils.databricks_utils", None)
    assert internals.databricks_user("databricks") is None
    assert internals.databricks_login("databricks") == {}


def test_replies_are_watched_only_while_a_journal_is_sent():
    original = HTTPConnection.getresponse
    with watching_replies():
        assert HTTPConnection.getresponse is not original
    assert HTTPConnection.getresponse is original


def test_a_bar_is_drawn_by_set_pbar_and_one_of_bytes_has_a_unit(monkeypatch):
    from mlflow.utils.file_utils import ArtifactProgressBar as Bar

    drawn = []
    monkeypatch.setattr(Bar, "set_pbar", draw := lambda bar: drawn.append(bar.desc))
    monkeypatch.delenv("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", raising=False)
    first, second = internals.hiding_file_counts(), internals.hiding_file_counts()
    first.__enter__()
    with second:  # Threads end their downloads in any order.
        first.__exit__(None, None, None)
        Bar.files("many files", 40)
        Bar.chunks(10**6, "a small file", 10**5)
        Bar.chunks(10**9, "a large file", 10**5)
    assert drawn == ["a large file"] and Bar.set_pbar is draw

    monkeypatch.delattr(Bar, "set_pbar")
    with internals.hiding_file_counts():
        assert not hasattr(Bar, "set_pbar")
