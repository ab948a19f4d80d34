"""Writes a user's change of the intent, and waits until the workers are as it says."""

import asyncio
import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Collection
from typing import Any

from sqlalchemy import update as sql_update

from ..infras.base import Down, Up
from ..jobs import roster, schema, sealing, service
from ..jobs.fleet import Fleet
from ..jobs.store import stack_row
from ..jobs.tasks import is_own_pool
from ..model.errors import PoolformError
from ..model.faults import CloudError
from ..model.project import private_folder
from ..stacks import readiness
from ..stacks.backend import Backend, Superseded
from ..stacks.intent import Desire
from ..stacks.locks import whoami
from ..stacks.rollout import awaits_change
from ..stacks.state import State, parse_state
from ..stacks.survey import Infras
from ..stacks.updates import read_state, update
from ..stacks.uploads import snapshot
from . import planning
from .context import Context, News

_REMINDER_SECONDS = 30


class Overtaken(PoolformError):
    """Another user changed the stack after this change was planned."""


def own_state(context: Context) -> State:
    state = parse_state(Backend.of(context.project).export())
    planning.require_own_store(context, state)
    return state


def keep_files(context: Context, planned: planning.Planned) -> None:
    assert planned.wish
    for pool, manifests in planned.wish.files.items():
        for target, path in planning.sources(context, planned.wish.spec, pool).items():
            if snapshot(context.project, path, keep=True) != manifests[target]:
                raise PoolformError(f"{path} has changed since the plan was made. Nothing was changed: apply again.")


def signed(context: Context, state: State, desire: Desire) -> Desire:
    """Marks a changed intent as this user's, and as this store's."""
    intent = desire.intent.model_copy(update={"store": context.store.stack().id})
    if intent != state.intent:
        intent = intent.model_copy(update={"applied": intent.applied + 1, "applied_by": whoami()})
    return desire.with_intent(intent)


async def write(
    context: Context,
    state: State,
    purpose: str,
    change: Callable[[Desire], Desire],
    repairs: Collection[str] = (),
    planned: Collection[str] = (),
) -> tuple[int, dict[str, CloudError]]:
    """Returns the count to await, and what failed. Healing and scaling may come between, but no other user may.

    `repairs` have drifted, and `planned` is whatever else the engine's preview had a step for.
    """
    project, writer, seen = context.project, context.writer(purpose), state.intent.applied
    errors: dict[str, CloudError] = {}
    held: set[str] = set()
    while True:
        if state.intent.applied != seen:
            raise Overtaken(
                f"{state.intent.applied_by} took the lock and changed {project} after this {purpose} was planned. "
                "Nothing was changed: look at a new plan."
            )
        try:
            if repairs:
                context.say("Repairing drift ...")
                if failed := await update(project, state, state.desire, writer, repairs, refresh=True):
                    raise PoolformError(describe_errors(failed))
                repairs, state = (), await read_state(project)
            desire = signed(context, state, change(state.desire))
            if desire.intent == state.intent and not (state.unsettled() or state.interrupted or planned):
                generation = state.intent.generation
                break
            held |= _awaiting_change(desire)
            roster.hold(context.store, held, only_if_idle=False)
            for key in sorted(state.unsettled(desire.intent)):
                coming = key in desire.intent.workers or key.removeprefix("volume.") in desire.intent.volumes
                context.say(News(key, "PROVISIONING" if coming else "deleting"))
            errors = await update(project, state, desire, writer, _reach(context, state, desire, planned))
            generation = state.intent.generation + (desire.intent != state.intent)
            break
        except Superseded:
            state = await read_state(project)
            if state.intent.applied != seen:
                with context.store.write() as connection:
                    roster.release(connection, held - _awaiting_change(state.desire))
        except PoolformError:
            with context.store.write() as connection:
                roster.release(connection, held)
            raise
    asked = announce(context, desire, errors, generation, held)
    if errors and (await read_state(project)).intent.generation < generation:
        raise PoolformError(describe_errors(errors))
    return asked, errors


def _reach(context: Context, state: State, desire: Desire, planned: Collection[str]) -> set[str] | None:
    """What the engine may touch. None is everything, which suits only an idle stack of which much is changing."""
    with context.store.read() as connection:
        busy = roster.running_jobs(connection).keys()
    keys, size = state.unsettled(desire.intent) | (set(planned) - busy), len(desire.intent.workers)
    return keys if (busy and size) or (size > 10 * max(1, len(keys)) and not state.interrupted) else None


def _awaiting_change(desire: Desire) -> set[str]:
    return {name for name, worker in desire.intent.workers.items() if awaits_change(desire.intent, worker)}


def announce(
    context: Context, desire: Desire, errors: dict[str, CloudError], generation: int, held: Collection[str]
) -> int:
    """Tells the store and the scheduler that the intent was written. Returns the count to await."""
    with context.store.write() as connection:
        connection.execute(sql_update(schema.stack).values(public_key=sealing.public_key(desire.keys)))
    asked = roster.ask(context.store, errors, generation, held)
    service.ring(context.project)
    return asked


def describe_errors(errors: dict[str, CloudError]) -> str:
    return "\n".join(f"{key}: {error}" if key else str(error) for key, error in sorted(errors.items()))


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


async def halt(state: State, name: str) -> None:
    """Ends all that runs on a worker's nodes."""
    async with Infras(state.desire.owner) as infras:
        if worker := state.worker(name):
            seen = (await infras.observe_all([worker]))[name]
            nodes = seen.nodes if isinstance(seen, Up) else seen.survivors if isinstance(seen, Down) else ()
            for node in nodes:
                link = infras[worker.blueprint.offer.place.infra].link(worker, node)
                async with contextlib.AsyncExitStack() as cleanup:
                    cleanup.push_async_callback(link.close)
                    await readiness.halt(link)
