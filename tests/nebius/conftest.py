import pytest

from tests.emulators.nebius.server import Nebius


@pytest.fixture
def nebius(tmp_path, monkeypatch):
    with Nebius(tmp_path / "nebius") as emulator:
        for name, value in emulator.environment.items():
            monkeypatch.setenv(name, value)
        yield emulator
