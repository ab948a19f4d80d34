"""`destroy`."""

import asyncio
import dataclasses
import time
from collections.abc import Callable

from ..jobs import queue, removal, roster, schema, service, spend
from ..jobs.lifecycle import UNFINISHED
from ..jobs.queue import Selection
from ..jobs.store import AnyRow, Store
from ..model.errors import PoolformError
from ..model.infras import rules
from ..stacks.locks import stack_lock
from ..stacks.plan import Plan
from ..stacks.proposal import emptied
from ..stacks.state import State
from ..stacks.survey import sweep
from ..stacks.updates import read_state
from . import applying, planning, writing
from .blocking import complete
from .context import Context

# How long cancelled jobs get to end by themselves before their machines go.
_CANCEL_PATIENCE = 15


def _refuse_unfinished(context: Context) -> None:
    if (store := context.existing_store) and (ids := roster.unfinished_jobs(store)):
        named = ", ".join(map(str, ids[:20])) + f" and {len(ids) - 20} more" * (len(ids) > 20)
        raise PoolformError(
            f"{context.project} has unfinished jobs: {named}. Wait for them or cancel them, or pass --force to do that."
        )


def _kept_volumes(state: State) -> list[str]:
    notes: list[str] = []
    for name, volume in state.intent.volumes.items():
        if not volume.spec.use_existing:
            price = rules(volume.spec.infra.infra).volume_price(state.desire.volume(name))
            cost = "a cost that is unknown" if price is None else f"${price:,.2f} a month"
            notes.append(f'Volume "{name}" is kept on {volume.spec.infra}, at {cost}. --delete-volumes deletes it.')
    return notes


def plan_destroy(context: Context, part: str | None, delete_volumes: bool) -> planning.Planned:
    if part:
        raise PoolformError(f'Destroy takes the whole stack. To delete "{part}" alone, change the spec and apply.')
    planned = planning.plan_destroy(context, delete_volumes)
    warnings = (*planned.plan.warnings, *(() if delete_volumes else _kept_volumes(planned.state)))
    return dataclasses.replace(planned, plan=dataclasses.replace(planned.plan, warnings=warnings))


def destroy(context: Context, force: bool, delete_volumes: bool, approve: Callable[[Plan], bool] | None) -> Plan:
    if not force:
        _refuse_unfinished(context)
    planned = plan_destroy(context, None, delete_volumes)
    planning.require_own_store(context, planned.state)
    applying.refuse_volume_loss(planned.plan, delete_volumes)
    applying.require_approval(planned.plan, approve)
    if planned.state.version:
        complete(_tear_down(context, planned, force, delete_volumes))
    return planned.plan


def _is_collecting(store: Store) -> bool:
    """Whether a worker that answers may be handing over a cancelled job's artifacts."""
    with store.read() as connection:
        answering = {name for name, row in roster.rows(connection, schema.workers).items() if not row["reason"]}
        return any(each.private and each.worker in answering for each in roster.live_attempts(connection))


async def _cancel_all(context: Context) -> None:
    store = context.store
    is_repeated = all(job.status == "CANCELLING" for job in _unfinished(store))
    if not (cancelled := queue.cancel(store, Selection(), context.user)):
        return
    context.say(f"Cancelling {len(cancelled)} unfinished job(s) ...")
    service.wake(context.project)
    await _while(lambda: roster.has_unfinished_jobs(store), _CANCEL_PATIENCE)
    if not is_repeated and _is_collecting(store):
        context.say(
            "Collecting their artifacts, for at most 15 minutes. To do without, press Ctrl-C and destroy again."
        )
        await _while(lambda: _is_collecting(store), removal.PATIENCE)


def _unfinished(store: Store) -> list[AnyRow]:
    with store.read() as connection:
        return queue.find(connection, Selection(), schema.jobs.c.status, where=schema.jobs.c.status.in_(UNFINISHED))


async def _while(condition: Callable[[], bool], patience: float) -> None:
    deadline = time.monotonic() + patience
    while condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)


async def _tear_down(context: Context, planned: planning.Planned, force: bool, delete_volumes: bool) -> None:
    project, store, writer = context.project, context.store, context.writer("destroy")
    # Fails now, before any job is cancelled, if another user's command is at work.
    async with stack_lock(project, writer):
        pass
    if force:
        await _cancel_all(context)
    was_running = service.stop(project)
    try:
        # With no pools in the store, no job can be submitted from here on.
        roster.clear(store)
        if not force:
            _refuse_unfinished(context)
        _, errors = await writing.write(
            context, planned.state, "destroy", lambda desire: desire.with_intent(emptied(desire.intent, delete_volumes))
        )
    except PoolformError:
        if was_running or planned.state.intent.pools:
            service.wake(project)
        raise
    if errors:
        raise PoolformError(
            f"{writing.describe_errors(errors)}\nWhat is left is still on record and may still bill. Run destroy again."
        )
    async with stack_lock(project, dataclasses.replace(writer, patience=600)):
        state = await read_state(project)
        if not state.intent.pools:
            doomed = [f"volume.{name}" for name in planned.plan.doomed_volumes]
            for thing in await sweep(project, state.desire.owner, doomed):
                context.say(f"Removed {thing.description}, which the state had no record of.")
            queue.abandon(store, "the stack was destroyed")
            service.stop(project)
            roster.clear(store)
            with store.write() as connection:
                spend.follow(connection, store.now())
