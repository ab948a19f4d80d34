"""Jobs as users see them. Why a job waits is worked out when it is asked, so it is never out of date."""

import math
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, select, true

from ..model.quantities import format_duration
from . import placement, roster, uncollected
from .lifecycle import ON_A_WORKER, UNFINISHED, WAITING, JobStatus, pause_after
from .placement import Host, Need, Queued, Start, Tenancy, Wait
from .queue import Selection, find, latest
from .schema import attempts, events, jobs, pools, workers
from .store import AnyRow, Store, batches
from .tasks import capacity_of, decode_booking, decode_need, describe_need, mounts_of, need_of_row

RECENTLY_ENDED = 50
# For how long after its submit a job that nobody has waited for is still of interest.
_UNREPORTED_SECONDS = 86400
_NEED_COLUMNS = (jobs.c.need, jobs.c.mounts, jobs.c.task, jobs.c.crashes)


@dataclass(frozen=True)
class TaskInfo:
    index: int
    name: str | None
    # None for a task that the job has not reached.
    status: JobStatus | None
    pool: str
    resources: str


@dataclass(frozen=True)
class ArtifactTotals:
    files: int
    bytes: int
    # The bytes that were not collected. The job's reason says where they are.
    left_behind: int


@dataclass(frozen=True)
class Job:
    id: int
    name: str | None
    user: str
    status: JobStatus
    pool: str
    worker: str | None
    worker_job_id: int | None
    infra: str | None
    resources: str
    rank: int
    priority: int
    attempts: int
    recoveries: int
    restarts: int
    exit_code: int | None
    reason: str | None
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    # Seconds spent on workers, over all attempts.
    duration: float | None
    retried_as: int | None
    # While it pauses after a short attempt.
    paused_until: datetime | None
    artifacts: ArtifactTotals
    # Only of a pipeline.
    tasks: tuple[TaskInfo, ...]

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


@dataclass(frozen=True)
class Attempt:
    id: str
    number: int
    task: int
    worker: str
    worker_job_id: int
    ranks: int
    started_at: datetime
    ended_at: datetime | None
    outcome: str | None
    exit_code: int | None


@dataclass(frozen=True)
class Event:
    at: datetime
    task: int
    status: JobStatus
    detail: str | None


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _maybe(seconds: float | None) -> datetime | None:
    return None if seconds is None else moment(seconds)


def list_jobs(store: Store, selection: Selection, everything: bool, scheduler_runs: bool = True) -> list[Job]:
    """Unless `everything` or named by id or name: the unfinished jobs, and the latest that have ended."""
    columns = [column for column in jobs.c if column.name != "id"]
    now = store.now()
    with store.read() as connection:
        if everything or selection.ids or selection.name:
            rows = find(connection, selection, *columns)
        else:
            last = select(jobs.c.id).where((jobs.c.status + "").not_in(UNFINISHED))
            last = last if selection.pool is None else last.where(jobs.c.pool + "" == selection.pool)
            ended = connection.scalars(last.order_by(jobs.c.id.desc()).limit(RECENTLY_ENDED)).all()
            rows = find(connection, selection, *columns, where=jobs.c.status.in_(UNFINISHED) | jobs.c.id.in_(ended))
        return describe(connection, rows, scheduler_runs, now)


def describe(connection: Connection, rows: list[AnyRow], scheduler_runs: bool, now: float) -> list[Job]:
    """From whole rows of the table."""
    live = {row.job: row for row in roster.live_attempts(connection)}
    worker_rows = roster.rows(connection, workers)
    reasons: dict[int, str] = {}
    waiting = sorted((row for row in rows if row.status in WAITING), key=lambda row: (-row.priority, row.id))
    for pool, last in {row.pool: row for row in waiting}.items():
        members = [worker for worker in worker_rows.values() if worker["pool"] == pool]
        reasons |= _why_they_wait(connection, last, members, list(live.values()), now)
    for job, attempt in live.items():
        if trouble := worker_rows.get(attempt.worker, {}).get("reason"):
            reasons[job] = f"{attempt.worker}: {trouble}"
    if not scheduler_runs:
        reasons = {job: f"the scheduler is not running; {reason}" for job, reason in reasons.items()}
    running_for = {job: max(0, now - attempt.started_at) for job, attempt in live.items()}
    left = uncollected.by_job(connection, [row.id for row in rows if row.attempts])
    return [_job(row, reasons.get(row.id), running_for.get(row.id, 0), left.get(row.id, []), now) for row in rows]


