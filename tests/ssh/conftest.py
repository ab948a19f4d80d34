import pytest

from tests.ssh.lab import Lab


@pytest.fixture
def lab(tmp_path, monkeypatch):
    with Lab(tmp_path / "lab") as lab:
        monkeypatch.setenv("HOME", str(lab.home))
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        yield lab
