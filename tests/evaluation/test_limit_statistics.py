"""Seeded simulations of limits and of the worst scenario. The benchmark has longer ones."""

import numpy as np
import pytest
from scipy import stats

from rl_tracking.scores import Limit
from rl_tracking.selection import LimitTest
from tests.support.limits import (
    COSTS,
    FIELDS,
    choices_under_a_limit,
    coverage_of_the_worst,
    select_within,
    share_met,
)
from tests.support.returns import RETURNS


@pytest.mark.parametrize("cost", COSTS)
def test_a_mean_just_beyond_a_limit_seldom_passes(cost):
    assert share_met(COSTS[cost], 1.001, 200, 1000) <= 0.05


@pytest.mark.parametrize("cost", ["normal", "Poisson", "in 20%"])
def test_a_mean_well_within_a_limit_passes(cost):
    assert share_met(COSTS[cost], 0.5, 200, 100) >= 0.95


@pytest.mark.parametrize("crashes", [0, 1, 7])
def test_a_rate_gets_the_exact_bound_from_either_side(crashes):
    values = 1.0 * (np.arange(200) < crashes)
    exact = stats.binomtest(crashes, 200).proportion_ci().high
    assert LimitTest(Limit.of("a", "< 0.1"), values).decide(values).at_worst == pytest.approx(exact)
    lower = LimitTest(Limit.of("a", "> 0.9"), 1 - values).decide(1 - values)
    assert (lower.verdict, lower.at_worst) == ("met", pytest.approx(1 - exact))


@pytest.mark.parametrize("returns", ["normal", "exponential"])
@pytest.mark.parametrize("means", [[0, 0, 0, 0], [0, 9, 9, 9]])
def test_the_interval_of_the_worst_scenario_covers(returns, means):
    assert min(coverage_of_the_worst(means, *RETURNS[returns], 50, 200)) >= 0.93


@pytest.mark.slow
def test_a_choice_under_a_limit_beats_an_even_split_and_keeps_the_limit():
    ours, even, plain = choices_under_a_limit(FIELDS["close"], COSTS["Poisson"], 800, 60)
    assert ours[0] < even[0] and ours[1] < 0.05 < plain[1]


def test_another_is_confirmed_if_the_leader_was_only_lucky():
    scores = np.array([[2.0], [1.0]]) + np.random.default_rng(0).normal(0, 2, (2, 600))
    values = np.zeros((2, 600))
    values[0, 130:] = 3
    winner, played = select_within(scores + np.array([[0], [0.7]]), values, 600)
    assert winner == 1 and sum(map(len, played)) <= 600


def test_a_small_budget_still_goes_to_finding_a_rare_failure():
    random, chosen = np.random.default_rng(0), []
    for _ in range(60):  # One is safe, one always a little over, and the best has a mean of 2.
        scores = np.arange(3)[:, None] + random.normal(0, 0.1, (3, 300))
        values = np.array([np.zeros(300), np.full(300, 2), 100 * (random.random(300) < 0.02)])
        chosen.append(select_within(scores, values, 300)[0])
    assert chosen.count(2) <= 3 and chosen.count(0) >= 50
