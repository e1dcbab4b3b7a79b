"""Envs whose statistics are known in advance or written down by the env itself."""

import sys
from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv

CLOCK = spaces.Box(-1e4, 1e4, (1,), np.float32)


def tiny(algorithm, env, *, batch=60, runners=0, envs=1, fragment=10, **env_config):
    """A config whose iterations each take one small batch."""
    replay = {"num_steps_sampled_before_learning_starts": 0, "train_batch_size_per_learner": 8}
    config = {
        "PPO": lambda: PPOConfig().training(minibatch_size=batch, num_epochs=1),
        "APPO": lambda: APPOConfig(),
        "IMPALA": lambda: IMPALAConfig(),
        "DQN": lambda: DQNConfig(),
        "SAC": lambda: SACConfig(),
    }[algorithm]().training(train_batch_size_per_learner=batch)
    if algorithm in ("DQN", "SAC"):
        config.training(**replay)
    return (
        config.environment(env, env_config=env_config, disable_env_checking=True)
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=envs,
            rollout_fragment_length=fragment,
        )
        .learners(num_learners=0)
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=batch)
        .debugging(seed=0, log_sys_usage=False)
    )


def sharing_a_module(config):
    return config.multi_agent(policies={"team"}, policy_mapping_fn=lambda *_, **__: "team")


class Ledger(gym.Env):
    """Writes down each episode that it finishes. Step t pays `pay + t`, unlike on other runners."""

    def __init__(self, config):
        runner = getattr(config, "worker_index", 0) or 0
        self.observation_space = CLOCK
        self.action_space = config.get("action_space", spaces.Discrete(3))
        self.lengths = config.get("lengths", [13 + 10 * runner, 4, 27])
        self.pay = 100 * runner
        self.offset = config.get("offset", 0)
        self.finished = []

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return np.array([self.offset], np.float32), {}

    def step(self, action):
        self.actions.append(deepcopy(action))
        t = len(self.actions)
        done = t == self.lengths[len(self.finished) % len(self.lengths)]
        if done:
            self.finished.append(
                {"return": t * self.pay + t * (t + 1) / 2, "actions": self.actions}
            )
        info = {"score": 2 * t, "word": "two"} | ({"bonus": 7} if t == 3 else {})
        return np.array([self.offset + t], np.float32), self.pay + t, done, False, info


def ledgers(group):
    """The episodes that each env of a runner group has finished."""
    by_runner = group.foreach_env_runner(
        lambda runner: [
            episode
            for env in (runner.env.unwrapped.envs if runner.env else [])
            for episode in env.unwrapped.finished
        ]
    )
    return [episodes for episodes in by_runner if episodes]


class Schedule(gym.Env):
    """One-step episodes that pay the values of a list in turn."""

    observation_space = CLOCK
    action_space = spaces.Discrete(2)

    def __init__(self, config):
        self.pays = list(config.get("pays", [0]))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.pays.append(self.pays.pop(0))
        return np.zeros(1, np.float32), self.pays[-1], True, False, {"negated": -self.pays[-1]}


class Bandit(Schedule):
    """Arm 0 pays 1 and arm 1 nothing."""

    def step(self, action):
        return np.zeros(1, np.float32), 1.0 - action, True, False, {}


class Team(MultiAgentEnv):
    """`cast` lists (id, the step at which it joins, the step at which it leaves, pay per step)."""

    def __init__(self, config):
        super().__init__()
        self.cast = config["cast"]
        self.possible_agents = self.agents = [agent for agent, *_ in self.cast]
        self.observation_spaces = dict.fromkeys(self.agents, CLOCK)
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))

    def _observe(self):
        now = np.array([self.t], np.float32)
        return {agent: now for agent, first, last, _ in self.cast if first <= self.t <= last}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {}

    def step(self, actions):
        self.t += 1
        rewards = {agent: pay for agent, first, last, pay in self.cast if first < self.t <= last}
        ends = {agent: True for agent, _, last, _ in self.cast if last == self.t}
        ends["__all__"] = self.t == max(last for _, _, last, _ in self.cast)
        infos = {agent: {"score": pay * self.t} for agent, pay in rewards.items()}
        return self._observe(), rewards, ends, {"__all__": False}, infos


class _Turns(AECEnv):
    """Seven moves. Each pays the mover 1 and takes 10 from the other, even before its turn."""

    metadata = {"name": "turns"}  # noqa: RUF012
    possible_agents = ("white", "black")

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.moves], np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "white", 0
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        self.agent_selection = self.possible_agents[self.moves % 2]
        self._cumulative_rewards[mover] = 0
        self.rewards = {mover: 1, self.agent_selection: -10}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, self.moves == 7)


class Turns(PettingZooEnv):
    def __init__(self, config):
        super().__init__(_Turns())


class WithoutOurPackage(Ledger):
    """Makes its remote runner look like a node on which rl_tracking is not installed."""

    def __init__(self, config):
        super().__init__(config)
        if config.worker_index == 2:
            sys.modules["rl_tracking"] = None


class ReusablePPO(PPO):
    def reset_config(self, new_config):
        self.cleanup()
        self.config = self.get_default_config().update_from_dict(new_config)
        self.setup(self.config)
        return True


class CrashesOnce(RLlibCallback):
    """Fails iteration 3, unless the trial has been restored."""

    def on_train_result(self, *, result, **kwargs):
        if result["training_iteration"] == result["iterations_since_restore"] == 3:
            raise RuntimeError("a planned crash")
        result["users_callback_ran"] = True


def scheduled(pays, interval, algorithm="PPO"):
    """Training pays nothing, and the nth evaluation pays `pays[n]`."""
    return tiny(algorithm, Schedule, batch=10).evaluation(
        evaluation_interval=interval,
        evaluation_duration=1,
        evaluation_config={"env_config": {"pays": pays}},
    )
