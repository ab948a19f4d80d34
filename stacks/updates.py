"""The one way to write to a stack: under its lock, and only from the latest intent."""

import asyncio
import contextlib
import dataclasses
import fcntl
import getpass
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Callable, Collection
from dataclasses import dataclass
from typing import IO, Any

import psutil

from ..model.errors import PoolformError
from ..model.faults import CloudError
from ..model.project import Project, private_folder
from .backend import Backend, Superseded
from .intent import Desire
from .state import State, parse_state


class Locked(PoolformError):
    pass


@dataclass(frozen=True)
class Writer:
    # What others are told: "apply". A user's command is not waited for, but poolform's own work is.
    purpose: str
    by_user: bool = True
    # Seconds to wait for another user's lock.
    patience: float = 0
    on_wait: Callable[[str], None] = lambda _: None


def whoami() -> str:
    return f"{getpass.getuser()} on {socket.gethostname()}"


async def read_state(project: Project) -> State:
    return parse_state(await asyncio.to_thread(Backend.of(project).export))


@contextlib.asynccontextmanager
async def machine_lock(project: Project, writer: Writer) -> AsyncGenerator[IO[str]]:
    """Orders the updates from this machine. Unlike the engine's lock, it says why it is held, and cannot go stale."""
    deadline, told = time.monotonic() + writer.patience, False
    with (private_folder(project.folder) / "update.lock").open("a+") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.1)
            lock.seek(0)
            if holder := json.loads(lock.read() or "null"):
                who = f"{holder['who']} ({holder['purpose']}, pid {holder['pid']}, since {holder['since']})"
                if holder["by_user"] and _lives(holder["pid"]) and time.monotonic() >= deadline:
                    raise Locked(f"The lock of {project} is held by {who}. Try again when that has finished.")
                if not told:
                    writer.on_wait(f"Waiting for the lock, which is held by {who}.")
                    told = True
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        lock.truncate(0)
        holder = {"who": whoami(), "purpose": writer.purpose, "by_user": writer.by_user, "pid": os.getpid()}
        lock.write(json.dumps(holder | {"since": since}))
        lock.flush()
        yield lock


def _lives(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def update(
    project: Project,
    state: State,
    desire: Desire,
    writer: Writer,
    keys: Collection[str] | None = None,
    refresh: bool = False,
) -> dict[str, CloudError]:
    """Writes the intent, then builds it, or only the workers and volumes in `keys`. Returns what failed, by key."""
    order = {
        "project": dataclasses.asdict(project),
        "document": desire.following(state.intent).intent.document(),
        "secrets": desire.secret_document(),
        "based_on": state.version,
        "exists": state.exists,
        "interrupted": state.interrupted,
        "secrets_provider": state.secrets_provider,
        "keys": None if keys is None else sorted(keys),
        "refresh": refresh,
    }
    deadline = time.monotonic() + writer.patience
    while True:
        async with machine_lock(project, writer) as lock:
            result = await _run_process(order, lock, writer)
        if "locked" not in result:
            break
        if time.monotonic() >= deadline:
            raise Locked(
                f"The lock of {project} is held by {result['locked']}. "
                'Try again when that has finished, or run "poolform unlock" if it is dead.'
            )
        writer.on_wait(f"Waiting for the lock, which is held by {result['locked']}.")
        await asyncio.sleep(2)
    if "superseded" in result:
        raise Superseded
    errors: dict[str, str] = result["errors"]
    # The engine's closing "update failed" adds nothing to the errors that caused it.
    return {key: CloudError.untagged(text) for key, text in errors.items() if key or len(errors) == 1}


async def _run_process(order: dict[str, Any], lock: IO[str], writer: Writer) -> dict[str, Any]:
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.update_process"],
            stdin=subprocess.PIPE,
            stdout=answer,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        assert process.stdin
        try:
            await asyncio.to_thread(_send, process.stdin, json.dumps(order).encode())
            await _ended(process)
        except asyncio.CancelledError:
            if writer.by_user:
                writer.on_wait("Stopping once the steps under way are recorded. Press Ctrl-C again to stop waiting.")
                process.send_signal(signal.SIGINT)
                await _ended(process)
            raise
        answer.seek(0)
        log.seek(0)
        if result := answer.read():
            return json.loads(result)
        last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
        return {"errors": {"": " ".join([f"the update ended with status {process.returncode}.", *last_words])}}


def _send(pipe: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), pipe:
        pipe.write(data)


async def _ended(process: "subprocess.Popen[bytes]") -> None:
    # Not asyncio's subprocess, which kills its child when the loop closes.
    while process.poll() is None:
        await asyncio.sleep(0.03)
