"""Other people's programs, driving our models."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from rl_tracking import load_model, save_model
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
