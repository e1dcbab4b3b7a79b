"""What c0fba49 wrote. In its env, lever n pays 10 n and up to 1 more. Never regenerate a sample."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from rl_tracking import evaluate_checkpoints, list_models, load_model, promote
from rl_tracking.cli import main
from rl_tracking.store import connect
from tests.support.released import unpack, upgraded
from tests.support.sweeps import history, runs, warnings

RESTORE = """
import sys
import levers, ray
from ray import tune

ray.init(sys.argv[1])
assert not tune.Tuner.restore(sys.argv[2], levers.Pulling).fit().errors
"""


def lever_of(uri, store):
    return load_model(uri, tracking_uri=store).predict([0.0])[0]


def assert_lever_3_is_confirmed(store):
    best = list_models("Levers", tracking_uri=store).iloc[0]
    assert (best.stage, best.training_iteration, best.provisional) == ("Staging", 2, False)
    assert best.eval_ranks and 30 < best.eval_ci_low < best.eval_mean < best.eval_ci_high < 31
    assert lever_of("models:/Levers/Staging", store) == 3


def test_a_store_keeps_its_verdict_and_lineage_and_plays_with_its_packed_code(local_worker, caplog):
    store = upgraded(unpack("c0fba49/store"))
    assert_lever_3_is_confirmed(store)
    client = connect(store, store)
    tuned = client.get_model_version_by_alias("tuned", "staging")
    assert "models:/Levers/1" in tuned.tags.values()
    assert lever_of("models:/Levers/1", store) == 3

    board = evaluate_checkpoints("models:/Levers", tracking_uri=store)
    assert list(board.to_pandas()["mean"] // 1) == [30, 20]
    promote("Levers", "Production", version=2, tracking_uri=store)
    promotion = promote("Levers", "Production", version=1, episodes=20, tracking_uri=store)
    assert promotion.verdict == "promoted"
    assert not warnings(caplog)


def test_an_unsent_journal_brings_its_verdict(store):
    unpack("c0fba49/journal")
    synced = CliRunner().invoke(main, ["sync", "journals", "--tracking-uri", store])
    assert synced.exit_code == 0, synced.output
    assert_lever_3_is_confirmed(store)


def test_an_export_acts_as_a_file_and_as_a_version():
    import mlflow

    store = upgraded(unpack("c0fba49/export"))
    assert load_model("policy.onnx").predict([0.0])[0] == 3
    source = connect(store, store).get_model_version_download_uri("Levers-onnx", "1")
    assert mlflow.pyfunc.load_model(source).predict({"obs": np.zeros((1, 1), "f")})["action"] == [3]


@pytest.mark.slow
def test_a_killed_sweep_restores_with_its_shortlist_and_plays_off(ray_address):
    store = upgraded(unpack("c0fba49/sweep"))
    folder = Path("tune/sweep").absolute()
    variables = os.environ | {"RL_TRACKING_JOURNAL_DIR": "journals"}
    Path("restore.py").write_text(RESTORE)
    done = subprocess.run(
        [sys.executable, "restore.py", ray_address, folder],
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "won a playoff of 6" in done.stderr, done.stderr
    assert_lever_3_is_confirmed(store)
    client = connect(store, store)
    (run,) = runs(client, experiment="Levers")
    returns = history(client, run, "evaluation/env_runners/episodes/return_mean")
    assert [value // 10 for _, value in returns] == [1, 3, 0, 2, 1, 0]
    assert not list(Path("journals").iterdir())
