import pytest

from tests.runpod.rig import emulated


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """So that no price list of the developer's is read."""
    monkeypatch.setenv("POOLFORM_HOME", str(tmp_path / "home"))


@pytest.fixture
def runpod(monkeypatch):
    with emulated(monkeypatch) as emulator:
        yield emulator
