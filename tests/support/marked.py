"""Versions whose actions say, by arithmetic, which of them acted and what it remembered."""

import pickle
import shutil
import time
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from rl_tracking import save_model
from rl_tracking.store import connect, ensure_model
from tests.support.acting_checkpoints import WEIGHTS, ppo, save
from tests.support.acting_envs import VECTOR, Diary

SEEN = [1.0, 0.0, 0.0]


class Marked(TorchRLModule, ValueFunctionAPI):
    """Its action is its mark, and its mark times the first number that it sees.

    A negative mark gives NaN.
    """

    def setup(self):
        self.mark = torch.nn.Parameter(torch.ones(1))

    def _forward(self, batch, **_):
        return self._output(self.mark * batch[Columns.OBS][..., :1])

    def _output(self, second):
        first = self.mark + 0 * self.mark.sqrt() + 0 * second
        return {Columns.ACTION_DIST_INPUTS: torch.cat([first, second, 0 * second, 0 * second], -1)}

    def compute_values(self, batch, embeddings=None):
        return batch[Columns.OBS][..., 0] * self.mark


class Tally(Marked):
    """The second number of its action is summed over the episode."""

    def get_initial_state(self):
        return {"total": np.zeros(1, np.float32)}

    def _forward(self, batch, **_):
        total = batch[Columns.STATE_IN]["total"] + self.mark * batch[Columns.OBS][:, -1, :1]
        return self._output(total[:, None]) | {Columns.STATE_OUT: {"total": total}}


class Crowded(Marked):
    """The second number of its action is the size of its batch. It is slow, so requests queue."""

    def _forward(self, batch, **_):
        time.sleep(0.1)
        seen = batch[Columns.OBS][..., :1]
        return self._output(torch.full_like(seen, len(seen)))


def marked_config(module, observations=VECTOR):
    actions = spaces.Box(-np.inf, np.inf, (2,))
    spec = RLModuleSpec(module, model_config={"max_seq_len": 4})
    config = ppo(Diary, {"observations": observations, "actions": actions})
    return config.environment(normalize_actions=False).rl_module(rl_module_spec=spec)


KINDS = {
    "plain": partial(marked_config, Marked),
    "tally": partial(marked_config, Tally),
    "crowded": partial(marked_config, Crowded),
    "wide": partial(marked_config, Marked, spaces.Box(-5, 5, (4,))),
}


class Model:
    """A registered model whose versions are marked with their numbers."""

    def __init__(self, store, name, folder, built_once):
        self.store, self.name, self._folder, self._built_once = store, name, folder, built_once
        self.client, self.count = connect(store, store), 0
        ensure_model(self.client, name)

    def add(self, kind="plain", mark=None):
        def build(folder):
            checkpoint = save(KINDS[kind](), folder / "checkpoint")
            save_model(checkpoint, folder / "model", save_code=False)

        template = self._built_once(f"marked {kind}", build) / "model"
        folder = shutil.copytree(template, self._folder / uuid.uuid4().hex)
        weights = {"mark": np.float32([self.count + 1 if mark is None else mark])}
        (folder / "checkpoint" / WEIGHTS).write_bytes(pickle.dumps(weights))
        return self.add_folder(folder)

    def add_checkpoint(self, checkpoint):
        save_model(checkpoint, folder := self._folder / uuid.uuid4().hex, save_code=False)
        return self.add_folder(folder)

    def add_folder(self, folder):
        self.client.create_model_version(self.name, str(folder), await_creation_for=0)
        self.count += 1
        return self.count

    def files(self, number):
        return Path(self.client.get_model_version(self.name, str(number)).source)

    def move(self, number):
        """As MLflow's UI does it."""
        self.client.set_registered_model_alias(self.name, "production", str(number))


@pytest.fixture
def model(store, tmp_path, built_once):
    return Model(store, "marked", tmp_path, built_once)
