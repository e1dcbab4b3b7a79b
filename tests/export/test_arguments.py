"""Exports that are refused before anything is traced."""

import sys
from pathlib import Path

import pytest

from rl_tracking import ArgumentError, CheckpointError, RLTrackingError, export_policy, log_model
from tests.support.acting_cases import CASES
from tests.support.acting_checkpoints import save
from tests.support.games import game


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("policy", {}, "ends in .onnx"),
        ("s3://bucket/policy.onnx", {}, "no local path"),
        ("a file/policy.onnx", {}, "no writable folder"),
        ("policy.onnx", {"register": True}, "name the new model"),
        ("policy.onnx", {"register": "a/b"}, "cannot name a model"),
        ("policy.onnx", {"max_episode_steps": 0}, "1 or more"),
    ],
)
def test_a_wrong_argument_names_its_fix(path, options, message):
    Path("a file").touch()
    with pytest.raises(ArgumentError, match=message):
        export_policy("checkpoint", path, **options)


def test_an_export_does_not_join_a_model_of_checkpoints(players, store):
    log_model(players.team(), registered_model_name="team", tracking_uri=store)
    with pytest.raises(ArgumentError, match="not exports"):
        export_policy(players.team(), "policy.onnx", register="team", tracking_uri=store)
    assert not Path("policy.onnx").exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(RLTrackingError, match=r"onnxscript.*\[onnx\]"):
        export_policy("checkpoint", "policy.onnx")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, r"Choose one of \['cold', 'warm'\]"),
        ("hot", "no module 'hot'"),
        ({"red": "warm", "blue": "cold"}, "a file of its own"),
        ("warm", r"filter statistics .* module=\{'red': 'warm'\} \(--module red=warm\)"),
    ],
)
def test_a_file_is_one_module_with_one_filter(players, module, message):
    with pytest.raises(ArgumentError, match=message):
        export_policy(players.team(), "policy.onnx", module=module)


@pytest.mark.parametrize(
    ("config", "module", "message"),
    [
        (CASES["filter subclass"], None, "the connector TightFilter"),
        (game, "random", "the module Chance is not a torch module"),
    ],
)
def test_what_no_graph_can_express_is_named(tmp_path, config, module, message):
    with pytest.raises(CheckpointError, match=message):
        export_policy(save(config(), tmp_path / "checkpoint"), "policy.onnx", module=module)
    assert not Path("policy.onnx").exists()
