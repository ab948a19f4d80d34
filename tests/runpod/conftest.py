import pytest

from poolform.infras.runpod import client, graphql
from poolform.provider.runpod import finding
from tests.emulators.runpod import Containers
from tests.fetch.runtime import IMAGE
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


@pytest.fixture
def pods(monkeypatch, tmp_path):
    """The emulator with pods that really run, from an image that has poolform's runtime."""
    monkeypatch.setenv("POOLFORM_HOME", str(tmp_path / "home"))
    with emulated(monkeypatch, Containers(tmp_path / "runpod", read_only=IMAGE)) as emulator:
        yield emulator
