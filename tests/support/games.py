"""Games, and checkpoints for them whose strength is known because it is set by hand."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModule, RLModuleSpec
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from tests.support.acting_checkpoints import ppo, save

MODULES = "learner_group/learner/rl_module"
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


class Bids(MultiAgentEnv):
    """All name a number from 0 to 9 at once. Each earns its lead over the others' mean.

    With `luck`, the higher number is only likelier to win, by so many Elo for each point. With
    `team`, each earns its own number. `leaves` ends red's part after that many rounds.
    `fails_once` is a file that it creates as it raises, when a 5 first meets a 9.
    """

    def __init__(self, config):
        super().__init__()
        self._config = config
        self.agents = self.possible_agents = config.get("agents", ["red", "blue"])
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 99, (1,), np.float32))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(10))
        if config.get("unlike"):
            self.action_spaces["blue"] = spaces.Discrete(12)

    def reset(self, *, seed=None, options=None):
        self._random, self._round, self._left = np.random.default_rng(seed), 0, list(self.agents)
        return self._observe(), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self._left), actions
        assert self._config.get("taboo") not in actions.values()
        self._round += 1
        mark = self._config.get("fails_once")
        if mark and {*actions.values()} == {5, 9} and not Path(mark).exists():
            Path(mark).touch()
            raise RuntimeError("a planned failure")
        total, others = sum(actions.values()), max(1, len(actions) - 1)
        rewards = {agent: float(bid - (total - bid) / others) for agent, bid in actions.items()}
        if self._config.get("team"):
            rewards = {agent: float(bid) for agent, bid in actions.items()}
        if self._config.get("pairs"):  # The first two against the last two
            lead = float(
                sum(actions[a] for a in self.agents[:2]) - sum(actions[a] for a in self.agents[2:])
            )
            rewards = dict(zip(self.agents, (lead, lead, -lead, -lead), strict=True))
        if elo := self._config.get("luck"):
            wins = self._random.random() < 1 / (1 + 10 ** (-elo * rewards["red"] / 400))
            rewards = {"red": 2.0 * wins - 1, "blue": 1 - 2.0 * wins}
        observations, ends = self._observe(), {"__all__": self._round == self._config["rounds"]}
        if self._round == self._config.get("leaves"):
            ends["red"] = True
            self._left.remove("red")
        return observations, rewards, ends, {"__all__": False}, {}

    def _observe(self):
        return {agent: np.array([self._round], np.float32) for agent in self._left}


class Noughts(MultiAgentEnv):
    """Tic-tac-toe with a mask. An illegal move raises."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["red", "blue"]
        boxes = {name: spaces.Box(-1, 1, (9,), np.float32) for name in ("board", "action_mask")}
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Dict(boxes))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(9))

    def reset(self, *, seed=None, options=None):
        self._board, self._turn = np.zeros(9, np.float32), 0
        return {"red": self._seen(1)}, {}

    def step(self, actions):
        mover, other = self.agents[self._turn % 2], self.agents[1 - self._turn % 2]
        assert list(actions) == [mover] and not self._board[actions[mover]], actions
        self._board[actions[mover]] = 1
        won = float(any(self._board[list(line)].sum() == 3 for line in LINES))
        self._board, self._turn = -self._board, self._turn + 1
        is_over = bool(won or self._turn == 9)
        seen = {other: self._seen(1)} | ({mover: self._seen(-1)} if is_over else {})
        rewards = {mover: won, other: -won} if is_over else {}
        return seen, rewards, {"__all__": is_over}, {"__all__": False}, {}

    def _seen(self, side):
        return {"board": side * self._board, "action_mask": (self._board == 0).astype("f")}


class OnlyWinsPay(Noughts):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: max(0.0, reward) for agent, reward in rewards.items()}, *rest


