"""Exports in other people's processes: a bare venv, and MLflow's server."""

import json
import os
import pickle
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import mlflow
import numpy as np
import pytest
import requests
import yaml
from mlflow import MlflowClient
from mlflow.pyfunc import scoring_server

from rl_tracking import export_policy, load_model, log_model, save_model
from tests.support.acting_cases import (
    NOT_HELD,
    assert_same,
    replay,
    taken,
)
from tests.support.acting_envs import STEPS
from tests.support.servers import free_port, running

pytestmark = pytest.mark.slow

KINDS = [
    *("appo", "impala", "dqn", "sac", "discrete observations", "a long past", "stacked frames"),
    *("action mask", "every space", "doubles, free_log_std", "first state is not zero"),
    *("own recurrent layers", "multi-agent", "multi-agent past"),
]
ROBOT = """
import importlib.metadata, pickle, sys
from rl_tracking import ArgumentError, RLTrackingError, load_model

results = {}
for file, diary in pickle.load(sys.stdin.buffer).items():
    policy, state, actions = load_model(file), None, []
    for start, observation, reward, _ in diary:
        action, state = policy.predict(observation, state, start, reward=reward)
        actions.append(action)
    results[file] = actions
errors = []
for attempt in (lambda: policy.observation_space, lambda: load_model("models:/robot/1")):
    try:
        attempt()
    except RLTrackingError as error:
        errors.append(str(error))
installed = sorted(each.name.replace("_", "-") for each in importlib.metadata.distributions())
pickle.dump((results, errors, installed), sys.stdout.buffer)
"""


def turns_of(agent, diary):
    """One agent's part of a diary. Its reward is all that it earned since its last turn."""
    own, is_first, earned = [], True, 0.0
    for start, observations, rewards, actions in diary:
        is_first |= start
        earned += (rewards or {}).get(agent, 0.0)
        if agent in actions:
            own.append((is_first, observations[agent], earned, actions[agent]))
            is_first, earned = False, 0.0
    return own


def bare_venv(model):
    """NumPy and ONNX Runtime are linked in, and pip installs a model's wheel with --no-deps."""
    venv.create("bare", symlinks=True)
    site = next(Path().glob("bare/lib/*/site-packages"))
    for name in ("numpy", "onnxruntime"):
        for part in Path(find_spec(name).origin).parents[1].glob(f"{name}[-.]*"):
            (site / part.name).symlink_to(part)
        (site / name).symlink_to(Path(find_spec(name).origin).parent)
    pip = [sys.executable, "-m", "pip", "-q", "install", "--no-deps", "--no-compile", "--no-index"]
    subprocess.run([*pip, "--target", site, *Path(model).glob("wheels/*.whl")], check=True)
    return "bare/bin/python"


@contextmanager
def serving(export, store, folder):
    """The address at which MLflow's server answers for a registered export."""
    for name in ("ray", "torch", "gymnasium", "rl_tracking"):  # The server must do without them.
        (folder / "absent" / name).mkdir(parents=True)
        (folder / "absent" / name / "__init__.py").write_text("raise ImportError")
    env = {"MLFLOW_TRACKING_URI": store, "MLFLOW_ALLOW_PICKLE_DESERIALIZATION": "false"}
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = f"-m mlflow models serve -m {export.model_uri} --env-manager local -h 127.0.0.1"
    with running(
        [sys.executable, *command.split(), "-p", port],
        folder / "serve.log",
        lambda: requests.get(f"{url}/ping", timeout=5).ok,
        env=os.environ | env | {"PYTHONPATH": str(folder / "absent")},
    ):
        yield f"{url}/invocations"


