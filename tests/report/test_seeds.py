"""The tests over seeds, against SciPy, arithmetic and seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from rl_tracking.report._verdict import study_standings
from rl_tracking.selection import Bootstrap, Lead, leads
from rl_tracking.selection._suites import interquartile_mean, probability_of_improvement
from tests.support.report_data import grid, studies_from
from tests.support.seeds import LUCK, called_worse


def test_two_that_spread_alike_get_students_test():
    first, second = [10, 11, 13], [4, 6, 7]
    (lead,), expected = leads(first, [second]), stats.ttest_ind(first, second)
    assert lead.p_value() == pytest.approx(expected.pvalue)
    assert lead.interval() == pytest.approx(tuple(expected.confidence_interval()))
    assert lead.p_value(3) == pytest.approx(3 * expected.pvalue)


@pytest.mark.parametrize(
    ("kind", "count", "seeds"),
    [
        *(("normal", *size) for size in ((2, 2), (3, 10), (5, 3), (20, 3), (50, 2), (50, 10))),
        *((kind, 20, 3) for kind in ("unequal spreads", "skewed", "learns or fails")),
    ],
)
def test_equal_configurations_are_rarely_called_worse(kind, count, seeds):
    sweeps = LUCK[kind](np.random.default_rng(0), (2000 // count + 30, count, seeds))
    assert np.mean([any(called_worse(sweep).values()) for sweep in sweeps]) <= 0.05


def test_a_configuration_that_is_far_behind_is_called_worse_among_many():
    sweeps = np.random.default_rng(0).normal(size=(100, 20, 3))
    sweeps[:, 0] -= 6
    assert np.mean([called_worse(sweep)[0] for sweep in sweeps]) > 0.8


def test_one_unsteady_configuration_does_not_hide_a_hopeless_one():
    solved = [[500, 500, 499]] * 18
    assert called_worse(np.array([*solved, [300, 480, 400], [9, 9, 10]]))[19]


def test_the_report_allows_for_the_number_of_configurations():
    pair, crowd = [[10, 11, 12], [7, 8, 9]], [[8.5, 9.5, 10.5]] * 18
    assert study_standings(studies_from(*grid(*pair))[0]) == ["best", "worse"]
    (study,) = studies_from(*grid(*pair, *crowd))
    assert study_standings(study) == ["best", *["≈ best"] * 19]
    assert study.p_values[-1] == pytest.approx(190 * 2 * stats.t.sf(3 / (2 / 3) ** 0.5, 40))


def test_the_seeds_that_would_do_have_a_power_of_four_fifths():
    """Tables of power give 17 a side for one deviation, and 6 for two."""
    assert Lead(1, (2 / 3) ** 0.5, 4).seeds_to_show(0, 3) == 17
    assert Lead(3, (2 / 3) ** 0.5, 4).seeds_to_show(1, 3) == 6
    assert Lead(1, 1, 4).seeds_to_show(1, 3) is None


@pytest.mark.parametrize(("envs", "seeds"), [(2, 3), (3, 5), (5, 2), (4, 4)])
def test_the_measures_over_envs_are_the_papers(envs, seeds):
    first, second = np.random.default_rng(envs).integers(0, 6, (2, envs, seeds)).astype(float)
    wins = [
        stats.mannwhitneyu(a, b).statistic / seeds**2 for a, b in zip(first, second, strict=True)
    ]
    assert interquartile_mean(list(first)) == pytest.approx(stats.trim_mean(first.ravel(), 0.25))
    assert probability_of_improvement(list(first), list(second)) == pytest.approx(np.mean(wins))


def test_more_seeds_give_an_env_no_more_weight():
    easy, hard = [1.0], [0.0]
    assert Bootstrap([easy * 9, hard * 3], 0).iqm == pytest.approx(0.5)


def test_the_intervals_over_envs_hold_the_truth():
    random = np.random.default_rng(0)
    pairs = [[Bootstrap(random.normal(size=(3, 3)), side) for side in (0, 1)] for _ in range(100)]
    iqms = [a.iqm_interval() for a, _ in pairs]
    chances = [a.improvement_on(b)[1:] for a, b in pairs]
    assert np.mean([low < 0 < high for low, high in iqms]) >= 0.92
    assert np.mean([low < 0.5 < high for low, high in chances]) >= 0.92
    assert np.mean([a.lead_over(b).interval()[0] > 0 for a, b in pairs]) <= 0.05