class Scripted(TorchRLModule, ValueFunctionAPI):
    """Bids its `level`. At noughts it wins from level 1, blocks from 2, takes the centre at 3."""

    def setup(self):
        self.level = torch.nn.Parameter(torch.tensor([float(self.model_config.get("level", 0))]))

    def _forward(self, batch, **_):
        seen, level = batch["obs"], round(self.level.item())
        if not isinstance(seen, dict):
            logits = 50 * torch.eye(int(self.action_space.n))[[level] * len(seen)]
            return {"action_dist_inputs": logits + 0 * self.level}
        lines = torch.zeros(8, 9).scatter(1, torch.tensor(LINES), 1)
        sums = seen["board"] @ lines.T
        wins, blocks = ((sums == pair).float() @ lines for pair in (2, -2))
        logits = 900 * wins * (level >= 1) + 200 * blocks * (level >= 2) - torch.arange(9)
        logits = logits + 50 * torch.eye(9)[4] * (level >= 3) + 0 * self.level
        return {"action_dist_inputs": logits.masked_fill(seen["action_mask"] == 0, -1e9)}

    def compute_values(self, batch, embeddings=None):
        seen = batch["obs"]
        return 0 * self.level * (seen["board"] if isinstance(seen, dict) else seen)[:, 0]


class Chance(RLModule):
    def _forward(self, batch, **_):
        seen = batch["obs"]
        if isinstance(seen, dict):
            return {"actions": torch.multinomial(seen["action_mask"], 1)[:, 0]}
        return {"actions": np.array([self.action_space.sample() for _ in seen])}


def drawn_against(opponent):
    """A mapping that gives `main` a seat by the episode's id."""

    def module_for(agent, episode, **_):
        return "main" if agent == random.Random(episode.id_).choice(["red", "blue"]) else opponent

    return module_for


def seated(**modules):
    return lambda agent, episode, **_: modules[agent]


def game(env=Bids, mapping=None, trained=("main",), levels=None, **env_config):
    """A config whose modules have the given levels. One without a level plays at random."""
    levels = levels or {"main": 5, "random": None, "weak": 1}
    specs = {
        name: RLModuleSpec(Chance if level is None else Scripted, model_config={"level": level})
        for name, level in levels.items()
    }
    config = ppo(env, {"rounds": 2} | env_config if env is Bids else {})
    return (
        config.multi_agent(
            policies=set(levels),
            policy_mapping_fn=mapping or drawn_against("random"),
            policies_to_train=trained if trained is None or callable(trained) else list(trained),
        )
        .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs), model_config={})
        .env_runners(batch_mode="complete_episodes")
        .training(lr=0.0)
    )


def with_levels(template, folder, **levels):
    """A copy of a checkpoint in which some modules have other levels."""
    shutil.copytree(template, folder, dirs_exist_ok=True)
    for name, level in levels.items():
        state = pickle.dumps({"level": np.array([level], np.float32)})
        Path(folder, MODULES, name, "module_state.pkl").write_bytes(state)
    return Path(folder).absolute()


class Learning(PPO):
    """After iteration i, each module of its `script` has the level at i - 1 of its list."""

    script = None

    def training_step(self):
        levels = {name: own[self.iteration] for name, own in self.script.items()}
        weights = {name: {"level": np.array([n], np.float32)} for name, n in levels.items()}
        self.learner_group.set_weights(weights)
        super().training_step()  # As with a real update, the runners get them after sampling.


def learning(config, **script):
    config.algo_class = type("Learning", (Learning,), {"script": script})
    return config


class Templates:
    """Checkpoints that are made once, and copied with other levels."""

    def __init__(self, built_once):
        self._built_once = built_once

    def of(self, name):
        three = ["red", "blue", "green"]
        configs = {
            "bids": lambda: game(),
            "lucky": lambda: game(rounds=1, luck=100),
            "once": lambda: game(rounds=1, taboo=9),
            "noughts": lambda: game(Noughts),
            "shared": lambda: game(Noughts, seated(red="main", blue="main"), None, {"main": 0}),
            "pairs": lambda: game(
                Bids, lambda *_, **__: "main", None, {"main": 5}, agents=[0, 1, 2, 3], pairs=True
            ),
            "fixed": lambda: game(mapping=seated(red="main", blue="weak")),
            "unlike": lambda: game(
                mapping=seated(red="main", blue="weak"), levels={"main": 5, "weak": 1}, unlike=True
            ),
            "three": lambda: game(
                mapping=seated(**dict.fromkeys(three, "main")),
                trained=None,
                levels={"main": 5},
                agents=three,
            ),
        }
        return self._built_once(f"game-{name}", lambda folder: save(configs[name](), folder))

    def ladder(self, name, levels):
        """A checkpoint for each level of `main`, in the working folder."""
        return [
            with_levels(self.of(name), f"{name}/checkpoint_{number:06d}", main=level)
            for number, level in enumerate(levels)
        ]


@pytest.fixture(scope="session")
def games(built_once):
    return Templates(built_once)
