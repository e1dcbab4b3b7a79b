import numpy as np
import pytest
from gymnasium.spaces import Box

from rl_tracking import instrument
from tests.support.known_envs import Team, Turns, sharing_a_module, tiny


def team(cast, algorithm="PPO", **sizes):
    config = sharing_a_module(tiny(algorithm, Team, cast=cast, **sizes))
    if algorithm == "DQN":
        config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"})
    return config


def by_name(groups, statistic):
    return {name: group[statistic] for name, group in groups.items()}


@pytest.mark.parametrize(
    ("algorithm", "runners"),
    [
        pytest.param("PPO", 0, marks=pytest.mark.oldest),
        pytest.param("PPO", 2, marks=pytest.mark.slow),
        ("IMPALA", 0),
        ("DQN", 0),
    ],
)
def test_two_agents_on_one_module_earn_1_and_10(build, algorithm, runners):
    cast = [("low", 0, 16, 1 / 16), ("high", 0, 16, 10 / 16)]
    config = team(cast, algorithm, runners=runners, envs=2, batch=80)

    section = build(instrument(config)).train()["env_runners"]

    assert section["episodes"]["count"] == 4
    assert section["episodes"]["return_mean"] == 11
    assert by_name(section["agents"], "return_mean") == {"low": 1, "high": 10}
    assert section["modules"] == {
        "team": {
            "count": 8,
            "return_mean": 5.5,
            "return_std": 4.5,
            "return_min": 1,
            "return_max": 10,
            "length_mean": 16,
        }
    }
    assert section["actions"]["team"]["count"] == 8 * 16


def test_agents_that_join_and_leave_keep_their_own_lengths_and_modules(build):
    cast = [("stays", 0, 25, 1), ("leaves", 0, 7, 10), ("joins", 13, 25, 100)]
    config = tiny("PPO", Team, cast=cast).multi_agent(
        policies={"host", "guests"},
        policy_mapping_fn=lambda agent, _: "host" if agent == "stays" else "guests",
    )
    metrics = {"guest": lambda episode: episode.agent_episodes["joins"].get_return(), "steps": len}

    algo = build(instrument(config, episode_metrics=metrics, info_keys=["score"]))
    section = algo.train()["env_runners"]

    assert by_name(section["agents"], "length_mean") == {"stays": 25, "leaves": 7, "joins": 12}
    assert by_name(section["agents"], "return_mean") == {"stays": 25, "leaves": 70, "joins": 1200}
    assert by_name(section["modules"], "return_mean") == {"host": 25, "guests": 635}
    assert by_name(section["actions"], "count") == {"host": 2 * 25, "guests": 2 * 19}
    assert section["custom_metrics"]["guest_mean"] == 1200
    assert section["custom_metrics"]["steps_mean"] == 25
    assert section["custom_metrics"]["score_mean"] == (25 + 70 + 2500) / 3


def test_a_turn_based_game_counts_rewards_earned_out_of_turn(build):
    config = sharing_a_module(tiny("PPO", Turns))
    metrics = {"moves": lambda episode: len(episode.agent_episodes["black"])}

    section = build(instrument(config, episode_metrics=metrics)).train()["env_runners"]

    assert by_name(section["agents"], "return_mean") == {"white": 4 - 30, "black": 3 - 40}
    assert by_name(section["agents"], "return_std") == {"white": 0, "black": 0}
    assert by_name(section["agents"], "length_mean") == {"white": 4, "black": 3}
    assert section["episodes"]["length_mean"] == 7
    assert section["custom_metrics"]["moves_mean"] == 3


@pytest.mark.parametrize(
    ("ids", "names"),
    [
        ([0, 1], ["0", "1"]),
        ([("red", 0), ("red", 1)], ["('red', 0)", "('red', 1)"]),
        (["car[0]", "a/b"], ["car[0]", "a/b"]),
        ([1, "1"], ["1 (not a string)", "1"]),
    ],
)
def test_ids_of_any_type_get_distinct_names_and_still_checkpoint(build, tmp_path, ids, names):
    algo = build(instrument(team([(ids[0], 0, 5, 1), (ids[1], 0, 5, 2)], batch=10)))

    agents = algo.train()["env_runners"]["agents"]

    assert by_name(agents, "return_mean") == {names[0]: 5, names[1]: 10}
    algo.save_to_path(tmp_path / "checkpoint")


def test_with_very_many_agents_only_modules_are_reported(build, caplog):
    crowd = [(f"ant_{i}", 0, 2, 1) for i in range(101)]
    algo = build(instrument(team(crowd, batch=2, fragment=2)))

    section = algo.train()["env_runners"]

    assert "agents" not in section
    assert section["modules"]["team"]["count"] == 101
    assert section["episodes"]["return_mean"] == 202
    assert caplog.text.count("reported by module only") == 1


def test_agents_on_one_module_are_each_held_against_their_own_bounds(build):
    class Unequal(Team):
        def __init__(self, config):
            super().__init__(config)
            self.action_spaces = {"weak": Box(-0.5, 0.5, (1,)), "strong": Box(-1, 1, (1,))}
            self.taken = []

        def step(self, actions):
            self.taken += [(self.action_spaces[a].high[0], x[0]) for a, x in actions.items()]
            return super().step(actions)

    config = tiny("PPO", Unequal, cast=[("weak", 0, 10, 1), ("strong", 0, 10, 1)]).multi_agent(
        policies={"weak", "strong"}, policy_mapping_fn=lambda *_: "strong"
    )
    algo = build(instrument(config))
    result = algo.train()

    bounds, taken = np.array(algo.env_runner.env.unwrapped.envs[0].unwrapped.taken).T
    reported = result["env_runners"]["actions"]["strong"]["0"]
    assert reported["saturated"] == np.mean(abs(taken) >= bounds)
    assert reported["std"] == pytest.approx(taken.std())
    histogram = result["rl_tracking"]["action_histograms"]["env_runners/actions/strong/0"]
    assert (histogram["edges"][0], histogram["edges"][-1]) == (-1, 1)
    assert histogram["counts"][:4] == tuple(np.histogram(taken, 20, (-1, 1))[0][:4])
    assert sum(histogram["counts"]) == len(taken)
