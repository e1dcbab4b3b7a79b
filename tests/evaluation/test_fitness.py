"""Baselines, scenarios and limits in evaluations and selections."""

import json
import math
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from rl_tracking import (
    ArgumentError,
    NotFoundError,
    RLTrackingError,
    evaluate_checkpoints,
    instrument,
    list_models,
    log_model,
    rate_checkpoints,
    select_best,
)
from rl_tracking.evaluation.episodes._rules import Rule
from tests.support.acting_checkpoints import ppo, save
from tests.support.games import games  # noqa: F401
from tests.support.roads import DENTS, Accelerating, Road, crawl, mean_luck, race
from tests.support.sweeps import warnings
from tests.support.workers import InThisProcess, in_this_process

pytestmark = pytest.mark.usefixtures("local_worker")
WEATHER = {"calm": {}, "storm": {"wind": 0.25}}
LIMIT = {"require": {"dents": "<= 1"}, "info_keys": DENTS}


@pytest.fixture
def drivers(players, tmp_path):
    return lambda *speeds: [players.stubborn(tmp_path / f"at/{each}", each) for each in speeds]


def evaluate(source, **options):
    return evaluate_checkpoints(source, Road, progress=False, **options)


def speeds(board):
    return [int(row.checkpoint[-1]) for row in board if not row.baseline]


def closure():
    calls = []
    return lambda observation: calls.append(1) or len(calls)


def test_baselines_play_the_same_episodes_and_are_never_the_best(drivers, store):
    slow, old = drivers(2, 5)
    log_model(old, registered_model_name="road", tracking_uri=store)
    baselines = {
        "race": race,
        "named": "tests.support.roads:crawl",
        "class": Accelerating,
        "partial": partial(Accelerating),
        "object": Accelerating(),
        "closure": closure(),
        "old": "models:/road/1",
    }
    board = evaluate(slow, baselines=baselines, seed=5, batch_size=4, tracking_uri=store)
    table = board.to_pandas().set_index("checkpoint")
    assert board.best.checkpoint == str(slow) and list(table.baseline) == [False] + 7 * [True]
    totals = np.array([4, 12, 2, 3, 3, 3, 3, 10])
    assert list(table["mean"]) == pytest.approx(totals + mean_luck(range(5, 15)))
    for column in ("diff", "diff_low", "diff_high"):  # The luck cancels.
        assert list(table[column]) == pytest.approx(totals - 4, abs=1e-9)
    assert "loses to the baseline race" in str(board) and "beats the baseline named" in str(board)
    board.publish()
    assert board.register_best("road") == 2 == len(list_models("road", tracking_uri=store))


def test_chance_repeats_and_a_failing_baseline_costs_no_other_row(drivers, caplog):
    baselines = {"chance": "random", "raises": lambda _: 1 / 0, "nonsense": lambda _: "left"}
    first, again = (evaluate(drivers(2), baselines=baselines, episodes=60) for _ in range(2))
    _, chance, raises, nonsense = first
    assert chance.ci_low < 6 < chance.ci_high and chance.mean == list(again)[1].mean
    assert "ZeroDivisionError" in raises.error and "not in Discrete(7)" in nonsense.error
    assert "the baseline 'raises' could not play" in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("space", "given", "taken"),
    [
        (spaces.Box(0, 9, (1,)), 3, [3]),
        (spaces.Box(0, 9, (2,)), [-1, 50], [0, 9]),
        (spaces.MultiDiscrete([3, 3]), [1, 3], None),
        (spaces.MultiDiscrete([3, 3]), [1, 2], [1, 2]),
        (spaces.Discrete(3), np.float32(2), 2),
        (spaces.Box(0, 9, (2,)), 3, None),
        (spaces.Box(0, 9, (1,)), None, None),
        (spaces.Box(0, 9, (1,)), math.nan, None),
        (spaces.Discrete(3), (1, None), None),
    ],
)
def test_a_rules_action_is_fitted_to_the_space_or_refused(space, given, taken):
    actor = Rule("rule", lambda _: given, is_baseline=True).actor(space, None)
    if taken is None:
        with pytest.raises(ArgumentError, match=r"baselines\['rule'\] gave"):
            actor(0, {})
    else:
        assert actor(0, {}) in space and np.array_equal(actor(0, {}), taken)


@pytest.mark.parametrize(
    ("name", "options", "checkpoints", "rules"),
    [("fixed", {}, 8, 16), ("bids", {"opponent": "weak"}, 8, 16), ("three", {}, 0, 0)],
)
def test_in_a_game_a_baseline_takes_the_checkpoints_seats(games, name, options, checkpoints, rules):  # noqa: F811
    baselines = {"nine": lambda _: 9, "other": str(games.ladder(name, [9])[0])}
    own, rule, other = evaluate_checkpoints(games.of(name), baselines=baselines, **options)
    assert (own.mean, rule.mean, other.mean) == (checkpoints, rules, rules)
    assert rule.diff == other.diff == rules - checkpoints


