"""What commands do to the queue: submit, cancel, reprioritise, retry and fence. Each is one transaction."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from sqlalchemy import Connection, Text, bindparam, cast, insert, select, update

from ..model.errors import PoolformError, suggest
from .lifecycle import FAILURES, ON_A_WORKER, UNFINISHED, WAITING, JobStatus
from .schema import attempts, events, jobs, pools, rentals, stack, sweeps
from .store import AnyRow, Store, batches, stack_row
from .tasks import StoredTask, encode_mounts, own_pool_name

MAX_JOBS_AT_ONCE = 100_000

JOB_BY_ID = select(jobs).where(jobs.c.id == bindparam("key"))
_INSERT_JOBS, _INSERT_EVENTS, _UPDATE_STACK = insert(jobs), insert(events), update(stack)
_SWEEP = select(sweeps.c.tasks).where(sweeps.c.id == bindparam("key"))
# What the row of a sweep's job keeps of each task: all that listing it and judging its end need.
_IN_THE_ROW = ("name", "pool", "need", "max_restarts", "recover_on")


@dataclass(frozen=True)
class Selection:
    """Jobs that meet every condition given."""

    ids: Sequence[int] = ()
    name: str | None = None
    pool: str | None = None
    user: str | None = None


def event(job: Any, task: int, status: str, detail: str | None, at: float) -> dict[str, Any]:
    """`job` has the columns `id` and `has_hook`."""
    return {"job": job.id, "task": task, "at": at, "status": status, "detail": detail, "hook_due": job.has_hook or None}


def record(connection: Connection, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(_INSERT_EVENTS, [row | {"hook_due": row["hook_due"] and 1} for row in rows])


def find(connection: Connection, selection: Selection, *columns: Any, where: Any = True) -> list[AnyRow]:
    """In order of id. Raises for an id that no job has."""
    query = select(jobs.c.id, *columns).where(where).order_by(jobs.c.id)
    for given in (selection.name, selection.pool):
        if given and not given.isprintable():
            raise PoolformError(f"No job or pool is named {given!a}. A name is printable UTF-8 text.")
    for column, value in ((jobs.c.name, selection.name), (jobs.c.pool, selection.pool), (jobs.c.user, selection.user)):
        query = query if value is None else query.where(column == value)
    if selection.pool is not None and not connection.scalar(
        select(jobs.c.id).where(jobs.c.pool == selection.pool).limit(1)
    ):
        names = connection.scalars(select(pools.c.name)).all()
        if selection.pool not in names:
            raise PoolformError(f'There is no pool "{selection.pool}".{suggest(selection.pool, names)}')
    if not selection.ids:
        return list(connection.execute(query))
    _require(connection, selection.ids)
    groups = batches(sorted(set(selection.ids)))
    return [row for group in groups for row in connection.execute(query.where(jobs.c.id.in_(group)))]


def _require(connection: Connection, ids: Collection[int]) -> None:
    last = stack_row(connection).last_job
    if unknown := sorted(id for id in ids if not 0 < id <= last):
        raise PoolformError(f'There is no job {unknown[0]}. "poolform jobs --all" lists the jobs of this stack.')


def whole(connection: Connection, job: AnyRow, read: dict[str, Any] | None = None) -> AnyRow:
    """A job's row, with all of its `tasks`. `read` keeps the sweeps that have been read, for many calls."""
    if job.sweep is None:
        return job
    read = {} if read is None else read
    if job.sweep not in read:
        read[job.sweep] = connection.scalar(_SWEEP, {"key": job.sweep})
    tasks = [common | own for common, own in zip(read[job.sweep], job.tasks, strict=True)]
    return SimpleNamespace(**job._asdict() | {"tasks": tasks})


def whole_job(connection: Connection, id: int) -> AnyRow:
    return whole(connection, connection.execute(JOB_BY_ID, {"key": id}).one())


def manifests_in_use(connection: Connection) -> set[str]:
    unfinished = jobs.c.status.in_(UNFINISHED)
    single = select(jobs.c.tasks).where(unfinished, jobs.c.sweep.is_(None))
    common = select(sweeps.c.tasks).where(sweeps.c.id.in_(select(jobs.c.sweep).where(unfinished)))
    found = (task for query in (single, common) for tasks in connection.scalars(query) for task in tasks)
    return {name for task in found for name in task["files"].values()}


