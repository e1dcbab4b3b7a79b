import pytest

from tests.support.projects import project, projects  # noqa: F401


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    """A process remembers the secrets that it has put back, which would hide a test's leak."""
    monkeypatch.setattr("rl_tracking.utils.secrets._texts._remembered", {})