def test_a_limit_on_an_agents_return(games):  # noqa: F811
    limit = {"agents/blue/return": ">= -5"}  # It bids 1, in two rounds.
    board = evaluate_checkpoints(games.ladder("fixed", [2, 3, 9]), require=limit, episodes=150)
    assert [(row.mean, row.limits) for row in board] == [(4, "met"), (2, "met"), (16, "broken")]


@pytest.mark.parametrize(
    ("options", "order", "best"),
    [
        ({}, [4, 2, 1], 4),
        ({"aggregate": "worst"}, [2, 1, 4], 2),
        ({"aggregate": "worst", "mode": "min"}, [1, 2, 4], 2),
    ],
)
def test_scenarios_rank_by_their_mean_or_by_the_worst(drivers, options, order, best):
    board = evaluate(drivers(1, 2, 4), scenarios=WEATHER, **options)
    luck, episodes = mean_luck(range(10)), board.episodes_to_pandas()
    assert speeds(board) == order and board.best.mean == pytest.approx(best + luck)
    assert board.best.ci_low < board.best.mean < board.best.ci_high
    for row, speed in zip(board, order, strict=True):
        assert row["scenarios/calm/mean"] == pytest.approx(2 * speed + luck)
        assert row["scenarios/storm/mean"] == pytest.approx(2 * speed - speed**2 / 2 + luck)
        assert row.diff == pytest.approx(row.mean - board.best.mean)
    assert set(episodes.groupby(["checkpoint", "scenario"]).seed.apply(tuple)) == {(*range(10),)}


def test_four_scenarios_cost_four_evaluations_and_one_start(tmp_path):
    checkpoint, started = save(ppo(Road), tmp_path / "own"), []

    def resets(**options):
        Road.resets.clear()
        evaluate_checkpoints(checkpoint, deterministic=False, **options)
        return len(Road.resets)

    plain = resets()
    with in_this_process(lambda: started.append(1) or InThisProcess()):
        four = resets(scenarios={f"w{wind}": {"wind": wind} for wind in range(1, 5)})
    assert four == 4 * plain + 2 <= 1.1 * 4 * plain and len(started) == 1


def test_a_scenario_that_changes_nothing_or_fails_is_named(drivers, caplog):
    evaluate(drivers(1), scenarios={"calm": None, "storm": {"wnid": 1}})
    assert "reads 'wnid'" in warnings(caplog)[0]
    (row,) = evaluate(drivers(1), scenarios={"calm": {}, "storm": {"wind": "high"}})
    assert row.error.startswith("In the scenario storm: ")


def test_a_scenario_that_is_only_the_plain_config_is_named(tmp_path, caplog):
    checkpoint = save(ppo(Road), tmp_path / "own")
    scenarios = {"storm": {"wnid": 1}, "gale": {"wind": 1}}
    evaluate_checkpoints(checkpoint, scenarios=scenarios, deterministic=False)
    (warning,) = warnings(caplog)
    assert "'storm' gave the same episodes as the plain config" in warning


def test_a_range_is_two_limits_and_a_last_value_is_pointed_out(drivers, caplog):
    board = evaluate(drivers(4, 5, 6), require={"dents": ["> 1", "< 3"]}, info_keys=["dents"])
    assert [row["limits/dents"] for row in board] == ["undecided", "broken", "broken"]
    assert speeds(board)[0] == 5 and "each episode's last value" in warnings(caplog)[0]


class Sparse(Road):
    def step(self, speed):
        *step, info = super().step(speed)
        return *step, info | ({"fires": 1} if self.luck > 0.4 else {})


def test_a_key_that_is_seldom_reported_does_not_blind_a_selection(drivers):
    terms = {"require": {"dents": "<= 1", "fires": "<= 0.5"}, "info_keys": DENTS | {"fires": "sum"}}
    board = select_best(drivers(*range(7)), Sparse, budget=400, **terms)
    assert (speeds(board)[0], board.best.limits) == (3, "met")


def test_those_that_meet_a_limit_rank_first_and_then_the_closest(drivers):
    board = evaluate(drivers(1, 2, 5, 6), episodes=40, baselines={"race": race}, **LIMIT)
    table = board.to_pandas()
    assert speeds(board) == [2, 1, 5, 6]
    assert list(table["limits/dents"]) == ["met", "met", "broken", "broken", "broken"]
    assert list(table["limits/dents/mean"]) == [0, 0, 4, 6, 6]
    # An unseen episode may have the 4 dents of the most careful one that failed.
    assert board.best["limits/dents/at_worst"] == pytest.approx(4 * (1 - 0.025 ** (1 / 40)))
    assert json.loads(board.to_json())[2]["custom_metrics/dents_ci_low"] == 4