def submit(
    store: Store,
    name: str | None,
    user: str,
    tasks: list[StoredTask],
    priority: int,
    count: int,
    after: Sequence[int],
    compact: bool = True,
) -> list[int]:
    """`compact` keeps the tasks of several jobs once, which a scheduler from before `sweeps` could not read."""
    now = store.now()
    with store.write() as connection:
        if after:
            _require(connection, after)
        common = {"name": name, "user": user, "tasks": tasks, "priority": priority, "num_jobs": count}
        given = [common | {"rank": n, "after": sorted(set(after))} for n in range(count)]
        return _insert(connection, given, now, compact)


def _keep_once(connection: Connection, bulk: list[dict[str, Any]]) -> str:
    id = hashlib.sha256(json.dumps(bulk, sort_keys=True).encode()).hexdigest()[:32]
    if not connection.scalar(select(sweeps.c.id).where(sweeps.c.id == id)):
        connection.execute(insert(sweeps), {"id": id, "tasks": bulk})
    return id


def _insert(connection: Connection, given: list[dict[str, Any]], now: float, compact: bool) -> list[int]:
    first = stack_row(connection).last_job + 1
    rows: list[dict[str, Any]] = []
    last_bulk = sweep = None
    for id, job in enumerate(given, first):
        tasks: list[Any] = [
            task | {"pool": own_pool_name(id, index)} if task["own_pool"] else task
            for index, task in enumerate(job["tasks"])
        ]
        derived = {"pool": tasks[0]["pool"], "need": tasks[0]["need"], "mounts": encode_mounts(tasks)}
        derived["has_hook"] = any(task["on_event"] for task in tasks)
        if compact and len(given) > 1:
            bulk = [{key: value for key, value in task.items() if key not in _IN_THE_ROW} for task in tasks]
            if bulk != last_bulk:
                last_bulk, sweep = bulk, _keep_once(connection, bulk)
            tasks = [{key: task[key] for key in _IN_THE_ROW} for task in tasks]
        rows.append(
            job
            | dict.fromkeys(("task", "attempts", "recoveries", "restarts", "run_seconds"), 0)
            | {"id": id, "status": JobStatus.PENDING, "submitted_at": now, "changed": 1, "unreported": 1}
            | {"tasks": tasks, "sweep": sweep, **derived}
        )
    connection.execute(_INSERT_JOBS, rows)
    connection.execute(_UPDATE_STACK, {"last_job": first + len(rows) - 1})
    submitted = {"task": 0, "at": now, "status": JobStatus.PENDING, "detail": None}
    record(connection, [submitted | {"job": row["id"], "hook_due": row["has_hook"] or None} for row in rows])
    return [row["id"] for row in rows]


def mark_reported(connection: Connection, ids: Collection[int], user: str) -> None:
    """Only a job's own user counts as told."""
    for group in batches(ids):
        # Joining "" keeps the database on the ids, and off the index of all that the user has not been told of.
        connection.execute(update(jobs).where(jobs.c.id.in_(group), jobs.c.user + "" == user).values(unreported=None))


def cancel(store: Store, selection: Selection, by: str) -> list[int]:
    """A waiting job ends here and now. One that is on a worker ends when its processes have."""
    reason, now = f"cancelled by {by}", store.now()
    with store.write() as connection:
        columns = (jobs.c.status, jobs.c.task, jobs.c.has_hook)
        found = find(connection, selection, *columns, where=jobs.c.status.in_(UNFINISHED))
        waiting = [job for job in found if job.status in WAITING]
        running = [job for job in found if job.status in (JobStatus.STARTING, JobStatus.RUNNING)]
        for group, status in ((waiting, JobStatus.CANCELLED), (running, JobStatus.CANCELLING)):
            values = {"status": status, "reason": reason, "changed": 1, "ended_at": now if group is waiting else None}
            for ids in batches(job.id for job in group):
                connection.execute(update(jobs).where(jobs.c.id.in_(ids)).values(values))
            record(connection, [event(job, job.task, status, reason, now) for job in group])
        mark_reported(connection, [job.id for job in found], by)
        return [job.id for job in found]


def set_priority(store: Store, id: int, priority: int) -> None:
    with store.write() as connection:
        (job,) = find(connection, Selection([id]), jobs.c.status)
        if job.status not in UNFINISHED:
            raise PoolformError(f"Job {id} has ended ({job.status}), so it has no place in the queue.")
        connection.execute(update(jobs).where(jobs.c.id == id).values(priority=priority, changed=1))


