import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import yaml
from gymnasium import spaces
from pyarrow import fs
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.tune import Checkpoint

from rl_tracking import ArgumentError, CheckpointError, FormatError, NotFoundError, flavor
from tests.support.acting_checkpoints import ppo, save
from tests.support.acting_envs import VECTOR, Diary

FROZEN = Path(__file__).parent.parent / "data" / "model_format_1"
OBSERVATIONS = np.float32([[1, 0], [-1, 0], [0.1, 3]])


@pytest.fixture
def checkpoint(players, tmp_path):
    return players.skilled(tmp_path / "checkpoint", 1.0)


@pytest.fixture
def model(checkpoint, tmp_path):
    flavor.save_model(checkpoint, tmp_path / "model", metadata={"owner": "me"}, save_code=False)
    return tmp_path / "model"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def requirements(model):
    """Without the lines that install this package."""
    return (model / "requirements.txt").read_text().splitlines()[:-3]


@pytest.mark.oldest
@pytest.mark.parametrize(
    "form",
    [
        np.float64,
        np.ndarray.tolist,
        lambda rows: pd.DataFrame(np.float64(rows), columns=["x", "y"]),
        lambda rows: pd.DataFrame({"obs": list(np.float64(rows))}),
        lambda rows: pd.DataFrame({"obs": rows.tolist()}),
        lambda rows: np.int64(10 * rows),
    ],
)
def test_pyfunc_takes_numbers_in_any_form(model, form):
    loaded = mlflow.pyfunc.load_model(str(model))
    assert loaded.predict(form(OBSERVATIONS)).tolist() == [1, 0, 1]


def test_pyfunc_still_refuses_what_does_not_fit_and_other_flavors_stay_strict(model):
    loaded = mlflow.pyfunc.load_model(str(model))
    for wrong, message in (
        ([[1, 2, 3]], r"row 0 has shape \(3,\)"),
        (np.array([["1", "2"]]), "not an array that fits"),
        (pd.DataFrame([[1.0, 2, 3, 4]]), r"shape \(4,\)"),
        ([[1, 2], [1, None]], "row 1 has the value None"),
        ([1, 2], r"shape \(\)"),
        (3, "must be a batch"),
    ):
        with pytest.raises(mlflow.MlflowException, match=message):
            loaded.predict(wrong)
    with pytest.raises(mlflow.MlflowException, match="float64"):
        mlflow.pyfunc._validate_prediction_input(
            np.zeros((1, 2)), None, loaded.input_schema, None, "mlflow.sklearn"
        )


@pytest.mark.oldest
def test_mlflow_loads_a_model_and_gets_its_actions(model, checkpoint):
    loaded = mlflow.pyfunc.load_model(str(model))
    assert loaded.predict(OBSERVATIONS).tolist() == [1, 0, 1]
    assert loaded.metadata.metadata == {"owner": "me"}
    signature = loaded.metadata.signature
    assert (signature.inputs.inputs[0].shape, signature.outputs.inputs[0].shape) == ((-1, 2), (-1,))
    sampled = loaded.predict(np.zeros((60, 2), np.float32), params={"deterministic": False})
    assert set(sampled) == {0, 1}
    assert contents(flavor.checkpoint_in(model)) == contents(checkpoint)


def test_nested_spaces_are_named_tensors(tmp_path):
    nested = spaces.Dict(at=VECTOR, more=spaces.Tuple([spaces.Discrete(3)]))
    config = ppo(Diary, {"observations": nested, "actions": VECTOR}, use_lstm=True, max_seq_len=4)
    config.env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    flavor.save_model(save(config, tmp_path / "checkpoint"), "model")
    loaded = mlflow.pyfunc.load_model("model")
    at, more = np.ones((1, 3), np.float32), np.array([2])
    first, state = loaded.get_raw_model().predict({"at": at, "more": (more,)})
    second, _ = loaded.get_raw_model().predict({"at": at, "more": (more,)}, state)

    data = {"at": at, "more/0": more}
    assert not np.array_equal(first, second)
    begin = {"episode_start": True}
    state = loaded.predict(data, begin)["state"]
    np.testing.assert_array_equal(loaded.predict(data, {"state": state})["action"], second)
    rows = [{"at": [1.0, 1.0, 1.0], "more/0": 2.0}]
    for form in (data, rows, pd.DataFrame(rows), {"at": [[1, 1, 1]], "more/0": [2]}):
        np.testing.assert_array_equal(loaded.predict(form, begin)["action"], first)
    with pytest.raises(mlflow.MlflowException, match=r"\['more'\]\[0\] in row 0 has the value 1.5"):
        loaded.predict(data | {"more/0": [1.5]}, begin)


def test_agents_are_named_tensors(players):
    flavor.save_model(players.team(), "model")
    loaded = mlflow.pyfunc.load_model("model")
    observations = loaded.get_raw_model().observation_space.sample()
    actions = loaded.predict({agent: value[None] for agent, value in observations.items()})
    expected, _ = loaded.get_raw_model().predict(observations)
    assert {agent: value[0].tolist() for agent, value in actions.items()} == {
        agent: value.tolist() for agent, value in expected.items()
    }


