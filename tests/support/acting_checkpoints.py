"""Real checkpoints for the tests of loading and evaluating."""

import math
import pickle
import shutil
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

from tests.support.acting_envs import Signs, TeamDiary, module_of
from tests.support.local import without_a_cluster

WEIGHTS = "learner_group/learner/rl_module/default_policy/module_state.pkl"


def small(config, env, env_config=None, **model):
    return (
        config.environment(env, env_config=env_config or {}, disable_env_checking=True)
        .env_runners(num_env_runners=0)
        .rl_module(model_config={"fcnet_hiddens": [8], "head_fcnet_hiddens": [], **model})
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
        .debugging(seed=1, log_sys_usage=False)
    )


def ppo(env, env_config=None, **model):
    config = PPOConfig().training(train_batch_size_per_learner=48, minibatch_size=48, num_epochs=1)
    return small(config, env, env_config, **model)


def team(turns=False, **model):
    return (
        ppo(TeamDiary, {"turns": turns}, **model)
        .env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=True))
        .multi_agent(policies={"warm", "cold"}, policy_mapping_fn=module_of)
    )


def with_ray_if_needed(config):
    """Ray is used if it runs. A test whose algorithm cannot do without takes `ray_session`."""
    needs_ray = ray.is_initialized() or config.num_env_runners or config.is_offline
    return nullcontext() if needs_ray else without_a_cluster()


def save(config, folder, train=False):
    with with_ray_if_needed(config):
        algo = config.build_algo()
        if train:
            algo.train()
        algo.save_to_path(folder)
        algo.stop()
    return folder


def trained_on(checkpoint, folder):
    """A copy of a checkpoint, with slightly other weights in one module."""
    later = shutil.copytree(checkpoint, folder)
    file = next(later.glob("learner_group/learner/rl_module/*/module_state.pkl"))
    weights = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps({name: each * 0.99 for name, each in weights.items()}))
    return later


class Players:
    """Checkpoints for the env Signs, whose skill is known because their weights are set by hand."""

    def __init__(self, built_once):
        self._built_once = built_once
        config = ppo(Signs, {"steps": 5, "pay": 1}, fcnet_hiddens=[2], fcnet_activation="linear")
        config.evaluation(evaluation_config={"env_config": {"steps": 10}})
        self._template = built_once("signs", partial(save, config))

    def skilled(self, folder, accuracy):
        """Its mean return is 10 times `accuracy`."""
        angle = math.pi * (1 - accuracy)
        weights = np.zeros((7, 2), np.float32)
        weights[1] = 5 * math.cos(angle), 5 * math.sin(angle)
        return self._with_head(folder, weights, np.array([0, 0, *[-1e3] * 5], np.float32))

    def stubborn(self, folder, action):
        return self._with_head(folder, np.zeros((7, 2), np.float32), np.eye(7, dtype="f")[action])

    def team(self):
        return (
            self._built_once(
                "trained team", lambda folder: save(team(), folder / "team", train=True)
            )
            / "team"
        )

    def _with_head(self, folder, weights, bias):
        shutil.copytree(self._template, folder, dirs_exist_ok=True)
        state = pickle.loads((folder / WEIGHTS).read_bytes())
        for name, value in state.items():
            if name.startswith("pi.") and "log_std" not in name:
                state[name] = weights if name.endswith("weight") else bias
            elif name.startswith("encoder."):
                state[name] = np.eye(2, dtype="f") if name.endswith("weight") else 0 * value
        (folder / WEIGHTS).write_bytes(pickle.dumps(state))
        return folder


@pytest.fixture(scope="session")
def players(built_once):
    return Players(built_once)
