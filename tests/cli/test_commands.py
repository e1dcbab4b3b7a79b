import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from rl_tracking.cli import main
from tests.support.journals import send
from tests.support.sweeps import history, runs, scores, write_sweep


@pytest.fixture
def cli(store):
    def run(command, *arguments, code=0):
        variables = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        result = CliRunner(env=variables).invoke(
            main, [command, "--tracking-uri", store, *arguments], catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rl_tracking", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    for name in ("list", "promote", "rollback", "evaluate", "play", "sync", "import", "report"):
        assert f"  {name} " in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"mlflow", "ray", "torch", "numpy", "pandas"}


def test_list_promote_and_roll_back(cli, store):
    write_sweep(store, [9, 100, 20])
    send(Path("journals"))
    assert cli("list", "toy").splitlines()[1].split()[:3] == ["2", "Staging", "100"]
    assert "staging: 2" in cli("list")
    cli("promote", "toy", "Production", "--version", "1")
    cli("promote", "toy", "Production")
    assert "from version 2 to 1" in cli("rollback", "toy", "Production")
    rows = json.loads(cli("list", "toy", "--json"))
    assert [(row["score"], row["aliases"]) for row in rows] == [
        (100, ["staging"]),
        (20, []),
        (9, ["production"]),
    ]
    assert "rollback" in cli("list", "toy", "--history")
    assert json.loads(cli("list", "toy", "--history", "--json"))[-1]["previous"] == 2
    assert "Registered models: toy" in cli("list", "[bold]\x1b[2J", code=1)


def test_sync_sends_a_copied_folder_and_can_be_repeated(cli, client):
    write_sweep("sqlite:////on/another/machine.db", [1, 2])
    shutil.copytree("journals", "copied/deeper")
    shutil.rmtree("journals")
    (journal,) = Path("copied/deeper").iterdir()
    for typo in ("copid", f"copid/{journal.name}"):
        assert "Name the sweep's journal_dir" in cli("sync", typo, code=1)
    assert "events are in sqlite" in cli("sync", "copied")
    assert not journal.exists() and "Nothing to send" in cli("sync", str(journal))
    assert "Nothing to send" in cli("sync")
    assert "Nothing to send" in cli("sync", "copied")
    assert scores(client) == [2, 1]  # The best goes first.


def test_an_empty_name_and_a_missing_folder_are_called_that(cli):
    assert "Give the name of a model" in cli("list", "", code=1)
    for uri in ("nowhere", Path("nowhere").absolute().as_uri()):
        for flag in ("--tracking-uri", "--registry-uri"):
            assert "There is no MLflow store at" in cli("list", "toy", flag, uri, code=1)
    assert not Path("nowhere").exists()


@pytest.mark.slow
def test_two_syncs_at_once_send_everything_once(store, client):
    for score in (1, 2):
        write_sweep(store, [score])
    command = [sys.executable, "-m", "rl_tracking", "sync", "journals"]
    syncs = [subprocess.Popen(command) for _ in range(2)]
    assert [sync.wait() for sync in syncs] == [0, 0]
    assert sorted(history(client, run, "score") for run in runs(client)) == [[(1, 1)], [(1, 2)]]
    assert sorted(scores(client)) == [1, 2]
    assert not list(Path("journals").iterdir())


def test_sync_does_not_take_an_experiments_id_to_another_store(cli, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    write_sweep("sqlite:////on/another/machine.db", [1], experiment_name=None)
    assert "Add --experiment" in cli("sync", "journals", code=1)
    cli("sync", "journals", "--experiment", "toy")
    assert scores(client) == [1]
