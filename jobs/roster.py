"""The store's rows of pools and workers: what the fleet tells commands, and how both close a worker to jobs."""

import bisect
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import Connection, Table, delete, func, insert, select, update

from ..model.faults import CloudError
from .lifecycle import ON_A_WORKER, UNFINISHED, WAITING
from .schema import attempts, jobs, pools, stack, workers
from .store import AnyRow, Store, batches, stack_row

# Long enough for an intent to be written and read again. The hold then lapses, even if whoever took it has died.
_HOLD_SECONDS = 60
# A command that uses a worker, or waits for one, says so this often. Its word lapses, since it may be killed.
RENEW_SECONDS = 5
_LAPSE_SECONDS = 20

_EVERY = {table: select(table) for table in (pools, workers)}

Rows = Mapping[str, dict[str, Any]]


def running_jobs(connection: Connection) -> dict[str, list[int]]:
    """By worker."""
    found: dict[str, list[int]] = {}
    for worker, job in connection.execute(
        select(attempts.c.worker, attempts.c.job).where(attempts.c.ended_at.is_(None))
    ):
        found.setdefault(worker, []).append(job)
    return {worker: sorted(ids) for worker, ids in found.items()}


def live_attempts(connection: Connection) -> list[AnyRow]:
    return list(connection.execute(select(attempts).where(attempts.c.ended_at.is_(None))))


def affected_jobs(
    connection: Connection, in_pools: Collection[str]
) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """In one query: the running jobs by worker, and those that wait in these pools by pool."""
    running: dict[str, list[int]] = {}
    waiting: dict[str, list[int]] = {}
    wanted = jobs.c.status.in_(ON_A_WORKER) | (jobs.c.status.in_(WAITING) & jobs.c.pool.in_(in_pools))
    for job in connection.execute(select(jobs.c.id, jobs.c.status, jobs.c.pool, jobs.c.worker).where(wanted)):
        found, key = (waiting, job.pool) if job.status in WAITING else (running, job.worker)
        bisect.insort(found.setdefault(key, []), job.id)
    return running, waiting


def unfinished_jobs(store: Store) -> list[int]:
    with store.read() as connection:
        return sorted(connection.scalars(select(jobs.c.id).where(jobs.c.status.in_(UNFINISHED))))


def has_unfinished_jobs(store: Store) -> bool:
    with store.read() as connection:
        return connection.scalar(select(jobs.c.id).where(jobs.c.status.in_(UNFINISHED)).limit(1)) is not None


def rows(connection: Connection, table: Table) -> dict[str, dict[str, Any]]:
    return {row.name: row._asdict() for row in connection.execute(_EVERY[table])}  # pyright: ignore[reportPrivateUsage]


def hold(store: Store, names: Collection[str], only_if_idle: bool, unvisited: Collection[str] = ()) -> bool:
    """Keeps new jobs off these workers for a while.

    Returns False instead if they must be idle and one is not, or if someone has come to one of the `unvisited`.
    """
    now = store.now()
    with store.write() as connection:
        if only_if_idle and not running_jobs(connection).keys().isdisjoint(names):
            return False
        if unvisited and any(is_visited(at, now) for name, at in last_visits(connection).items() if name in unvisited):
            return False
        for group in batches(names):
            connection.execute(update(workers).where(workers.c.name.in_(group)).values(held_until=now + _HOLD_SECONDS))
    return True


def note_visit(store: Store, worker: str) -> None:
    now = store.now()
    with store.write() as connection:
        connection.execute(update(workers).where(workers.c.name == worker).values(used_at=now))


def last_visits(connection: Connection) -> dict[str, float]:
    """When each worker was last used through `ssh` or `cp`."""
    visited = select(workers.c.name, workers.c.used_at).where(workers.c.used_at.is_not(None))
    return {row.name: row.used_at for row in connection.execute(visited)}


def is_visited(last_visit: float, now: float) -> bool:
    return now < last_visit + _LAPSE_SECONDS


def want_worker(store: Store, pool: str) -> None:
    """Has a pool that scales keep a worker for a while, though no job needs one."""
    until = store.now() + _LAPSE_SECONDS
    with store.write() as connection:
        connection.execute(update(pools).where(pools.c.name == pool).values(wanted_until=until))


def wanted_pools(connection: Connection, now: float) -> set[str]:
    return set(connection.scalars(select(pools.c.name).where(pools.c.wanted_until > now)))


def release(connection: Connection, names: Collection[str]) -> None:
    for group in batches(names):
        connection.execute(update(workers).where(workers.c.name.in_(group)).values(held_until=0))


def is_any_held(connection: Connection, now: float) -> bool:
    return (connection.scalar(select(func.max(workers.c.held_until))) or 0) > now


def ask(store: Store, errors: Mapping[str, CloudError], generation: int, held: Collection[str] = ()) -> int:
    """Has whoever tends the fleet read the intent again and forget past failures. Returns the count to await."""
    with store.write() as connection:
        asked = stack_row(connection).asked + 1
        report = {"generation": generation, "held": list(held), "errors": {k: e.tagged() for k, e in errors.items()}}
        connection.execute(update(stack).values(asked=asked, errors=report, problem=None))
        connection.execute(update(pools).values(halted=False))
        return asked


def _differing(old: Rows, new: Rows) -> Rows:
    return {name: row for name, row in new.items() if name not in old or old[name] | row != old[name]}


def differ(old: Rows, new: Rows) -> bool:
    return old.keys() != new.keys() or bool(_differing(old, new))


def write(connection: Connection, table: Table, new: Rows) -> None:
    """Makes these the table's rows. Columns that a row leaves out keep their values."""
    old = rows(connection, table)
    for group in batches(old.keys() - new.keys()):
        connection.execute(delete(table).where(table.c.name.in_(group)))
    for name, row in _differing(old, new).items():
        connection.execute(update(table).where(table.c.name == name) if name in old else insert(table), row)


def clear(store: Store) -> None:
    """For a stack that has no pools any more."""
    with store.write() as connection:
        connection.execute(delete(pools))
        connection.execute(delete(workers))
