from dataclasses import replace

import pytest

from rl_tracking.report._tables import ranking
from tests.support.report_data import scored, studies_from


def study_of(*params, searched=()):
    trials = (scored(own, [-place], searched=searched) for place, own in enumerate(params))
    return studies_from(*trials)[0]


def labels(*params, searched=()):
    return [each.label for each in study_of(*params, searched=searched).ranked]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"gamma": 1}, {"gamma": 1.0}),
        ({"lr": "1e-3"}, {"lr": 0.001}),
        ({"layers": [64, 64]}, {"layers": [64.0, 64.0]}),
        ({"env_config/log_dir": "a", "run_id": 1}, {"env_config/log_dir": "b", "run_id": 2}),
        ({"env_config/port": 5005}, {}),
        ({"simple_optimizer": False, "class": "ray.rllib.algorithms.ppo.ppo.PPOConfig"}, {}),
    ],
)
def test_what_does_not_really_differ_makes_no_configuration(first, second):
    assert labels(first, second) == ["PPO"]


def test_a_searched_param_counts_whatever_its_name():
    assert labels({"port": 1}, {"port": 2}, searched=["port"]) == ["port=1", "port=2"]


def test_a_trial_without_a_score_adds_nothing_to_the_labels():
    trials = scored({"lr": 1}, [2]), scored({"lr": 2}, [1]), scored({"lr": 1, "typo": 1}, [])
    assert [each.label for each in studies_from(*trials)[0].ranked] == ["lr=1", "lr=2"]


@pytest.mark.parametrize(
    "values",
    [
        (0.000123451, 0.000123452),
        (2**53, 2**53 + 1),
        ("1.1", "1.10"),
        ("7", "007"),
        (f"{'a' * 90}1{'z' * 90}", f"{'a' * 90}2{'z' * 90}"),
        tuple(f"{'a' * 40}{x}{'m' * 40}{y}{'z' * 40}" for x in "01" for y in "01"),
    ],
)
def test_different_values_never_look_alike(values):
    found = labels(*({"x": value} for value in values))
    assert len(set(found)) == len(values) and max(map(len, found)) <= 44
    assert not any(label.endswith(")") for label in found)  # The values differ, not a counter.


def test_trials_of_one_name_get_different_labels():
    pairs = [scored({}, [score]) for score in (2, 1)]
    (study,) = studies_from(*((replace(t, name="x"), h) for t, h in pairs), pool_seeds=False)
    assert study.names() == ["x", "x (2)"]


def test_a_long_label_keeps_only_what_tells_apart_and_the_table_has_the_rest():
    follows = "learner_config/a_setting_that_follows_the_lr"
    params = [
        {"lr": lr, "model/encoder/size": size, follows: lr * 2} for lr in (1, 2) for size in (8, 9)
    ]
    study = study_of(*params, searched=["lr"])
    assert study.ranked[1].label == "lr=1, size=9"
    cells = {column.heading: column.cells for column in ranking(study).columns}
    assert cells["a_setting_that_follows_the_lr"] == ["2", "2", "4", "4"]
    assert labels({"a": 1, "b": 1}, {"a": 2, "b": 2}) == ["a=1, b=1", "a=2, b=2"]
