"""Which code made a run."""

import subprocess
import sys
from pathlib import Path

from rl_tracking.tracker._options import checked_options
from tests.support.journals import send
from tests.support.sweeps import Recorded, finish, runs, trial


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def test_a_run_has_the_commit_of_its_script_not_of_the_working_folder(store, client, monkeypatch):
    git("init", "-q", "project")
    git("-C", "project", "commit", "-q", "--allow-empty", "-m", "first")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "project/train.py", raising=False)

    options = checked_options(
        tracking_uri=store, experiment_name="code", journal_dir="journals", offline=True
    )
    tracker = Recorded(options, trial(), "sweep")
    tracker.start_trial(trial())
    finish(tracker)
    send(Path("journals"))

    (run,) = runs(client, "code")
    assert run.data.tags["git_commit"] == git("-C", "project", "rev-parse", "HEAD")
    assert run.data.tags["mlflow.source.name"] == "train.py"