def _job(row: AnyRow, reason: str | None, running_for: float, left: list[AnyRow], now: float) -> Job:
    status = JobStatus(row.status)
    tasks = [
        TaskInfo(
            index,
            task["name"],
            JobStatus.SUCCEEDED if index < row.task else status if index == row.task else None,
            task["pool"],
            describe_need(decode_need(task["need"])),
        )
        for index, task in enumerate(row.tasks if len(row.tasks) > 1 else ())
    ]
    placed, stored = status not in WAITING, row.artifacts or {}
    return Job(
        *(row.id, row.name, row.user, status, row.pool),
        worker=row.worker if placed else None,
        worker_job_id=row.worker_job_id if placed else None,
        infra=row.infra if placed else None,
        resources=describe_need(decode_need(row.need)),
        rank=row.rank,
        priority=row.priority,
        attempts=row.attempts,
        recoveries=row.recoveries,
        restarts=row.restarts,
        exit_code=row.exit_code,
        reason="; ".join(filter(None, (row.reason, reason, *uncollected.describe(left)))) or None,
        submitted_at=moment(row.submitted_at),
        started_at=_maybe(row.started_at),
        ended_at=_maybe(row.ended_at),
        duration=round(row.run_seconds + running_for, 6) if row.attempts else None,
        retried_as=row.retried_as,
        paused_until=moment(row.paused_until) if not placed and (row.paused_until or 0) > now else None,
        artifacts=ArtifactTotals(stored.get("files", 0), stored.get("bytes", 0), sum(each.bytes for each in left)),
        tasks=tuple(tasks),
    )


def _why_they_wait(
    connection: Connection, last: AnyRow, members: list[dict[str, Any]], live: list[AnyRow], now: float
) -> dict[int, str]:
    """For the queue of a pool as far as the job `last`. Those behind it make no difference."""
    pool = last.pool
    columns = (jobs.c.id, jobs.c.priority, jobs.c.after, jobs.c.paused_until, jobs.c.short_attempts, *_NEED_COLUMNS)
    so_far = (jobs.c.priority > last.priority) | ((jobs.c.priority == last.priority) & (jobs.c.id <= last.id))
    waiting = connection.execute(select(*columns).where(jobs.c.status.in_(WAITING), jobs.c.pool == pool, so_far)).all()
    unmet: set[int] = set()
    for ids in batches({other for job in waiting for other in job.after}):
        unmet.update(
            connection.scalars(select(jobs.c.id).where(jobs.c.id.in_(ids), jobs.c.status != JobStatus.SUCCEEDED))
        )
    reasons = {
        job.id: "waiting for job " + ", ".join(str(other) for other in job.after if other in unmet) + " to succeed"
        for job in waiting
        if not unmet.isdisjoint(job.after)
    }
    reasons |= {job.id: _pause(job) for job in waiting if (job.paused_until or 0) > now}
    queue = sorted(Queued(-job.priority, job.id, need_of_row(job)) for job in waiting if job.id not in reasons)

    pool_row = connection.execute(select(pools).where(pools.c.name == pool)).first()
    mounts = mounts_of(pool_row.mounts if pool_row else None)
    placed = select(jobs.c.id, *_NEED_COLUMNS).where(jobs.c.status.in_(ON_A_WORKER), jobs.c.pool == pool)
    tenancies = {job.id: need_of_row(job).tenancy for job in connection.execute(placed)}
    hosts: dict[str, Host] = {}
    for worker in sorted(members, key=lambda worker: (len(worker["name"]), worker["name"])):
        if worker["status"] == "READY" and worker["capacity"] and not worker["reason"] and worker["held_until"] < now:
            left = worker["expires_at"] - now if worker["expires_at"] else math.inf
            hosts[worker["name"]] = Host.empty(worker["name"], capacity_of(worker["capacity"]), left, mounts)
    for attempt in live:
        if attempt.worker in hosts:
            tenancy = tenancies.get(attempt.job, Tenancy())
            hosts[attempt.worker] = hosts[attempt.worker].less(decode_booking(attempt.booking), tenancy)
    supply = _supply(pool_row, members, set(hosts))
    for position, (queued, decision) in enumerate(
        zip(queue, placement.explain(list(hosts.values()), queue), strict=True)
    ):
        ahead = queue[position - 1].job if position else None
        reasons[queued.job] = _reason(queued, decision, ahead, position, bool(hosts), supply)
    return reasons


def _pause(job: AnyRow) -> str:
    length, end = format_duration(pause_after(job.short_attempts)), moment(job.paused_until).astimezone()
    return f"after {job.short_attempts} short attempt(s) it pauses for {length}, and runs again at {end:%H:%M:%S %Z}"


