"""How the samples beside this file were made, with the code of commit c0fba49. Never run it again.

All ran on MLflow 3.18 and Ray 2.61, in ROOT/NAME, a prefix that the tests replace in the dump.
In Tune's pickled search state, the interpreter's folder was overwritten with /tmp/build.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

ROOT, HERE = Path("/tmp/rl-tracking-sample"), Path(__file__).parent.absolute()
# The user's own module. Only the sweep keeps it, so elsewhere the packed copy must serve.
LEVERS = '''
import os
import time

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.ppo import PPO, PPOConfig


class Levers(gym.Env):
    """One pull. Lever n pays 10 n, and up to 1 more by luck."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, config):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 10 * action + self.np_random.random(), True, False, {}


class Pulling(PPO):
    """After iteration i it pulls LEVERS[i - 1]."""

    LEVERS = (1, 3, 0, 2, 1, 0)

    def training_step(self):
        if self.iteration == int(os.environ.get("HANGS_AFTER", -1)):
            time.sleep(1000)
        super().training_step()
        weights = self.learner_group.get_weights()
        for name, value in weights["default_policy"].items():
            if name.startswith("pi.") and "log_std" not in name:
                lever = self.LEVERS[self.iteration]
                value[...] = 50 * np.eye(4)[lever] if name.endswith("bias") else 0
        self.learner_group.set_weights(weights)


def config():
    return (
        PPOConfig()
        .environment(Levers)
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=8, minibatch_size=8, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [2]})
        .evaluation(evaluation_interval=1, evaluation_duration=10)
    )
'''
TRAIN = """
import os
import levers, ray
from ray import tune
from rl_tracking import MLflowRLCallback, warm_start

def fit(trainable, config, iterations, **options):
    callback = MLflowRLCallback(
        "sqlite:///mlflow.db", keep_top_k=2, confirm={"timeout": 120}, exclude="system/*", **options
    )
    stop, folder = {"training_iteration": iterations}, os.path.abspath("tune")
    run_config = tune.RunConfig("sweep", folder, stop=stop, callbacks=[callback], verbose=0)
    assert not tune.Tuner(trainable, param_space=config, run_config=run_config).fit().errors

ray.init(num_cpus=2, include_dashboard=False)
"""


def start(program, **variables):
    Path("levers.py").write_text(LEVERS)
    Path("train.py").write_text(TRAIN + program)
    variables |= {"RL_TRACKING_JOURNAL_DIR": "journals", "TUNE_GLOBAL_CHECKPOINT_S": "0.2"}
    return subprocess.Popen([sys.executable, "train.py"], env=os.environ | variables)


def train(program):
    assert start(program).wait() == 0
    for name in ("levers.py", "train.py"):
        Path(name).unlink()
    shutil.rmtree("tune")


def store():
    """`Levers` has levers 3 and 2, of which 3 is confirmed. `tuned` has trained on from it."""
    train(
        "fit(levers.Pulling, levers.config(), 4)\n"
        "warm = warm_start(levers.config().training(lr=0), 'models:/Levers/Staging')\n"
        "fit('PPO', warm, 1, model_name='tuned')\n"
    )


def journal():
    """The same sweep as the store's first, offline."""
    train("fit(levers.Pulling, levers.config(), 4, offline=True)")


def sweep():
    """Killed after three of six iterations. The last of them is only in the shortlist."""
    import time

    import psutil

    from tests.support.servers import wait_for

    driver = psutil.Process(start("fit(levers.Pulling, levers.config(), 6)", HANGS_AFTER="3").pid)
    wait_for(lambda: len(list(Path().glob("journals/*.shortlist/*/*/"))) == 3)
    time.sleep(40)  # For the sender, and for Tune to save its state
    for process in [driver, *driver.children(recursive=True)]:
        process.kill()
    Path("train.py").unlink()


def export():
    """The store's winner as a file, and as a version of `Levers-onnx`."""
    from rl_tracking import export_policy

    train("fit(levers.Pulling, levers.config(), 2)")
    export_policy("models:/Levers/Staging", "policy.onnx", register=True)


if __name__ == "__main__" and sys.argv[1] == "interface":
    from tests.support.interface import interface

    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items()]
    (HERE / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
elif __name__ == "__main__":
    os.environ["LOGNAME"] = "user"
    (folder := ROOT / sys.argv[1]).mkdir(parents=True)
    os.chdir(folder)
    globals()[sys.argv[1]]()
    shutil.rmtree("__pycache__", ignore_errors=True)
    if Path("mlflow.db").exists():
        Path("mlflow.sql").write_text("\n".join(sqlite3.connect("mlflow.db").iterdump()))
        Path("mlflow.db").unlink()
    shutil.make_archive(str(HERE / sys.argv[1]), "zip")
