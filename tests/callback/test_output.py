"""The checkpoints that we ask for add no lines to Tune's output, and the user's keep theirs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.journals import send
from tests.support.sweeps import scores

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

PROGRAM = """
import json, os, sys, time
import ray
from ray import tune
from rl_tracking import MLflowRLCallback
from tests.support.trainables import Scripted

store, sweeps = sys.argv[1], json.loads(sys.argv[2])
ray.init(num_cpus=2, include_dashboard=False)
for name, (trials, verbose, saving) in sweeps.items():
    callback = MLflowRLCallback(
        store, experiment_name=name, metric="eval/score", journal_dir="journals", offline=True
    )
    run_config = tune.RunConfig(
        name=name,
        storage_path=os.path.abspath("tune"),
        callbacks=[callback],
        checkpoint_config=tune.CheckpointConfig(**saving),
        **({"verbose": verbose} if verbose else {}),
    )
    space = {"scores": [1, 2, 3, 4, 5, 6, 7], "trial": tune.grid_search(list(range(trials)))}
    tune.Tuner(Scripted, param_space=space, run_config=run_config).fit()
time.sleep(2)  # The last lines of the trials are still on their way.
"""
SWEEPS = {
    "one": (1, None, {"checkpoint_at_end": False}),
    "several": (2, None, {"num_to_keep": 1, "checkpoint_at_end": False}),
    "verbose": (1, 2, {"num_to_keep": 3, "checkpoint_frequency": 3, "checkpoint_at_end": False}),
}


def test_only_the_users_checkpoints_are_announced(store, client, monkeypatch):
    monkeypatch.setenv("RAY_DEDUP_LOGS", "0")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, store, json.dumps(SWEEPS)], capture_output=True, text=True
    )
    said = done.stdout + done.stderr
    assert done.returncode == 0, said
    send(Path("journals"))
    assert sorted(scores(client, "one")) == sorted(scores(client, "verbose")) == [3, 4, 5, 6, 7]
    assert max(scores(client, "several")) == 7

    # Every result had a checkpoint, and the user's were those of iterations 3 and 6.
    created = re.findall(r"successfully created at: .*/tune/(\w+)/.*checkpoint_(\d+)", said)
    assert sorted(created) == [("verbose", "000002"), ("verbose", "000005")]
    assert re.findall(r"saved a checkpoint for iteration (\d)", said) == ["3", "6"]
    assert not re.search("snapshotting|num_to_keep|mlflow\\.|alembic", said.replace(store, ""))
