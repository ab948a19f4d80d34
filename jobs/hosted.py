"""The scheduler on a worker. `apply` runs `python -m poolform.jobs.hosted FOLDER` there, with its order on stdin.

The order holds credentials, so it is kept in the scheduler's environment and never written to the worker's disk.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, TypedDict

from ..model.errors import PoolformError
from ..model.project import Project
from ..worker.layout import is_held
from ..worker.processes import MARK
from . import scheduler, service
from .election import Member
from .store import Store

# Only a scheduler that was told to stop ends with status 0.
_KEEP_RUNNING = 'until "$@"; do sleep 3; done'


class Order(TypedDict):
    project: dict[str, Any]
    environment: dict[str, str]
    worker: str
    release: str


def _stop_previous(lock: Path) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + 15
        if is_held(lock):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(lock.read_text()), number)
        while is_held(lock) and time.monotonic() < deadline:
            time.sleep(0.05)


def _start(folder: Path, order: Order) -> None:
    """The scheduler that runs here is replaced only by one that has shown that it can work."""
    # By this mark it ends with its node.
    os.environ |= {"POOLFORM_HOME": str(folder / "home")} | order["environment"] | {MARK: str(folder)}
    project = Project(**order["project"])
    asyncio.run(scheduler.check_access(project, Store.open(project)))
    _stop_previous(folder / "lock")
    command = [sys.executable, "-P", "-m", f"{__package__}.hosted", order["worker"], order["release"]]
    with (folder / "lock").open("w") as lock, (folder / "log").open("w") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(
            ["/bin/sh", "-c", _KEEP_RUNNING, "sh", *command],
            cwd=folder,
            env=os.environ | {service.PROJECT_VARIABLE: json.dumps(order["project"])},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        lock.write(str(process.pid))


if __name__ == "__main__":
    try:
        if len(sys.argv) == 2:
            _start(Path(sys.argv[1]), json.load(sys.stdin))
        else:
            project = Project(**json.loads(os.environ.pop(service.PROJECT_VARIABLE)))
            scheduler.serve(project, Member(os.getpid(), *sys.argv[1:]))
    except PoolformError as failure:
        sys.exit(str(failure))
