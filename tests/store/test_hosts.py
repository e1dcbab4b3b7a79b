"""The hosts that need no plugin, in this process. tests/services/test_hosts.py has them all."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from mlflow.exceptions import RestException

from rl_tracking import ArgumentError, list_models, load_checkpoint, log_model, promote
from rl_tracking.cli import main
from rl_tracking.store import QuotaError, connect, variables_for_a_child
from rl_tracking.store._errors import kind_of
from rl_tracking.store._hosted_client import joined, split_tag
from rl_tracking.tracking import checked_options
from tests.support import hosts
from tests.support.journals import command_here, drain, following
from tests.support.proxy import Reply
from tests.support.servers import wait_for
from tests.support.sweeps import (
    Recorded,
    finish,
    history,
    open_tracker,
    report_scores,
    runs,
    scores,
    trial,
    warnings,
    weights,
    write_sweep,
)


@pytest.fixture
def start(server, monkeypatch):
    """A function that starts an imitation, and logs this process in."""
    from mlflow.utils.rest_utils import get_workspace_client

    def started(kind, *arguments):
        host = stack.enter_context(kind(server, *arguments).running())
        for variable, value in host.environment().items():
            monkeypatch.setenv(variable, value)
        get_workspace_client.cache_clear()  # It keeps the first address that it has seen.
        return host

    with ExitStack() as stack:
        yield started


def follow_the_advice(warning, code=0, **words):
    line = warning.rpartition("run: rl-tracking ")[2]
    for word, meaning in words.items():
        line = line.replace(word, meaning)
    command_here(*shlex.split(line), code=code)


@pytest.mark.oldest
def test_unity_catalog_without_a_model_name_gets_it_from_sync(start, remote, name, caplog):
    host = start(hosts.UnityCatalog)
    options = checked_options(
        tracking_uri="databricks", metric="score", journal_dir="j", offline=True, confirm=False
    )
    tracker = Recorded(options, first := trial(config={"env": name}), "sweep", is_live=True)
    (at_the_start,) = warnings(caplog)
    assert f"model_name='CATALOG.SCHEMA.{name}'" in at_the_start
    tracker.start_trial(first)
    report_scores(tracker, [1, 3, 2])
    finish(tracker)
    assert drain(tracker.journal).rejected == 3
    (run,) = runs(remote, f"/Users/{host.user}/{name}")
    assert len(history(remote, run, "score")) == 3
    assert not any("unity-catalog" in request.path for request in host.proxy.requests)

    advice = warnings(caplog)[-1]
    status = CliRunner().invoke(main, ["status", "j"]).output
    assert advice.rpartition("run: ")[2] in status and status.count("cannot name") == 1
    follow_the_advice(advice, 1)  # With the placeholder, the checkpoints are set aside anew.
    follow_the_advice(advice, **{"CATALOG.SCHEMA": "main.rl"})
    assert weights(f"models:/main.rl.{name}/Staging", "databricks")["score"] == 3
    assert not list(Path("j").iterdir())


def test_log_model_names_the_fix_before_it_uploads(start, tmp_path):
    host = start(hosts.UnityCatalog)
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "weights.json").write_text("{}")
    with pytest.raises(ArgumentError, match=r"CATALOG\.SCHEMA\.my-policy"):
        log_model("checkpoint", registered_model_name="my policy", tracking_uri="databricks")
    assert not host.files


def test_a_version_whose_copy_failed_takes_no_stage_and_is_replaced(start, remote, name):
    host, model, failed = start(hosts.UnityCatalog), f"main.rl.{name}", []

    def first_finalize_fails(request):
        if request.path.endswith("finalize") and not failed:
            failed.append(request)
            return Reply(500, "INTERNAL_ERROR")

    host.fault = first_finalize_fails
    assert drain(write_sweep("databricks", [4], model_name=model)).delivered
    assert [int(each.version) for each in remote.search_model_versions(f"name='{model}'")] == [2]
    assert weights(f"models:/{model}/Staging", "databricks")["score"] == 4


def test_a_full_run_holds_up_nothing_else(start, remote, name, caplog):
    host = start(hosts.WorkspaceRegistry)
    host.most_points = 0
    journal = write_sweep(
        "databricks", [1], experiment_name=name, keep_top_k=0, registry_uri="databricks"
    )
    outcome = drain(journal, stall_timeout=5)
    assert outcome.delivered and outcome.rejected
    (warning,) = warnings(caplog)
    assert "limit of metric steps" in warning
    assert runs(remote, f"/Users/{host.user}/{name}")[0].info.status == "FINISHED"


@pytest.mark.oldest
def test_a_profile_and_a_path_name_the_experiment_and_the_model(start, name, monkeypatch, caplog):
    host = start(hosts.WorkspaceRegistry)
    Path("config").write_text(f"[team]\nhost = {host.url}\ntoken = {host.token}\n")
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(Path("config").absolute()))
    for variable in host.variables():
        monkeypatch.delenv(variable)
    uri = "databricks://team"
    journal = write_sweep(
        uri, [1, 2], experiment_name=f"/Shared/{name}", registry_uri=uri, keep_top_k=1
    )
    assert drain(journal).delivered
    assert load_checkpoint(f"models:/{name}/Staging", tracking_uri=uri, registry_uri=uri)
    assert not warnings(caplog)


@pytest.fixture
def notebook(start, monkeypatch):
    """Databricks, for which this process alone has a login, with the token `handed_out`."""
    from mlflow.legacy_databricks_cli.configure.provider import DatabricksConfig
    from mlflow.utils import databricks_utils

    class Notebook:
        def get_config(self):
            return DatabricksConfig.from_token(host.url, host.handed_out)

    host = start(hosts.UnityCatalog)
    host.handed_out = host.token
    for variable in host.variables():
        monkeypatch.delenv(variable)
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")  # Its own look-up needs a real notebook.
    monkeypatch.setattr(databricks_utils, "_dynamic_token_config_provider", Notebook())
    return host


@pytest.mark.slow
def test_a_notebook_s_token_reaches_the_sender_and_is_renewed(notebook, remote, name, caplog):
    def points():
        trials = runs(remote, f"/Users/{notebook.user}/{name}")
        return [value for run in trials for _, value in history(remote, run, "score")]

    options = {"experiment_name": name, "model_name": f"main.rl.{name}", "metric": "score"}
    tracker = open_tracker("databricks", offline=False, drain_timeout=120, **options)
    report_scores(tracker, [1])
    wait_for(lambda: points() == [1])

    notebook.token = notebook.handed_out = "dapi-second"
    report_scores(tracker, [2], first_iteration=2)
    wait_for(lambda: points() == [1, 2])
    assert not warnings(caplog)

    notebook.token = "dapi-third"  # The notebook learns of this one late.
    report_scores(tracker, [3], first_iteration=3)
    wait_for(lambda: "refuses us" in caplog.text)
    notebook.handed_out = notebook.token
    wait_for(lambda: points() == [1, 2, 3])

    notebook.token = notebook.handed_out = "dapi-last"
    report_scores(tracker, [4], first_iteration=4)
    finish(tracker)
    assert points() == [1, 2, 3, 4] and not list(Path("journals").iterdir())
    assert sorted(scores(remote, f"main.rl.{name}")) == [1, 2, 3, 4]
    assert len(warnings(caplog)) == 1


def test_the_callback_s_token_is_the_one_for_databricks():
    variables = variables_for_a_child("databricks", {"MLFLOW_TRACKING_TOKEN": "dapi-1"})
    assert variables["DATABRICKS_TOKEN"] == "dapi-1"


def test_a_job_s_login_reaches_the_sender_after_start_run(monkeypatch):
    monkeypatch.setenv("AZUREML_RUN_ID", "job_1")
    assert variables_for_a_child("azureml://127.0.0.1/mlflow", {}) == {"MLFLOW_RUN_ID": "job_1"}


@pytest.mark.parametrize("refusal", [Reply(404), Reply(403, "PERMISSION_DENIED")])
def test_without_a_user_s_name_experiments_are_shared(start, remote, name, refusal, caplog):
    start(hosts.UnityCatalog).fault = lambda request: refusal if "scim" in request.path else None
    assert drain(write_sweep("databricks", [1], experiment_name=name, keep_top_k=0)).delivered
    (warning,) = warnings(caplog)
    assert "/Shared" in warning and runs(remote, f"/Shared/{name}")


@pytest.mark.parametrize(
    ("message", "is_full"),
    [
        ("Exceeded the maximum number of params for this run.", True),
        (
            "API request to endpoint /api/2.0/mlflow/runs/log-batch failed with error code 429",
            False,
        ),
        ("Too many requests to log a metric: the limit is 120 per second.", False),
    ],
)
def test_a_full_run_is_told_from_a_busy_server(message, is_full):
    error = RestException({"error_code": "RESOURCE_EXHAUSTED", "message": message})
    assert (kind_of(error) is QuotaError) == is_full


@pytest.mark.parametrize("path", ["/api/v4/projects/7/ml/mlflow", "/behind-a-gateway"])
def test_gitlab_gets_metrics_and_the_checkpoints_go_elsewhere(
    start, remote, store, name, path, caplog, monkeypatch
):
    host = start(hosts.GitLab, path)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", remote.create_experiment(name))
    tracker = open_tracker(host.uri, experiment_name=None, metric="score")
    with following(tracker.journal):
        report_scores(tracker, [1])
        wait_for(lambda: (found := runs(remote, name)) and "score" in found[0].data.metrics)
        report_scores(tracker, [3, 2], first_iteration=2)
        finish(tracker)
    (run,), (sweep,) = runs(remote, name), runs(remote, name, "sweep")
    assert [value for _, value in history(remote, run, "score")] == [1, 3, 2]
    said = warnings(caplog)
    assert sum("no model registry" in warning for warning in said) == 1
    if "api/v4" in path:
        assert float(sweep.data.tags["best_score"]) == 3 and len(said) == 2
    follow_the_advice(said[1])
    assert weights(f"models:/{name}/Staging", store)["score"] == 3


def test_gitlab_gets_no_best_score_that_a_restore_could_beat(start, remote, name):
    host = start(hosts.GitLab)
    first = open_tracker(host.uri, experiment_name=name, metric="score", keep_top_k=0)
    report_scores(first, [1])
    state = first.state()
    first.end_trial("a", "KILLED")
    first.close("KILLED", quiet=True)
    drain(first.journal)
    restored = open_tracker(
        host.uri, state=state, experiment_name=name, metric="score", keep_top_k=0
    )
    report_scores(restored, [5], first_iteration=2)
    finish(restored)
    drain(restored.journal)
    assert float(runs(remote, name, "sweep")[0].data.tags["best_score"]) == 5
    for command, cause in (("list", "no registry"), (f"report {name} --output r.html", "history")):
        done = CliRunner().invoke(main, [*command.split(), "--tracking-uri", host.uri])
        assert done.exit_code == 1 and cause in done.output


def test_a_missing_folder_names_the_argument(start, caplog):
    start(hosts.UnityCatalog)
    assert not drain(write_sweep("databricks", [1], experiment_name="/Teams/pole")).delivered
    assert "another experiment_name" in warnings(caplog)[0]


def refuse_aliases(request):
    return Reply(404, "ENDPOINT_NOT_FOUND") if "/alias" in request.path else None


def test_without_aliases_the_host_s_own_stages_are_the_truth(proxy, remote, name, caplog):
    def stages():
        found = remote.search_model_versions(f"name='{name}'")
        return {int(each.version): each.current_stage for each in found}

    proxy.rule = refuse_aliases
    assert drain(write_sweep(proxy.url, [1, 2, 3], experiment_name=name, keep_top_k=None)).delivered
    assert stages() == {1: "None", 2: "None", 3: "Staging"} and not warnings(caplog)
    remote.transition_model_version_stage(name, "1", "Staging", archive_existing_versions=True)
    assert weights(f"models:/{name}@staging", proxy.url)["score"] == 1
    assert list(list_models(name, tracking_uri=proxy.url).stage) == ["Archived", "", "Staging"]
    promote(name, "Production", version=2, tracking_uri=proxy.url)
    promote(name, "Staging", version=2, tracking_uri=proxy.url)
    assert stages() == {1: "Archived", 2: "Production", 3: "Archived"}
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 2
    remote.transition_model_version_stage(name, "3", "Staging")
    assert list(list_models(name, tracking_uri=proxy.url).stage) == [
        "Staging",
        "Production",
        "Archived",
    ]


def test_a_proxy_s_refusal_leaves_a_model_s_aliases_in_charge(proxy, remote, server, name):
    assert drain(write_sweep(proxy.url, [1, 2], experiment_name=name, keep_top_k=None)).delivered
    proxy.rule = refuse_aliases
    with pytest.raises(Exception, match="ENDPOINT_NOT_FOUND"):
        promote(name, "Staging", version=1, tracking_uri=proxy.url)
    assert remote.get_model_version(name, "2").current_stage == "Staging"
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 2


@pytest.mark.parametrize(
    ("uri", "package"),
    [(hosts.SageMaker.uri, "sagemaker-mlflow"), ("azureml://127.0.0.1/mlflow", "azureml-mlflow")],
)
def test_a_missing_plugin_is_named(uri, package):
    with pytest.raises(ArgumentError, match=f"pip install {package}"):
        connect(uri)


@given(st.text("ab ~_0\n\u2003é日", max_size=200).map(str.strip), st.integers(10, 60))
def test_a_long_tag_comes_back_whole(value, longest):
    stored = split_tag("note", value, longest)
    assert all(len(text) <= longest and text == text.strip() for text in stored.values())
    assert all(re.fullmatch(r"\w+", tag) for tag in stored)
    half_replaced = dict(list(split_tag("note", "other " * 30, longest).items())[:-1])
    assert joined(stored | half_replaced) == {"note": value}
