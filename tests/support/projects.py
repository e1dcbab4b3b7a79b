"""A user's own package with a module and an env, which can be hidden as on another machine."""

import importlib
import sys
import uuid
from pathlib import Path

import pytest
from ray import tune
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.tune.registry import ENV_CREATOR, _global_registry

from rl_tracking import save_model
from rl_tracking.packing import _importing
from tests.support.acting_checkpoints import ppo, save

NETWORK = """
import torch
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule


class Network(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.layer, self.value = torch.nn.Linear(2, 3), torch.nn.Linear(2, 1)

    def _forward(self, batch, **_):
        from .habit import BIAS  # Only once it acts

        return {"action_dist_inputs": self.layer(batch["obs"]) + torch.tensor(BIAS)}

    def compute_values(self, batch, embeddings=None):
        return self.value(batch["obs"]).squeeze(-1)
"""
ENV = """
import gymnasium as gym
import numpy as np
import tenacity


class Shop(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, config=None, steps=4):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        from NAME_rules import PAY

        self.time += 1
        observation = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return observation, float(PAY * action), self.time == self.steps, False, {}
"""


class Project:
    """Its network always takes `action`, and its env pays `pay` times the action for each step."""

    def __init__(self, folder, name, action=1, pay=1):
        self.folder, self.name, self.env = Path(folder), name, f"{name}-shop"
        self.write(f"{name}/__init__.py", "")
        self.write(f"{name}/network.py", NETWORK)
        self.write(f"{name}/habit.py", f"BIAS = {[100.0 * (a == action) for a in range(3)]}\n")
        self.write(f"{name}/envs/__init__.py", "")
        self.write(f"{name}/envs/shop.py", ENV.replace("NAME", name))
        self.set_pay(pay)

    def write(self, path, text):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        importlib.invalidate_caches()

    def set_pay(self, pay):
        self.write(f"{self.name}_rules.py", f"PAY = {pay}{' ' * pay}\n")  # A .pyc goes by its size.

    def show(self):
        if str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))

    def hide(self):
        sys.path[:] = [entry for entry in sys.path if entry != str(self.folder)]
        for name, module in list(sys.modules.items()):
            if name.startswith(self.name) and str(self.folder) in str(vars(module).get("__spec__")):
                del sys.modules[name]
        _global_registry.unregister(ENV_CREATOR, self.env)

    def config(self):
        """The env is registered with a factory that makes episodes of 5 steps."""
        self.show()
        shop = importlib.import_module(f"{self.name}.envs.shop").Shop
        tune.register_env(self.env, lambda config: shop(config, steps=5))
        network = importlib.import_module(f"{self.name}.network").Network
        return ppo(self.env).rl_module(rl_module_spec=RLModuleSpec(network))

    def checkpoint(self, config=None):
        return save(config or self.config(), self.folder.parent / f"saved-{uuid.uuid4().hex[:6]}")

    def model(self, config=None, **options):
        """A model folder. The project is hidden afterwards."""
        checkpoint = self.checkpoint(config)
        save_model(checkpoint, model := checkpoint.with_suffix(".model"), **options)
        self.hide()
        return model


@pytest.fixture
def projects(tmp_path):
    """Makes projects that all have one name."""
    name, made = f"own_{uuid.uuid4().hex[:6]}", []

    def make(**options):
        made.append(Project(tmp_path / f"project{len(made)}", name, **options))
        return made[-1]

    yield make
    for each in made:
        each.hide()
    for code in list(_importing._active):
        code.deactivate()


@pytest.fixture
def project(projects):
    return projects()