@pytest.mark.slow
def test_the_driver_describes_and_the_sender_saves_without_heavy_imports(checkpoint):
    program = """
import json, pathlib, shutil, sys
from rl_tracking import flavor
from rl_tracking.utils.secrets import Clues
def heavy(): return sorted({"mlflow", "ray", "torch", "onnx", "sklearn"} & sys.modules.keys())
description = json.loads(json.dumps(flavor.describe_checkpoint("checkpoint")))
print(heavy(), description["signature"]["inputs"][0]["shape"])
shutil.copytree("checkpoint", "elsewhere/checkpoint")
flavor.write_metadata("elsewhere", description, run_id="abc")
flavor.withhold_secrets(pathlib.Path("elsewhere"), Clues())
print(heavy())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines() == ["[] [-1, 2]", "['mlflow']"]
    assert mlflow.models.Model.load("elsewhere").run_id == "abc"


def test_describing_a_damaged_checkpoint_does_not_raise(checkpoint):
    (checkpoint / "env_runner/env_to_module_connector/class_and_ctor_args.pkl").write_text("no")
    description = flavor.describe_checkpoint(checkpoint)
    assert (description["kind"], description["signature"]) == ("new-stack", None)
    assert flavor.describe_checkpoint(checkpoint / "missing")["kind"] == "other"


def test_any_trainables_checkpoint_is_a_model_with_a_signature(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/state.json").write_text("{}")
    flavor.save_model(Checkpoint.from_directory(tmp_path / "mine"), "model")
    signature = mlflow.models.Model.load("model").signature
    assert signature.inputs and signature.outputs
    assert (flavor.checkpoint_in(Path("model")) / "state.json").read_text() == "{}"
    assert "torch" not in Path("model/requirements.txt").read_text()
    with pytest.raises(CheckpointError, match="load_checkpoint"):
        mlflow.pyfunc.load_model("model")


def test_requirements_are_pinned_and_this_package_travels_as_a_wheel(model):
    pinned = requirements(model)
    names = [line.partition("==")[0] for line in pinned if "==" in line and "+" not in line]
    assert names == ["mlflow", "ray[rllib]", "torch", "gymnasium", "numpy"]
    (wheel,) = model.glob("wheels/*.whl")
    assert "rl_tracking/policy/_policy.py" in zipfile.ZipFile(wheel).namelist()
    for_conda = yaml.safe_load((model / "conda.yaml").read_text())["dependencies"][-1]["pip"]
    assert for_conda[:-3] == pinned
    assert for_conda[-1] == f"rl-tracking=={wheel.name.split('-')[1]}"
    assert "+" in for_conda[-1]  # No index can have that.


def test_requirements_can_be_extended_or_replaced(checkpoint):
    Path("mine.txt").write_text("# Pinned by hand\nray[rllib]==2.60.0\n")
    flavor.save_model(checkpoint, "more", extra_pip_requirements=["ale-py==0.11"])
    flavor.save_model(checkpoint, "other", pip_requirements="mine.txt")
    assert "ale-py==0.11" in Path("more/requirements.txt").read_text().splitlines()
    assert requirements(Path("other"))[1:] == ["ray[rllib]==2.60.0"]


def test_code_paths_bring_a_custom_module_along(tmp_path, monkeypatch):
    Path("own_network.py").write_text(
        "from tests.support.acting_envs import HandMade\nclass Own(HandMade): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    spec = RLModuleSpec(__import__("own_network").Own)
    checkpoint = save(ppo(Diary).rl_module(rl_module_spec=spec), tmp_path / "checkpoint")
    flavor.save_model(checkpoint, "model", code_paths=["own_network.py"])
    Path("own_network.py").unlink()
    del sys.modules["own_network"]
    with pytest.raises(CheckpointError, match=r"own_network\.Own"):
        flavor.load_model_folder(checkpoint)
    assert type(flavor.load_model_folder(Path("model")).module).__name__ == "Own"
    del sys.modules["own_network"]


def test_a_remote_checkpoint_is_downloaded(checkpoint, tmp_path):
    remote = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    flavor.save_model(Checkpoint("checkpoint", filesystem=remote), "model", save_code=False)
    assert contents(tmp_path / "model/checkpoint") == contents(checkpoint)


def test_bad_arguments_leave_nothing_behind(model, checkpoint, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(ArgumentError, match="already exists"):
        flavor.save_model(checkpoint, model)
    with pytest.raises(ArgumentError, match="inside the checkpoint"):
        flavor.save_model(checkpoint, checkpoint / "model")
    with pytest.raises(ArgumentError, match=r"result\.checkpoint"):
        flavor.save_model(None, "new")
    with pytest.raises(NotFoundError, match="no checkpoint at typo"):
        flavor.save_model("typo", "new")
    with pytest.raises(ArgumentError, match=r"typo\.py"):
        flavor.save_model(checkpoint, "new", code_paths=["typo.py"])
    assert contents(tmp_path) == before


def test_the_frozen_sample_of_format_1_still_acts():
    """Every release must open this folder. Never regenerate it; add one for a new format."""
    expected = json.loads((FROZEN.parent / "model_format_1.json").read_text())
    loaded = mlflow.pyfunc.load_model(str(FROZEN))
    actions = loaded.predict(expected["observations"])
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version: 1", "format_version: 2", "has format 2.*Upgrade"),
        ("  rl_tracking:", "  sklearn:", "not saved by rl_tracking"),
        ("flavors:", "[", "MLmodel is damaged"),
    ],
)
def test_a_newer_foreign_or_damaged_model_is_refused(tmp_path, old, new, message):
    model = shutil.copytree(FROZEN, tmp_path / "model")
    (model / "MLmodel").write_text((model / "MLmodel").read_text().replace(old, new))
    with pytest.raises(FormatError, match=message):
        flavor.checkpoint_in(model)
