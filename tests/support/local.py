"""Ray for the tests, and real RLlib algorithms that do without it."""

from contextlib import contextmanager, nullcontext

import pytest


@contextmanager
def without_a_cluster():
    """Build, train and save algorithms that have no remote runners, and start no Ray for them.

    Their one use of Ray is to put their config and episodes into its object store.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ray.put", lambda value: value)
        patch.setattr("ray.get", lambda value, **_: value)
        yield


@contextmanager
def running_ray():
    """Its CPUs are logical, so that small actors can run side by side."""
    import ray

    ray.init(num_cpus=6, include_dashboard=False, object_store_memory=200_000_000)
    try:
        yield
    finally:
        ray.shutdown()


@pytest.fixture(scope="session")
def ray_session():
    """One Ray for all tests."""
    with running_ray():
        yield


@pytest.fixture
def ray_address(ray_session):
    """Where a program in another process finds that Ray, so that it need not start its own."""
    import ray

    return ray.get_runtime_context().gcs_address


@pytest.fixture
def no_cluster():
    """In place of `ray_session`, for a test whose algorithms have no remote runners."""
    import ray

    with nullcontext() if ray.is_initialized() else without_a_cluster():
        yield


@pytest.fixture
def build(request):
    """Builds algorithms, and stops them when the test ends. Only a slow test has Ray for them."""
    is_slow = request.node.get_closest_marker("slow")
    request.getfixturevalue("ray_session" if is_slow else "no_cluster")
    built = []

    def build_algo(config):
        built.append(config.build_algo())
        return built[-1]

    yield build_algo
    for algo in built:
        algo.stop()
