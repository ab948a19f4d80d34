import pytest

from poolform.infras.runpod import client, graphql
from poolform.provider.runpod import finding
from tests.runpod.rig import emulated


@pytest.fixture
def api(monkeypatch, tmp_path):
    """The emulator without machines, and a client in this process that waits little."""
    monkeypatch.setenv("POOLFORM_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(client, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(client, "LOG_SILENCE", 1)
    monkeypatch.setattr(finding, "SEARCH_PAUSES", (0, 0, 0))
    monkeypatch.setattr(graphql, "RATE_PAUSES", (0, 0))
    with emulated(monkeypatch) as emulator:
        yield emulator
