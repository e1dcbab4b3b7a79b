import json
import math

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rl_tracking import instrument
from rl_tracking.rllib import _recorder
from rl_tracking.rllib._tally import ActionLayout
from tests.support.known_envs import Ledger, ledgers, tiny


def summaries(space, actions):
    tallies = ActionLayout(space).tally(actions)
    return {"/".join(path): tally.summary() for path, tally in tallies.items()}


def histogram(space, actions):
    [tally] = ActionLayout(space).tally(actions).values()
    return tally.histogram()


def test_discrete_shares_and_entropy():
    assert summaries(spaces.Discrete(3), [0, 0, 1, 2])[""] == {
        "share": {"0": 0.5, "1": 0.25, "2": 0.25},
        "entropy": pytest.approx(1.5 * math.log(2)),
    }
    assert histogram(spaces.Discrete(3, start=-1), [-1, 1, 1]) == {
        "labels": ("-1", "0", "1"),
        "counts": (1, 0, 2),
    }


def test_nested_spaces_are_named_by_key_and_dimension():
    space = spaces.Dict(
        keys=spaces.MultiBinary(2), pair=spaces.Tuple([spaces.MultiDiscrete([2, 3])])
    )
    actions = [{"keys": [1, 0], "pair": ([0, 2],)}, {"keys": [1, 1], "pair": ([1, 2],)}]

    assert {name: column["share"] for name, column in summaries(space, actions).items()} == {
        "keys/0": {"0": 0, "1": 1},
        "keys/1": {"0": 0.5, "1": 0.5},
        "pair/0/0": {"0": 0.5, "1": 0.5},
        "pair/0/1": {"0": 0, "1": 0, "2": 1},
    }


def test_box_dimensions_have_moments_saturation_and_fixed_bins():
    bounded = spaces.Box(0, 20, (1,))
    assert summaries(bounded, [[0], [20], [6], [14]])["0"] == {
        "mean": 10,
        "std": math.sqrt(58),
        "saturated": 0.5,
    }
    bins = histogram(bounded, [[0], [20], [6.5]])
    assert bins["edges"] == tuple(range(21))
    assert np.flatnonzero(bins["counts"]).tolist() == [0, 6, 19]

    unbounded = spaces.Box(-np.inf, np.inf, (1,))
    assert summaries(unbounded, [[-100], [100]])["0"] == {"mean": 0, "std": 100}
    assert np.flatnonzero(histogram(unbounded, [[-100], [100]])["counts"]).tolist() == [0, 19]


@given(st.lists(st.lists(st.floats(-3, 3), min_size=1), min_size=1))
def test_merged_parts_equal_the_whole(parts):
    layout = ActionLayout(spaces.Box(-3, 3, (1,)))
    merged, *rest = (layout.tally(part)["0",] for part in parts)
    for tally in rest:
        merged.merge(tally)

    whole = layout.tally(np.concatenate(parts))["0",]
    assert merged.summary() == pytest.approx(whole.summary(), abs=1e-9)
    assert merged.histogram() == whole.histogram()


def test_large_spaces_stay_bounded():
    huge, actions = spaces.Discrete(10**9), [0, 5, 10**9 - 1, 10**9 - 1]
    assert summaries(huge, actions)[""] == {
        "entropy": pytest.approx(1.5 * math.log(2)),
        "distinct": 3,
    }
    assert histogram(huge, actions)["counts"] == (2, *[0] * 18, 2)

    wide = spaces.MultiDiscrete([50] * 1000)
    columns = summaries(wide, [wide.sample()])
    assert len(columns) == 32
    assert sum(len(column.get("share", ())) for column in columns.values()) == 250
    assert "first 32 dimensions" in ActionLayout(wide).problems[0]
    assert "Text space" in ActionLayout(spaces.Text(3)).problems[0]


@pytest.mark.oldest
def test_actions_are_counted_as_the_env_received_them(build):
    space = spaces.Dict(push=spaces.Box(10, 14, (2,)), gear=spaces.Discrete(2))
    algo = build(instrument(tiny("PPO", Ledger, envs=2, action_space=space, lengths=[7])))

    result = algo.train()

    [episodes] = ledgers(algo.env_runner_group)
    received = [action for episode in episodes for action in episode["actions"]]
    push = np.array([action["push"][1] for action in received], np.float64)
    reported = result["env_runners"]["actions"]
    assert 0 < np.isin(push, [10, 14]).mean() < 1
    assert reported["push"]["1"] == pytest.approx(
        {"mean": push.mean(), "std": push.std(), "saturated": np.isin(push, [10, 14]).mean()}
    )
    assert reported["gear"]["share"]["1"] == np.mean([action["gear"] for action in received])
    histograms = json.loads(json.dumps(result["rl_tracking"]["action_histograms"]))
    expected, edges = np.histogram(push, 20, (10, 14))
    assert histograms["env_runners/actions/push/1"]["counts"] == expected.tolist()
    assert histograms["env_runners/actions/push/1"]["edges"] == pytest.approx(edges)


def test_an_env_that_changes_its_action_in_place_does_not_change_the_statistics(build):
    class Zeroing(Ledger):
        def step(self, action):
            action[:] = 0
            return super().step(action)

    algo = build(instrument(tiny("PPO", Zeroing, action_space=spaces.Box(10, 14, (1,)))))

    assert algo.train()["env_runners"]["actions"]["0"]["mean"] >= 10


def test_an_endless_episode_reports_its_actions_as_it_goes(build, monkeypatch):
    monkeypatch.setattr(_recorder, "LONG_EPISODE", 25)

    section = build(instrument(tiny("PPO", Ledger, lengths=[10**9]))).train()["env_runners"]

    assert (section["episodes"]["count"], section["actions"]["count"]) == (0, 50)
