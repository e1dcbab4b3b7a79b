"""Seeded simulations of the intervals, of selection and of the gate's rule."""

import math

import numpy as np
import pytest
from scipy import stats

from rl_tracking import ArgumentError
from rl_tracking.selection import (
    Budget,
    Estimate,
    betting_estimate,
    budget_for_all,
    eliminate,
    estimate,
    judge,
    paired_difference,
)
from rl_tracking.selection._intervals import estimate_again
from tests.support.returns import ACROBOT, RETURNS, resampled_acrobot, select_row


def covers(interval, truth):
    return interval.low <= truth <= interval.high


def test_symmetric_scores_get_students_interval():
    scores = np.array([1.0, 2, 3, 4, 5])
    assert estimate(scores) == pytest.approx((3, *stats.t.interval(0.95, 4, 3, stats.sem(scores))))


def test_constant_scores_give_a_point_and_one_score_no_interval():
    assert estimate(np.full(7, 0.1)) == (0.1, 0.1, 0.1)
    mean, low, high = estimate(np.array([4.0]))
    assert mean == 4 and math.isnan(low) and math.isnan(high)


def test_the_interval_reaches_further_towards_a_rare_failure():
    mean, low, high = estimate(np.array([-80.0, -85, -90, -75] * 5 + [-500]))
    assert mean - low > 2 * (high - mean)


def test_skewed_returns_are_covered_more_often_than_by_students_interval():
    samples = np.random.default_rng(0).exponential(size=(3000, 20))
    low, high = stats.t.interval(0.95, 19, samples.mean(1), stats.sem(samples, axis=1))
    student = np.mean((low <= 1) & (high >= 1))
    assert np.mean([covers(estimate(sample), 1) for sample in samples]) > 0.94 > student


