"""Loading a stored export. Never regenerate the sample."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from gymnasium import spaces

from rl_tracking import (
    ArgumentError,
    FormatError,
    NotFoundError,
    load_checkpoint,
    load_model,
)
from rl_tracking.runtime._exported import to_gymnasium, to_plain
from tests.support.acting_cases import CONTROLS, JUMBLE, replay, taken

SAMPLE = Path(__file__).parents[1] / "data/export_format_1.onnx"
DIARY = json.loads(SAMPLE.with_suffix(".json").read_text())


@pytest.mark.oldest
def test_format_1_takes_the_actions_that_rllib_took():
    policy = load_model(shutil.copy(SAMPLE, "Policy.ONNX"))
    Path("Policy.ONNX").unlink()
    assert replay(policy, DIARY) == taken(DIARY)
    assert replay(pickle.loads(pickle.dumps(policy)), DIARY) == taken(DIARY)
    assert policy.action_space == spaces.Discrete(4) and policy.description["check"]["passed"]


def test_rows_of_a_batch_restart_on_their_own():
    policy, state = load_model(SAMPLE), None
    for steps in zip(DIARY[:24], DIARY[:5] + DIARY[12:31], strict=True):
        starts, observations, rewards, expected = map(list, zip(*steps, strict=True))
        actions, state = policy.predict(observations, state, starts, reward=rewards)
        assert list(actions) == expected


@pytest.mark.slow
def test_acting_imports_nothing_heavy_even_where_it_is_installed():
    program = (
        "import sys, rl_tracking; rl_tracking.load_model(sys.argv[1]).predict([0, 0, 0]); "
        "print(*sys.modules)"
    )
    imported = set(
        subprocess.check_output([sys.executable, "-c", program, SAMPLE], text=True).split()
    )
    assert "onnxruntime" in imported
    assert not imported & {"ray", "torch", "mlflow", "gymnasium", "onnx", "pydantic", "lazy_loader"}


@pytest.mark.slow
def test_usage_data_is_off_before_onnx_runtime_is_imported(monkeypatch):
    """The stand-in ends the process, so the real one never runs without the setting."""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    Path("onnxruntime.py").write_text(
        "import os; print(os.environ['ORT_DISABLE_TELEMETRY']); exit()"
    )
    program = "import sys, rl_tracking; rl_tracking.load_model(sys.argv[1])"
    assert subprocess.check_output([sys.executable, "-c", program, SAMPLE], text=True) == "1\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: policy.predict(np.zeros(3), deterministic=False), "only greedy"),
        (lambda policy: policy.predict(np.zeros(4)), r"shape \(4,\); the policy takes \(3,\)"),
        (lambda policy: policy.predict(np.zeros(3), "state"), "what predict"),
        (lambda policy: policy.predict(np.zeros(3), reward={"red": 1}), "one number"),
        (lambda policy: policy.predict(np.zeros(3), reward=np.nan), "reward in row 0 is nan"),
        (lambda policy: policy.predict([0, np.nan, 0]), "observation has the value nan"),
        (lambda policy: policy.predict([0] * 3, policy.predict([0] * 3)[1]), "past rewards"),
        (lambda policy: load_model(SAMPLE, module="main"), "give it to export_policy"),
    ],
)
def test_bad_input_names_its_fix(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(load_model(SAMPLE))


def with_metadata(text):
    model = onnx.load(SAMPLE)
    onnx.helper.set_model_props(model, {"rl_tracking": text} if text else {})
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAMPLE.read_bytes()[:900], "copy it again"),
        (b"", "copy it again"),
        (with_metadata(None), "not written by export_policy"),
        (with_metadata('{"format_version": 1}'), "damaged metadata"),
        (with_metadata('{"format_version": 2, "rl_tracking_version": "9.0"}'), "Upgrade to 9.0"),
    ],
    ids=["cut", "empty", "foreign", "damaged", "newer"],
)
def test_a_file_that_cannot_act_says_why(content, message):
    Path("policy.onnx").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        load_model("policy.onnx")


def test_a_missing_file_and_a_file_in_a_checkpoints_place_are_named():
    with pytest.raises(NotFoundError, match="`rl-tracking export` writes one"):
        load_model("policy.onnx")
    with pytest.raises(NotFoundError, match="An export only acts"):
        load_checkpoint(SAMPLE)


@pytest.mark.parametrize(
    "space",
    [
        JUMBLE,
        CONTROLS,
        spaces.Dict({2: spaces.Box(0, 1, (2,), bool), 1: spaces.MultiBinary([2, 2])}),
        spaces.Box(np.float32([-np.inf, 0.1]), np.float32([0, np.inf])),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]),
    ],
)
def test_a_space_comes_back_from_strict_json(space):
    assert to_gymnasium(json.loads(json.dumps(to_plain(space), allow_nan=False))) == space


def test_an_export_goes_on_only_with_its_own_state():
    later = onnx.load(SAMPLE)
    weight = next(each for each in later.graph.initializer if each.name.endswith("weight"))
    changed = onnx.numpy_helper.to_array(weight) * np.float32(0.99)
    weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))
    onnx.save(later, "later.onnx")
    (_, first, *_), (_, second, reward, expected) = DIARY[:2]
    policy = load_model(SAMPLE)
    for state in (None, load_model("later.onnx").predict(first)[1]):
        with pytest.raises(ArgumentError, match="has memory"):
            policy.predict(second, state, False, reward=reward)
    state = load_model(SAMPLE).predict(first)[1]
    assert policy.predict(second, state, False, reward=reward)[0] == expected
