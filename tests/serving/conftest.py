import pytest

from rl_tracking import follow
from tests.support.acting_cases import recorded  # noqa: F401
from tests.support.marked import model  # noqa: F401
from tests.support.projects import projects  # noqa: F401


@pytest.fixture
def following(model):  # noqa: F811
    """Follows Production from a version on. Unless it gets `every`, a test does the looking."""
    opened = []

    def begin(number, every=3600, **options):
        model.move(number)
        options = {"every": every, "tracking_uri": model.store} | options
        opened.append(follow(model.name, "Production", **options))
        return opened[-1]

    yield begin
    for policy in opened:
        policy.close()


@pytest.fixture
def swap(model):  # noqa: F811
    def move_and_look(policy, number):
        model.move(number)
        policy._follower.look()

    return move_and_look
