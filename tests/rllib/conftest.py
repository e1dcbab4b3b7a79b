import pytest


@pytest.fixture
def build(ray_session):
    """Builds algorithms, and stops them when the test ends."""
    built = []

    def build_algo(config):
        built.append(config.build_algo())
        return built[-1]

    yield build_algo
    for algo in built:
        algo.stop()
