from dataclasses import replace

import pytest
from matplotlib.collections import LineCollection, PolyCollection

from rl_tracking.report.plots._pictures import score_curves
from rl_tracking.scores import Task
from tests.support.report_data import scored, studies_from


def rising(count, pace=1):
    return [pace * n for n in range(1, count + 1)]


def summary(configurations):
    return [(each.label, each.step, len(each.finals)) for each in configurations]


@pytest.mark.parametrize("seed", [1, 2, None])
@pytest.mark.parametrize("smoke_tests", [1, 30])
def test_smoke_tests_are_no_seeds_of_a_full_run(seed, smoke_tests):
    smoke = [scored({"seed": seed}, [21, 21]) for _ in range(smoke_tests)]
    (study,) = studies_from(*smoke, scored({"seed": 1}, [500] * 10))
    assert [(each.step, each.finals) for each in study.ranked] == [(1000, [500])]
    assert [(each.step, each.score) for each in study.shorter] == [(200, 21)]
    assert set(study.ranked[0].curve.mean) == {500}
    assert study.names() == ["PPO", "PPO (to 200 env steps)"]


@pytest.mark.parametrize("status", ["FAILED", "RUNNING", "KILLED"])
def test_an_unfinished_trial_counts_only_if_it_came_as_far(status):
    (study,) = studies_from(
        scored({"seed": 1}, rising(10)),
        scored({"seed": 2}, rising(8), status=status),
        scored({"seed": 3}, rising(12), status=status),
    )
    assert (study.step, study.ranked[0].finals) == (1000, [10, 10])
    assert summary(study.shorter) == [("PPO", 800, 1)]


def test_a_running_sweep_is_not_held_back_by_a_finished_smoke_test_or_a_late_start():
    running = [scored({"lr": n}, rising(n), status="RUNNING") for n in (3, 30, 40)]
    (study,) = studies_from(scored({"lr": 0}, [1, 2]), *running)
    assert summary(study.ranked) == [("lr=30", 3000, 1), ("lr=40", 3000, 1)]


def test_trials_that_a_scheduler_stopped_stand_apart_by_length_and_score():
    lengths = [10] * 9 + [30] * 3 + [90] * 2
    (study,) = studies_from(
        *(
            scored({"lr": lr}, rising(length, lr), every=100 - lr / 100, sweep="asha")
            for lr, length in enumerate(lengths)
        )
    )
    assert [each.label for each in study.ranked] == ["lr=13", "lr=12"]
    assert [each.label for each in study.shorter] == [f"lr={lr}" for lr in range(11, -1, -1)]


@pytest.mark.parametrize("length", [15, 40])
def test_a_longer_budget_is_cut_to_the_shorter_one(length):
    (study,) = studies_from(scored({"lr": 1}, rising(length)), scored({"lr": 2}, rising(10, 1.2)))
    assert [(each.label, each.score) for each in study.ranked] == [("lr=2", 12), ("lr=1", 10)]


def test_a_larger_batch_is_read_between_its_reports():
    (study,) = studies_from(
        scored({"batch": 100}, rising(10), sweep="s"),
        scored({"batch": 400}, rising(10, 4), every=400, sweep="s"),
    )
    assert (study.step, [each.score for each in study.ranked]) == (1000, [10, 10])


def test_a_shorter_repeat_of_a_seed_does_not_lower_the_step():
    (study,) = studies_from(scored({"seed": 1}, rising(7)), scored({"seed": 1.0}, rising(10)))
    assert (summary(study.ranked), summary(study.shorter)) == (
        [("PPO", 1000, 1)],
        [("PPO", 700, 1)],
    )


def test_seeds_a_few_steps_apart_are_equally_long():
    (study,) = studies_from(
        scored({"seed": 1}, rising(10), every=1000),
        scored({"seed": 2}, rising(10), every=1001),
        scored({"seed": 3}, rising(10), every=999, status="RUNNING"),
    )
    assert (study.ranked[0].finals, study.shorter) == ([10, 10, 10], [])


def test_a_trial_is_not_judged_before_its_first_score():
    (study,) = studies_from(scored({"lr": 1}, [5], every=1000), scored({"lr": 2}, rising(6)))
    assert (summary(study.ranked), summary(study.shorter)) == (
        [("lr=1", 1000, 1)],
        [("lr=2", 600, 1)],
    )


def test_a_trial_with_system_metrics_alone_keeps_its_sweeps_unit():
    broken, nothing = scored({}, [], sweep="s", status="FAILED")
    broken = replace(broken, latest={"system/cpu_utilization_percentage": 3})
    (study,) = studies_from(scored({}, [1], sweep="s"), (broken, nothing))
    assert study.step_unit == "env steps"


def test_the_tasks_env_wins_over_a_users_tag():
    task = Task.of("Maze-v0", {}).to_tag()
    trials = [scored({}, [1], sweep="s", env=env, rl_tracking_task=task) for env in ("dev", "prod")]
    assert [study.env for study in studies_from(*trials)] == ["Maze-v0"]


@pytest.mark.parametrize(("seeds", "lines", "bands"), [(1, 0, 0), (2, 2, 0), (5, 5, 0), (6, 0, 1)])
def test_few_seeds_are_drawn_each_and_many_as_a_band(seeds, lines, bands):
    (study,) = studies_from(*(scored({"seed": n}, rising(3, n)) for n in range(seeds)))
    drawn = score_curves(study).axes[0].collections
    paths = [p for each in drawn if isinstance(each, LineCollection) for p in each.get_segments()]
    assert sorted(path[-1, 1] for path in paths) == [3 * n for n in range(lines)]
    assert sum(isinstance(each, PolyCollection) for each in drawn) == bands
