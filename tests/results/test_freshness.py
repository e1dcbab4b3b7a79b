import math

import pytest

from rl_tracking.results._flatten import Flattener
from rl_tracking.results._readings import env_steps, fresh_metrics, read_score
from tests.support.recorded import DATA, real_results


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ppo_eval_interval3_two_remote", [None, None, 151.25, None, None, 152.75]),
        ("dqn_eval_interval2", [None, 10, None]),
        ("oldstack_ppo_eval_interval2", [None, 2, None, 5]),
        ("ppo_multiagent_cartpole", [None, 106, None]),
        ("ppo_no_episode_finished", [None, -1197.8393264020413, None, -1222.5988195353532]),
    ],
)
def test_an_evaluation_counts_only_on_the_iteration_that_ran_it(name, expected):
    results = real_results(name)
    read = [read_score(result, None, True) for result in results]
    assert [score and score.value for score in read] == expected
    key = "evaluation/env_runners/episode_return_mean"
    assert [fresh_metrics(result, Flattener()).get(key) for result in results] == expected


@pytest.mark.parametrize("name", sorted(path.stem for path in DATA.glob("results/*.jsonl")))
def test_real_results_give_no_nan_and_step_by_env_steps(name):
    for result in real_results(name):
        metrics = fresh_metrics(result, Flattener())
        assert not [key for key, value in metrics.items() if math.isnan(value)]
        assert env_steps(result) == metrics["num_env_steps_sampled_lifetime"]
        assert type(env_steps(result)) is int


def test_a_loss_that_turns_nan_stays_visible():
    result = real_results("tune_ppo_flappy_eval_interval3")[1]
    learner = result["learners"]["default_policy"]
    learner["total_loss"] = math.nan
    assert math.isnan(fresh_metrics(result, Flattener())["learners/default_policy/total_loss"])

    learner["num_module_steps_trained"] = math.nan  # No update came, so the NaN is padding.
    assert "learners/default_policy/total_loss" not in fresh_metrics(result, Flattener())
    assert list(fresh_metrics({"loss": math.nan, "score": math.nan}, Flattener())) == ["loss"]


def test_a_score_says_where_it_is_from():
    result = real_results("ppo_multiagent_cartpole")[1]
    evaluation, training = read_score(result, None, True), read_score(result, None, False)
    assert (evaluation.source, evaluation.episodes) == ("evaluation", 2)
    assert (training.source, training.episodes, training.value) == ("training", 8, 58.75)


def test_any_flat_key_can_be_the_score():
    result = {"a": {"b/c": {"d": 1}, 7: 2}, "list": [1, 5], "evaluation": {"x": 3}}
    keys = ("a/b/c/d", "a/7", "list/max", "evaluation/x")
    assert [read_score(result, key, False).value for key in keys] == [1, 2, 5, 3]
    assert read_score({"x": math.inf}, "x", False) is None


def test_the_carried_score_never_ranks_later_weights():
    fresh, stale = real_results("ppo_eval_interval3_two_remote")[2:4]
    fresh |= {"checkpoint_score": 5.0, "latest_score": 5.0}
    stale |= {"checkpoint_score": math.nan, "latest_score": 5.0}
    assert read_score(fresh, "latest_score", True).source == "evaluation"
    assert read_score(stale, "latest_score", True) is None


def test_an_offline_evaluation_is_fresh_by_its_own_stamp():
    result = real_results("dqn_eval_interval2")[2]  # Its online evaluation is stale.
    key = "evaluation/offline_eval_runners/loss"
    result["evaluation"]["offline_eval_runners"] = {"loss": 0.5}
    assert read_score(result, key, False) is None
    result["evaluation"]["num_healthy_offline_eval_runners"] = 0
    assert read_score(result, key, False).value == 0.5
    assert [name for name in fresh_metrics(result, Flattener()) if "evaluation/" in name] == [key]
