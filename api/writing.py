"""Writes a user's change of the intent."""

import contextlib
from collections.abc import Callable, Collection

from sqlalchemy import update as sql_update

from ..infras.base import Down, Up
from ..jobs import roster, schema, sealing, service
from ..model.errors import PoolformError
from ..model.faults import CloudError
from ..stacks import readiness
from ..stacks.backend import Backend, Superseded
from ..stacks.intent import Desire
from ..stacks.locks import whoami
from ..stacks.proposal import Wish
from ..stacks.rollout import awaits_change
from ..stacks.state import State, parse_state
from ..stacks.survey import Infras
from ..stacks.updates import read_state, update
from ..stacks.uploads import snapshot_pool
from . import planning
from .context import Context, News


class Overtaken(PoolformError):
    """Another user changed the stack after this change was planned."""


def own_state(context: Context) -> State:
    state = parse_state(Backend.of(context.project).export())
    planning.require_own_store(context, state)
    return state


def keep_files(context: Context, wish: Wish) -> None:
    for pool, manifests in wish.files.items():
        sources = planning.sources(context, wish.spec, pool)
        kept = snapshot_pool(
            context.project, sources, manifests, True, lambda text, pool=pool: context.say(f'Pool "{pool}", {text}')
        )
        for target, path in sources.items():
            if kept[target] != manifests[target]:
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
    if context.existing_store:
        context.renew_scheduler()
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
