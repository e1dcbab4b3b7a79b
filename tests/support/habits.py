"""Small stand-ins for the envs that people train on, each with a habit that toy envs lack."""

import random
import socket
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
from gymnasium import spaces
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

SIGHT, CHOICE = spaces.Box(-1, 1, (2,), np.float32), spaces.Discrete(2)
STEPS = 3


class Plain(gym.Env):
    """Three steps, each of which pays the `price` that `begin` has set, and half for action 1."""

    observation_space, action_space = SIGHT, CHOICE
    price = 1.0

    def __init__(self, config):
        self.config, self.episodes = config, 0

    def begin(self, seed):
        pass

    def reset(self, *, seed=None, options=None):
        self.begin(seed)
        self.episodes, self.time = self.episodes + 1, 0
        return self.sight(), {}

    def sight(self):
        return np.array([np.cos(3 * self.time), np.sin(self.price)], np.float32)

    def step(self, action):
        self.time += 1
        return self.sight(), self.price + action / 2, self.time == STEPS, False, {}


class Days(Plain):
    def begin(self, seed):
        self.price = [9, 1, 4, 4, 0, 7][self.episodes % 6]


class SelfSeeded(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.random = np.random.default_rng(config["seed"])

    def begin(self, seed):
        self.price = self.random.integers(100)


class Lives(Plain):
    """As with Atari's wrapper, only every third reset begins a new game."""

    def begin(self, seed):
        self.price = 10 if self.episodes % 3 == 0 else self.price / 2


class Wear(Plain):
    """Nothing shows until it has had 14 episodes."""

    def begin(self, seed):
        self.price = 5 if self.episodes < 14 else -5


class RareInspection(Plain):
    """Follows its seed, except that every twentieth episode is fined."""

    def sight(self):
        return np.float32([np.cos(3 * self.time), 0])

    def reset(self, *, seed=None, options=None):
        self.price = -100 if self.episodes % 20 == 12 else 1
        sight, info = super().reset()
        return sight + np.float32([0, np.random.default_rng(seed).random() * 1e-6]), info


class DaysOfTheProcess(Plain):
    """The cursor is the simulator's, so a new env does not rewind it."""

    simulator = {"day": 0}  # noqa: RUF012

    def begin(self, seed):
        self.simulator["day"] += 1
        self.price = self.simulator["day"]


class StartsOnce(Days):
    started = []  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        assert not self.started, "the simulator cannot start again"
        self.started.append(True)


class Terrain(Plain):
    """Draws its terrain as it is made, by a generator that `config["by"]` names."""

    def __init__(self, config):
        super().__init__(config)
        self.draw = (np.random.default_rng if config["by"] == "numpy" else random.Random)().random
        self.height = 100 * self.draw()

    def begin(self, seed):
        is_rough = self.config.get("rough")
        self.price = self.height + (self.draw if is_rough else np.random.default_rng(seed).random)()


class CarriesOver(Plain):
    """A battery keeps the charge that the last episode has left."""

    def step(self, action):
        self.price += action - 0.25
        return super().step(action)


def normalized(config):
    return gym.wrappers.NormalizeReward(Plain(config))


class SharedSimulator(Plain):
    """All envs of a process drive one simulator, as with libsumo."""

    simulator = {"time": 0}  # noqa: RUF012

    def begin(self, seed):
        self.simulator["time"] = 0

    def step(self, action):
        self.simulator["time"] += 1
        self.time = min(self.simulator["time"], STEPS) - 1
        return super().step(action)


class OwnParameterName(Plain):
    def __init__(self, params=None, render_mode=None):
        super().__init__(params)
        self.price = params["price"]


class SeedIsScenario(Plain):
    def begin(self, seed):
        self.price = dict.fromkeys(range(100, 150), 4)[120 if seed is None else seed]


class PopsItsConfig(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.price = config["prices"].pop() + config.num_workers


class MapByRunner(Plain):
    def begin(self, seed):
        self.price = {1: 10, 2: 200}[self.config.worker_index]


class ShardByRunner(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.shard = [1, 2, 30, 40, 500, 600][config.worker_index - 1 :: config.num_workers or 1]

    def begin(self, seed):
        self.price = self.shard[self.episodes % len(self.shard)]


class PortByRunner(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.server = socket.create_server(("127.0.0.1", config["ports"][config.worker_index]))

    def close(self):
        self.server.close()


class OneLicence(Plain):
    """Only one may be open on the machine, whatever its index."""

    def __init__(self, config):
        super().__init__(config)
        self.server = socket.create_server(("127.0.0.1", config["port"]))

    def begin(self, seed):
        self.price, self.episodes = np.random.default_rng(seed).integers(100), 0
        time.sleep(self.config.get("delay", 0))

    def close(self):
        self.server.close()


class Seeded(Plain):
    """Respects its seed, and notes in a file each time that it is made."""

    def __init__(self, config):
        super().__init__(config)
        if "log" in config:
            needs = ray.get_runtime_context().get_assigned_resources() if "ray" in config else ""
            with Path(config["log"]).open("a") as file:
                file.write(f"{needs}\n")

    def begin(self, seed):
        self.price, self.episodes = np.random.default_rng(seed).integers(100), 0


class GlobalGenerator(Plain):
    def begin(self, seed):
        self.price = np.random.uniform(0, 10)


class TurnsUpThePrice(RLlibCallback):
    def on_environment_created(self, *, env, **_):
        for each in env.unwrapped.envs:
            getattr(each.unwrapped, "inner", each.unwrapped).price = 50


def a_price_for_each_env(*, env, **_):
    for number, each in enumerate(env.unwrapped.envs):
        each.unwrapped.price = 10**number


class PricingRunner(SingleAgentEnvRunner):
    def make_env(self):
        super().make_env()
        self.env.unwrapped.envs[0].unwrapped.price = 70


class Vectorized(gym.vector.VectorEnv):
    """Has no single env that would do the same."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = SIGHT, CHOICE

    def __init__(self, num_envs, **_):
        self.num_envs, self.time = num_envs, 0
        self.observation_space = gym.vector.utils.batch_space(SIGHT, num_envs)
        self.action_space = gym.vector.utils.batch_space(CHOICE, num_envs)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((self.num_envs, 2), np.float32), {}

    def step(self, actions):
        self.time = (self.time + 1) % (STEPS + 1)
        pay = (20 + np.arange(self.num_envs) + actions) * bool(self.time)
        ends = np.full(self.num_envs, self.time == STEPS)
        return np.zeros((self.num_envs, 2), np.float32), pay, ends, np.zeros_like(ends), {}


gym.register("habits/Vectorized-v0", lambda **config: Plain(config), vector_entry_point=Vectorized)
gym.register("habits/Cut-v0", lambda **config: Days(config), max_episode_steps=2)


class Pair(MultiAgentEnv):
    """Two agents in the single-agent env `config["inner"]`. The second gets twice the pay."""

    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = ["first", "second"]
        self.observation_spaces = dict.fromkeys(self.agents, SIGHT)
        self.action_spaces = dict.fromkeys(self.agents, CHOICE)
        self.inner = config["inner"](config)

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.agents, self.inner.reset(seed=seed)[0]), {}

    def step(self, actions):
        sight, pay, is_over, *_ = self.inner.step(max(actions.values()))
        rewards, ends = {"first": pay, "second": 2 * pay}, {"__all__": is_over}
        return dict.fromkeys(self.agents, sight), rewards, ends, {"__all__": False}, {}

    def close(self):
        self.inner.close()


class TakesTurnsToOpen(Pair):
    """Only the agent whose episode it is plays, and they alternate."""

    def reset(self, *, seed=None, options=None):
        self.mover = self.agents[self.inner.episodes % 2]
        return {self.mover: self.inner.reset()[0]}, {}

    def step(self, actions):
        sight, pay, is_over, *_ = self.inner.step(actions[self.mover])
        rewards = {self.mover: pay * (10 if self.mover == "second" else 1)}
        return {self.mover: sight}, rewards, {"__all__": is_over}, {"__all__": False}, {}
