import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest
from ray.air.integrations.mlflow import MLflowLoggerCallback

from rl_tracking import ArgumentError, MLflowRLCallback, start_run
from rl_tracking.tracking._options import checked_options


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"mode": "maximum"}, "'max' or 'min'"),
        ({"task": 3}, "give text"),
        ({"keep_top_k": -1}, "whole number"),
        ({"keep_top_k": 2.5}, "whole number"),
        ({"keep_top_k": True}, "whole number"),
        ({"stage": "latest"}, "reserved"),
        ({"stage": "my stage"}, "'Staging'"),
        ({"model_name": "team/ppo"}, "Use 'team-ppo'"),
        ({"metric": ["a"]}, "give text"),
        ({"experiment_name": " "}, "give text"),
        ({"include": 3}, "glob patterns"),
        ({"tags": ["a"]}, "give a dict"),
        ({"offline": "yes"}, "True or False"),
        ({"drain_timeout": -1}, "seconds"),
        ({"journal_dir": __file__}, "give a folder"),
        ({"tracking_token": 5}, "as text"),
    ],
)
def test_a_wrong_argument_fails_at_once_and_names_the_fix(options, fix):
    with pytest.raises(ArgumentError, match=fix):
        MLflowRLCallback(**options)


def test_start_run_checks_its_arguments():
    with pytest.raises(ArgumentError, match="build_algo"):
        start_run({})
    with pytest.raises(ArgumentError, match="Did you mean 'keep_top_k'"):
        checked_options(keep_topk=3)
    with pytest.raises(ArgumentError, match="Did you mean 'tracking_token'"):
        checked_options(tracking_tokn="abc")
    with pytest.raises(ArgumentError, match=r"^Unknown option 'info_keys'\.$"):
        checked_options(info_keys=["cost"])


def test_every_argument_of_rays_logger_works_the_same_way():
    ours = inspect.signature(MLflowRLCallback).parameters
    for name, theirs in inspect.signature(MLflowLoggerCallback).parameters.items():
        assert (ours[name].kind, ours[name].default) == (theirs.kind, theirs.default)


def test_building_opens_nothing_and_the_pickle_holds_no_secret(tmp_path):
    callback = MLflowRLCallback(
        "https://me:hunter2@127.0.0.1:1", tracking_token="hunter3", tags={"api_key": "hunter4"}
    )
    pickled = pickle.dumps(callback)
    assert b"hunter" not in pickled
    assert pickle.loads(pickled)._options.logins["MLFLOW_TRACKING_TOKEN"] == "hunter3"
    assert not list(tmp_path.iterdir())


def test_numpy_numbers_paths_and_sets_are_taken(tmp_path):
    options = checked_options(
        keep_top_k=np.int64(3),
        drain_timeout=np.float32(2),
        offline=np.True_,
        instrument=0,
        include={"a/*"},
        exclude="b/*",
        journal_dir=tmp_path,
        experiment_name=Path("runs"),
    )
    assert (options.keep_top_k, options.drain_timeout) == (3, 2)
    assert (options.offline, options.instrument) == (True, False)
    assert (options.include, options.exclude) == (("a/*",), ("b/*",))
    assert (options.journal_dir, options.experiment_name) == (str(tmp_path), "runs")
