import functools
import json

import numpy as np
import pytest

from rl_tracking.results._params import PlainConfig, param_text, select_params
from rl_tracking.utils.secrets import masked


def test_params_are_the_searched_and_the_changed():
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .training(train_batch_size_per_learner=64)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[8]))
    )
    data, defaults = (PlainConfig(each.to_dict()).data for each in (config, PPOConfig()))
    params = select_params(data, defaults, ["gamma"])
    assert next(iter(params)) == "gamma"
    assert params == {
        "gamma": 0.99,
        "env": "CartPole-v1",
        "train_batch_size_per_learner": 64,
        "model_config/fcnet_hiddens": [8],
    }


def test_any_config_becomes_json_without_addresses():
    config = {"f": lambda: 1, "p": functools.partial(max), "o": object(), (1, 2): np.float32(0.5)}
    config |= {"self": config, "nul": "a\0b\ud800", "set": {2, 1}}
    text = json.dumps(PlainConfig(config).data, ensure_ascii=False)
    assert "0x" not in text
    assert b"\0" not in text.encode()
    assert json.loads(text)["(1, 2)"] == 0.5
    assert len(param_text("x" * 10_000)) == 6000


@pytest.mark.parametrize(
    "secret",
    [
        {"password": "hunter2"},
        {"WANDB_API_KEY": "hunter2"},
        {"authToken": "hunter2"},
        {"aws_secret_access_key": "hunter2"},
        {"credentials": {"user": "x", "pin": "hunter2"}},
        {"servers": [{"url": "postgres://me:hunter2@db/x"}]},
        {"headers": ["Authorization: Bearer hunter2"]},
        {"url": "https://host/x?token=hunter2&y=1"},
    ],
)
def test_secrets_are_masked(secret):
    config = PlainConfig({"env_config": secret})
    assert "hunter2" not in json.dumps(config.data)
    assert "hunter2" not in masked("it was hunter2", config.secrets)


def test_configs_that_differ_behind_a_large_table_differ_in_full():
    def in_full(**config):
        return PlainConfig(config, in_full=True).data

    grid = [[0] * 400] * 400
    assert in_full(grid=grid, mode="easy") != in_full(grid=grid, mode="hard")
    assert in_full(grid=[*grid, [1]]) != in_full(grid=[*grid, [2]])
    assert in_full(days=[0] * 30_000 + [1]) != in_full(days=[0] * 30_000 + [2])


def test_settings_that_only_sound_secret_stay():
    config = {"max_tokens": 5, "pad_token": 0, "tokenizer": "bpe", "auth": True, "info_key": "x"}
    config |= {"num_cookies": 1000, "secret_door_prob": 0.25, "secret_rooms": 1000}
    assert PlainConfig(config).data == config


def test_a_password_may_hold_a_slash_and_a_path_an_at_sign():
    assert masked("postgresql+psycopg2://me:a/b@db/x") == "postgresql+psycopg2://me:***@db/x"
    assert (
        masked("http://127.0.0.1:80/models/toy@staging") == "http://127.0.0.1:80/models/toy@staging"
    )


def test_objects_that_misbehave_cost_only_themselves():
    class AttributeDict(dict):
        __getattr__ = dict.get

    class Touchy:
        def __getattr__(self, name):
            raise KeyError(name)

    data = PlainConfig({"a": AttributeDict(size=3), "b": Touchy(), "c": 1}).data
    assert (data["a"], "Touchy" in data["b"], data["c"]) == ({"size": 3}, True, 1)