def test_a_limit_must_hold_in_every_scenario(drivers):
    scenarios = {"dry": {}, "ice": {"risk": 0.5}}
    board = evaluate(drivers(2, 3), episodes=150, scenarios=scenarios, **LIMIT)
    assert [(row.checkpoint[-1], row.limits) for row in board] == [("2", "met"), ("3", "broken")]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (LIMIT | {"episodes": 100}, "About 150 episodes would decide it"),
        (LIMIT | {"require": {"dents": "<= 0"}}, "allow a small rate"),
        ({"require": {"dent": "< 1"}, "info_keys": {"dent": "sum"}}, "'dent'; they had dents"),
        ({"require": {"agents/red/return": "> 0"}}, "No episode had a value"),
    ],
)
def test_a_clean_record_alone_does_not_meet_a_limit(drivers, caplog, options, advice):
    board = evaluate(drivers(3), **{"episodes": 200} | options)
    assert board.best.limits == "undecided"
    assert advice in str(board) and advice in warnings(caplog)[0]


def test_a_limit_takes_its_metric_from_the_checkpoint(tmp_path):
    checkpoint = save(instrument(ppo(Road), info_keys=DENTS), tmp_path / "own")
    board = evaluate_checkpoints(checkpoint, require={"dents": "<= 9", "length": ">= 1"})
    assert board.best["limits/length"] == "met" and board.best["limits/dents/mean"] <= 6
    with pytest.raises(ArgumentError, match="Did you mean 'dents'"):
        evaluate_checkpoints(checkpoint, require={"dnets": "<= 9"})


@pytest.mark.slow
def test_a_selection_confirms_the_best_within_the_limits_and_its_budget(drivers, store):
    terms = LIMIT | {"scenarios": {"calm": {}, "ice": {"risk": 0.3}}, "baselines": {"rule": crawl}}
    board = select_best(
        drivers(*range(7)), Road, budget=900, register_as="road", tracking_uri=store, **terms
    )
    episodes = board.episodes_to_pandas()
    seeds = episodes.groupby("phase").seed.apply(set)
    assert (speeds(board)[0], board.best.limits) == (2, "met") and len(episodes) <= 900
    assert not seeds["final"] & seeds["selection"] and seeds["baseline"] <= seeds["final"]
    (kept,) = list_models("road", tracking_uri=store).measurements[0]
    assert kept["scenarios"]["ice"]["mean"] == pytest.approx(4 + mean_luck(seeds["final"]))
    assert kept["baselines"]["rule"]["advantage"]["mean"] == pytest.approx(2)


def test_nothing_is_registered_if_all_break_a_limit(drivers, store, caplog):
    board = select_best(
        drivers(4, 5, 6), Road, budget=100, register_as="road", tracking_uri=store, **LIMIT
    )
    assert speeds(board) == [4, 5, 6] and "The closest is" in warnings(caplog)[0]
    with pytest.raises(RLTrackingError, match="dents <= 1 is broken, with 2"):
        board.register_best("road")
    with pytest.raises(NotFoundError):
        list_models("road", tracking_uri=store)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require": {"dents": 2}}, r"require\['dents'\]=2 .* such as '<= 2'"),
        ({"require": {"dents": "== 2"}}, "one sign and one number"),
        ({"require": ["dents <= 2"]}, "give each metric its limit"),
        ({"require": {"dents": "<= 2"}}, "pass info_keys={'dents': 'sum'}"),
        ({"scenarios": [{"wind": 1}]}, "give a dict by name"),
        ({"scenarios": {"wind": 20}}, r"scenarios\['wind'\] .* keys of env_config"),
        ({"aggregate": "min"}, "'mean' or 'worst'"),
        ({"baselines": {"rule": 3}}, r"baselines\['rule'\]=3 .* 'random'"),
        ({"baselines": {"rule": "nowhere:rule"}}, "cannot be imported .*nowhere"),
        ({"baselines": {"rule": dict}}, "without __call__"),
        ({"info_keys": {"dents": "total"}}, "must be one of"),
    ],
)
def test_a_mistake_names_its_key_before_any_episode(drivers, options, message):
    Road.resets.clear()
    with pytest.raises(ArgumentError, match=message):
        evaluate(drivers(1), **options)
    assert not Road.resets


def test_ratings_take_no_limits():
    with pytest.raises(ArgumentError, match="require= belongs to evaluate_checkpoints"):
        rate_checkpoints("anywhere", require={"length": "> 1"})
