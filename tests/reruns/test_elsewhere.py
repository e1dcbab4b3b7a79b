"""An author trains a sweep, and a colleague who has none of the author's files repeats it."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from rl_tracking.registry import read_versions
from tests.support.servers import ROOT
from tests.support.sweeps import history, runs

RETURN = "env_runners/episode_return_mean"
FILES = {
    "depot/__init__.py": "",
    "depot/stock.py": '''
import gymnasium as gym
import numpy as np


class Stock(gym.Env):
    """It has a generator of its own, draws from NumPy's too, and ends at a random step."""

    observation_space = gym.spaces.Dict(
        {"stock": gym.spaces.Box(-99, 99, (1,), np.float32), "day": gym.spaces.Discrete(7)}
    )
    action_space = gym.spaces.Discrete(3)

    def __init__(self, config):
        assert isinstance(config["demand"], tuple) and config["api_key"].startswith("sk-")
        self.config, self.chance = config, np.random.default_rng(config["seed"])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day = self.np_random.uniform(0, 3), 0
        return self.seen(), {}

    def seen(self):
        return {"stock": np.float32([self.stock]), "day": self.day % 7}

    def step(self, action):
        self.day += 1
        self.stock += action - self.chance.uniform(*self.config["demand"])
        reward = -abs(self.stock) - self.config["prices"][int(action)] + np.random.rand()
        ends = self.day >= self.chance.integers(4, 9)
        return self.seen(), reward, ends, False, {"orders": action}
''',
    # Neither acting nor the env needs this module.
    "coaching.py": """
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.callbacks.callbacks import RLlibCallback


class Counting(RLlibCallback):
    def on_episode_end(self, *, metrics_logger, **_):
        metrics_logger.log_value("coached", 1.0)


class Coached(PPO):
    pass


def impatient(episode):
    return episode.get_rewards() - 0.5
""",
}
START = """
import json, os, sys
import ray
from ray import tune
import rl_tracking

store = sys.argv[1]
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
"""
AUTHOR = """
import coaching
from depot.stock import Stock
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

tune.register_env("stock", lambda config: Stock(config))
env_config = {
    "demand": (0, 2),
    "prices": {0: 0.0, 1: 0.1, 2: 0.3},
    "api_key": os.environ["RL_TRACKING_SECRET_API_KEY"],
    "seed": tune.sample_from(lambda spec: spec.get("config", spec)["seed"] + 50),
}
config = (
    PPOConfig()
    .environment("stock", env_config=env_config)
    .env_runners(
        num_env_runners=1,
        num_envs_per_env_runner=2,
        env_to_module_connector=lambda *_, **__: [FlattenObservations(), MeanStdFilter()],
    )
    .training(train_batch_size_per_learner=60, minibatch_size=30, num_epochs=2, lr=0.01)
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[8]))
    .callbacks(coaching.Counting)
    .debugging(seed=tune.grid_search([1, 2]))
)
rl_tracking.instrument(config, info_keys={"orders": "sum"})
rl_tracking.shape_rewards(config, coaching.impatient)
callback = rl_tracking.MLflowRLCallback(
    store, experiment_name="depot", model_name="buyer", task="lean", keep_top_k=1, stage=None
)
stop, folder = {"training_iteration": 3}, os.path.abspath("tune")
run = tune.RunConfig("first", folder, stop=stop, callbacks=[callback], verbose=0)
assert not tune.Tuner(coaching.Coached, param_space=config, run_config=run).fit().errors
"""
COLLEAGUE = """
import importlib.util

assert not importlib.util.find_spec("depot") and not importlib.util.find_spec("coaching")
algo = rl_tracking.load_config(sys.argv[2], tracking_uri=store).build_algo()
results = [algo.train()["env_runners"] for _ in range(3)]
assert results[-1]["coached"] == 1 and "orders_mean" in results[-1]["custom_metrics"]
print("returns", json.dumps([float(each["episode_return_mean"]) for each in results]))
algo.stop()

from rl_tracking.cli import main

main(["rerun", sys.argv[2], "--seed", sys.argv[3], "--seed", "7000", "--tracking-uri", store,
      "--storage-path", "tune"])
"""


def run(folder, program, *arguments):
    folder.mkdir(exist_ok=True)
    (folder / "main.py").write_text(START + program)
    env = os.environ | {
        "PYTHONPATH": str(ROOT / "tests/support/startup"),
        "RL_TRACKING_JOURNAL_DIR": str(folder / "journals"),
        "RL_TRACKING_SECRET_API_KEY": "sk-" + "a1B2" * 8,
    }
    command = [sys.executable, "main.py", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_trial_without_a_version_repeats_exactly_from_mlflow_alone(store, client, tmp_path):
    author = tmp_path / "author"
    (author / "depot").mkdir(parents=True)
    for name, text in FILES.items():
        (author / name).write_text(text)
    client.create_experiment("depot", (tmp_path / "artifacts").as_uri())
    run(author, AUTHOR, store)
    shutil.rmtree(author)
    (version,) = read_versions(client, "buyer")
    (original,) = [each for each in runs(client, "depot") if each.info.run_id != version.run_id]
    curve, seed = history(client, original, RETURN), original.data.params["seed"]

    done = run(tmp_path / "colleague", COLLEAGUE, store, f"runs:/{original.info.run_id}", seed)

    assert f"returns {json.dumps([value for _, value in curve])}" in done.stdout
    again = {r.data.params["seed"]: r for r in runs(client, "depot") if "rerun_of" in r.data.tags}
    same, new = again[seed], again["7000"]
    assert history(client, same, RETURN) == curve and same.data.params == original.data.params
    assert [step for step, _ in history(client, new, RETURN)] == [60, 120, 180]
    assert history(client, new, RETURN) != curve
    assert new.data.params == original.data.params | {"seed": "7000", "env_config/seed": "7000"}
    assert new.info.run_name == "seed=7000 #1"
    assert new.data.tags["rerun_of"] == original.info.run_id
    for tag in ("configuration", "algorithm", "env", "rl_tracking_task", "rl_tracking_options"):
        assert new.data.tags[tag] == original.data.tags[tag]
    assert "training goes on" not in done.stderr

    first, second = read_versions(client, "buyer")
    assert first.evidence.objective == second.evidence.objective and not second.aliases
    for file in (tmp_path / "artifacts").rglob("*"):
        assert file.is_dir() or b"a1B2a1B2" not in file.read_bytes()
