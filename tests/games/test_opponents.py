"""Evaluating the checkpoints of a game."""

import math
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from rl_tracking import ArgumentError, CheckpointError, evaluate_checkpoints, select_best
from rl_tracking.evaluation.episodes._rules import random_actions
from tests.support.acting_checkpoints import save
from tests.support.games import game, seated, with_levels
from tests.support.sweeps import warnings

pytestmark = pytest.mark.usefixtures("local_worker")


@pytest.mark.oldest
def test_it_plays_evaluations_own_mapping_as_rllib_does(tmp_path, no_cluster):
    mapping = {"policy_mapping_fn": seated(red="main", blue="weak")}
    config = game(mapping=seated(red="main", blue="main"))
    algo = config.evaluation(evaluation_interval=1, evaluation_config=mapping).build_algo()
    by_rllib = algo.evaluate()["env_runners"]["module_episode_returns_mean"]["main"]
    algo.save_to_path(tmp_path / "own")
    algo.stop()
    board = evaluate_checkpoints("own")
    assert board.best.mean == by_rllib == 8
    assert board.settings["metric"] == "modules/main/return"
    assert board.best["modules/weak/return_mean"] == -8
    assert board.best["modules/main/win_rate"] == board.best["modules/weak/loss_rate"] == 1
    assert evaluate_checkpoints("own", metric="return").best.mean == 0
    assert evaluate_checkpoints("own", module="training").best.mean == 0


@pytest.mark.parametrize(
    ("metric", "best"),
    [
        ("modules/main/return_mean", 12),
        ("evaluation/env_runners/modules/main/return_mean", 12),
        ("env_runners/module_episode_returns_mean/main", 12),
        ("agents/red/return_mean", 12),
        ("agents/blue/return", 2),
        ("modules/weak/win_rate", 1),
        ("agents/red/length_mean", 2),
    ],
)
def test_it_ranks_by_the_names_that_training_logs(games, metric, best):
    board = evaluate_checkpoints(games.ladder("fixed", [0, 7]), metric=metric, episodes=2)
    assert board.best.mean == best


def test_an_unknown_module_names_those_that_played(games):
    with pytest.raises(CheckpointError, match="blue=weak, red=main"):
        evaluate_checkpoints(games.of("fixed"), metric="modules/mian/return_mean").best  # noqa: B018


def test_every_checkpoint_meets_one_opponent_from_each_seat(games, tmp_path):
    first, last = games.ladder("bids", [4, 6])
    with_levels(games.of("bids"), last, main=6, weak=3)
    strong = with_levels(games.of("bids"), "strong", main=9)
    for opponent, means in (("weak", [6, 2]), (strong, [-6, -10]), (lambda seen: 5, [2, -2])):
        board = evaluate_checkpoints([first, last], opponent=opponent, episodes=4)
        table = board.to_pandas()
        assert list(table["mean"]) == means and table["diff"][1] == -4
        assert list(table.win_rate) == [mean > 0 for mean in means]
        seats = board.episodes_to_pandas().seats.value_counts().to_dict()
        assert seats == {"blue=main, red=opponent": 4, "blue=opponent, red=main": 4}


def test_against_an_opponent_an_agents_return_is_the_checkpoints_own(games):
    play = partial(evaluate_checkpoints, games.of("bids"), opponent="weak", episodes=2)
    assert play().best["agents/red/return_mean"] == play().best["agents/blue/return_mean"] == 8
    assert play(metric="agents/red/return", module={"red": "main"}).best.mean == 8
    with pytest.raises(ArgumentError, match="one seat with module="):
        play(metric="agents/red/return")
    assert "not in Discrete(10)" in play(opponent=lambda seen: 12).to_pandas().error[0]


def test_checkpoints_that_met_different_opponents_are_not_paired(games, caplog):
    first, same, other = games.ladder("fixed", [5, 4, 9])
    with_levels(games.of("fixed"), other, main=9, weak=8)
    board = evaluate_checkpoints([first, same, other], episodes=2)
    assert board.to_pandas()["diff"].fillna(99).tolist() == [0, -2, 99]
    assert "1 checkpoint(s) met other opponents" in str(board)
    assert "met different opponents" in warnings(caplog)[0]
    chosen = select_best([first, same, other], budget=40).to_pandas()
    assert chosen.checkpoint[0] == str(other) and not chosen["diff"].isna().any()


