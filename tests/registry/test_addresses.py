"""Dead and mistyped stores. MLflow alone would wait for minutes, and these tests time out."""

import socket
from pathlib import Path

import pytest
from click.testing import CliRunner
from mlflow.exceptions import MlflowException

from rl_tracking import (
    ArgumentError,
    MLflowRLCallback,
    RLTrackingError,
    list_models,
    load_best_model,
)
from rl_tracking.cli import main
from rl_tracking.store import check_uri
from tests.support.journals import command
from tests.support.proxy import INVALID, Reply
from tests.support.servers import free_port
from tests.support.sweeps import write_sweep
from tests.support.tune_folders import scored, write_trial

pytestmark = pytest.mark.timeout(55, func_only=True)


@pytest.fixture
def hung():
    """A port that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("127.0.0.1:5000", "http://127.0.0.1:5000"),
        ("localhost", "http://localhost:5000"),
        ("localhost:5000/mlflow", "http://localhost:5000/mlflow"),
        ("http:/127.0.0.1:5000", "http://127.0.0.1:5000"),
        ("http://127.0.0.1:5000\n", "http://127.0.0.1:5000"),
        ("http://127.0.0.1:5000/#/experiments/1", "http://127.0.0.1:5000"),
        ("sqlite://x.db", "sqlite:///x.db"),
        ("mlflow.db", "sqlite:///mlflow.db"),
    ],
)
def test_a_mistyped_uri_names_the_one_that_was_meant(typed, meant):
    for use in (MLflowRLCallback, lambda uri: load_best_model("toy", tracking_uri=uri)):
        with pytest.raises(ArgumentError, match=f"Write '{meant}'"):
            use(typed)
    check_uri(meant)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "uri", ["databricks", "databricks://me", "mlruns", r"C:\mlruns", "file:///a", "sqlite:////a.db"]
)
def test_other_uris_are_left_to_mlflow(uri):
    assert MLflowRLCallback(uri)._options.tracking_uri == uri


@pytest.mark.oldest
def test_a_loader_gives_up_on_a_closed_port_with_an_error_of_both_kinds():
    uri = f"http://me:hunter2@127.0.0.1:{free_port()}"
    with pytest.raises(RLTrackingError, match="`mlflow server` is running") as caught:
        load_best_model("toy", "Staging", tracking_uri=uri)
    assert isinstance(caught.value, MlflowException)
    assert "hunter2" not in str(caught.value)


def test_so_it_does_on_a_dead_registry_or_database(store):
    with pytest.raises(RLTrackingError, match="is not answering"):
        list_models("toy", tracking_uri=store, registry_uri=f"http://127.0.0.1:{free_port()}")
    with pytest.raises(RLTrackingError, match="cannot be opened"):
        list_models("toy", tracking_uri=f"postgresql+psycopg2://me@127.0.0.1:{free_port()}/db")


@pytest.mark.parametrize(("status", "cause"), [(502, "HTTP 502"), (404, "not an MLflow server")])
def test_and_on_something_else_that_answers(proxy, status, cause):
    proxy.rule = lambda request: Reply(status)
    with pytest.raises(RLTrackingError, match=cause):
        list_models("toy", tracking_uri=proxy.url)


@pytest.mark.parametrize("reply", [Reply(401), Reply(403, "PERMISSION_DENIED"), INVALID])
def test_a_command_names_the_credentials_only_when_they_are_refused(proxy, reply):
    proxy.rule = lambda request: reply
    outcome = CliRunner().invoke(main, ["list", "--tracking-uri", proxy.url])
    assert outcome.exit_code == 1
    assert ("MLFLOW_TRACKING_TOKEN" in outcome.output) == (reply is not INVALID)


@pytest.mark.slow
def test_import_gives_up_on_a_hung_server(hung):
    write_trial(Path("old/trial"), scored([1]))
    arguments = ("--experiment", "toy", "--timeout", "5", "--tracking-uri", hung)
    assert "nothing came in 5 s" in command("import", "old", *arguments, code=1)


@pytest.mark.slow
def test_sync_gives_up_on_a_hung_server_once_for_all_its_journals(hung):
    for _ in range(8):
        write_sweep(hung, [1])
    printed = command("sync", "journals", code=1)
    assert "Check the address" in printed
    assert printed.count("not tried") == 7
