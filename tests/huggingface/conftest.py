import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL reports each new trainer to the model hub, unless it runs under CI."""
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
