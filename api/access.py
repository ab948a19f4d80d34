"""Getting into a stack's workers: `poolform ssh` and `poolform cp`."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace

from ..infras.base import Denied, Up
from ..jobs import listing, roster
from ..jobs.tasks import decode_booking
from ..model.errors import PoolformError, suggest
from ..stacks.state import State
from ..stacks.survey import Infras, running_workers
from ..stacks.updates import read_state
from . import visit
from .context import Context
from .reading import store_with_jobs
from .visit import Door, Location


@contextlib.asynccontextmanager
async def enter(context: Context, worker: str, node: int | None = None, job: int | None = None) -> AsyncGenerator[Door]:
    """Without `node`, it is the worker's first, or the job's."""
    state = await _applied_state(context)
    if worker not in state.intent.workers:
        raise PoolformError(f'There is no worker "{worker}".{suggest(worker, state.intent.workers)}')
    attempt, node = (None, node or 0) if job is None else _running_attempt(context, job, worker, node)
    async with _door(state, worker, node) as door:
        yield replace(door, attempt=attempt)


async def copy(context: Context, source: str, destination: str, node: int = 0) -> None:
    """Each is a path here, WORKER:PATH or VOLUME:PATH."""
    ends = [split_location(source), split_location(destination)]
    if all(name is None for name, _ in ends):
        raise PoolformError("Both paths are on this machine. Write one as WORKER:PATH or VOLUME:PATH.")
    state = await _applied_state(context)
    async with contextlib.AsyncExitStack() as doors:
        await visit.copy(*[await _locate(doors, state, name, path, node) for name, path in ends])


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
    nodes = decode_booking(attempt.booking).nodes[: attempt.ranks]
    if node is not None and node not in nodes:
        raise PoolformError(f"Job {job} does not run on node {node}. Choose from: {', '.join(map(str, nodes))}.")
    return attempt.id, nodes[0] if node is None else node


async def _locate(doors: contextlib.AsyncExitStack, state: State, name: str | None, path: str, node: int) -> Location:
    intent = state.intent
    if name is None:
        return Location(path)
    if name in intent.workers:
        return Location(path or ".", await doors.enter_async_context(_door(state, name, node)))
    if name not in intent.volumes:
        hint = suggest(name, [*intent.workers, *intent.volumes])
        raise PoolformError(f'There is no worker or volume "{name}".{hint} For a file here, write ./{name}:{path}')
    failure = PoolformError(f'No running worker mounts "{name}". Add it to the volumes of a pool, and apply.')
    for worker in running_workers(state):
        if mount := next((at for at, volume in worker.blueprint.volumes.items() if volume.name == name), None):
            try:
                door = await doors.enter_async_context(_door(state, worker.blueprint.key, node))
            except PoolformError as error:
                failure = error
            else:
                return Location(f"{door.site.volumes.get(mount, mount)}/{path.lstrip('/') or '.'}", door)
    raise failure


@contextlib.asynccontextmanager
async def _door(state: State, name: str, rank: int) -> AsyncGenerator[Door]:
    if not (worker := state.worker(name)):
        raise PoolformError(f'{name} has no machines yet. "poolform status" says why.')
    blueprint = worker.blueprint
    if blueprint.stopped:
        raise PoolformError(f'{name} is stopped. Run "poolform start {blueprint.pool}".')
    if not 0 <= rank < (nodes := blueprint.offer.shape.nodes):
        raise PoolformError(f"{name} has no node {rank}. Choose from: {', '.join(map(str, range(nodes)))}.")
    async with Infras(state.desire.owner) as infras:
        seen = (await infras.observe_all([worker]))[name]
        if not isinstance(seen, Up):
            raise PoolformError(f"{name} is not up: {seen.error if isinstance(seen, Denied) else seen.reason}")
        link = infras[blueprint.offer.place.infra].link(worker, seen.nodes[rank])
        try:
            yield Door(name, link, await link.install(), blueprint.secrets)
        finally:
            await link.close()
