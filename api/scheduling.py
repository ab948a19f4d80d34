"""`scheduler run`, `status` and `stop`."""

import os
import socket
from typing import Any

from ..jobs import service
from ..model.errors import PoolformError
from .context import Context


def status(context: Context) -> dict[str, Any]:
    pid = service.pid(context.project)
    where = {"host": socket.gethostname() if pid else None, "log": str(service.log_file(context.project))}
    return {"running": pid is not None, "pid": pid, "leader": pid is not None} | where


def stop(context: Context) -> bool:
    return service.stop(context.project)


def run(context: Context) -> None:
    """Takes over from a scheduler that started by itself."""
    import psutil

    from ..jobs import scheduler

    if (pid := service.pid(context.project)) and scheduler.__name__ in psutil.Process(pid).cmdline():
        service.stop(context.project)
    with service.claim(context.project) as lock:
        if lock is None:
            raise PoolformError(f"A scheduler is running already (pid {service.pid(context.project)}). Stop it first.")
        os.write(lock, str(os.getpid()).encode())
    scheduler.serve(context.project)
