"""Replacing a secret in a checkpoint of 100 MB, beside that checkpoint's upload to a local store.

The first is a real PPO checkpoint. The others have the secret in the one file that has the weights.
"""

import json
import os
import pickle
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import flavor
from rl_tracking.registry._registering import ModelUpload, register_version
from rl_tracking.store import connect
from rl_tracking.utils.files import bytes_in, link_tree
from rl_tracking.utils.secrets import Clues

ROUNDS = 7
CONFIG = {"api_key": "xQ9zLm" + "7731madeUp"}
WEIGHTS = np.random.default_rng(0).standard_normal(25_000_000, np.float32)


def ppo(folder):
    import gymnasium
    from ray import tune

    tune.register_env("pole", lambda _: gymnasium.make("CartPole-v1"))
    config = PPOConfig().environment("pole", env_config=CONFIG).env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
    algo = config.rl_module(model_config={"fcnet_hiddens": [2030, 2030]}).build_algo()
    algo.train()
    algo.save_to_path(folder.absolute())
    algo.stop()


def raw_weights(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    WEIGHTS.tofile(folder / "weights.bin")


CHECKPOINTS = {
    "RLlib's PPO": ppo,
    "raw weights beside a config": raw_weights,
    "one pickle": lambda folder: (folder / "a.pkl").write_bytes(pickle.dumps([CONFIG, WEIGHTS])),
    "one torch.save": lambda folder: torch.save([CONFIG, torch.tensor(WEIGHTS)], folder / "a.pt"),
}


def one_round(client, checkpoint, number):
    """The seconds of the sender's two steps."""
    model, run = Path("model"), client.create_run("0").info
    link_tree(checkpoint, model / flavor.CHECKPOINT_FOLDER)
    flavor.write_metadata(model, flavor.describe_checkpoint(checkpoint))
    began = time.perf_counter()
    assert flavor.withhold_secrets(model, Clues.of([], CONFIG.values())).places
    replaced = time.perf_counter()
    upload = ModelUpload(model, "other", "0", run.run_id, run.artifact_uri, f"checkpoints/{number}")
    version = register_version(client, "model", upload, {})
    uploaded = time.perf_counter()
    shutil.rmtree(model)
    shutil.rmtree(version.source)
    return replaced - began, uploaded - replaced


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    client = connect("sqlite:///mlflow.db", "sqlite:///mlflow.db", create=True)
    for name, save in CHECKPOINTS.items():
        (checkpoint := Path(name)).mkdir()
        save(checkpoint)
        rounds = [one_round(client, checkpoint, number) for number in range(ROUNDS)]
        replacing, uploading = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name}, {bytes_in(checkpoint) / 1e6:.0f} MB: replacing {replacing * 1000:.0f} ms, "
            f"uploading {uploading * 1000:.0f} ms, ratio {replacing / uploading:.2f}"
        )
