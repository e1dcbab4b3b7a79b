"""The playoff's rule, on scores that are made up."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_tracking.playoff import PlayoffTerms
from rl_tracking.selection import (
    Budget,
    OutOfTimeError,
    Pair,
    Sample,
    deviation_from_range,
    eliminate,
    eliminate_by_matches,
    first_disagreeing,
    replayed_gap,
)
from tests.support.returns import SWEEPS, random_cartpole, share_stopped

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


class Table:
    """Plays a table of scores, and has time for `limit` episodes."""

    def __init__(self, scores, limit=10**6, broken=()):
        self.scores, self.limit, self.broken = np.asarray(scores, float), limit, broken
        self.played = []

    def play(self, indexes, episodes, is_final):
        if len(indexes) * len(episodes) > self.affordable():
            raise OutOfTimeError
        self.played += [(index, number, is_final) for index in indexes for number in episodes]
        return {i: self.scores[i, episodes] for i in indexes if (i, is_final) not in self.broken}

    def affordable(self):
        return self.limit - len(self.played)

    def hold(self, budget=400, by_need=None, **options):
        options.setdefault("affordable", self.affordable)
        count, budget = len(self.scores), Budget(budget, has_spare=True)
        return eliminate(self.play, count, budget, by_need=by_need or range(count), **options)


def noisy(means, noise=1.0, seed=0):
    return np.array(means)[:, None] + np.random.default_rng(seed).normal(
        0, noise, (len(means), 2000)
    )


@given(st.integers(1, 17), st.integers(10, 1000), st.integers(10, 1200), st.integers(0, 99))
def test_it_keeps_to_its_budget_and_time_and_ends_on_unused_seeds(count, budget, limit, seed):
    table = Table(noisy([0] * count, seed=seed), limit)
    standings = table.hold(budget)
    assert len(table.played) + standings.spare <= min(budget, limit)
    assert len(set(table.played)) == len(table.played)
    final = [(index, number) for index, number, is_final in table.played if is_final]
    first = 1 + max(number for _, number, is_final in table.played if not is_final)
    assert final == [(standings.order[0], first + n) for n in range(standings.final_episodes)]
    assert len(final) >= 2
    assert standings.was_shortened == (limit < budget)


def test_a_close_field_uses_the_budget_and_a_clear_one_does_not():
    close, clear, equal = Table(noisy([0] * 16)), Table(noisy([0, 9])), Table(np.ones((2, 999)))
    assert close.hold().spare + len(close.played) > 390
    assert clear.hold().order == [1, 0] and len(clear.played) == 2 * 15 + 60
    assert equal.hold().order == [0, 1] and len(equal.played) == 2 * 30 + 60


def test_copies_of_a_lucky_policy_do_not_crowd_out_a_steady_one():
    for seed in range(200):
        lottery = 100.0 * (np.random.default_rng(seed).random(999) < 0.4)
        assert Table([*[lottery] * 15, np.full(999, 70)]).hold().order[0] == 15


@pytest.mark.parametrize("budget", [60, 400, 4000])
@pytest.mark.parametrize("twins", [2, 5])
def test_the_winners_twins_rank_right_behind_it(budget, twins):
    seeds = noisy([0], noise=30)[0]  # Some are far harder than others.
    close = seeds + np.tile([-6, 5], 1000)  # Never clearly worse, so it lasts
    table = Table([*[seeds] * twins, close, close - 9, close - 18])
    assert table.hold(budget).order == list(range(twins + 3))


def test_the_twins_of_a_loser_stay_behind_it():
    lucky = np.r_[100, 100, np.zeros(997)]
    assert Table([*[lucky] * 4, np.full(999, 70)]).hold(60).order == [4, 0, 1, 2, 3]


def test_a_defender_that_was_spared_is_not_the_runner_up_for_that():
    table = Table(noisy([0, 40, 30, 20, 10]))
    assert table.hold(40, defender=0).order == [1, 2, 3, 4, 0]


def test_nor_is_it_in_matches():
    class League:
        """The higher number wins 11 of 20 games."""

        def __init__(self):
            self.played = []

        def play(self, matches, is_final):
            for first, second, pairs in matches:
                self.played += [Pair(max(first, second), min(first, second), 0.55)] * pairs

        def pairs(self):
            return self.played

        def has_failed(self, player):
            return False

    assert eliminate_by_matches(League(), range(4), 200, defender=0).order == [3, 2, 1, 0]


@pytest.mark.parametrize(("rivals", "worst"), [(300, np.inf), (500, 20)])
def test_the_interval_holds_for_a_winner_that_rarely_fails(rivals, worst):
    """Most of these playoffs never see it fail. A rival or training shows what that may cost."""
    scores = []
    for seed in range(100):
        random = np.random.default_rng(seed)
        rarely = np.where(random.random((2, 999)) < 0.005, random.uniform(100, 500, 999), 500)
        rarely[1] -= (500 - rivals) * random.random(999)
        scores.append(Table(rarely).hold(worst=worst).winners_score)
    assert np.mean([score.low <= 499 <= score.high for score in scores]) >= 0.93
    assert np.median([score.low for score in scores]) > 460


def test_an_env_that_ignores_its_seed_gives_a_point():
    assert Table(noisy([-13, -200], noise=0)).hold(worst=-5000).winners_score == (-13, -13, -13)


def test_a_losers_constant_scores_are_no_certainty():
    lucky = np.r_[np.full(30, 500.0), np.zeros(1970)]  # It leaves before its failures show.
    scores = Table([noisy([600], noise=20)[0], lucky, noisy([100], noise=20)[0]]).hold().scores
    assert scores[1].low < 450 and scores[1].mean == 500 and scores[1].high > 510


def test_training_breaks_near_ties_but_overrules_no_clear_episodes():
    firsts = [Table(noisy([0] * 16, seed=seed)).hold().order[0] for seed in range(200)]
    assert np.mean(firsts) < 6
    assert Table(noisy([*[70] * 15, 70.01], noise=0)).hold().order[0] == 15


def test_a_defender_survives_a_bad_start():
    scores = noisy([1, *[0] * 15])
    scores[0, :2] = -9
    assert Table(scores).hold(defender=0).order[0] == 0 != Table(scores).hold().order[0]


def test_little_time_shrinks_the_field_to_those_most_needed():
    standings = Table(noisy(range(16)), limit=30).hold(
        by_need=[3, 15, 7, *range(3), 4, 5, 6, *range(8, 15)]
    )
    assert standings.order[0] == 15 and {3, 7} < set(standings.order) and len(standings.order) < 7


def test_a_sudden_timeout_leaves_the_finished_rounds():
    table = Table(noisy(range(0, 48, 3)), limit=40)
    standings = table.hold(affordable=lambda: 1e9)
    assert standings.order[:2] == [15, 14] and standings.was_shortened
    assert not standings.final_episodes


@pytest.mark.parametrize("limit", [0, 3, 9])
def test_too_few_episodes_are_no_verdict(limit):
    with pytest.raises(OutOfTimeError):
        Table(noisy([0, 1, 2]), limit).hold()


def test_one_that_fails_is_out_even_as_the_winner():
    assert Table(noisy([0, 5, 10, 15]), broken={(3, False), (2, True)}).hold().order == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "budget", "target", "resamplings"),
    [
        ("acrobot_ppo", 400, 1.8, 500),
        ("acrobot_ppo", 4000, 0.45, 300),
        ("pendulum_ppo", 400, 3.6, 2000),  # Halving is close behind.
        ("cartpole_dqn", 400, 0.5, 200),
        ("cartpole_ppo", 400, 0.5, 200),
    ],
)
def test_recorded_sweeps_end_near_their_best_with_an_honest_interval(
    table, budget, target, resamplings
):
    command = [sys.executable, BENCHMARKS / "selection.py", BENCHMARKS / f"sweeps/{table}.csv"]
    command += [f"--budget={budget}", f"--resamplings={resamplings}"]
    figures = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert figures["shortfall"] <= min(target, *map(figures.get, ["released", "last", "halving"]))
    assert figures["coverage"] >= 0.93


@pytest.mark.parametrize(
    ("confirm", "trained_s", "seconds", "budget"),
    [
        ("auto", 60, 20, 400),
        ("auto", 800, 40, 800),
        (True, 3600, 180, 3600),
        (True, 86_400, 4320, 4000),
        ({"budget": 50}, 3600, 180, 50),
        ({"timeout": 5}, 3600, 5, 400),
    ],
)
def test_it_gets_a_twentieth_of_the_sweep_and_400_episodes_for_each_20_seconds(
    confirm, trained_s, seconds, budget
):
    terms = PlayoffTerms.of(confirm)
    assert (terms.seconds_for(trained_s), terms.budget_for(seconds)) == (seconds, budget)


@pytest.mark.parametrize("sweep", SWEEPS, ids=lambda path: path.stem)
def test_the_check_spares_sound_playoffs_and_stops_those_on_another_env(sweep):
    returns = np.loadtxt(sweep, delimiter=",", skiprows=1)[:, 2:]
    assert share_stopped(returns, 1500) <= 0.002
    assert share_stopped(returns, 300, episodes=1) <= 0.01
    assert share_stopped(returns, 300, off_by=2) >= 0.95


def test_the_check_hardly_ever_takes_luck_for_another_env():
    assert share_stopped(np.random.default_rng(0).random((50, 2000)), 3000) <= 0.001


@pytest.mark.slow
def test_the_check_allows_for_a_long_tail_when_rllib_played_few_episodes():
    returns = random_cartpole()
    assert share_stopped(returns, 10_000, episodes=3) <= 0.0002
    assert share_stopped(-returns, 3000, episodes=1, references=1) <= 0.003
    assert share_stopped(returns, 300, episodes=3, off_by=5) >= 0.99


@pytest.mark.parametrize(
    ("latest", "earlier", "found"),
    [
        ([48, 56, 65], [14, 20, 31], None),  # Three lucky episodes
        ([48, 56, 65], [50, 52, 70], 0),  # Nobody is that lucky twice.
        ([480, 500, 500], [14, 20, 31], 0),
    ],
)
def test_a_lucky_evaluation_stops_no_playoff_on_its_own(latest, earlier, found):
    ours = random_cartpole(100)[0]
    samples = [
        Sample(np.mean(each), 3, deviation_from_range(np.ptp(each), 3))
        for each in (latest, earlier)
    ]

    def gap_of(number):
        return replayed_gap(samples[number], lambda count: (ours[:count], ours[:count]))

    assert first_disagreeing(samples, gap_of) == found
