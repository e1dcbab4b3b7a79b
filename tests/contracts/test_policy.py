"""What loading and serving a policy lean on in MLflow, RLlib and Gymnasium."""

import gc
import inspect
from pathlib import Path

import gymnasium
import mlflow
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from mlflow.pyfunc import scoring_server
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.torch import TorchRLModule

from rl_tracking import ArgumentError
from rl_tracking.packing._envs import comes_with_gymnasium

pytestmark = pytest.mark.oldest

MODEL = str(Path(__file__).parents[1] / "data/model_format_1")
PATCHED = {
    "_validate_prediction_input": (
        mlflow.pyfunc,
        ["data", "params", "input_schema", "params_schema", "flavor"],
    ),
    "_parse_json_data": (scoring_server, ["data", "metadata", "input_schema"]),
}


def functions():
    gc.collect()  # A model of an earlier test may wait in a cycle.
    return [getattr(module, name) for name, (module, _) in PATCHED.items()]


@pytest.mark.parametrize(
    ("name", "caller"),
    [
        ("_validate_prediction_input", mlflow.pyfunc.PyFuncModel._predict),
        ("_parse_json_data", scoring_server.invocations),
    ],
)
def test_mlflow_calls_the_function_that_is_patched(name, caller):
    module, parameters = PATCHED[name]
    assert list(inspect.signature(getattr(module, name)).parameters) == parameters
    assert name in caller.__code__.co_names


def test_the_patches_of_mlflow_last_until_the_last_model_is_gone():
    own = functions()
    assert all(map(inspect.isfunction, own))
    first, second = mlflow.pyfunc.load_model(MODEL), mlflow.pyfunc.load_model(MODEL)
    del first
    assert not set(functions()) & set(own)
    with pytest.raises(ArgumentError, match="has the value nan"):
        second.predict(np.full((1, *second.get_raw_model().observation_space.shape), np.nan))
    del second
    assert functions() == own


@pytest.mark.parametrize("name", PATCHED)
def test_a_model_acts_with_a_warning_if_mlflow_has_changed_a_function(name, monkeypatch, caplog):
    original = dict(zip(PATCHED, functions(), strict=True))[name]

    def changed(*arguments):
        return original(*arguments)

    monkeypatch.setattr(PATCHED[name][0], name, changed)
    model = mlflow.pyfunc.load_model(MODEL)
    assert f"has changed {name}" in caplog.text and getattr(PATCHED[name][0], name) is changed
    policy = model.get_raw_model()
    seen = policy.observation_space.sample()[None]
    np.testing.assert_allclose(model.predict(seen), policy.predict(seen)[0])


def test_mean_std_filter_has_update_stats():
    assert MeanStdFilter()._update_stats is True


def test_a_torch_module_has_forward_inference():
    assert callable(TorchRLModule._forward_inference)


def test_gymnasium_registers_its_own_ids_in_gymnasium_envs(monkeypatch):
    entry_point = gymnasium.spec("CartPole-v1").entry_point
    monkeypatch.setitem(gymnasium.registry, "MyPole-v0", EnvSpec("MyPole-v0", entry_point))
    assert all(map(comes_with_gymnasium, ["CartPole-v1", "phys2d/Pendulum-v0", "Ant-v5"]))
    assert not comes_with_gymnasium("MyPole-v0")
