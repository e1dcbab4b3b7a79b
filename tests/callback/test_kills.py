"""A real driver process, ended by each signal."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.journals import senders
from tests.support.servers import wait_for
from tests.support.sweeps import history, runs, scores

DRIVER = """
import sys
import ray
from ray import tune
from rl_tracking import MLflowRLCallback
from tests.support.sweeps import tuner
from tests.support.trainables import Releasing, Scripted

address, store, folder = sys.argv[1:]
ray.init(address)
if tune.Tuner.can_restore(f"{folder}/tune/sweep"):
    tune.Tuner.restore(f"{folder}/tune/sweep", Scripted).fit()
else:
    callback = MLflowRLCallback(store, experiment_name="toy", metric="eval/score", journal_dir="j")
    space = {"scores": [1, 3, 2, 4], "wait_at": 4, "wait_for": f"{folder}/go"}
    tuner(Scripted, space, callback, also=[Releasing()]).fit()
"""


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    "kill", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
def test_an_interrupted_sweep_is_killed_and_leaves_no_process(
    ray_session, store, client, tmp_path, monkeypatch, kill
):
    import ray

    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0.2")
    command = [sys.executable, "-c", DRIVER, ray.get_runtime_context().gcs_address, store, tmp_path]
    with subprocess.Popen(command) as driver:
        try:
            wait_for(lambda: len(client.search_model_versions()) == 3)
            (sender,) = senders(driver.pid)
        finally:
            driver.send_signal(kill)
    wait_for(lambda: is_gone(sender))
    statuses = [run.info.status for run in runs(client, kind="sweep") + runs(client)]
    assert statuses == ["KILLED", "KILLED"]
    assert not list(Path("j").iterdir())

    if kill == signal.SIGINT:  # Only then is Tune sure to have saved its state.
        subprocess.run(command, check=True)
        (run,) = runs(client)
        assert run.info.status == "FINISHED"
        assert history(client, run, "eval/score") == [(1, 1), (2, 3), (3, 2), (4, 4)]
        assert scores(client) == [1, 3, 2, 4]