def test_each_kind_takes_rllibs_actions_with_only_numpy_and_onnx_runtime(
    ray_session, recorded, exported
):
    diaries = {}
    for name in KINDS:
        (checkpoint, diary, _), (file, description) = recorded(name), exported(name)
        assert description["check"]["env"].endswith("Diary")
        source, export = load_model(checkpoint), load_model(file)
        diaries[str(file)] = turns_of("rose", diary) if source.is_multi_agent else diary
        for space in ("observation_space", "action_space"):
            whole = getattr(source, space)
            assert getattr(export, space) == (whole["rose"] if source.is_multi_agent else whole)
    save_model(recorded("dqn")[0], "model")
    robot = subprocess.run(
        [bare_venv("model"), "-I", "-c", ROBOT],
        input=pickle.dumps(diaries),
        stdout=subprocess.PIPE,
        check=True,
    )
    actions, errors, installed = pickle.loads(robot.stdout)
    assert installed == ["numpy", "onnxruntime", "rl-tracking"]
    for file, diary in diaries.items():
        assert_same(actions[file], taken(diary))
    assert "needs Gymnasium" in errors[0] and "Only a local .onnx file" in errors[1]


def test_mlflow_serves_a_recurrent_export_to_two_clients_at_once(recorded, tmp_path, store):
    checkpoint, diary, _ = recorded("lstm")
    log_model(checkpoint, registered_model_name="arm", tracking_uri=store)
    export = export_policy("models:/arm/1", "arm.onnx", register=True, tracking_uri=store)
    location = MlflowClient(store).get_model_version_download_uri("arm-onnx", "1")
    card = Path(location.removeprefix("file://"), "MLmodel")
    assert set(yaml.safe_load(card.read_text())["flavors"]) == {"onnx", "python_function"}
    needs = {line.split("==")[0] for line in (card.parent / "requirements.txt").read_text().split()}
    assert needs == {"mlflow", "onnx", "onnxruntime"}

    def client(episode):
        shapes = [each["shape"] for each in export.description["state"]]
        state = {f"state_in/{i}": np.zeros([1, *shape]).tolist() for i, shape in enumerate(shapes)}
        actions = []
        for _, observation, *_ in episode:
            inputs = {"obs": [observation.tolist()], **state}
            reply = requests.post(url, json={"inputs": inputs}).json()
            outputs = reply["predictions"]
            state = {name: outputs[name.replace("_in", "_out")] for name in state}
            actions.append(np.array(outputs["action"][0]))
        return actions

    episodes = diary[:STEPS], diary[STEPS : 2 * STEPS]
    with serving(export, store, tmp_path) as url, ThreadPoolExecutor(2) as clients:
        for served, episode in zip(clients.map(client, episodes), episodes, strict=True):
            assert_same(served, taken(episode))
        shapes = enumerate(each["shape"] for each in export.description["state"])
        broken = {f"state_in/{i}": np.zeros([1, *shape]).tolist() for i, shape in shapes}
        broken["obs"] = [[None, 0, 0]]
        assert requests.post(url, json={"inputs": broken}).status_code == 400
    assert_same(replay(load_model(export.model_uri, tracking_uri=store), diary), taken(diary))


def test_a_served_export_refuses_what_its_space_cannot_hold(recorded, exported):
    (_, diary, _), (file, _) = recorded("every space"), exported("every space")
    store = f"sqlite:///{file.with_name('mlflow.db')}"
    model = mlflow.pyfunc.load_model(MlflowClient(store).get_model_version("case", "1").source)

    def ask(observation):
        """What MLflow's server does with a request's body."""
        inputs = {f"obs/{key}": np.array([each]).tolist() for key, each in observation.items()}
        body, schema = json.dumps({"inputs": inputs}), model.metadata.get_input_schema()
        reply = scoring_server.invocations(body, "application/json", model, schema)
        return json.loads(reply.response)["predictions"]

    for _, observation, _, action in diary:
        assert ask(observation)["action/0"] == [action[0].tolist()]
    for key, value in NOT_HELD:
        with pytest.raises(mlflow.MlflowException) as refusal:
            ask(observation | {key: value})
        assert refusal.value.get_http_status_code() == 400, (key, value)
    assert_same(replay(load_model("models:/case/1", tracking_uri=store), diary), taken(diary))
