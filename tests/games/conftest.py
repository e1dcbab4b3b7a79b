from tests.support.games import games  # noqa: F401
