"""What the released code wrote still loads, restores and continues. Never regenerate a sample."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rl_tracking import list_models, load_model, promote, rollback, stage_history
from rl_tracking.store import connect
from tests.support.interface import ONLY_RETURNED, interface
from tests.support.journals import send
from tests.support.released import SAMPLES, unpack, upgraded
from tests.support.sweeps import history, runs, scores, weights, write_sweep

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
RELEASES = {"256e826": SAMPLES, "c0fba49": SAMPLES / "c0fba49"}
RESTORE = """
import sys
import ray
from ray import tune
from tests.support.trainables import Scripted

ray.init(sys.argv[1])
results = tune.Tuner.restore(sys.argv[2], Scripted).fit()
assert not results.errors
"""


def changed_defaults(today, released):
    """Each default that differs, as its function, its parameter, the new value and the old."""
    changes = set()
    for name, parameters in released.items():
        for parameter in parameters:
            old, new = parameters[parameter]["default"], today[name][parameter]["default"]
            if new != old:
                changes.add((name.removeprefix("the options of "), parameter, new, old))
    return changes


def released_interface(release):
    released = json.loads((RELEASES[release] / "interface.json").read_text())
    return released | {name: {} for name in ONLY_RETURNED}


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_signature_and_flag_is_still_there(release):
    today = interface()
    for name, parameters in released_interface(release).items():
        for parameter, released in parameters.items():
            now = today[name][parameter]
            assert now | {"default": released["default"]} == released, (name, parameter)
        added = [today[name][new] for new in today[name].keys() - parameters.keys()]
        assert all(new["default"] != "required" for new in added), name


def test_the_defaults_that_changed_are_those_that_the_changelog_states():
    step = r"^- In `(.+?)`, `(.+?)` defaults to `(.+?)`, not `(.+?)`"
    stated = set(re.findall(step, CHANGELOG.read_text().replace('"', "'"), re.M))
    today, changed = interface(), set()
    for release in RELEASES:
        changed |= changed_defaults(today, released_interface(release))
    assert changed == stated


@pytest.mark.oldest
def test_a_released_store_loads_and_takes_new_sweeps_and_moves():
    store = upgraded(unpack("store"))
    uri = {"tracking_uri": store}
    assert list(list_models("toy", **uri).stage) == ["Staging", "Archived", "Production"]
    assert weights("models:/toy/Staging", store) == {"score": 3, "iteration": 2}
    assert weights("models:/toy/Production", store) == {"score": 1, "iteration": 1}

    send(write_sweep(store, [2.5, 4]).folder)
    assert weights("models:/toy/Staging", store)["score"] == 4
    assert promote("toy", "Production", **uri).previous == 1
    assert rollback("toy", "Production", **uri).version == 1
    moves = stage_history("toy", "Production", **uri)
    assert list(moves.action) == ["promote", "promote", "rollback", "promote", "rollback"]
    assert list(moves.version) == [1, 3, 1, 5, 1]


def test_a_released_sweep_that_was_killed_restores_and_continues(ray_address):
    store = upgraded(unpack("sweep"))
    folder = Path("tune/sweep").absolute()
    variables = os.environ | {"RL_TRACKING_JOURNAL_DIR": "journals"}
    subprocess.run([sys.executable, "-c", RESTORE, ray_address, folder], env=variables, check=True)
    client = connect(store, store)
    (run,), (parent,) = runs(client), runs(client, kind="sweep")
    assert history(client, run, "eval/score") == list(enumerate([1, 5, 2, 7, 3, 9], 1))
    assert run.info.status == parent.info.status == "FINISHED"
    assert sorted(scores(client)) == [7, 9]
    assert weights("models:/toy/Staging", store) == {"score": 9, "iteration": 6}
    assert not list(Path("journals").iterdir())


def test_a_released_checkpoint_acts_and_trains_on_with_its_metrics_and_shaping(no_cluster):
    from ray.rllib.algorithms.algorithm import Algorithm

    unpack("checkpoint")
    assert load_model(Path.cwd()).predict([0.0] * 4)[0] in (0, 1)
    algo = Algorithm.from_checkpoint(str(Path.cwd()))
    try:
        result = algo.train()
    finally:
        algo.stop()
    assert result["training_iteration"] == 2
    measured = result["env_runners"]
    assert measured["custom_metrics"]["steps_mean"] == measured["episodes"]["return_mean"]
    assert result["learners"]["__all_modules__"]["shaping"]
