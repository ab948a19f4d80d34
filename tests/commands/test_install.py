import shutil
import subprocess
import sys

import pytest

from tests import harness
from tests.fetch.install import copy_source, uv
from tests.harness import processes_of, until

pytestmark = pytest.mark.slow


def test_it_works_when_installed_from_a_wheel_and_from_git(project, tmp_path, monkeypatch):
    source, venv = copy_source(tmp_path / "source"), tmp_path / "venv"
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm source"):
        subprocess.run(["git", "-C", source, *command.split()], check=True)
    uv("build", "--offline", "--wheel", "--python", sys.executable, "--out-dir", tmp_path / "dist", source)
    uv("venv", "--python", sys.executable, venv)
    monkeypatch.setattr(harness, "POOLFORM", str(venv / "bin/poolform"))

    for requirement in (*(tmp_path / "dist").glob("*.whl"), f"git+file://{source}"):
        uv("pip", "install", "--offline", "--python", venv, "--reinstall-package", "poolform", requirement)
        project.cli("init")
        assert "exists already" in project.cli("init", code=1).stderr
        assert "FAIL" not in project.cli("doctor").stdout
        project.cli("apply", "--yes")
        assert project.cli("run", "--", "echo", "hi").stdout == "hi\n"
        project.cli("destroy", "--yes")
        until(lambda: not processes_of(project.home), timeout=20)
        project.file.unlink()
    shutil.rmtree(venv)
