"""Pools, workers and GPUs with the jobs that hold them, as the scheduler last wrote them to the store."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select

from . import roster, schema
from .placement import WHOLE
from .store import AnyRow
from .tasks import capacity_of, decode_booking, describe_capacity, is_measured


@dataclass(frozen=True)
class Holder:
    job: int
    name: str | None
    # Of one device.
    share: float


@dataclass(frozen=True)
class WorkerUse:
    name: str
    status: str
    reason: str | None
    # None, with no devices, until it has been set up.
    resources: str | None
    cpus: float | None
    cpus_in_use: float
    # For each node, for each of its GPUs or TPU chips.
    devices: list[list[list[Holder]]]
    jobs: list[Holder]
    # Dollars that it costs now, and the part of them that no job answers for. None is unknown.
    hourly_cost: float | None
    idle_hourly_cost: float | None


@dataclass(frozen=True)
class PoolUse:
    name: str
    infra: str
    state: str
    reason: str | None
    min_workers: int
    max_workers: int
    workers: list[WorkerUse]


def idle_part(price: float | None, attempts: Iterable[AnyRow]) -> float | None:
    """Of a worker's price, given its live attempts."""
    return price and round(price * max(0, 1 - sum(attempt.share for attempt in attempts)), 4)


def in_order(workers: Iterable[str]) -> list[str]:
    """By pool, and then by number."""
    return sorted(workers, key=lambda name: (name.rpartition("-")[0], len(name), name))


def _worker(row: dict[str, Any], attempts: Sequence[AnyRow]) -> WorkerUse:
    capacity = capacity_of(row["capacity"]) if row["capacity"] else None
    nodes, each = (capacity.nodes, capacity.devices) if capacity else (0, 0)
    holders: list[Holder] = []
    held: defaultdict[tuple[int, int], list[Holder]] = defaultdict(list)
    cpus = 0
    for attempt in attempts:
        booking = decode_booking(attempt.booking)
        holders.append(Holder(attempt.job, attempt.name, booking.share / WHOLE))
        cpus += booking.cpus * len(booking.nodes)
        for node, indices in zip(booking.nodes, booking.devices, strict=True):
            for index in indices:
                held[node, index].append(holders[-1])
    price = row["price"] if row["billed"] else 0.0
    return WorkerUse(
        *(row["name"], row["status"], row["reason"]),
        resources=describe_capacity(capacity) if capacity else None,
        cpus=capacity.cpus * nodes / WHOLE if capacity and is_measured(capacity) else None,
        cpus_in_use=cpus / WHOLE,
        devices=[[held[node, index] for index in range(each)] for node in range(nodes if each else 0)],
        jobs=holders,
        hourly_cost=price,
        idle_hourly_cost=idle_part(price, attempts),
    )


def pools(connection: Connection) -> list[PoolUse]:
    attempts, jobs = schema.attempts, schema.jobs
    live = select(attempts, jobs.c.name).join(jobs, jobs.c.id == attempts.c.job).where(attempts.c.ended_at.is_(None))
    on: defaultdict[tuple[str, int], list[AnyRow]] = defaultdict(list)
    for attempt in connection.execute(live.order_by(attempts.c.job)):
        on[attempt.worker, attempt.incarnation].append(attempt)
    members: defaultdict[str, list[WorkerUse]] = defaultdict(list)
    workers = roster.rows(connection, schema.workers)
    for name in in_order(workers):
        members[workers[name]["pool"]].append(_worker(workers[name], on[name, workers[name]["incarnation"]]))

    rows = roster.rows(connection, schema.pools)
    # A deleted pool has no row, but its workers are paid for until they have drained.
    deleted = {"infra": "", "state": "CHANGING", "reason": "it is being deleted", "min_workers": 0, "max_workers": 0}
    return [
        PoolUse(name, **{key: rows.get(name, deleted)[key] for key in deleted}, workers=members[name])
        for name in sorted({*rows, *members})
    ]
