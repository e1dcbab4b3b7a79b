"""Where runs go, whatever the user named them."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest

from rl_tracking import list_models
from rl_tracking.registry._names import safe_model_name
from rl_tracking.tracking import SweepState
from rl_tracking.tracking._opening import destination_warnings, settle_destination
from rl_tracking.tracking._options import checked_options
from tests.support.journals import send
from tests.support.sweeps import (
    files_under,
    finish,
    open_tracker,
    report_scores,
    runs,
    trial,
    write_sweep,
)

JOURNALS = Path("journals")


def test_the_experiment_is_the_argument_else_the_variable_else_the_env_else_the_trainable(
    store, client, monkeypatch
):
    def sweep(config, name=None):
        finish(open_tracker(store, trial(config=config), experiment_name=name))

    sweep({})
    sweep({"env": "ALE/Pong-v5"})
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("by id"))
    sweep({"env": "ignored"})
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "by name")
    sweep({"env": "ignored"})
    sweep({"env": "ignored"}, "argument")
    send(JOURNALS)
    for name in ("Toy", "ALE/Pong-v5", "by id", "by name", "argument"):
        assert len(runs(client, name)) == 1


def test_a_sweep_nests_under_the_active_run_which_stays_open(store, client):
    mlflow.set_tracking_uri(store)
    try:
        with mlflow.start_run(experiment_id=client.create_experiment("mine")) as active:
            write_sweep(None, [1], experiment_name=None)
            send(JOURNALS)
            assert mlflow.active_run().info.run_id == active.info.run_id
            assert client.get_run(active.info.run_id).info.status == "RUNNING"
    finally:
        mlflow.set_tracking_uri(None)
    (parent,), (child,) = runs(client, "mine", "sweep"), runs(client, "mine")
    assert parent.data.tags["mlflow.parentRunId"] == active.info.run_id
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert len(list_models("mine", tracking_uri=store)) == 1


def test_the_default_store_is_that_of_the_training_folder(tmp_path, monkeypatch):
    journal = write_sweep(None, [1])
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    send(journal.folder)
    assert not list(Path().iterdir())
    assert len(list_models("toy", tracking_uri=f"sqlite:///{tmp_path}/mlflow.db")) == 1
    assert len(list((tmp_path / "mlruns").rglob("weights.json"))) == 1


@pytest.mark.parametrize("name", ["../../out", 'it\'s "x" OR 1=1 --%', "日本語"])
def test_names_escape_no_folder_and_break_no_filter(store, client, tmp_path, name):
    write_sweep(store, [1], experiment_name=name)
    write_sweep(store, [2], model_name='o\'Brien "x" 100%')
    tracker = open_tracker(store, trial(name), experiment_name="files")
    tracker.add_videos(name, [(f"{name}.mp4", b"")])
    finish(tracker)
    send(JOURNALS)
    assert list(list_models(safe_model_name(name), tracking_uri=store).score) == [1]
    assert list(list_models('o\'Brien "x" 100%', tracking_uri=store).score) == [2]
    (run,) = runs(client, "files")
    assert run.data.tags["trial_id"] == name
    assert len(list(files_under(client, run))) == 2
    assert {path.name for path in tmp_path.iterdir()} == {"journals", "mlflow.db", "mlruns"}


@pytest.mark.parametrize(
    ("options", "variable", "value"),
    [
        ({"tracking_token": "hunter2"}, "MLFLOW_TRACKING_TOKEN", "hunter2"),
        (
            {"tracking_uri": "postgresql://me:pw@db/x"},
            "MLFLOW_TRACKING_URI",
            "postgresql://me:pw@db/x",
        ),
    ],
)
def test_a_secret_that_stayed_in_another_process_is_missed(monkeypatch, options, variable, value):
    def warned():
        settle_destination(lost, state := SweepState(), "toy", is_live=True)
        return list(destination_warnings(lost, state.destination))

    # A pickle has only the handle, under which another process finds nothing.
    lost = replace(checked_options(**options), secrets_handle="of another process")
    assert f"Set {variable}" in warned()[0]
    monkeypatch.setenv(variable, value)
    assert warned() == []


@pytest.mark.slow
def test_a_ray_jobs_default_store_outlives_its_folder(caplog, monkeypatch, tmp_path):
    folder = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    tracker = open_tracker(None, offline=False, metric="score")
    report_scores(tracker, [3])
    finish(tracker)
    load = [
        sys.executable,
        "-c",
        "import rl_tracking; rl_tracking.load_checkpoint('models:/toy/1')",
    ]
    subprocess.run(load, check=True)
    shutil.rmtree(tmp_path / "session")
    subprocess.run(load, check=True, cwd=tmp_path / ".rl_tracking/store")
    assert f"a store in {tmp_path}/.rl_tracking/store, on the cluster. Pass" in caplog.text
