from pathlib import Path

import pytest

from rl_tracking import MLflowRLCallback
from tests.support.journals import send
from tests.support.sweeps import tuner


@pytest.fixture
def callback(store, ray_session):
    """Makes a callback that is offline unless told otherwise, which spares a sender's start."""

    def make(**options):
        defaults = {"experiment_name": "toy", "metric": "eval/score", "offline": True}
        return MLflowRLCallback(store, journal_dir="journals", **defaults | options)

    return make


@pytest.fixture
def fit():
    def run(*args, **kwargs):
        results = tuner(*args, **kwargs).fit()
        send(Path("journals"))
        return results

    return run
