import json

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

from rl_tracking import compare
from rl_tracking.cli import main
from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.health import FINDINGS_TAG, Finding, health_tags
from rl_tracking.report._comparing import compare_studies
from tests.support.report_data import grid, scored, studies_from, write_seeds


def seeds(*finals, env="Maze", length=10, sweep="s", first=0, **params):
    """Trials whose scores rise evenly from 0, and end at these."""
    return [
        scored({"seed": n, **params}, np.linspace(0, final, length), env=env, sweep=sweep)
        for n, final in enumerate(finals, first)
    ]


def compared(ours, theirs, **options):
    return compare_studies(("new", "old"), studies_from(*ours), studies_from(*theirs), **options)


@pytest.mark.parametrize(
    ("margin", "verdict", "words"),
    [
        (0, "better", "new beats old. Its lead is 10 [7.733, 12.27]"),
        (7, "better", "new beats old by more than 7."),
        (9, "undecided", "If that lead is real, 17 seeds for each side would do."),
        (11, "undecided", "more seeds will not help"),
    ],
)
def test_a_lead_must_clear_the_margin(margin, verdict, words):
    found = compared(seeds(19, 20, 21), seeds(9, 10, 11), margin=margin)
    expected = stats.ttest_ind([19, 20, 21], [9, 10, 11]).confidence_interval()
    assert (found.lead.ci_low, found.lead.ci_high) == pytest.approx(tuple(expected))
    assert (found.verdict, bool(found)) == (verdict, verdict == "better")
    assert words in str(found)


def test_a_negative_margin_passes_what_is_hardly_worse():
    ours, theirs = seeds(9, 10, 11), seeds(19, 20, 21)
    assert compared(ours, theirs).verdict == "worse"
    found = compared(ours, theirs, margin=-13)
    assert (found.verdict, found.passed) == ("not worse", True)
    assert "new is not more than 13 worse than old" in str(found)


def test_where_lower_is_better_a_lower_score_leads():
    low, high = (grid(scores, score_mode="min") for scores in ([1, 2, 3], [11, 12, 13]))
    assert (compared(low, high).verdict, compared(low, high).lead.value) == ("better", 10)
    assert compared(high, low).verdict == "worse"


@pytest.mark.parametrize("finals", [(500,), (500, 500), (500, 499)])
def test_too_few_seeds_pass_nothing(finals):
    found = compared(seeds(*finals), seeds(9, 10, 11))
    assert (found.verdict, found.seeds_needed) == ("undecided", 3)
    assert "at least 3 seeds" in str(found)
    assert found.to_dict()["lead"]["ci_low"] is None


def test_training_for_longer_is_no_advantage():
    longer, shorter = seeds(38, 38, 38, length=20), seeds(17, 18, 19)
    found = compared(longer, shorter)
    assert (found.envs[0].step, found.envs[0].a.mean, found.verdict) == (1000, 18, "undecided")
    assert compared(longer, shorter, step=400).envs[0].a.mean == 6
    with pytest.raises(ArgumentError, match="No trial of 'old' has reached 2,000 env steps"):
        compared(longer, shorter, step=2000)


@pytest.mark.parametrize("scores", [[], [0, 1]])
def test_seeds_that_crashed_do_not_just_drop_out(scores):
    crashed = scored({"seed": 9}, scores, status="FAILED", env="Maze", sweep="s")
    ours, theirs = [*seeds(19, 20, 21), crashed], seeds(9, 10, 11)
    found = compared(ours, theirs)
    assert found.verdict == "undecided" and f"{crashed[0].name} had no score" in found.obstacles[0]
    assert "for want of a score there: 1 seed" in str(compared(theirs, ours))
    assert compared([*ours, *seeds(20, first=9)], theirs)
    assert compared([*seeds(19, 20, 21), *seeds(1, length=2, sweep="smoke", first=9)], theirs)


def test_a_seed_whose_scores_turn_nan_does_not_move_the_step_back():
    (diverged,) = seeds(99, length=6, first=9)
    diverged[0].latest["num_env_steps_sampled_lifetime"] = 1000
    assert compared([*seeds(19, 20, 21), diverged], seeds(9, 10, 11)).envs[0].step == 600
    diverged[0].tags.update(health_tags([Finding("not_finite", 700, "NaN")], has_failed=False))
    found = compared([*seeds(19, 20, 21), diverged], seeds(9, 10, 11))
    assert (found.envs[0].step, found.passed) == (1000, False) and "NaN" in found.obstacles[0]
    # A plain trainable has no episodes that may have become long.
    diverged[0].latest["timesteps_total"] = diverged[0].latest.pop("num_env_steps_sampled_lifetime")
    diverged[0].tags.pop(FINDINGS_TAG)
    assert compared([*seeds(19, 20, 21), diverged], seeds(9, 10, 11)).envs[0].step == 1000


