import contextlib
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import Project
from tests.tools import CACHE

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

os.environ |= {"POOLFORM_CACHE": str(CACHE), "PULUMI_SKIP_UPDATE_CHECK": "true", "NO_GCE_CHECK": "true"}
# A run in the background starts with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for name in ("POOLFORM_STACK", "POOLFORM_FILE"):
    os.environ.pop(name, None)


def pytest_collection_modifyitems(items):
    """Files of slow tests go first, so that the quick ones can fill the gaps at the end of a parallel run."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@contextlib.contextmanager
def open_project(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POOLFORM_HOME", str(folder / "home"))
        (folder / "project").mkdir()
        patch.chdir(folder / "project")
        project = Project(folder / "project", folder / "home")
        try:
            yield project
        finally:
            project.close()
        assert "Traceback" not in project.scheduler_log(), project.scheduler_log()


@pytest.fixture
def project(tmp_path):
    with open_project(tmp_path) as project:
        yield project


@pytest.fixture(scope="module")
def under_nohup():
    """What poolform starts must heed the signals that it was itself told to ignore."""
    before = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGHUP, signal.SIGQUIT)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """For a module whose tests share workers, which take seconds to start."""
    with open_project(tmp_path_factory.mktemp("shared")) as project:
        yield project
