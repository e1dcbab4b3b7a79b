"""`info_keys`: what each episode counts, in training and where its checkpoint is played."""

import math

import gymnasium as gym
import numpy as np
import pytest
from ray import cloudpickle, tune

from rl_tracking import (
    ArgumentError,
    MLflowRLCallback,
    evaluate_checkpoints,
    instrument,
    list_models,
    promote,
)
from rl_tracking.rllib import instrument_options
from tests.support.known_envs import Team, Turns, sharing_a_module, tiny
from tests.support.sweeps import tuner, warnings
from tests.support.tolls import Tolls

SAID = "at several steps of an episode"


class Timed(Turns):
    def step(self, actions):
        return *super().step(actions)[:4], {agent: {"seconds": 2} for agent in actions}


def custom(result):
    return result["env_runners"]["custom_metrics"]


def spread(metrics, name):
    return [metrics[f"{name}_{each}"] for each in ("min", "mean", "max")]


@pytest.mark.parametrize(
    ("reduction", "of_one", "of_five"),
    [
        ("sum", 2.5, 7.25),
        ("last", 2.5, 0.75),
        ("mean", 2.5, 1.45),
        ("max", 2.5, 4),
        ("min", 2.5, 0),
    ],
)
def test_each_reduction_covers_the_steps_of_a_whole_episode(build, reduction, of_one, of_five):
    # Three envs, in chunks of two steps.
    config = tiny("PPO", Tolls, envs=3, fragment=2, batch=60)
    metrics = custom(build(instrument(config, info_keys={"cost": reduction})).train())

    low, high = sorted([of_one, of_five])
    assert (metrics["cost_min"], metrics["cost_max"]) == pytest.approx((low, high))
    assert set(metrics) == {"cost_min", "cost_mean", "cost_max"}


@pytest.mark.parametrize("nothing", [None, math.nan])
def test_the_last_value_stands_if_later_steps_have_none(build, nothing):
    class Fading(Tolls):
        costs = (2.5, 4, nothing, 7, nothing)

    config = instrument(tiny("PPO", Fading), info_keys={"cost": "last"})
    assert spread(custom(build(config).train()), "cost") == [2.5, 4.75, 7]


def test_an_env_that_gives_a_whole_number_does_not_round_its_neighbours(build):
    class Neighbours(Tolls):
        made = 0

        def __init__(self, config):
            super().__init__(config)
            self.toll, Neighbours.made = (0, 0.5)[Neighbours.made % 2], Neighbours.made + 1

        def step(self, action):
            return *super().step(action)[:4], {"cost": self.toll, "nested": {"cost": 9}}

    config = instrument(
        tiny("PPO", Neighbours, envs=2),
        info_keys={"cost": "max"},
        episode_metrics={"own": lambda episode: episode.get_infos(-1)["cost"]},
    )
    metrics = custom(build(config).train())
    assert spread(metrics, "cost") == spread(metrics, "own") == [0, 0.25, 0.5]


