"""Real PPO results, replayed into a Tune callback through real Trial objects."""

import copy
import json
import logging
from pathlib import Path

from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial

RESULTS = Path(__file__).parents[1] / "tests/data/results/tune_ppo_flappy_eval_interval3.jsonl"


def ppo_config():
    from ray.rllib.algorithms.ppo import PPOConfig

    return PPOConfig().environment("CartPole-v1").evaluation(evaluation_interval=3).to_dict()


def results(count):
    """The recorded iterations over and over, with rising counters and the config's echo."""
    recorded = [json.loads(line) for line in RESULTS.read_text().splitlines()]
    config = ppo_config()
    replayed = []
    for index in range(count):
        result = copy.deepcopy(recorded[index % len(recorded)])
        result |= {"training_iteration": index + 1, "config": config}
        replayed.append(result | {"num_env_steps_sampled_lifetime": 200.0 * (index + 1)})
    return replayed


def trials(count, folder):
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)
    storage, config = StorageContext(str(folder), "replay"), ppo_config()
    return [
        Trial("PPO", config=dict(config), trial_id=f"t{index:05d}", storage=copy.copy(storage))
        for index in range(count)
    ]
