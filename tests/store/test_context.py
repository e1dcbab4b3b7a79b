"""What users tell MLflow itself: the experiment, a run to nest under, and the workspace."""

import mlflow
import pytest

from rl_tracking import log_model
from rl_tracking.store import PARENT_TAG, connect
from rl_tracking.tracking import checked_options
from tests.support.journals import command_here, drain
from tests.support.servers import mlflow_server
from tests.support.sweeps import (
    Recorded,
    finish,
    report_scores,
    runs,
    scores,
    trial,
    warnings,
)


@pytest.fixture
def set_experiment(store, monkeypatch):
    """MLflow's own function, for `store`. What it leaves in the process is taken back."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    return mlflow.set_experiment


def live_sweep(uri, **options):
    options |= {"metric": "score", "journal_dir": "journals", "offline": True, "confirm": False}
    tracker = Recorded(checked_options(tracking_uri=uri, **options), trial(), "sweep", is_live=True)
    tracker.start_trial(trial())
    report_scores(tracker, [1])
    finish(tracker)
    return tracker.journal


@pytest.mark.oldest
def test_set_experiment_beats_the_variable(set_experiment, client, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from-the-shell")
    chosen = set_experiment("from-the-script")
    assert drain(live_sweep(None)).delivered
    assert len(runs(client, "from-the-script")) == 1 and not runs(client, "from-the-shell")
    assert scores(client, "from-the-script") == [1]
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "weights.json").write_text("{}")
    logged = log_model("checkpoint", registered_model_name="by-hand")
    assert client.get_run(logged.run_id).info.experiment_id == chosen.experiment_id
    assert live_sweep(None, experiment_name="given").destination().experiment_name == "given"


def test_set_experiment_holds_only_for_its_own_store(set_experiment, new_store, tmp_path):
    chosen = set_experiment("from-the-script").experiment_id
    assert live_sweep("sqlite:///mlflow.db").destination().experiment_id == chosen
    elsewhere = live_sweep(new_store(tmp_path / "other")).destination()
    assert (elsewhere.experiment_name, elsewhere.experiment_id) == ("Toy", None)


@pytest.mark.oldest
def test_a_sweep_nests_under_mlflow_run_id_and_joins_its_experiment(store, client, monkeypatch):
    outer = client.create_run(client.create_experiment("project")).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", outer)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from-the-shell")
    journal = live_sweep(store)
    monkeypatch.delenv("MLFLOW_RUN_ID")
    assert drain(journal).delivered
    (sweep,), (child,) = runs(client, "project", "sweep"), runs(client, "project")
    assert (sweep.data.tags[PARENT_TAG], child.data.tags[PARENT_TAG]) == (outer, sweep.info.run_id)
    assert scores(client, "project") == [1]
    assert client.get_run(outer).info.status == "RUNNING"


@pytest.mark.parametrize("run_id", ["0" * 32, "not an id"])
def test_a_stale_run_id_costs_one_warning(store, client, monkeypatch, caplog, run_id):
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    assert drain(live_sweep(store)).delivered
    assert PARENT_TAG not in runs(client, "Toy", "sweep")[0].data.tags
    (warning,) = warnings(caplog)
    assert "MLFLOW_RUN_ID" in warning


@pytest.mark.slow
def test_sync_sends_to_the_sweep_s_workspace(new_store, tmp_path, monkeypatch):
    with mlflow_server(tmp_path, new_store(tmp_path), "--enable-workspaces") as url:
        client = connect(url, url)
        for workspace in ("red", "blue"):
            client.create_workspace(workspace)
            monkeypatch.setenv("MLFLOW_WORKSPACE", workspace)
            client.search_registered_models()  # Two first requests at once break MLflow's imports.
        monkeypatch.setenv("MLFLOW_WORKSPACE", "red")
        own, moved = (live_sweep(url, experiment_name=name) for name in ("own", "moved"))
        monkeypatch.setenv("MLFLOW_WORKSPACE", "blue")
        assert "workspace red" in command_here("sync", own.folder)
        assert not runs(client, "own")
        command_here("sync", moved.folder, "--workspace", "blue")
        assert scores(client, "moved") == [1]
        monkeypatch.setenv("MLFLOW_WORKSPACE", "red")
        assert scores(client, "own") == [1] and not runs(client, "moved")