@pytest.mark.parametrize("runners", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_bare_key_of_several_steps_also_gets_its_sum_and_one_line(build, caplog, runners):
    config = tiny("PPO", Tolls, runners=runners, fragment=2)
    algo = build(instrument(config, info_keys=["cost", "won", "crashed", "at_reset"]))

    for metrics in (custom(algo.train()), custom(algo.train())):
        assert spread(metrics, "cost") == [0.75, 1.625, 2.5]
        assert spread(metrics, "cost_sum") == [2.5, 4.875, 7.25]
        assert spread(metrics, "crashed") == [1, 1, 1]
        assert spread(metrics, "crashed_sum") == [0, 1, 2]
        assert spread(metrics, "won") == [0, 0.5, 1] and "won_sum_mean" not in metrics
        assert math.isnan(metrics["at_reset_mean"])
    cost, crashed = (each for each in warnings(caplog) if SAID in each)
    assert "custom_metrics/cost_mean" in cost and "custom_metrics/cost_sum_mean" in cost
    assert "'crashed'" in crashed


def test_a_misspelt_key_sums_to_nan_and_a_name_of_the_users_stays_theirs(build, caplog):
    config = instrument(tiny("PPO", Tolls), info_keys=["cost", "crashed"])
    instrument(
        config, info_keys={"cots": "sum", "crashed": "max"}, episode_metrics={"cost_sum": len}
    )
    instrument(config, info_keys="crashed")

    metrics = custom(build(config).train())

    assert math.isnan(metrics["cots_mean"])
    assert spread(metrics, "cost_sum") == [1, 3, 5]
    assert metrics["crashed_mean"] == 1 and "crashed_sum_mean" not in metrics
    (message,) = warnings(caplog)
    assert "'cots'" in message


def test_each_agents_steps_are_reduced_and_then_the_agents_averaged(build, caplog):
    cast = [("stays", 0, 25, 1), ("leaves", 0, 3, 10), ("joins", 23, 25, 100)]
    config = sharing_a_module(tiny("PPO", Team, cast=cast))
    metrics = custom(build(instrument(config, info_keys=["score"])).train())
    assert metrics["score_mean"] == (25 + 30 + 2500) / 3
    assert metrics["score_sum_mean"] == (25 * 26 / 2 + 60 + 4900) / 3

    config = instrument(sharing_a_module(tiny("PPO", Timed)), info_keys={"seconds": "sum"})
    assert custom(build(config).train())["seconds_mean"] == (4 * 2 + 3 * 2) / 2


@pytest.mark.parametrize(
    ("info_keys", "fix"),
    [
        ({"cost": "total"}, "one of .'sum', 'last'"),
        ({"cost": sum}, "a function in episode_metrics"),
        ({"cost": ["sum", "max"]}, "one of"),
        ({"cost": None}, "one of"),
        ({1: "sum"}, "must list names"),
        ([("cost", "sum")], "as in {'cost': 'sum'}"),
        ({"steps": "sum"}, "Rename"),
    ],
)
def test_a_wrong_reduction_names_the_fix(info_keys, fix):
    with pytest.raises(ArgumentError, match=fix):
        instrument(tiny("PPO", Tolls), info_keys=info_keys, episode_metrics={"steps": len})


def test_the_function_for_a_played_episode_leaves_out_the_info_of_reset():
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    infos = [{"cost": 100, "at_reset": 1}, {"cost": np.float32(2)}, {}, {"cost": True}]
    steps = {"observations": [0] * 4, "actions": [0] * 3, "rewards": [0] * 3}
    episode = SingleAgentEpisode(**steps, infos=infos, len_lookback_buffer=0)
    config = instrument(tiny("PPO", gym.Env), info_keys=["cost", "at_reset"])
    options = instrument_options(cloudpickle.loads(cloudpickle.dumps(config.to_dict())))

    names = "cost", "cost_sum", "at_reset"
    assert [options.function_for(name)(episode) for name in names] == [1, 3, None]


@pytest.mark.usefixtures("local_worker")
def test_a_played_game_counts_the_infos_of_agents_that_do_not_observe(build, tmp_path):
    config = instrument(sharing_a_module(tiny("PPO", Timed)), info_keys={"seconds": "sum"})
    build(config).save_to_path(tmp_path / "checkpoint")
    metrics = {"seconds": instrument_options(config.to_dict()).function_for("seconds")}

    board = evaluate_checkpoints(
        "checkpoint", episodes=2, episode_metrics=metrics, metric="seconds"
    )

    assert board.best.mean == (4 * 2 + 3 * 2) / 2


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize(
    ("info_keys", "name"), [(["cost"], "cost_sum"), ({"length": "sum"}, "length")]
)
def test_a_sum_that_is_the_score_is_what_the_playoff_and_the_gate_measure(
    store, caplog, info_keys, name
):
    config = tiny("PPO", Tolls, lengths=[5], key=next(iter(info_keys)))
    config.training(lr=tune.grid_search([1e-3, 1e-4]))
    metric = f"evaluation/env_runners/custom_metrics/{name}_mean"
    instrument(config.evaluation(evaluation_interval=1), info_keys=info_keys, metric=metric)
    callback = MLflowRLCallback(store, journal_dir="journals", mode="min")
    tuner("PPO", config, callback, stop={"training_iteration": 2}).fit()

    assert sum(SAID in each for each in warnings(caplog)) == (name == "cost_sum")
    table = list_models("Tolls", tracking_uri=store)
    assert set(table.score) == {7.25} and table.eval_mean[0] == 7.25
    gate = promote("Tolls", "a", episodes=10, max_concurrent=1, tracking_uri=store).evidence
    asked_for = "custom_metrics/length" if name == "length" else name
    assert (gate["metric"], gate["mode"], gate["challenger_mean"]) == (asked_for, "min", 7.25)
