"""Real RLlib algorithms that run in this process alone."""

from contextlib import contextmanager

import pytest


@contextmanager
def without_a_cluster():
    """Build, train and save algorithms that have no remote runners, and start no Ray for them.

    Their one use of Ray is to put their config where remote runners would find it.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ray.put", lambda value: value)
        yield
