import pytest

from rl_tracking.report._tables import ranking
from rl_tracking.report._verdict import opening
from tests.support.report_data import grid, scored, studies_from


def said(*pairs):
    studies = [study for study in studies_from(*pairs) if study.ranked]
    return opening([trial for trial, _ in pairs], studies)


@pytest.mark.parametrize(
    ("seeds", "words", "standings"),
    [
        ([[4, 6]], "PPO scores 5 at 100 env steps (2 seeds), and is the only configuration", []),
        ([[9], [1, 2]], "(1 seed), but one seed cannot be tested", ["untested"]),
        ([[9, 10], [1]], "cannot be tested against lr=2, which has one seed.", ["untested"]),
        ([[10, 10.1], [-70, -70.1], [0, 9]], "but cannot be told from lr=3.", ["≈ best", "worse"]),
        ([[10, 10.1], [7, 7.1], [1, 1.1]], "and beats all 2 others (p < 0.05)", ["worse"] * 2),
        ([[500, 500], [500, 500]], "No configuration is best: lr=1 and lr=2 tie", ["tied"]),
        ([[0.1] * 3, [0.1] * 2, [0.1]], "and 2 others tie", ["tied"] * 2),
        ([[500, 500], [9, 9]], "no spread to judge by", ["worse"]),
        ([[500, 500], [499, 300]], "cannot be told from lr=2", ["≈ best"]),
        # Their intervals overlap, and yet they differ.
        ([[10, 11, 12], [6.5, 7.5, 8.5]], "and beats lr=2", ["worse"]),
    ],
)
def test_the_verdict_says_what_the_seeds_show(seeds, words, standings):
    trials = grid(*seeds)
    assert words in said(*trials)[0]
    table = ranking(studies_from(*trials)[0])
    cells = {column.heading: column.cells for column in table.columns}
    assert cells.get("Standing", [])[1:] == standings
    assert [row.is_marked for row in table.rows[1:]] == [s in ("tied", "≈ best") for s in standings]


def test_lower_may_be_better():
    verdict, _ = said(*grid([10, 10.1], [1, 1.1], score_mode="min"))
    assert verdict.startswith("lr=2 has the lowest score, 1.05 ") and "beats lr=1" in verdict


def test_what_the_verdict_leaves_out_is_said():
    verdict, caveats = said(
        scored({"lr": 1}, range(10)),
        scored({"lr": 2}, [50], status="RUNNING"),
        scored({"lr": 3}, [-1], status="FAILED"),
    )
    assert verdict.endswith("is the only configuration to get that far.")
    assert caveats == (
        "2 trials did not reach that step, and are shown apart. lr=2 was ahead when it last "
        "reported, at 100 env steps. 1 trial failed. 1 trial is still running, so this may change."
    )


def test_a_configuration_that_led_when_it_crashed_is_named():
    _, caveats = said(
        scored({"lr": 1}, range(30)),
        scored({"lr": 2}, [50]),
        scored({"lr": 0.05}, [50] * 12, status="FAILED"),
    )
    assert "lr=0.05 was ahead when it crashed, at 1,200 env steps. So was 1 other at" in caveats


def test_a_rerun_on_an_old_seed_is_no_new_evidence():
    first = grid([10, 11], [1, 2])
    again = scored({"lr": 1, "seed": 0}, [10], rerun_of=first[0][0].run_id)
    assert said(*first, again) == said(*first)


@pytest.mark.parametrize(("config", "seeds"), [({}, "2 seeds"), ({"seed": 7}, "1 seed")])
def test_a_searchers_repeats_are_seeds_unless_rllibs_seed_is_fixed(config, seeds):
    index = "_trial_index__"
    repeats = [scored(config | {index: n}, [5], searched=[index]) for n in (0, 1)]
    assert f"PPO scores 5 at 100 env steps ({seeds})" in said(*repeats)[0]


def test_an_interval_that_says_nothing_is_left_out():
    (study,) = studies_from(*grid([9, 10, 11], [1, 5]))
    cells = {column.heading: column.cells for column in ranking(study).columns}
    assert cells["95% interval"] == ["7.516 to 12.48", ""]


def test_several_envs_have_no_overall_winner():
    assert "no overall winner" in said(*grid([1], env="A"), *grid([2], env="B"))[0]


@pytest.mark.parametrize(("status", "words"), [("RUNNING", "score yet"), ("FAILED", "all failed")])
def test_a_lack_of_scores_is_explained(status, words):
    assert words in said(scored({}, [], status=status))[0]
