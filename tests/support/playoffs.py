"""Live sweeps whose scores and weights are scripted, so that the truly best is known."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPO

from rl_tracking import list_models, load_best_model, start_run
from rl_tracking.tracking._options import checked_options
from tests.support.acting_envs import Signs
from tests.support.journals import send
from tests.support.known_envs import tiny
from tests.support.sweeps import Recorded, trial, warnings

# What the checkpoints of `players` hold
SIGNS = {"env": Signs, "env_config": {"steps": 10, "pay": 1}, "evaluation_interval": 1}
QUICK = {"budget": 400, "timeout": 120, "max_concurrent": 1}  # No playoff is shortened.


def rllib_trial(name="a", **config):
    return trial(name, SIGNS | config, is_rllib=True, defaults={"explore": True})


def live_sweep(store, first=None, state=None, **options):
    defaults = {"experiment_name": "toy", "journal_dir": "journals", "offline": True}
    first = first or rllib_trial()
    options = checked_options(tracking_uri=store, **defaults | options)
    sweep = Recorded(options, first, "sweep", state, tags={}, is_live=True)
    sweep.start_trial(first)
    return sweep


def result_of(iteration, score, **more):
    result = {"training_iteration": iteration, "num_healthy_workers": 0, **more}
    if score is not None:
        measured = {"episode_return_mean": score, "num_episodes": 3, "crashes": score}
        result["evaluation"] = {"num_healthy_workers": 0, "env_runners": measured}
    return result


def train(sweep, script, save, trial_id="a", first_iteration=1, ends=True):
    """Report each (score, weights), and `save(folder, weights)` where that is wanted."""
    for iteration, (score, weights) in enumerate(script, first_iteration):
        is_last = ends and iteration == first_iteration + len(script) - 1
        if sweep.log_result(trial_id, result_of(iteration, score, done=is_last)):
            sweep.add_checkpoint(trial_id, lambda folder, weights=weights: save(folder, weights))
    if ends:
        sweep.end_trial(trial_id, "FINISHED")


def stand_in(folder, weights):
    """Files that pass for RLlib's, for tests in which nothing plays."""
    (folder / "rllib_checkpoint.json").write_text("{}")
    (folder / "weights.json").write_text(json.dumps(weights))


def shortlisted():
    files = Path("journals").glob("*.shortlist/*/*/weights.json")
    return sorted(json.loads(file.read_text()) for file in files)


class Arms(gym.Env):
    """One pull. Arm 0 pays 100 on 4 of 10 episodes, arm 1 always 70, and arm 2 by the level."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, config):
        self.config = config

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        easy = 500 if self.config.get("level", 9) == 1 else 10
        pay = [100 * (self.np_random.random() < 0.4), 70, easy][action]
        return np.zeros(1, np.float32), pay, True, False, {}


class Battery(Arms):
    """Four recorded days in turn. Arm 0 pays 4 on the first, and arm 1 on the others."""

    day = -1

    def reset(self, **options):
        self.day = (self.day + 1) % 4
        return super().reset(**options)

    def step(self, action):
        return np.zeros(1, np.float32), 4.0 * (action == (self.day > 0)), True, False, {}


class Seasons(Arms):
    """Each of 200 recorded days pays 1 more than the last, and 1 more for arm 1."""

    day = -1

    def reset(self, **options):
        self.day = (self.day + 1) % 200
        return super().reset(**options)

    def step(self, action):
        return np.zeros(1, np.float32), self.day + (action == 1), True, False, {}


class Cliff(Arms):
    action_space = spaces.Discrete(4)

    def step(self, action):
        pay = [-9.5, -25.2, -4.8, -75.2][action] + self.np_random.normal(0, 0.01)
        return np.zeros(1, np.float32), pay, True, False, {}


class Pulling(PPO):
    """After iteration i it pulls `env_config["arms"][i - 1]`, and may raise the level."""

    arms = None  # In place of the env config's, which would make another task of it

    def training_step(self):
        script, weights = self.config.env_config, self.learner_group.get_weights()
        arm = (self.arms or script["arms"])[self.iteration]
        for name, value in weights["default_policy"].items():
            if name.startswith("pi.") and "log_std" not in name:
                value[...] = 50 * np.eye(len(value))[arm] if name.endswith("bias") else 0
        self.learner_group.set_weights(weights)
        super().training_step()  # As with a real update, the runners get them after sampling.
        if level := script.get("levels", {}).get(self.iteration + 1):
            self.config.evaluation_config["env_config"]["level"] = level
            self.eval_env_runner.env.unwrapped.envs[0].unwrapped.config["level"] = level


def pulling(arms, env=Arms, **env_config):
    config = tiny("PPO", env, batch=10, arms=arms, **env_config)
    config.algo_class = Pulling
    return config.evaluation(evaluation_interval=1, evaluation_duration=1)


def train_in_a_loop(config, store, iterations, prepare=None, **options):
    """Offline unless told otherwise, which spares the start of a sender."""
    algo, options = config.build_algo(), {"offline": True} | options
    if prepare:
        prepare(algo)
    with start_run(algo, store, journal_dir="journals", **options) as run:
        for _ in range(iterations):
            run.log(algo.train())
    algo.stop()
    if options["offline"]:
        send(Path("journals"))


def loop(config, store, iterations, prepare=None, **options):
    """Train in a plain loop, and list the versions of the model `Arms`."""
    train_in_a_loop(config, store, iterations, prepare, model_name="Arms", **options)
    return list_models("Arms", tracking_uri=store)


def staged_arm(store, name="Arms"):
    return load_best_model(name, "Staging", tracking_uri=store).predict([0.0])[0]


def problems(caplog):
    """The warnings, less the one with which each offline sweep ends."""
    return [line for line in warnings(caplog) if "Offline: " not in line]
