import pytest


@pytest.fixture(autouse=True)
def _without_pictures(request, monkeypatch):
    """Drawing takes most of a small import's time, so only the import through a server draws."""
    if "server" not in request.fixturenames:
        monkeypatch.setattr("rl_tracking.report.illustrate", lambda *_: None)
