"""Envs, a module and connectors for the tests of loading and evaluating."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv

VECTOR = spaces.Box(-5, 5, (3,), np.float32)
STEPS = 12


class Diary(gym.Env):
    """Gives random observations, and writes down each with the action that it got for it."""

    def __init__(self, config):
        self.observation_space = config.get("observations", VECTOR)
        self.action_space = config.get("actions", spaces.Discrete(4))
        self.observation_space.seed(0)
        self.entries = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time, self._reward = 0, 0.0
        self._observation = self.observation_space.sample()
        return self._observation, {}

    def step(self, action):
        self.entries.append((self._time == 0, self._observation, self._reward, action))
        self._time += 1
        self._observation = self.observation_space.sample()
        self._reward = float(self.np_random.normal(0, 3))
        return self._observation, self._reward, self._time == STEPS, False, {}


class TeamDiary(MultiAgentEnv):
    """Three agents with spaces of their own, who act together or in turns."""

    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = ["red", "rose", "blue"]
        wide = spaces.Box(995, 1005, (5,), np.float32)
        self.observation_spaces = {"red": VECTOR, "rose": VECTOR, "blue": wide}
        choice, lever = spaces.Discrete(4), spaces.Box(10, 20, (2,), np.float32)
        self.action_spaces = {"red": choice, "rose": choice, "blue": lever}
        if config.get("alike"):
            self.observation_spaces["blue"], self.action_spaces["blue"] = VECTOR, choice
        self._turns, self._pays_all = config.get("turns", False), config.get("pays_all")
        self.entries = []

    def reset(self, *, seed=None, options=None):
        self._random = np.random.default_rng(seed)
        self._time, self._rewards = 0, None
        return self._observe(), {}

    def step(self, actions):
        self.entries.append((self._time == 0, self._observation, self._rewards, actions))
        self._time += 1
        rewards = {
            agent: 10.0 if agent == "blue" else float(action) for agent, action in actions.items()
        }
        if self._pays_all:  # Also between an agent's turns, and before its first.
            rewards = {agent: self._random.normal(0, 3) for agent in self.agents}
        self._rewards = rewards
        return self._observe(), rewards, {"__all__": self._time == STEPS}, {"__all__": False}, {}

    def _observe(self):
        agents = [self.agents[self._time % 3]] if self._turns else self.agents
        boxes = {agent: self.observation_spaces[agent] for agent in agents}
        self._observation = {
            agent: self._random.uniform(box.low, box.high).astype(np.float32)
            for agent, box in boxes.items()
        }
        return self._observation


def module_of(agent, *_, **__):
    return "cold" if agent == "blue" else "warm"


class HandMade(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.layer = torch.nn.Linear(3, 4)
        self.dropout = torch.nn.Dropout(0.5)
        self.value = torch.nn.Linear(3, 1)

    def _forward(self, batch, **_):
        return {Columns.ACTION_DIST_INPUTS: self.dropout(self.layer(batch[Columns.OBS]))}

    def compute_values(self, batch, embeddings=None):
        return self.value(batch[Columns.OBS]).squeeze(-1)


class Impatient(TorchRLModule, ValueFunctionAPI):
    """A recurrent module whose state begins at one, and is zero after each large observation."""

    def setup(self):
        self.layer = torch.nn.Linear(4, 4)
        self.value = torch.nn.Linear(3, 1)

    def get_initial_state(self):
        return {"patience": np.ones(1, np.float32)}

    def _forward(self, batch, **_):
        seen, patience = batch[Columns.OBS], batch[Columns.STATE_IN]["patience"]
        kept = patience.reshape(len(seen), 1, 1).expand(-1, seen.shape[1], 1)
        return {
            Columns.ACTION_DIST_INPUTS: self.layer(torch.cat([seen / 9, kept], -1)),
            Columns.STATE_OUT: {"patience": torch.where(seen[:, -1, :1] > 2, 0, patience - 0.3)},
        }

    def compute_values(self, batch, embeddings=None):
        return self.value(batch[Columns.OBS]).squeeze(-1)


class TwoMemories(Impatient):
    """Has torch's recurrent layers, two deep, and a part of its state that never changes."""

    def setup(self):
        super().setup()
        self.lstm = torch.nn.LSTM(3, 5, num_layers=2, batch_first=True)
        self.gru = torch.nn.GRU(5, 4, batch_first=True)

    def get_initial_state(self):
        shapes = {"h": (2, 5), "c": (2, 5), "gru": (1, 4), "idle": (1, 1)}
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def _forward(self, batch, **_):
        old = {name: each.transpose(0, 1) for name, each in batch[Columns.STATE_IN].items()}
        hidden, (h, c) = self.lstm(batch[Columns.OBS], (old["h"], old["c"]))
        logits, gru = self.gru(hidden, old["gru"])
        new = {name: each.transpose(0, 1) for name, each in {"h": h, "c": c, "gru": gru}.items()}
        state = batch[Columns.STATE_IN] | new
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.STATE_OUT: state}


