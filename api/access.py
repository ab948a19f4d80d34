"""Getting into a stack's workers: `poolform ssh` and `poolform cp`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from ..infras.base import Denied, Up
from ..jobs import listing, roster, schema, service
from ..jobs.store import Store, StoreError
from ..jobs.tasks import rank_nodes
from ..model.errors import PoolformError, suggest
from ..model.quantities import format_duration
from ..stacks import readiness
from ..stacks.connection import Connection
from ..stacks.intent import Intent
from ..stacks.state import State
from ..stacks.survey import Infras, running_workers
from ..stacks.updates import read_state
from . import planning, visit
from .context import Context
from .reading import store_with_jobs
from .visit import Door, Location, Traffic

# How long `cp` waits for a worker that is started to reach a volume.
WORKER_PATIENCE = 15 * 60


@contextlib.asynccontextmanager
async def enter(context: Context, worker: str, node: int | None = None, job: int | None = None) -> AsyncGenerator[Door]:
    """Without `node`, it is the worker's first, or the job's."""
    state = await _applied_state(context)
    if worker not in state.intent.workers:
        raise PoolformError(f'There is no worker "{worker}".{suggest(worker, state.intent.workers)}')
    attempt, node = (None, node or 0) if job is None else _running_attempt(context, job, worker, node)
    async with _door(context, state, worker, node) as door:
        yield replace(door, attempt=attempt)


@contextlib.asynccontextmanager
async def runner_of(context: Context, name: str) -> AsyncGenerator[Connection]:
    state = await _applied_state(context)
    if not (worker := state.worker(name)):
        raise PoolformError(f"{name} is gone.")
    async with _door(context, state, name, 0) as door:
        with contextlib.closing(await readiness.reach(door.link, worker.blueprint)) as connection:
            yield connection


async def copy(context: Context, source: str, destination: str, node: int = 0) -> None:
    """Each is a path here, WORKER:PATH or VOLUME:PATH."""
    ends = [split_location(source), split_location(destination)]
    if all(name is None for name, _ in ends):
        raise PoolformError("Both paths are on this machine. Write one as WORKER:PATH or VOLUME:PATH.")
    state = await _applied_state(context)
    async with contextlib.AsyncExitStack() as doors:
        await visit.copy(*[await _locate(context, doors, state, name, path, node) for name, path in ends])


def split_location(text: str) -> tuple[str | None, str]:
    """As scp has it: a colon before any slash ends the name of what is remote."""
    name, colon, path = text.partition(":")
    return (name, path) if colon and name and "/" not in name else (None, text)


async def _applied_state(context: Context) -> State:
    state = await read_state(context.project)
    if not (state.intent.workers or state.intent.volumes):
        raise PoolformError(f'{context.project} has no workers. Run "poolform apply" first.')
    return state


def _running_attempt(context: Context, job: int, worker: str, node: int | None) -> tuple[str, int]:
    store = store_with_jobs(context)
    status, _, _ = listing.history(store, job)
    with store.read() as connection:
        attempt = next((row for row in roster.live_attempts(connection) if row.job == job), None)
    if attempt is None:
        raise PoolformError(f"Job {job} is {status}, so it has no folder. Leave out --job for the worker's own.")
    if attempt.worker != worker:
        raise PoolformError(f"Job {job} runs on {attempt.worker}. Name that worker.")
    nodes = rank_nodes(attempt)
    if node is not None and node not in nodes:
        raise PoolformError(f"Job {job} does not run on node {node}. Choose from: {', '.join(map(str, nodes))}.")
    return attempt.id, nodes[0] if node is None else node


async def _locate(
    context: Context, doors: contextlib.AsyncExitStack, state: State, name: str | None, path: str, node: int
) -> Location:
    intent = state.intent
    if name is None:
        return Location(path)
    if name in intent.workers:
        return Location(path or ".", await doors.enter_async_context(_door(context, state, name, node)))
    volumes = {volume.alias or key: key for key, volume in intent.volumes.items()}
    if name not in volumes and name not in intent.volumes:
        hint = suggest(name, [*intent.workers, *volumes])
        raise PoolformError(f'There is no worker or volume "{name}".{hint} For a file here, write ./{name}:{path}')
    volume, within = state.volume(volumes.get(name, name)), path.lstrip("/") or "."
    async with Infras(state.desire.owner) as infras:
        if folder := infras[volume.blueprint.spec.infra.infra].volume_folder(volume):
            if not folder.is_dir():
                raise PoolformError(
                    f'The folder of volume "{name}", {folder}, is gone. "poolform apply" makes a new one.'
                )
            return Location(f"{folder}/{within}")
    mount, door = await _reach_volume(context, doors, state, volume.blueprint.name, node)
    return Location(f"{door.site.volumes.get(mount, mount)}/{within}", door)


async def _reach_volume(
    context: Context, doors: contextlib.AsyncExitStack, state: State, volume: str, node: int
) -> tuple[str, Door]:
    """A worker that mounts the volume, and where. One is started if none runs."""
    failure: PoolformError | None = None

    async def try_workers(state: State) -> tuple[str, Door] | None:
        nonlocal failure
        for worker in running_workers(state):
            if mount := next((at for at, each in worker.blueprint.volumes.items() if each.name == volume), None):
                try:
                    return mount, await doors.enter_async_context(_door(context, state, worker.blueprint.key, node))
                except PoolformError as error:
                    failure = error
        return None

    if found := await try_workers(state):
        return found
    pool = pool_to_start(state.intent, volume, node)
    planning.require_own_store(context, state)
    store, deadline = context.store, time.monotonic() + WORKER_PATIENCE
    name, waited = state.intent.volumes[volume].alias or volume, format_duration(WORKER_PATIENCE)
    context.say(f'No worker that mounts "{name}" is up. Waiting at most {waited} for one of pool "{pool}" ...')
    async with _repeating(lambda: roster.want_worker(store, pool)):
        service.wake(context.project)
        while time.monotonic() < deadline:
            await asyncio.sleep(1)
            with store.read() as connection:
                row, workers = roster.rows(connection, schema.pools).get(pool), roster.rows(connection, schema.workers)
            statuses = {worker["status"] for worker in workers.values() if worker["pool"] == pool}
            # The copy needs the machine, and not the pool's `setup`.
            if statuses - {"PROVISIONING", "LOST"} and (found := await try_workers(await read_state(context.project))):
                return found
            if row and row["reason"] and (row["state"] == "FAILED" or not statuses):
                raise PoolformError(f'Pool "{pool}" cannot start a worker to reach "{name}": {row["reason"]}')
    cause = str(failure or '"poolform status" says why.')
    raise PoolformError(f'No worker of pool "{pool}" came up in {waited}, so nothing was copied. {cause}')


def pool_to_start(intent: Intent, volume: str, node: int) -> str:
    """The pool whose worker is to be had for the least, of those that mount a volume."""
    name = intent.volumes[volume].alias or volume
    templates = {key: intent.revisions[pool.revision].template for key, pool in intent.pools.items() if not pool.job}
    mounting = [key for key, template in templates.items() if volume in template.volumes.values()]
    if not mounting:
        raise PoolformError(f'No pool mounts "{name}". Add it to the volumes of a pool, and apply.')
    if not (mounting := [key for key in mounting if 0 <= node < templates[key].nodes]):
        raise PoolformError(f'No pool that mounts "{name}" has a node {node}. Leave out --node.')
    if usable := [key for key in mounting if intent.pools[key].scale.max and not intent.pools[key].stopped]:
        prices = {key: intent.offers(key)[0].price for key in usable}
        return min(usable, key=lambda key: (prices[key] is None, prices[key] or 0))
    if stopped := next((key for key in mounting if intent.pools[key].scale.max), None):
        raise PoolformError(f'Pool "{stopped}", which mounts "{name}", is stopped. Run "poolform start {stopped}".')
    raise PoolformError(
        f'Pool "{mounting[0]}", which mounts "{name}", has no workers. Give it workers: {{min: 0, max: 1}}, and apply.'
    )


@contextlib.asynccontextmanager
async def _repeating(tell_store: Callable[[], None]) -> AsyncGenerator[None]:
    """Before the block, while it runs, and after it. A store that is down must not end a session."""

    async def tell() -> None:
        with contextlib.suppress(StoreError):
            await asyncio.to_thread(tell_store)

    async def repeat() -> None:
        while True:
            await asyncio.sleep(roster.RENEW_SECONDS)
            await tell()

    await tell()
    repeating = asyncio.create_task(repeat())
    try:
        yield
    finally:
        repeating.cancel()
        await tell()


def _own_store(context: Context, state: State) -> Store | None:
    with contextlib.suppress(StoreError):
        return context.existing_store if planning.is_own_store(context, state) else None
    return None


@contextlib.asynccontextmanager
async def _door(context: Context, state: State, name: str, rank: int) -> AsyncGenerator[Door]:
    """The worker counts as in use while this is open, and not forgotten."""
    if not (worker := state.worker(name)):
        raise PoolformError(f'{name} has no machines yet. "poolform status" says why.')
    blueprint = worker.blueprint
    if blueprint.stopped:
        raise PoolformError(f'{name} is stopped. Run "poolform start {blueprint.pool}".')
    if not 0 <= rank < (nodes := blueprint.offer.shape.nodes):
        raise PoolformError(f"{name} has no node {rank}. Choose from: {', '.join(map(str, range(nodes)))}.")
    store, traffic = _own_store(context, state), Traffic()

    def note_use() -> None:
        if store and traffic.is_in_use(time.time()):
            roster.note_visit(store, name)

    async with _repeating(note_use), Infras(state.desire.owner) as infras:
        seen = (await infras.observe_all([worker]))[name]
        if not isinstance(seen, Up):
            raise PoolformError(f"{name} is not up: {seen.error if isinstance(seen, Denied) else seen.reason}")
        link = infras[blueprint.offer.place.infra].link(worker, seen.nodes[rank])
        try:
            yield Door(name, link, await link.install(), blueprint.secrets, traffic=traffic)
        finally:
            await link.close()
