"""Waits until the workers are as a written intent says, and tells of their progress."""

import asyncio
import fcntl
import os
import time
from typing import Any

from ..jobs import roster, schema, service
from ..jobs.fleet import Fleet
from ..jobs.store import stack_row
from ..jobs.tasks import is_own_pool
from ..model.errors import PoolformError
from ..model.project import private_folder
from ..stacks.locks import whoami
from .context import Context, News

_REMINDER_SECONDS = 30


async def follow(context: Context, asked: int, wait: bool, only: str | None) -> None:
    """Until a write has been taken up, or with `wait` until the workers of all pools, or of one, are as it says."""
    waiter = _Waiter(context, asked, only)
    try:
        await waiter.wait(until_ready=wait)
    except asyncio.CancelledError:
        service.wake(context.project)
        context.say("The scheduler carries on from here. See how far it has come with: poolform status")
        raise


class _Waiter:
    """Follows the store's rows. If no scheduler is there to tend the fleet, it does so itself meanwhile."""

    def __init__(self, context: Context, asked: int, only: str | None) -> None:
        self._context, self._asked, self._only = context, asked, only
        self._told: dict[str, News] = {}
        self._told_at = time.monotonic()
        self._tending: asyncio.Task[None] | None = None
        self._following = False

    async def wait(self, until_ready: bool) -> None:
        project = self._context.project
        with (private_folder(project.folder) / "tending.lock").open("a+") as lock:
            try:
                while not self._is_done(until_ready):
                    # Only a scheduler learns that a job has ended, and only it outlasts this command.
                    if not service.pid(project) and (
                        not until_ready or roster.has_unfinished_jobs(self._context.store)
                    ):
                        service.wake(project)
                    await self._tend_if_needed(lock)
                    await asyncio.sleep(0.1)
            finally:
                await self._stop_tending()

    async def _tend_if_needed(self, lock: Any) -> None:
        if service.pid(self._context.project):
            await self._stop_tending()
        elif self._tending and self._tending.done():
            self._tending.result()
        elif not self._tending:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                if not self._following and (holder := lock.read()):
                    self._context.say(f"The lock on the workers' set-up is held by {holder}. Following along.")
                    self._following = True
            else:
                lock.truncate(0)
                print(f"{whoami()} (pid {os.getpid()})", end="", file=lock, flush=True)
                self._tending = asyncio.create_task(Fleet(self._context.project, self._context.store).run())

    async def _stop_tending(self) -> None:
        if tending := self._tending:
            self._tending = None
            tending.cancel()
            await asyncio.gather(tending, return_exceptions=True)

    def _is_done(self, until_ready: bool) -> bool:
        with self._context.store.read() as connection:
            stack, running = stack_row(connection), roster.running_jobs(connection)
            pools, workers = roster.rows(connection, schema.pools), roster.rows(connection, schema.workers)
        if stack.answered < self._asked:
            if stack.problem:
                raise PoolformError(stack.problem)
            return False
        if not until_ready:
            return True
        # Jobs' own workers come and go by themselves.
        pools = {n: p for n, p in pools.items() if self._only in (None, n) and not is_own_pool(n)}
        workers = {n: w for n, w in workers.items() if self._only in (None, w["pool"]) and not is_own_pool(w["pool"])}
        self._tell(workers, running)
        if any(pool["state"] == "CHANGING" for pool in pools.values()):
            return False
        failures = [
            f'Pool "{name}" is not ready. {pool["reason"]}' for name, pool in pools.items() if pool["state"] == "FAILED"
        ]
        if failures or stack.problem:
            raise PoolformError("\n".join(filter(None, (*failures, stack.problem))))
        return all(worker["pool"] in pools for worker in workers.values()) and stack.settled

    def _tell(self, workers: dict[str, dict[str, Any]], running: dict[str, list[int]]) -> None:
        now: dict[str, News] = {}
        for name, row in workers.items():
            jobs = ", ".join(map(str, running.get(name, ()))) if row["closed"] else ""
            detail = f"waiting for job {jobs}" if jobs else str(row["reason"] or "").partition("\n")[0]
            now[name] = News(name, row["status"], detail if row["status"] != "FAILED" else "")
        remind = time.monotonic() > self._told_at + _REMINDER_SECONDS
        for name in sorted(now.keys() | self._told.keys(), key=lambda name: (len(name), name)):
            news, before = now.get(name, News(name, "deleted")), self._told.get(name, News(name, "PROVISIONING"))
            if news != before or (remind and news.status not in ("READY", "STOPPED")):
                self._context.say(news)
                self._told_at = time.monotonic()
        self._told = now