class TightFilter(MeanStdFilter):
    """RLlib records its parent's arguments, so a checkpoint cannot rebuild it from them."""

    def __init__(self, tightness):
        super().__init__(clip_by_value=1 / tightness)


class Rewriting(ConnectorV2):
    """Replaces each agent's latest observation, in a way that keeps its space."""

    def __call__(self, *, batch, episodes, **_):
        for episode in self.single_agent_episode_iterator(episodes):
            episode.set_observations(new_data=self.rewritten(episode), at_indices=-1)
        return batch


class Trail(Rewriting):
    """Mixes in the episode's length, and its last observation, action and reward."""

    def rewritten(self, episode):
        seen = episode.get_observations(-1)
        if not len(episode):
            return seen
        past = np.sum(episode.get_actions(-1)) + episode.get_rewards(-1) + len(episode)
        return np.float32(seen + episode.get_observations(-2) / 2 + past / 9)


class ToHalf(Rewriting):
    """As in RLlib's float16 example, it also converts the reward, which no action depends on."""

    def recompute_output_observation_space(self, observation_space, action_space):
        return spaces.Box(-5, 5, observation_space.shape, np.float16)

    def rewritten(self, episode):
        if len(episode):
            episode.set_rewards(new_data=episode.get_rewards(-1).astype(np.float16), at_indices=-1)
        return episode.get_observations(-1).astype(np.float16)


class Converting(HandMade):
    """Computes in the precision that its config names, once a callback has converted it."""

    def _forward(self, batch, **_):
        seen = batch[Columns.OBS].to(getattr(torch, self.model_config["precision"]))
        return {Columns.ACTION_DIST_INPUTS: self.layer(seen).float()}


LEFT, RIGHT, RAISE, HANG, DIE_ONCE, DIE, HANG_DEAF = range(7)


class Signs(gym.Env):
    """Pays 1 for naming the sign of the first number. The other actions make it misbehave."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(7)

    def __init__(self, config):
        self._config = config

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        if folder := self._config.get("resets_in"):
            with Path(folder, "resets").open("a") as file:
                file.write(f"{seed} {os.environ.get('NODE_NAME')}\n")
        return self._observe(), {}

    def step(self, action):
        self._misbehave(action)
        time.sleep(self._config.get("delay", 0))
        reward = self._config.get("pay", 1) * float(action == (self._observation[0] > 0))
        self._time += 1
        return self._observe(), reward, self._time == self._config.get("steps", 10), False, {}

    def render(self):
        if self._config.get("render_mode") == "rgb_array":
            return np.full((16, 16, 3), 20 * self._time, np.uint8)
        return None

    def _observe(self):
        self._observation = self.np_random.normal(size=2).astype(np.float32)
        return self._observation

    def _misbehave(self, action):
        if action == RAISE:
            raise RuntimeError("the simulator broke")
        if action == HANG_DEAF:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        if action in (HANG, HANG_DEAF):
            time.sleep(600)
        if action == DIE:
            os._exit(1)
        if action == DIE_ONCE and not (died := Path(self._config["resets_in"], "died")).exists():
            died.touch()
            os._exit(1)


class Guesses(Signs):
    """Signs without the actions that misbehave, so that it can be trained on."""

    action_space = spaces.Discrete(2)
