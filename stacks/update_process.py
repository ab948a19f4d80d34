"""The process that runs one update: `updates` starts it, sends the order to its standard input, and reads the result.

It hosts the program and the plugin, so the update finishes and is recorded even if whoever asked for it is killed.
"""

import asyncio
import json
import os
import re
import signal
import socket
import sys
import time
from typing import Any

import psutil
from pulumi import automation

from ..model.errors import PoolformError
from ..model.project import Project
from . import engine
from .backend import Backend
from .intent import Desire
from .state import INTENT, parse_state
from .survey import sweep

_LOCK = re.compile(r"created by (?P<user>\S*)@(?P<host>\S+) \(pid (?P<pid>\d+)\) at (?P<time>\S+)")
_LOCK_ID = re.compile(r"([0-9a-f-]{36})\.json")
_ORPHAN_PATIENCE = 600


def _local_engine(lock: re.Match[str]) -> psutil.Process | None:
    """The process that holds a lock taken on this machine, if it still lives."""
    try:
        process = psutil.Process(int(lock["pid"]))
        return process if process.status() != psutil.STATUS_ZOMBIE and "pulumi" in process.name() else None
    except psutil.NoSuchProcess:
        return None


def _is_orphan(process: psutil.Process) -> bool:
    """Whether it is an engine of ours. We hold this machine's lock, so whoever started it is dead."""
    try:
        return "poolform:" in process.environ().get("PULUMI_DEBUG_PROVIDERS", "")
    except psutil.Error:
        return False


def _attempt(backend: Backend, order: dict[str, Any], desire: Desire) -> dict[str, Any]:
    with engine.session(backend, order["secrets_provider"]) as run:
        signal.signal(signal.SIGINT, lambda *_: run.command.interrupt())
        try:
            if order["interrupted"]:
                run.stack.refresh(clear_pending_creates=True, parallel=engine.server.PARALLEL)
                # Other plugins cannot adopt what a killed engine made, and would fail on its name.
                asyncio.run(sweep(backend.project, desire.owner))
            engine.up(run, desire, order["based_on"], order["keys"], order["refresh"])
            if order["interrupted"]:
                asyncio.run(sweep(backend.project, desire.owner))
        except automation.ConcurrentUpdateError as error:
            return {"locked": str(error)}
        except automation.CommandError as error:
            if "currently locked" in str(error):
                return {"locked": str(error)}
            if "changed by someone else" in run.errors.get(INTENT, ""):
                return {"superseded": True}
            return {"errors": run.errors or {"": str(backend.explain(str(error).rpartition("stderr:")[2]))}}
        return {"errors": {}}


def _update(order: dict[str, Any]) -> dict[str, Any]:
    backend = Backend.of(Project(**order["project"]))
    desire = Desire.parse(json.loads(order["document"]), order["secrets"])
    if not order["exists"]:
        backend.create()
    suspected = None
    while "locked" in (result := _attempt(backend, order, desire)):
        locks = list(_LOCK.finditer(result["locked"]))
        living = [_local_engine(lock) for lock in locks]
        foreign = [lock for lock in locks if lock["host"] != socket.gethostname()]
        if not locks or foreign or not all(_is_orphan(process) for process in living if process):
            holders = [f"{lock['user']} on {lock['host']} (pid {lock['pid']}, since {lock['time']})" for lock in locks]
            return {"locked": " and ".join(holders) or "another update", "ids": _LOCK_ID.findall(result["locked"])}
        if orphans := [process for process in living if process]:
            deadline = time.monotonic() + _ORPHAN_PATIENCE
            while any(map(_local_engine, locks)) and time.monotonic() < deadline:
                time.sleep(0.2)
            if any(map(_local_engine, locks)):
                return {"locked": f"an engine that is still finishing (pid {orphans[0].pid})"}
        elif suspected == (seen := [lock[0] for lock in locks]):
            # Seen twice with its holder dead. Breaking a lock breaks all, so one just released must not count.
            backend.break_lock()
            order["interrupted"] = parse_state(backend.export()).interrupted
        else:
            suspected = seen
    backend.forget_old_history()
    return result


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.umask(0o077)
    # What plugins and programs print must not be taken for the result.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        result = _update(json.load(sys.stdin))
    except PoolformError as error:
        result = {"errors": {"": str(error)}}
    except Exception as error:
        # An ordinary exit would wait for the SDK's threads for ever, with the stack's lock held.
        result = {"errors": {"": f"the update failed: {error!r}"}}
    json.dump(result, answer)
    answer.flush()
    # The SDK's threads may still be waiting on an engine that has gone.
    os._exit(0)


if __name__ == "__main__":
    main()
