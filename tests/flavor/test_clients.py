"""Other people's programs, driving our models."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import requests

from rl_tracking import load_model, log_model, save_model
from tests.support.acting_checkpoints import ppo, save
from tests.support.acting_envs import STEPS, VECTOR, Diary, Signs


def test_stable_baselines_evaluates_a_policy(players, tmp_path):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    policy = load_model(players.skilled(tmp_path / "perfect", 1.0))
    assert evaluate_policy(policy, make_vec_env(lambda: Signs({}), 3), 6) == (10, 0)

    config = ppo(Diary, {"actions": VECTOR}, use_lstm=True, max_seq_len=4)
    recurrent = load_model(save(config, tmp_path / "recurrent"))
    envs = make_vec_env(lambda: Diary({"actions": VECTOR}), 2)
    evaluate_policy(recurrent, envs, 4)
    diary, state = envs.envs[1].unwrapped.entries, None
    assert len(diary) == 2 * STEPS
    for start, observation, _, given in diary:
        action, state = recurrent.predict(observation, state, start)
        np.testing.assert_allclose(given, action, atol=1e-5)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_mlflow_serves_a_version_with_packed_code(project, store):
    """With ENV_MANAGER=virtualenv, MLflow builds its environment. That takes pyenv, and minutes."""
    project.write(f"{project.name}/habit.py", "import pettingzoo\nBIAS = [0, 0, 100]")
    log_model(project.checkpoint(), registered_model_name="served", tracking_uri=store)
    shutil.rmtree(project.folder)
    manager, env = (
        os.environ.get("ENV_MANAGER", "local"),
        {"MLFLOW_TRACKING_URI": store, "PYTHONPATH": ""},
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"-m mlflow models serve -m models:/served/1 --env-manager {manager} -h 127.0.0.1"
    server = subprocess.Popen(
        [sys.executable, *command.split(), "-p", str(port)],
        env=os.environ | env,
        start_new_session=True,
    )
    try:
        while server.poll() is None and not _answers(f"http://127.0.0.1:{port}/ping"):
            time.sleep(0.3)
        reply = requests.post(
            f"http://127.0.0.1:{port}/invocations", json={"inputs": [[1, 0], [0.5, -1]]}
        )
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert reply.json() == {"predictions": [2, 2]}


@pytest.mark.slow
def test_the_install_step_of_build_docker_installs_the_wheel_that_a_model_carries(
    players, tmp_path
):
    """Docker runs it from another folder than the model's. pip leaves the other packages out."""
    save_model(players.skilled(tmp_path / "perfect", 1.0), "model", pip_requirements=["mlflow"])
    for name, left_out in (
        ("requirements.txt", "mlflow\n"),
        ("python_env.yaml", "- (pip|set|wh).*\n"),
    ):
        file = tmp_path / "model" / name
        file.write_text(re.sub(left_out, "", file.read_text()).replace("ies:\ndep", "ies: []\ndep"))
    step = (
        "from mlflow.models.container import _install_model_dependencies_to_env as install; "
        f"install({str(tmp_path / 'model')!r}, 'local')"
    )
    pip = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_TARGET": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", step], env=os.environ | pip, check=True)
    program = "import rl_tracking.flavor as flavor; print(flavor.__file__)"
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert printed.startswith(str(tmp_path / "site"))


def _answers(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False
