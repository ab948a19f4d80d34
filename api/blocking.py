"""Runs async work for callers that block."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def complete(work: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, but also in a notebook, whose thread has a loop already. Ctrl-C cancels the work."""
    if not _is_in_a_loop():
        return asyncio.run(work)
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    async def outcome() -> T:
        return await task

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(outcome())

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise


def _is_in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