def retryable(store: Store, selection: Selection, only_failed: bool) -> list[AnyRow]:
    with store.read() as connection:
        columns, read = (jobs.c.status, jobs.c.retried_as, jobs.c.user, jobs.c.tasks, jobs.c.sweep), dict[str, Any]()
        found = [whole(connection, job, read) for job in find(connection, selection, *columns)]
    for job in found if selection.ids else ():
        if job.status in UNFINISHED and not only_failed:
            raise PoolformError(f"Job {job.id} is still {job.status}. Only a job that has ended can be retried.")
        if job.retried_as:
            raise PoolformError(f"Job {job.id} was already retried as job {job.retried_as}. Retry that one.")
    ended = [job for job in found if job.status not in UNFINISHED and not job.retried_as]
    return [job for job in ended if job.status in FAILURES or not only_failed]


def retry(
    store: Store, ids: Sequence[int], user: str, resealed: Mapping[str, str] | None = None, compact: bool = True
) -> dict[int, int]:
    """Submits copies with the same ranks. Returns their ids, by the old ones.

    `resealed` has the secrets that replace each sealed text, and must have those of every job of another user.
    """
    if not ids:
        return {}
    copied, now = ("name", "priority", "num_jobs", "rank"), store.now()
    columns = [jobs.c[key] for key in (*copied, "after", "user", "tasks", "sweep")]
    with store.write() as connection:
        found, read = find(connection, Selection(ids), *columns, where=jobs.c.retried_as.is_(None)), dict[str, Any]()
        old = [whole(connection, job, read) for job in found]
        first = stack_row(connection).last_job + 1
        new = {job.id: id for id, job in enumerate(old, first)}
        for was, id in new.items():
            connection.execute(update(jobs).where(jobs.c.id == was).values(retried_as=id, unreported=None))
        copies = [
            {key: getattr(job, key) for key in copied}
            | {"user": user, "after": [latest(connection, a) for a in job.after]}
            | {"tasks": [_with_secrets(task, resealed or {}, job.user == user) for task in job.tasks]}
            for job in old
        ]
        if copies:
            _insert(connection, copies, now, compact)
        return new


def _with_secrets(task: StoredTask, resealed: Mapping[str, str], is_own: bool) -> StoredTask:
    if not (sealed := task.get("secrets")):
        return task
    return {**task, "secrets": resealed.get(sealed, sealed) if is_own else resealed[sealed]}


def latest(connection: Connection, id: int) -> int:
    """The last retry of a job, or else the job."""
    while later := connection.scalar(select(jobs.c.retried_as).where(jobs.c.id == id)):
        id = later
    return id


def stop_attempts(connection: Connection, workers: Collection[str], why: str, incarnation: int | None = None) -> None:
    """Has the scheduler end the attempts on these workers and run their jobs again."""
    live = attempts.c.ended_at.is_(None) & attempts.c.worker.in_(workers)
    live &= attempts.c.stop.is_(None) if incarnation is None else attempts.c.incarnation == incarnation
    ids = list(connection.scalars(select(attempts.c.job).where(live)))
    if ids:
        connection.execute(update(attempts).where(live).values(stop=why))
        connection.execute(update(jobs).where(jobs.c.id.in_(ids)).values(changed=1))


def follow_rename(connection: Connection, former: str, name: str) -> None:
    """Gives a pool's jobs and its past to its new name. Jobs that have ended may yet be retried."""
    mentioned = cast(jobs.c.tasks, Text).contains(json.dumps(former), autoescape=True)
    for ids in batches(connection.scalars(select(jobs.c.id).where(mentioned)), 500):
        renamed: list[dict[str, Any]] = []
        for job in find(connection, Selection(ids), jobs.c.tasks, jobs.c.task, jobs.c.status, jobs.c.changed):
            tasks = [task | {"pool": name} if task["pool"] == former else task for task in job.tasks]
            changed = 1 if job.status in UNFINISHED else job.changed
            renamed.append({"key": job.id, "tasks": tasks, "pool": tasks[job.task]["pool"], "changed": changed})
        connection.execute(update(jobs).where(jobs.c.id == bindparam("key")), renamed)
    for table in (attempts, rentals):
        connection.execute(update(table).where(table.c.pool == former).values(pool=name))


def abandon(store: Store, reason: str) -> None:
    """Ends every unfinished job, once the machines are known to be gone."""
    now = store.now()
    with store.write() as connection:
        found = find(connection, Selection(), jobs.c.task, jobs.c.has_hook, where=jobs.c.status.in_(UNFINISHED))
        ended = {"status": JobStatus.CANCELLED, "reason": reason, "ended_at": now, "changed": 1}
        connection.execute(update(jobs).where(jobs.c.status.in_(WAITING + ON_A_WORKER)).values(ended))
        connection.execute(
            update(attempts).where(attempts.c.ended_at.is_(None)).values(ended_at=now, outcome="cancelled")
        )
        record(connection, [event(job, job.task, JobStatus.CANCELLED, reason, now) for job in found])
