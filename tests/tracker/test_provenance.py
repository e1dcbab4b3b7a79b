"""Which code made a run."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from rl_tracking.results import PlainConfig
from rl_tracking.tracking import TrackingOptions
from rl_tracking.tracking._options import checked_options
from rl_tracking.tracking.runs._provenance import provenance
from rl_tracking.utils.notices import Notices
from tests.support.journals import send
from tests.support.sweeps import Recorded, finish, runs, trial


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.fixture
def project(monkeypatch):
    """A repository with a script and an env, beside the working folder."""
    git("init", "-q", "-b", "tuning", "project")
    Path("project/train.py").write_text('API_KEY = "k3y-of-the-script"\nprint("train")\n')
    Path("project/env.py").write_text("GRAVITY = 9.8\n")
    Path("project/.env").write_text("")
    git("-C", "project", "add", ".")
    git("-C", "project", "commit", "-q", "-m", "first")
    git("-C", "project", "remote", "add", "origin", "https://me:t0ken@example.com/lab/maze.git")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "project/train.py", raising=False)
    return Path("project")


def recorded(store, client, **options):
    """The tags and the folder of a trial's run."""
    options = checked_options(
        tracking_uri=store, experiment_name="code", journal_dir="journals", offline=True, **options
    )
    first = trial(config={"password": "in-the-config"})
    tracker = Recorded(options, first, "sweep")
    tracker.start_trial(first)
    finish(tracker)
    send(Path("journals"))
    (run,) = runs(client, "code")
    return run.data.tags, Path(run.info.artifact_uri.removeprefix("file://"))


def test_a_run_has_the_repository_of_its_script_and_its_packages(store, client, project):
    (project / "results.csv").write_text("left by an earlier run")
    tags, folder = recorded(store, client)
    assert tags["git_commit"] == git("-C", "project", "rev-parse", "HEAD")
    assert (tags["git_branch"], tags["git_dirty"]) == ("tuning", "false")
    assert tags["git_remote"] == "https://example.com/lab/maze.git"
    assert tags["mlflow.source.name"] == "train.py"
    assert f"ray=={metadata.version('ray')}\n" in (folder / "packages.txt").read_text()
    assert not (folder / "code").exists()


def test_an_uncommitted_change_is_marked_and_its_diff_applies(store, client, project, monkeypatch):
    arguments = ["--lr", "0.1", "--api-key", "s3cret", "db.password=hunter2", "in-the-config"]
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    (project / "env.py").write_text("GRAVITY = 1.6\n")
    (project / ".env").write_text("ANYTHING=private\n")
    tags, folder = recorded(store, client, save_code=True)

    assert tags["git_dirty"] == "true"
    assert tags["command"] == "python train.py --lr 0.1 --api-key '***' 'db.password=***' '***'"
    assert (folder / "code/train.py").read_text() == 'API_KEY = "***"\nprint("train")\n'
    git("-C", "project", "checkout", "-q", ".")
    git("-C", "project", "apply", folder / "code/uncommitted.diff")
    assert [(project / name).read_text() for name in ("env.py", ".env")] == ["GRAVITY = 1.6\n", ""]


@pytest.mark.parametrize("name", ["my train.py", "übung.py"])
def test_a_script_that_a_run_has_saved_is_no_change(project, name):
    (project / "mlruns").mkdir()
    (project / "mlruns" / name).touch()
    assert provenance(PlainConfig({}), TrackingOptions(), Notices()).tags["git_dirty"] == "false"


def test_a_new_source_file_is_a_change(project):
    (project / "new_env.py").touch()
    assert provenance(PlainConfig({}), TrackingOptions(), Notices()).tags["git_dirty"] == "true"