def _obstacle(need: Need, host: Host) -> str:
    asked = placement.ask(need, host.capacity)
    assert asked
    if placement.is_barred(need.tenancy, host.rooms):
        return "it runs alone since it has crashed" if need.tenancy.alone else "a job that has crashed runs alone"
    if path := next(filter(None, (placement.dispute(need.tenancy, room, host.mounts) for room in host.rooms)), None):
        return f"another job wants other files at {path}"
    worst = [max(column) for column in zip(*(placement.lacking(asked, room) for room in host.rooms), strict=True)]
    short = " and ".join(word for word, part in zip(("GPUs", "CPUs", "memory"), worst, strict=True) if part)
    return f"short of {short}: needs {describe_need(need)}"


def _reason(
    queued: Queued, decision: Start | Wait, ahead: int | None, position: int, any_open: bool, supply: str
) -> str:
    if isinstance(decision, Start):
        return f"about to start on {decision.worker}"
    parts = [f"behind job {ahead}" + f" and {position - 1} more" * (position > 1)] if ahead else []
    if host := decision.held:
        parts.append(f"{_obstacle(queued.need, host)}, and {host.name} is held for it")
    elif not any_open:
        parts.append("no worker is ready")
    elif decision.behind is None:
        parts.append(f"no ready worker has the size or the time left for it: needs {describe_need(queued.need)}")
    return "; ".join(filter(None, (*parts, supply)))


def _supply(pool: AnyRow | None, members: list[dict[str, Any]], open_now: set[str]) -> str:
    """What stands between the pool and more open workers."""
    if pool is None:
        return "its worker is about to be requested"
    if pool.halted or pool.state == "STOPPED":
        return f"the pool has failed: {pool.reason}" if pool.halted else "the pool is stopped"
    if pool.reason and pool.state != "FAILED":
        return pool.reason
    others = [worker for worker in members if worker["name"] not in open_now]
    if troubled := next((worker for worker in others if worker["reason"]), None):
        return f"{troubled['name']} is {troubled['status']}: {troubled['reason']}"
    if others:
        return ", ".join(f"{count} {status}" for status, count in Counter(w["status"] for w in others).items())
    if len(members) < pool.max_workers:
        return "the pool is about to grow"
    return (
        f"the pool is at its maximum of {pool.max_workers}"
        if pool.min_workers < pool.max_workers or not members
        else ""
    )


def statuses(store: Store, selection: Selection) -> dict[int, JobStatus]:
    """A job that was retried is left out, unless it is named by id."""
    with store.read() as connection:
        current = True if selection.ids else jobs.c.retried_as.is_(None)
        return {row.id: JobStatus(row.status) for row in find(connection, selection, jobs.c.status, where=current)}


def standing_for(store: Store, selection: Selection) -> list[int]:
    """The jobs selected, with its last retry in the place of each that has one, whoever made it."""
    with store.read() as connection:
        retried_as = {job.id: job.retried_as for job in find(connection, selection, jobs.c.retried_as)}
        ends = (id if later is None else later for id, later in retried_as.items() if later not in retried_as)
        return sorted({id if id in retried_as else latest(connection, id) for id in ends})


def outstanding(store: Store, user: str, all_users: bool) -> dict[int, bool]:
    """A user's jobs that are unfinished, or recent and not yet reported, each with whether they want its result."""
    mine = jobs.c.user == user
    untold = mine & jobs.c.unreported.is_not(None) & (jobs.c.submitted_at > store.now() - _UNREPORTED_SECONDS)
    with store.read() as connection:
        unfinished = jobs.c.status.in_(UNFINISHED) & (true() if all_users else mine)
        columns = (jobs.c.status, jobs.c.user, jobs.c.unreported)
        found = [job for where in (unfinished, untold) for job in find(connection, Selection(), *columns, where=where)]
    given_up = {
        job.id for job in found if job.status == JobStatus.CANCELLING and job.user == user and not job.unreported
    }
    return {id: id not in given_up for id in sorted(job.id for job in found)}


def history(store: Store, id: int) -> tuple[JobStatus, list[Attempt], list[Event]]:
    with store.read() as connection:
        (job,) = find(connection, Selection([id]), jobs.c.status)
        tried = connection.execute(select(attempts).where(attempts.c.job == id).order_by(attempts.c.number))
        made = [
            Attempt(
                *(a.id, a.number, a.task, a.worker, a.worker_job_id, a.ranks),
                *(moment(a.started_at), _maybe(a.ended_at), a.outcome, a.exit_code),
            )
            for a in tried
        ]
        noted = connection.execute(select(events).where(events.c.job == id).order_by(events.c.id))
        return JobStatus(job.status), made, [Event(moment(e.at), e.task, JobStatus(e.status), e.detail) for e in noted]