def test_pairing_removes_what_the_seeds_have_in_common():
    maps = np.array([0.0, 100, 1000, 5])
    assert paired_difference(maps + 1, maps[:3]) == (1, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", RETURNS)
def test_the_winner_of_100_equals_gets_an_interval_that_covers_the_truth(name):
    draw, truth = RETURNS[name]
    random, ours, naive = np.random.default_rng(0), [], []

    def play(candidates, episodes, is_final):
        return dict(zip(candidates, draw(random, (len(candidates), len(episodes))), strict=True))

    for _ in range(300):
        ours.append(
            covers(eliminate(play, 100, budget_for_all(1000, 100, None)).winners_score, truth)
        )
        naive.append(covers(estimate(max(draw(random, (100, 10)), key=np.mean)), truth))
    assert np.mean(ours) >= 0.93
    assert np.mean(naive) < 0.9 or name == "win or lose"  # The exact interval of 10 wins holds 0.8.


@pytest.mark.parametrize("name", RETURNS)
def test_false_promotions_stay_within_the_stated_rate(name):
    """The challenger is better by exactly the margin, which is the hardest case."""
    pairs = RETURNS[name][0](np.random.default_rng(0), (5000, 2, 100))
    verdicts = [judge(paired_difference(new + 2, old), margin=2) for new, old in pairs]
    # For normal returns the true rate is just under 2.5%, so allow for the simulation's noise.
    assert verdicts.count("promoted") <= stats.binom.ppf(0.99, len(pairs), 0.025)


def test_a_real_improvement_is_promoted():
    pairs = np.random.default_rng(0).normal(size=(200, 2, 100))
    verdicts = [judge(paired_difference(new + 0.6, old), 0) for new, old in pairs]
    assert verdicts.count("promoted") > 190


@pytest.mark.parametrize(
    ("interval", "margin", "verdict"),
    [
        ((1, 3), 0, "promoted"),
        ((1, 3), 1, "not distinguishable"),
        ((0, 0), 0, "not distinguishable"),
        ((-3, -1), 0, "worse"),
        ((-3, -1), -4, "promoted"),
    ],
)
def test_verdicts(interval, margin, verdict):
    assert judge(Estimate(sum(interval) / 2, *interval), margin) == verdict


@pytest.mark.slow
@pytest.mark.parametrize("budget", [500, 1000, 2000])
def test_selection_on_acrobot_beats_an_even_split_of_five_times_the_episodes(budget):
    random, truth = np.random.default_rng(0), ACROBOT.mean(axis=1)
    ours, even = [], []
    for _ in range(100):
        ours.append(select_row(resampled_acrobot(random, budget)).order[0])
        even.append(resampled_acrobot(random, 5 * budget // 100).mean(axis=1).argmax())
    assert (truth.max() - truth[ours]).mean() <= (truth.max() - truth[even]).mean()


@pytest.mark.parametrize("candidates", [1, 2, 3, 7, 100])
@pytest.mark.parametrize("budget", [240, 1001])
def test_selection_keeps_its_budget_shares_seeds_and_ends_on_unused_ones(candidates, budget):
    played = []

    def play(indexes, episodes, is_final):
        played.extend((index, number, is_final) for index in indexes for number in episodes)
        return {index: np.full(len(episodes), float(index)) for index in indexes}

    standings = eliminate(play, candidates, budget_for_all(budget, candidates, None))
    assert standings.order == list(reversed(range(candidates)))
    assert len({each[:2] for each in played}) == len(played) <= budget
    for index in range(candidates):
        numbers = [number for who, number, is_final in played if who == index and not is_final]
        assert numbers == list(range(len(numbers)))
    first = 1 + max((number for _, number, is_final in played if not is_final), default=-1)
    final = [each[:2] for each in played if each[2]]
    assert final == [(candidates - 1, first + n) for n in range(standings.final_episodes)]
    assert len(final) >= 20


def test_the_runner_up_is_measured_if_the_winner_fails_at_the_end():
    def play(indexes, episodes, is_final):
        return {i: np.full(len(episodes), float(i)) for i in indexes if (i, is_final) != (3, True)}

    standings = eliminate(play, 4, Budget(60, 20))
    assert (standings.order, standings.final_episodes) == ([2, 1, 0], 20)
    assert eliminate(lambda *_: {}, 4, Budget(60, 20)).order == []


def test_a_budget_that_is_too_small_names_one_that_works():
    with pytest.raises(ArgumentError, match="budget=218 or more"):
        budget_for_all(100, 100, None)
    standings = select_row(np.random.default_rng(0).normal(size=(100, 218)))
    assert (len(standings.order), standings.final_episodes) == (100, 20)


def wins(count, of=10, loss=0.0, win=1.0):
    return np.array([win] * count + [loss] * (of - count))


@pytest.mark.parametrize("count", [10, 9, 4, 0])
def test_wins_and_losses_get_the_exact_interval(count):
    exact = stats.binomtest(count, 10).proportion_ci(method="exact")
    assert estimate(wins(count)) == pytest.approx((count / 10, *exact))


@pytest.mark.parametrize(("loss", "win"), [(-1, 1), (0, 100), (-99, 1)])
def test_other_stakes_scale_the_exact_interval(loss, win):
    scaled = loss + (win - loss) * np.array(estimate(wins(9)))
    assert estimate(wins(9, 10, loss, win)) == pytest.approx(tuple(scaled))


def test_two_episodes_are_not_taken_for_a_win_and_a_loss():
    assert estimate(np.array([100.0, 110.0])).high > 150


def test_the_gap_between_two_win_rates_is_covered_at_ten_episodes():
    """Exactly: over every count of seeds that only the one wins, and only the other."""
    counts = [(ahead, behind) for ahead in range(11) for behind in range(11 - ahead)]
    intervals = [paired_difference(wins(a), wins(b)[::-1]) for a, b in counts]
    assert all(-1 <= low < high <= 1 for _, low, high in intervals)
    for up in np.arange(0.02, 0.98, 0.06):
        for down in np.arange(0.01, 0.99 - up, 0.06):
            chances = stats.multinomial(10, [up, down, 1 - up - down]).pmf(
                [(a, b, 10 - a - b) for a, b in counts]
            )
            assert chances[[covers(each, up - down) for each in intervals]].sum() >= 0.95


def test_a_winners_interval_heeds_a_failure_from_its_selection():
    fresh = np.full(60, 500.0)
    mean, low, high = estimate_again(fresh, np.array([500.0] * 40 + [20, 150]), 500)
    assert low < 490 and mean == high == 500
    assert estimate_again(fresh, fresh, 500) == (500, 500, 500)
    assert estimate_again(wins(9), wins(2), 0) == estimate(wins(9))


@pytest.mark.slow
def test_bounds_hold_the_stated_rate_under_a_rare_costly_failure():
    """The challenger earns 1, or -99 on 1% of episodes, so it is no better than a steady 0."""
    gaps = np.where(np.random.default_rng(0).random((200, 500)) < 0.01, -99.0, 1.0)
    plain = [judge(paired_difference(row[:100], np.zeros(100)), 0) for row in gaps]
    betting = [judge(betting_estimate(row, -100, 100, 0.95), 0) for row in gaps]
    assert plain.count("promoted") > 0.3 * len(gaps)
    assert betting.count("promoted") <= 0.025 * len(gaps)


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.9])
def test_the_betting_interval_holds_however_often_it_is_looked_at(rate):
    samples = 1.0 * (np.random.default_rng(0).random((150, 100)) < rate)
    always = [
        all(covers(betting_estimate(row[:count], 0, 1, 0.95), rate) for count in (10, 30, 100))
        for row in samples
    ]
    assert np.mean(always) >= 0.95


def test_betting_decides_a_clear_gap_in_few_episodes_and_a_small_one_in_many():
    assert judge(betting_estimate(np.ones(10), -1, 1, 0.95), 0) == "promoted"
    assert judge(betting_estimate(-np.ones(10), -1, 1, 0.95), 0) == "worse"
    assert judge(betting_estimate(np.ones(700), -100, 100, 0.95), 0) == "promoted"