def test_modules_that_learned_against_each_other_are_not_paired(tmp_path, no_cluster):
    config = game(
        mapping=seated(red="main", blue="weak"), trained=None, levels={"main": 5, "weak": 1}
    )
    first = save(config, tmp_path / "first")
    both = [first, with_levels(first, "second", main=9, weak=8)]
    assert math.isnan(evaluate_checkpoints(both, metric="agents/red/return").to_pandas()["diff"][1])
    assert "returns cancel" in str(evaluate_checkpoints(both))


def test_a_random_opponent_makes_only_legal_moves(games):
    ladder = games.ladder("noughts", [0, 3])
    board = select_best(ladder, budget=100, opponent="random")
    assert board.best.checkpoint == str(ladder[1])
    assert board.to_pandas().error.isna().all()  # The env raises at an illegal one.
    assert board.best["win_rate"] > 0.7 and "opening_moves" not in board.settings


@pytest.mark.parametrize(
    ("space", "observation", "info", "legal"),
    [
        (spaces.Discrete(4), {"action_mask": [0, 1, 0, 1]}, {}, [1, 3]),
        (spaces.Discrete(3, start=5), [0.0], {"action_mask": [0, 0, 1]}, [7]),
        (spaces.Discrete(2), {"obs": {"action_mask": [1, 0]}}, {}, [0]),
        (spaces.Discrete(2), {"action_mask": [0, 0]}, {}, [0, 1]),
        (spaces.MultiDiscrete([2, 3]), {"action_mask": [0, 1, 1, 0, 0]}, {}, ["[1 0]"]),
    ],
)
def test_where_masks_are_found(space, observation, info, legal):
    chance = np.random.default_rng(0)
    draws = (random_actions({0: space}, {0: observation}, {0: info}, chance) for _ in range(30))
    assert {str(draw[0]) for draw in draws} == set(map(str, legal))


def test_two_greedy_players_get_varied_games_and_the_count_of_distinct_ones(games):
    weak, strong = games.ladder("noughts", [0, 3])
    board = evaluate_checkpoints(strong, opponent=weak, episodes=100, batch_size=100)
    assert 50 < board.best.distinct_games <= 100
    assert f"{board.best.distinct_games} of 100 were distinct" in str(board)
    repeated = evaluate_checkpoints(strong, opponent=weak, episodes=20, opening_moves=0)
    assert repeated.best.distinct_games == 2 and math.isnan(repeated.best.ci_low)
    assert "Only 2 of 20 games were distinct" in str(repeated)
    assert evaluate_checkpoints(games.of("shared"), episodes=10).best.distinct_games > 5


def test_an_rllib_random_module_plays_the_same_on_the_same_seeds(games):
    twins = games.ladder("bids", [5, 5])
    table = evaluate_checkpoints(twins, resume=False).to_pandas()
    assert table["std"][0] > 0 and table["diff"][1] == table.diff_high[1] == 0


def test_with_three_sides_the_opponent_has_the_other_two(games):
    board = evaluate_checkpoints(games.of("three"), opponent=lambda seen: 2, episodes=3)
    assert board.best.mean == 6 and board.episodes_to_pandas().seats.nunique() == 3


def test_a_player_keeps_to_the_role_that_it_was_made_for(games):
    board = evaluate_checkpoints(games.of("unlike"), opponent="random", episodes=4)
    assert set(board.episodes_to_pandas().seats) == {"blue=opponent, red=main"}


@pytest.mark.parametrize(
    ("opponent", "message"), [("wek", r"a module id \(main, random, weak\)"), ("bids", "names 2")]
)
def test_a_wrong_opponent_names_the_fix(games, opponent, message):
    with pytest.raises(ArgumentError, match=message):
        evaluate_checkpoints(games.ladder("bids", [1, 2]), opponent=opponent)
