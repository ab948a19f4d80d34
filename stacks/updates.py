"""The one way to write to a stack: under its lock, and only from the latest intent."""

import asyncio
import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection
from typing import IO, Any

from ..model.faults import CloudError
from ..model.project import Project
from . import scope
from .backend import Backend, Superseded
from .intent import Desire
from .locks import Wait, Writer, stack_lock, unlock_advice
from .state import State, parse_state


async def read_state(project: Project) -> State:
    return parse_state(await asyncio.to_thread(Backend.of(project).export))


def doubts(state: State) -> dict[str, Any]:
    """The part of an order that says what earlier updates left open."""
    return {
        "interrupted": state.interrupted,
        "cut_short": sorted(state.cut_short),
        "unfinished": sorted(state.unfinished_infras()),
    }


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
        **doubts(state),
        "secrets_provider": state.secrets_provider,
        "keys": None if keys is None else sorted(scope.targets(state, desire.intent, keys)),
        "omitted": [] if keys is None else sorted(scope.omitted(state, desire.intent, keys)),
        "refresh": refresh,
    }
    wait = Wait(project, writer)
    while True:
        async with stack_lock(project, writer) as descriptors:
            result = await _run_process(order, descriptors, writer)
        if "locked" not in result:
            break
        wait.behind(result["locked"], by_user=True, advice=unlock_advice(result.get("ids", [])))
        await asyncio.sleep(2)
    if "superseded" in result:
        raise Superseded
    errors: dict[str, str] = result["errors"]
    # The engine's closing "update failed" adds nothing to the errors that caused it.
    return {key: CloudError.untagged(text) for key, text in errors.items() if key or len(errors) == 1}


async def _run_process(order: dict[str, Any], descriptors: list[int], writer: Writer) -> dict[str, Any]:
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.update_process"],
            stdin=subprocess.PIPE,
            stdout=answer,
            stderr=log,
            pass_fds=descriptors,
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
