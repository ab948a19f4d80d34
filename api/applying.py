"""`apply`, and the other commands that change the intent."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..model.errors import PoolformError, suggest
from . import planning
from .blocking import complete
from .context import Context, seconds

if TYPE_CHECKING:
    from ..stacks.intent import Desire
    from ..stacks.plan import Plan


def refuse_volume_loss(plan: "Plan", delete_volumes: bool) -> None:
    if plan.doomed_volumes and not delete_volumes:
        names = ", ".join(f'"{name}"' for name in plan.doomed_volumes)
        raise PoolformError(
            f"This would delete the data of volume {names}, so nothing was changed. "
            "Keep the volume in the spec, or pass --delete-volumes."
        )


def require_approval(plan: "Plan", approve: "Callable[[Plan], bool] | None") -> None:
    if approve and not approve(plan):
        raise PoolformError("Not approved. Nothing was changed.")


def apply(
    context: Context,
    only: str | None,
    wait: bool,
    drain_timeout: str | float | None,
    replace: list[str],
    delete_volumes: bool,
    approve: "Callable[[Plan], bool] | None",
    plan_file: "str | os.PathLike[str] | None" = None,
) -> "Plan":
    drain_seconds = seconds("--drain-timeout", drain_timeout)
    while True:
        if plan_file is None:
            planned = planning.plan(context, only, True, replace)
            planning.require_own_store(context, planned.state)
        elif only or replace:
            raise PoolformError("A saved plan says what it applies to. Give --pool and --replace to plan instead.")
        else:
            planned = _as_saved(context, plan_file)
        refuse_volume_loss(planned.plan, delete_volumes)
        require_approval(planned.plan, approve)
        from .writing import Overtaken

        try:
            _carry_out(context, planned, wait, drain_seconds)
            return planned.plan
        except Overtaken:
            # Whoever is willing to wait for the lock expects the stack to have moved by then.
            if plan_file is not None or not context.lock_timeout:
                raise
            context.say("The stack was changed meanwhile, so this is planned again.")


def _as_saved(context: Context, plan_file: "str | os.PathLike[str]") -> planning.Planned:
    from . import saved_plans

    saved = saved_plans.read(plan_file, context.project)
    planned = planning.plan(context, saved.pool, True, saved.replace)
    planning.require_own_store(context, planned.state)
    saved_plans.require_fresh(saved, saved_plans.of(context.project, planned), planned.state.intent.applied_by)
    return planned


def _carry_out(context: Context, planned: planning.Planned, wait: bool, drain_seconds: float | None) -> None:
    from ..model.variables import unmasked_notice
    from ..stacks.state import receipts
    from . import following, writing

    wish = planned.wish
    assert wish
    writing.keep_files(context, wish)
    if notice := unmasked_notice(wish.secrets.values()):
        context.say(notice)
    workers = planned.state.intent.workers
    # A worker that drift has left in need of new machines gets them as a new incarnation, and only when idle.
    drifted = {drift.name for drift in planned.plan.drift if drift.kind == "worker"} & workers.keys()
    lost = {change.name for change in planned.plan.changes if change.action == "replace"} & drifted
    wish = dataclasses.replace(wish, replace={**wish.replace, **{name: workers[name].incarnation for name in lost}})
    moved = planned.preview.drift.keys() | planned.preview.moved
    stepped = {step.key for step in planned.preview.steps}
    repairs, others = moved & stepped - lost, stepped - moved
    # A worker that is about to be deleted need not start again first.
    repairs -= {c.name for c in planned.plan.changes if c.action == "delete"} & planned.preview.repairs.keys()
    # A repair carries out the last intent. After a destroy that was cut short, that would delete what is wanted again.
    if planned.state.interrupted:
        # The update then refreshes everything by itself.
        repairs, others = set[str](), others | repairs
    elif planned.state.unsettled() - receipts(planned.state.intent).keys():
        repairs &= receipts(planned.state.intent).keys()

    def change(desire: "Desire") -> "Desire":
        from ..stacks.proposal import propose

        proposed = propose(desire, wish)
        drain_by = None if drain_seconds is None else context.store.now() + drain_seconds
        return proposed.with_intent(proposed.intent.model_copy(update={"drain_by": drain_by}))

    async def run() -> None:
        if step := planned.hosting:
            from . import hosting

            if step.evict:
                hosting.evict(context)
            asked, _ = await writing.write(context, planned.state, "apply", change, repairs, others)
            if step.install:
                await following.follow(context, asked, True, step.pool)
                await hosting.install(context, step.install)
        else:
            asked, _ = await writing.write(context, planned.state, "apply", change, repairs, others)
        await following.follow(context, asked, wait, wish.only)

    complete(run())


def set_stopped(context: Context, pool: str, stopped: bool) -> None:
    from ..stacks import budget, cost, proposal
    from . import following, writing

    state = writing.own_state(context)
    if pool not in state.intent.pools:
        raise PoolformError(f'There is no pool "{pool}".{suggest(pool, state.intent.pools) or " Apply first."}')
    if stopped and state.intent.scheduler == pool:
        raise PoolformError(f'Pool "{pool}" keeps the scheduler running. Remove "scheduler" from the spec first.')
    if stopped:
        proposal.check_can_stop(state.intent, pool)

    def change(desire: "Desire") -> "Desire":
        pools = desire.intent.pools | {pool: desire.intent.pools[pool].model_copy(update={"stopped": stopped})}
        # An earlier apply's --drain-timeout was not meant for this.
        changed = desire.with_intent(desire.intent.model_copy(update={"pools": pools, "drain_by": None}))
        if not stopped:
            budget.check(cost.estimate(changed), changed.intent.budget)
        return changed

    asked, _ = complete(writing.write(context, state, "stop" if stopped else "start", change))
    complete(following.follow(context, asked, True, pool))


def fence(context: Context, name: str) -> list[int]:
    from ..jobs import queue, roster, service
    from . import writing

    state = writing.own_state(context)
    if name not in state.intent.workers:
        raise PoolformError(f'There is no worker "{name}".{suggest(name, state.intent.workers)}')
    incarnation = state.intent.workers[name].incarnation

    def change(desire: "Desire") -> "Desire":
        workers = dict(desire.intent.workers)
        if name in workers and workers[name].incarnation == incarnation:
            workers[name] = workers[name].model_copy(update={"replace": True})
        return desire.with_intent(desire.intent.with_workers(workers))

    roster.hold(context.store, [name], only_if_idle=False)
    with context.store.read() as connection:
        moved = roster.running_jobs(connection).get(name, [])
    complete(writing.write(context, state, "fence", change))
    # In case it is not as dead as it seemed.
    with contextlib.suppress(PoolformError, OSError, TimeoutError):
        complete(asyncio.wait_for(writing.halt(state, name), 5))
    with context.store.write() as connection:
        queue.stop_attempts(connection, [name], "fence", incarnation)
    service.wake(context.project)
    return moved


def unlock(context: Context, take_store: bool, id: str | None = None) -> None:
    from ..stacks.locks import release_engine_lock, stack_lock
    from ..stacks.updates import read_state
    from . import writing

    async def run() -> None:
        state = await read_state(context.project)
        if state.exists:
            # A holder who is known to be alive is refused here. The patience is for those who only wait for it.
            writer = dataclasses.replace(context.writer("unlock"), patience=60 if id else 0)
            async with stack_lock(context.project, writer):
                release_engine_lock(context.project, id)
        if take_store and state.version:
            await writing.write(context, await read_state(context.project), "unlock", lambda desire: desire)

    complete(run())