def test_a_side_that_skips_an_env_of_the_others_sweep_does_not_pass():
    ours, theirs = seeds(19, 20, 21), seeds(9, 10, 11)
    found = compared(ours, [*theirs, *seeds(1, 2, 3, env="Cliff")])
    assert not found and found.obstacles == ["It has no score on Cliff, where old has one."]
    assert compared(ours, [*theirs, *seeds(1, env="Cliff", sweep="smoke")])


@pytest.mark.parametrize(("count", "envs"), [(1, 1), (20, 1), (1, 3), (4, 2)])
def test_equal_recipes_rarely_pass_however_many_are_tried(count, envs):
    random = np.random.default_rng(0)

    def side(configurations):
        return [
            trial
            for env in range(envs)
            for lr in range(configurations)
            for trial in seeds(*random.normal(100, 10, 3), env=f"E{env}", length=2, lr=lr)
        ]

    assert np.mean([bool(compared(side(count), side(1))) for _ in range(60)]) <= 0.05


def test_after_a_rerun_only_its_new_seeds_count():
    lucky, other = seeds(30, 31, 32, lr=1), seeds(1, 2, 3, lr=2)
    again = [
        scored({"seed": 10 + n, "lr": 1}, [final] * 10, env="Maze", rerun_of=lucky[0][0].run_id)
        for n, final in enumerate((9, 10, 11))
    ]
    before = compared([*lucky, *other], seeds(9, 10, 11))
    after = compared([*lucky, *other, *again], seeds(9, 10, 11))
    assert before and "best of its 2 configurations" in str(before)
    assert not after and after.lead.value == 0 and "new seeds of its rerun alone" in str(after)


def test_several_envs_are_compared_on_one_scale():
    ours = {"A": [70, 80, 90, 100], "B": [7, 8, 8, 9], "C": [0.6, 0.7, 0.8, 0.3]}
    theirs = {"A": [30, 40, 50, 75], "B": [2, 3, 4, 10], "C": [0.1, 0.2, 0.3, 0.4]}
    sides = [
        [trial for env, finals in side.items() for trial in seeds(*finals, env=env)]
        for side in (ours, theirs)
    ]
    sides[0] += seeds(1, env="D")

    for tops, ranges in (((100, 10, 0.8), None), ((200, 10, 1), True)):
        ranges = ranges and {env: (0, top) for env, top in zip("ABC", tops, strict=True)}
        found = compared(*sides, ranges=ranges)
        a, b = (np.array(list(side.values())) / np.array(tops)[:, None] for side in (ours, theirs))
        assert found.iqm_a.value == pytest.approx(stats.trim_mean(a.ravel(), 0.25))
        assert found.lead.value == pytest.approx(
            found.iqm_a.value - stats.trim_mean(b.ravel(), 0.25)
        )
        assert found.probability_of_improvement.value == pytest.approx((15 + 12 + 14.5) / 48)
    assert "Left out of new" in str(found) and "on D" in str(found)
    with pytest.raises(ArgumentError, match="The ranges lack 'B'"):
        compared(*sides, ranges={"A": (0, 1)})


def test_different_tasks_are_refused_with_the_reason():
    with pytest.raises(ArgumentError, match=r"env differs \('A' and 'B'\)"):
        compared(seeds(1, env="A"), seeds(2, env="B"))


@pytest.mark.oldest
def test_the_command_takes_experiments_and_sweeps(store):
    write_seeds(store, "new", "first", {"Maze": {1: [19, 20, 21]}})
    write_seeds(store, "old", "first", {"Maze": {1: [9, 10, 11]}})
    write_seeds(store, "old", "second", {"Maze": {2: [29, 30, 31]}})

    def run(*arguments):
        return CliRunner().invoke(main, ["compare", *arguments, "--tracking-uri", store])

    passed = run("new", "old/first", "--json")
    assert (passed.exit_code, json.loads(passed.output)["lead"]["value"]) == (0, 10)
    assert run("new", "old/first", "--margin", "9").exit_code == 3
    assert run("new", "old").output.startswith("new is worse than old.")
    assert compare("second", "new", tracking_uri=store).envs[0].a.scores == [31, 30, 29]
    assert run("old/lr=2", "old/first/lr=1.0").output.startswith("old/lr=2 beats")
    assert "Both sides count the same runs" in run("old", "second").output
    twins = run("first", "second")
    assert twins.exit_code == 1 and "new/first" in twins.output and "old/first" in twins.output
    with pytest.raises(NotFoundError, match="Sweeps: second"):
        compare("secnod", "new", tracking_uri=store)


@pytest.mark.parametrize(
    "given",
    [
        {"margin": float("nan")},
        {"margin": "1"},
        {"step": 0},
        {"mode": "up"},
        {"ranges": {"A": (1, 1)}},
    ],
)
def test_bad_arguments_are_named(given):
    with pytest.raises(ArgumentError, match=f"{next(iter(given))}=.* is not valid"):
        compare("a", "b", **given)
