"""Pools, workers and volumes as they are now: the intent, the infras' own word, and the store's."""

from dataclasses import dataclass
from typing import Any

from ..infras.base import Denied, Down, Observation, Up, Waiting
from ..jobs import roster, schema
from ..jobs.occupancy import idle_part
from ..jobs.placement import WHOLE
from ..jobs.spend import is_billed
from ..jobs.tasks import decode_booking
from ..model.errors import PoolformError, suggest
from ..model.infras import rules
from ..stacks.cost import hourly_price
from ..stacks.intent import Worker, volume_key
from ..stacks.rollout import Status, why_no_offer
from ..stacks.state import State
from ..stacks.survey import Infras, running_workers
from ..stacks.updates import read_state
from . import planning
from .blocking import complete
from .context import Context


@dataclass(frozen=True)
class NodeStatus:
    address: str
    pid: int | None


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    status: Status
    reason: str | None
    jobs: list[int]
    nodes: list[NodeStatus]
    # Where it is, and what each node has.
    infra: str | None
    resources: str
    # What its jobs hold, over all nodes.
    cpus_in_use: float
    gpus_in_use: float
    # Dollars that it costs now, and the part of them that no job answers for. None is unknown.
    hourly_cost: float | None
    idle_hourly_cost: float | None


@dataclass(frozen=True)
class PoolStatus:
    name: str
    infra: str
    # READY, CHANGING, STOPPED or FAILED.
    state: str
    reason: str | None
    min_workers: int
    max_workers: int
    workers: list[WorkerStatus]


@dataclass(frozen=True)
class VolumeStatus:
    name: str
    infra: str
    # Its id at the infra. On local, its folder.
    id: str | None
    size: int | None
    use_existing: bool
    monthly_cost: float | None
    workers: list[str]
    # What else has it mounted.
    other_users: list[str]


def _standing(
    worker: Worker, settled: bool, seen: Observation | None, row: dict[str, Any] | None
) -> tuple[Status, str | None]:
    """The store's row may be old, since no scheduler need be running, so the infra has the first word."""
    row = row if row and row["incarnation"] == worker.incarnation else None
    if worker.offer is None:
        return Status.FAILED, why_no_offer(worker)
    if not settled:
        return (Status.FAILED if row and row["status"] == "FAILED" else Status.PROVISIONING), (row or {}).get("reason")
    if worker.stopped:
        return Status.STOPPED, None
    if isinstance(seen, Down):
        return Status.LOST, row["reason"] if row and row["status"] == "LOST" else seen.reason
    if isinstance(seen, Denied):
        return Status.FAILED, str(seen.error)
    known = row and row["status"] in ("SETTING_UP", "READY", "DRAINING", "FAILED")
    if isinstance(seen, Waiting):
        return Status(row["status"]) if row and known else Status.PROVISIONING, seen.reason
    return (Status(row["status"]), row["reason"]) if row and known else (Status.SETTING_UP, None)


async def _survey(context: Context) -> tuple[State, dict[str, Observation]]:
    state = await read_state(context.project)
    async with Infras(state.desire.owner) as infras:
        return state, await infras.observe_all(running_workers(state))


def status(context: Context, only: str | None) -> list[PoolStatus]:
    from ..model.blueprint import Shape

    state, seen = complete(_survey(context))
    intent, unsettled = state.intent, state.unsettled()
    names = sorted({*intent.pools, *(worker.pool for worker in intent.workers.values())})
    if only is not None and only not in names:
        raise PoolformError(f'There is no pool "{only}".{suggest(only, names) or " Apply first."}')
    pool_rows, worker_rows, live = {}, {}, list[Any]()
    if not planning.is_own_store(context, state):
        context.say("This stack's jobs are in another job store, so only its machines are shown.")
    elif store := context.existing_store:
        context.renew_scheduler()
        with store.read() as connection:
            pool_rows, worker_rows = roster.rows(connection, schema.pools), roster.rows(connection, schema.workers)
            live = roster.live_attempts(connection)

    def describe(name: str, worker: Worker) -> WorkerStatus:
        row, observation = worker_rows.get(name), seen.get(name)
        mine = [attempt for attempt in live if attempt.worker == name]
        bookings = [decode_booking(attempt.booking) for attempt in mine]
        shape = (
            Shape.model_validate(row["capacity"]) if row and row["capacity"] else worker.offer and worker.offer.shape
        )
        standing, reason = _standing(worker, name not in unsettled, observation, row)
        billed = is_billed(worker, standing, state.worker(name) is not None, isinstance(observation, Up))
        price = hourly_price(intent, worker) if billed else 0.0
        return WorkerStatus(
            name,
            standing,
            reason,
            jobs=sorted(attempt.job for attempt in mine),
            nodes=[NodeStatus(node.address, node.pid) for node in observation.nodes]
            if isinstance(observation, Up)
            else [],
            infra=worker.offer and str(worker.offer),
            resources=str(shape or ""),
            cpus_in_use=sum(booking.cpus * len(booking.nodes) for booking in bookings) / WHOLE,
            gpus_in_use=sum(booking.share * sum(map(len, booking.devices)) for booking in bookings) / WHOLE,
            hourly_cost=price,
            idle_hourly_cost=idle_part(price, mine),
        )

    result: list[PoolStatus] = []
    for name in [only] if only else names:
        pool, row, members = intent.pools.get(name), pool_rows.get(name), intent.members(name)
        workers = [describe(key, worker) for key, worker in members.items()]
        revision = pool.revision if pool else next(iter(members.values())).revision
        infra = ", ".join(map(str, intent.revisions[revision].template.infra))
        moving = not row or any(worker.status in (Status.LOST, Status.PROVISIONING) for worker in workers)
        state_now = row["state"] if row and (row["halted"] or not moving) else "CHANGING"
        scale = (pool.scale.min, pool.scale.max) if pool else (0, 0)
        result.append(PoolStatus(name, infra, state_now, row["reason"] if row else None, *scale, workers))
    return result


def volumes(context: Context) -> list[VolumeStatus]:
    async def describe(state: State, infras: Infras, name: str) -> VolumeStatus:
        volume, intent = state.volume(name), state.intent
        spec = volume.blueprint.spec
        built = volume_key(name) in state.built
        folder = infras[spec.infra.infra].volume_folder(volume)
        return VolumeStatus(
            intent.volumes[name].alias or name,
            str(spec.infra),
            str(folder or volume.records[0].id) if built and volume.records else None,
            spec.size,
            spec.use_existing,
            rules(spec.infra.infra).volume_price(volume.blueprint),
            [
                key
                for key, w in intent.workers.items()
                if name in intent.revisions[w.revision].template.volumes.values()
            ],
            list(await infras[spec.infra.infra].foreign_users(volume)) if built else [],
        )

    async def run() -> list[VolumeStatus]:
        state = await read_state(context.project)
        async with Infras(state.desire.owner) as infras:
            return [await describe(state, infras, name) for name in sorted(state.intent.volumes)]

    return complete(run())
