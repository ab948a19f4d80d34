"""The process that runs one update: `updates` starts it, sends the order to its standard input, and reads the result.

It hosts the program and the plugin, so the update finishes and is recorded even if whoever asked for it is killed.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from typing import Any

import psutil
from pulumi import automation

from ..model.errors import PoolformError
from ..model.faults import CloudError, Fault
from ..model.haste import hurry
from ..model.project import Project
from . import engine
from .backend import Backend, Superseded
from .intent import Desire
from .leftovers import remove_leftovers
from .state import INTENT, parse_state
from .updates import doubts

_LOCK = re.compile(r"created by (?P<user>\S*)@(?P<host>\S+) \(pid (?P<pid>\d+)\) at (?P<time>\S+)")
_LOCK_ID = re.compile(r"([0-9a-f-]{36})\.json")
_ORPHAN_PATIENCE = 600
# Set by Ctrl-C, which may come while no engine runs to be told.
_stopping = threading.Event()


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


def _is_locked(error: automation.CommandError) -> bool:
    return isinstance(error, automation.ConcurrentUpdateError) or "currently locked" in str(error)


def _refresh(run: engine.Run, **options: Any) -> None:
    """A cloud that does not answer must not hold up the others. What needs it fails in the update."""
    try:
        run.stack.refresh(parallel=engine.server.PARALLEL, **options)
    except automation.CommandError as error:
        if _is_locked(error):
            raise


def _up(run: engine.Run, backend: Backend, order: dict[str, Any], desire: Desire) -> dict[str, str]:
    try:
        engine.up(run, desire, order["based_on"], order["keys"], order["omitted"], order["refresh"])
    except automation.CommandError as error:
        if _is_locked(error):
            raise
        if "changed by someone else" in run.errors.get(INTENT, ""):
            raise Superseded from None
        return run.errors or {"": str(backend.explain(str(error).rpartition("stderr:")[2]))}
    return {}


def _carry_out(run: engine.Run, backend: Backend, order: dict[str, Any], desire: Desire) -> dict[str, str]:
    """Creates that were cut short stay in the state until their infras are swept, so a second crash loses nothing."""

    def sweep(infras: set[str]) -> dict[str, PoolformError]:
        if not infras or _stopping.is_set():
            return {}
        return asyncio.run(remove_leftovers(backend.project, infras, desire, order["based_on"], order["interrupted"]))

    unfinished, cut_short = set(order["unfinished"]), set(order["cut_short"])
    if order["interrupted"] and not _stopping.is_set():
        _refresh(run, clear_pending_creates=not cut_short)
    failures = sweep(unfinished)
    if _stopping.is_set():
        return {"": "the update was interrupted before it began"}
    errors = _up(run, backend, order, desire)
    # Again, for what a list showed too late.
    failures |= sweep(unfinished - failures.keys())
    if cut_short and not cut_short & failures.keys() and not _stopping.is_set():
        with contextlib.suppress(automation.CommandError):
            _refresh(run, clear_pending_creates=True, target=[f"**::{INTENT}"])
    for infra, error in failures.items():
        # Credentials that list nothing have most likely made nothing, and must not keep a pool from moving elsewhere.
        if infra in cut_short or (isinstance(error, CloudError) and error.fault is Fault.UNAVAILABLE):
            advice = f'What an unfinished update left on {infra} may still bill: see "poolform orphans".'
            errors.setdefault(f"support.{infra}", CloudError(Fault.UNAVAILABLE, f"{error} {advice}").tagged())
    return errors


def _attempt(backend: Backend, order: dict[str, Any], desire: Desire) -> dict[str, Any]:
    with engine.session(backend, order["secrets_provider"]) as run:
        signal.signal(signal.SIGINT, lambda *_: (_stopping.set(), run.command.interrupt()))
        try:
            return {"errors": _carry_out(run, backend, order, desire)}
        except automation.CommandError as error:
            return {"locked": str(error)}
        except Superseded:
            return {"superseded": True}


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
            order |= doubts(parse_state(backend.export()))
        else:
            suspected = seen
    backend.forget_old_history()
    return result


def main() -> None:
    signal.signal(signal.SIGINT, lambda *_: _stopping.set())
    os.umask(0o077)
    hurry()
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
