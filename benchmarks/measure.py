"""What the benchmarks share. The machine may be noisy, so each time is given beside a bare baseline of the same run."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.harness import Project
from tests.tools import CACHE


def seconds(action, times=1):
    """The median."""
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        taken.append(time.perf_counter() - began)
    return statistics.median(taken)


def command(*words, times=7):
    return seconds(lambda: subprocess.run(words, check=True, capture_output=True), times)


def report(what, value, reach, unit, baseline=None, beside=""):
    scale = 1000 if unit == "ms" else 1
    ratio = f"{value / baseline:.1f} x {beside} ({baseline * scale:.3g} {unit})" if baseline else ""
    print(f"| {what} | {value * scale:.3g} {unit} | {reach} | {ratio} |", flush=True)


@contextlib.contextmanager
def scratch_project():
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        os.environ |= {"POOLFORM_HOME": f"{name}/home", "POOLFORM_CACHE": str(CACHE)}
        project = Project(Path(name), Path(name, "home"))
        try:
            yield project
        finally:
            project.close()
