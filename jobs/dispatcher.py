"""The scheduler's memory of the queue, and its one transaction: take in the news, decide, and write it down.

It does no I/O but the store's. An attempt is in the store before anyone is told to start it.
"""

import bisect
import heapq
import math
import secrets
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection, bindparam, func, insert, select, update

from ..model.errors import PoolformError
from ..worker.layout import Outcome
from . import placement
from .lifecycle import FAILURES, UNFINISHED, WAITING, Ending, JobStatus, Policy, Progress, after_attempt
from .placement import Booking, Capacity, Host, Mounts, Queued, Start, Tenancy
from .queue import JOB_BY_ID, event, record, whole_job
from .schema import attempts, jobs, pools, stack, workers
from .store import AnyRow, Store, stack_row
from .tasks import (
    StoredTask,
    capacity_of,
    decode_booking,
    decode_need,
    is_measured,
    is_private,
    mounts_of,
    need_of_row,
    own_pool_name,
    why_never,
)

# Jobs started in one transaction, so that a burst does not hold the store for long.
_MOST_STARTS = 500
# A machine that is going down loses its jobs before it stops answering, and must not be given them again.
_QUARANTINE_SECONDS = 10

_QUEUE_COLUMNS = (
    *(jobs.c.id, jobs.c.status, jobs.c.pool, jobs.c.priority, jobs.c.after, jobs.c.paused_until),
    *(jobs.c.need, jobs.c.mounts, jobs.c.task, jobs.c.crashes),
)
_CHANGED = select(*_QUEUE_COLUMNS).where(jobs.c.changed.is_not(None))
_SEEN = update(jobs).where(jobs.c.changed.is_not(None)).values(changed=None)
_SET_JOB = update(jobs).where(jobs.c.id == bindparam("key"))
_SET_ATTEMPT = update(attempts).where(attempts.c.id == bindparam("key"))
_ADD_ATTEMPT = insert(attempts)
_CLOSED = select(workers.c.name).where(workers.c.closed | (workers.c.held_until > bindparam("now")))


class Deposed(PoolformError):
    """Another scheduler leads now."""


@dataclass(frozen=True)
class Berth:
    """A worker that is ready for jobs."""

    pool: str
    incarnation: int
    capacity: Capacity
    place: str
    # When jobs must be off it.
    closes_at: float = math.inf


@dataclass
class Live:
    """An attempt that has not been proved over."""

    id: str
    job: int
    number: int
    pool: str
    worker: str
    incarnation: int
    booking: Booking
    ranks: int
    worker_job_id: int
    started_at: float
    running: bool = False
    stop: str | None = None
    tenancy: Tenancy = field(default_factory=Tenancy)
    # The job's row, kept from the decision until the start is sent.
    row: AnyRow | None = field(default=None, repr=False)

    @property
    def nodes(self) -> list[int]:
        return list(self.booking.nodes[: self.ranks])


@dataclass(frozen=True)
class Running:
    attempt: str


@dataclass(frozen=True)
class Ended:
    attempt: str
    outcome: Outcome
    code: int | None = None
    detail: str = ""
    ago: float = 0
    # As in `lifecycle.Ending`.
    crashed: bool = False
    note: str = ""


class Dispatcher:
    def __init__(self, store: Store, now: float) -> None:
        self._store = store
        with store.write() as connection:
            # Never below the clock, so that a new store still outranks what runners remember of a lost one.
            self.epoch: int = max(stack_row(connection).epoch + 1, int(now))
            connection.execute(update(stack).values(epoch=self.epoch))
        self._berths: dict[str, Berth] = {}
        self.last_busy: dict[str, float] = {}
        self._quarantined: dict[tuple[str, int], float] = {}
        self._loaded = False
        self._forget()

    def _forget(self) -> None:
        self._attempts: dict[str, Live] = {}
        self._by_job: dict[int, Live] = {}
        self._by_worker: defaultdict[str, dict[str, Live]] = defaultdict(dict)
        self._queues: defaultdict[str, list[Queued]] = defaultdict(list)
        self._queued: dict[int, tuple[str, Queued]] = {}
        # Jobs that are out of the queue until a time, and a heap of those times, which may have stale entries.
        self._paused: dict[int, tuple[float, str, Queued]] = {}
        self._resumptions: list[tuple[float, int]] = []
        self._pool_mounts: dict[str, Mounts] = {}
        self._dependents: defaultdict[int, set[int]] = defaultdict(set)
        # By pool: each ready worker, less its bookings.
        self._hosts: defaultdict[str, dict[str, Host]] = defaultdict(dict)
        self._counts: dict[tuple[str, int], int] = {}
        self._unscheduled: set[str] = set()
        self._touched: set[str] = set()
        self._events: list[dict[str, Any]] = []
        self._unwinding: list[int] = []
        self._review_due = True
        # Pools that exist for one task, with its job.
        self.own_pools: dict[str, int] = {}

    def on(self, worker: str) -> dict[str, Live]:
        return self._by_worker.get(worker, {})

    def attempts(self) -> Iterable[Live]:
        return self._attempts.values()

    @property
    def loaded(self) -> bool:
        """False while what is in memory may not be what is in the store, when nothing may be sent to a runner."""
        return self._loaded

    @property
    def has_more(self) -> bool:
        return bool(self._unscheduled) or self._review_due or not self._loaded

    @property
    def next_due(self) -> float:
        """When a tick is needed though nothing has happened."""
        return min((self._resumptions[0][0] if self._resumptions else math.inf, *self._quarantined.values()))

    def open(self, worker: str, berth: Berth) -> None:
        self._berths[worker] = berth
        self._rebuild(worker)

    def close(self, worker: str) -> None:
        if berth := self._berths.pop(worker, None):
            self._hosts[berth.pool].pop(worker, None)
            self._unscheduled.add(berth.pool)

    def pools_changed(self) -> None:
        self._review_due = True
        self._unscheduled |= self._queues.keys()

    def tick(self, news: Iterable[Running | Ended], now: float) -> set[str]:
        """Returns the workers whose attempts have changed. If it raises, none have: tell the news again."""
        was_loaded, self._loaded = self._loaded, False
        with self._store.write() as connection:
            if stack_row(connection).epoch != self.epoch:
                raise Deposed("Another scheduler has taken over this stack.")
            if not was_loaded:
                self._load(connection, now)
            elif changed := connection.execute(_CHANGED).all():
                connection.execute(_SEEN)
                for job in changed:
                    self._take(connection, job, now)
            for item in news:
                if (attempt := self._attempts.get(item.attempt)) and isinstance(item, Ended):
                    self._end(connection, attempt, item, now)
                elif attempt:
                    self._run(connection, attempt, now)
            self._resume(now)
            if self._review_due:
                self._review(connection, now)
            self._schedule(connection, now)
            record(connection, self._events)
        touched, self._touched, self._events, self._loaded = self._touched, set(), [], True
        return touched

    def _load(self, connection: Connection, now: float) -> None:
        self._forget()
        connection.execute(_SEEN)
        for row in connection.execute(select(attempts).where(attempts.c.ended_at.is_(None))):
            known = (row.id, row.job, row.number, row.pool, row.worker, row.incarnation, decode_booking(row.booking))
            self._add(Live(*known, row.ranks, row.worker_job_id, row.started_at, row.running, row.stop))
        unfinished = select(*_QUEUE_COLUMNS).where(jobs.c.status.in_(UNFINISHED)).order_by(jobs.c.id)
        for job in connection.execute(unfinished).all():
            self._take(connection, job, now)
        for worker in self._berths:
            self._rebuild(worker)
        self._touched |= self._berths.keys()

    def _take(self, connection: Connection, job: AnyRow, now: float) -> None:
        """Brings memory into line with a job's row."""
        self._dequeue(job.id)
        own_pool = own_pool_name(job.id, job.task)
        if attempt := self._by_job.get(job.id):
            stop = connection.scalar(select(attempts.c.stop).where(attempts.c.id == attempt.id))
            attempt.stop = stop or ("cancel" if job.status == JobStatus.CANCELLING else None)
            attempt.pool, attempt.tenancy = job.pool, need_of_row(job).tenancy
            self._touched.add(attempt.worker)
            if job.pool == own_pool:
                self.own_pools[own_pool] = job.id
            if stop == "fence":
                self._end(connection, attempt, Ended(attempt.id, "lost", detail=f"{attempt.worker} was fenced"), now)
        elif job.status in WAITING:
            self._admit(connection, job, now)
        else:
            self._finished(connection, job.id, job.pool, now)

    def _admit(self, connection: Connection, job: AnyRow, now: float) -> None:
        """Queues a waiting job, unless it must wait for others or has been failed by them."""
        earlier = (
            connection.execute(select(jobs.c.id, jobs.c.status).where(jobs.c.id.in_(job.after))).all()
            if job.after
            else ()
        )
        if bad := next((other for other in earlier if other.status in (*FAILURES, JobStatus.CANCELLED)), None):
            status = JobStatus.CANCELLED if bad.status == JobStatus.CANCELLED else JobStatus.FAILED
            return self._give_up(connection, job.id, status, f"its dependency, job {bad.id}, is {bad.status}", now)
        if pending := [other.id for other in earlier if other.status != JobStatus.SUCCEEDED]:
            for other in pending:
                self._dependents[other].add(job.id)
            return None
        queued = Queued(-job.priority, job.id, need_of_row(job))
        if (job.paused_until or 0) > now:
            self._paused[job.id] = job.paused_until, job.pool, queued
            heapq.heappush(self._resumptions, (job.paused_until, job.id))
        else:
            self._enqueue(job.pool, queued)
        if job.pool == own_pool_name(job.id, job.task):
            self.own_pools[job.pool] = job.id
        return None

    def _enqueue(self, pool: str, queued: Queued) -> None:
        self._review_due |= not self._hosts.get(pool)
        bisect.insort(self._queues[pool], queued)
        self._queued[queued.job] = pool, queued
        self._unscheduled.add(pool)

    def _resume(self, now: float) -> None:
        while self._resumptions and self._resumptions[0][0] <= now:
            _, job = heapq.heappop(self._resumptions)
            if job in self._paused and self._paused[job][0] <= now:
                self._enqueue(*self._paused.pop(job)[1:])
                # Its pool may have changed meanwhile.
                self._review_due = True

    def _dequeue(self, job: int) -> None:
        self._paused.pop(job, None)
        if found := self._queued.pop(job, None):
            pool, queued = found
            del self._queues[pool][bisect.bisect_left(self._queues[pool], queued)]
            self._unscheduled.add(pool)

    def _give_up(self, connection: Connection, id: int, status: JobStatus, reason: str, now: float) -> None:
        self._dequeue(id)
        job = connection.execute(JOB_BY_ID, {"key": id}).one()
        if job.status in WAITING:
            connection.execute(_SET_JOB, {"key": id, "status": status, "reason": reason, "ended_at": now})
            self._events.append(event(job, job.task, status, reason, now))
            self._finished(connection, id, job.pool, now)

    def _finished(self, connection: Connection, id: int, pool: str, now: float) -> None:
        self.own_pools.pop(pool, None)
        # Not by recursion, since a chain of dependencies can be of any length.
        already_unwinding = bool(self._unwinding)
        self._unwinding += sorted(self._dependents.pop(id, ()))
        while self._unwinding and not already_unwinding:
            job = connection.execute(JOB_BY_ID, {"key": self._unwinding[0]}).one()
            if job.status in WAITING and job.id not in self._queued and job.id not in self._by_job:
                self._admit(connection, job, now)
            del self._unwinding[0]

    def _run(self, connection: Connection, attempt: Live, now: float) -> None:
        if attempt.running:
            return
        attempt.running = True
        connection.execute(_SET_ATTEMPT, {"key": attempt.id, "running": True})
        job = connection.execute(JOB_BY_ID, {"key": attempt.job}).one()
        if job.status == JobStatus.STARTING:
            connection.execute(_SET_JOB, {"key": job.id, "status": JobStatus.RUNNING})
            self._events.append(event(job, job.task, JobStatus.RUNNING, None, now))

    def _end(self, connection: Connection, attempt: Live, end: Ended, now: float) -> None:
        ended_at = max(attempt.started_at, now - end.ago)
        job = connection.execute(JOB_BY_ID, {"key": attempt.job}).one()
        if job.status == JobStatus.STARTING and end.outcome in ("succeeded", "failed"):
            # It ran too briefly to be seen running.
            self._events.append(event(job, job.task, JobStatus.RUNNING, None, attempt.started_at))
        tasks: list[StoredTask] = job.tasks
        task = tasks[job.task]
        policy = Policy(len(tasks), task["max_restarts"], task["recover_on"], decode_need(job.need).seconds)
        before = Progress(JobStatus(job.status), job.task, job.recoveries, job.restarts, None, job.reason)
        before = replace(before, crashes=job.crashes or 0, short_attempts=job.short_attempts or 0)
        # An attempt that was told to stop may be killed in any way.
        crashed, seconds = end.crashed and not attempt.stop, ended_at - attempt.started_at
        after = after_attempt(before, policy, Ending(end.outcome, end.code, end.detail, seconds, crashed, end.note))
        ended = {"ended_at": ended_at, "outcome": end.outcome, "exit_code": end.code}
        connection.execute(_SET_ATTEMPT, {"key": attempt.id} | ended)
        values = vars(after) | {"pool": tasks[after.task]["pool"], "need": tasks[after.task]["need"]}
        values["run_seconds"] = job.run_seconds + seconds
        values["paused_until"] = ended_at + after.pause if values.pop("pause") else None
        values["ended_at"] = None if after.status in WAITING else ended_at
        connection.execute(_SET_JOB, {"key": job.id} | values)
        self._events.append(event(job, after.task, after.status, after.reason, ended_at))

        del self._attempts[attempt.id], self._by_job[job.id], self._by_worker[attempt.worker][attempt.id]
        if not self._by_worker[attempt.worker]:
            del self._by_worker[attempt.worker]
        self.last_busy[attempt.worker] = now
        # One that is closed already has been found down, and opens only when it has started again.
        if end.outcome == "lost" and attempt.worker in self._berths:
            self._quarantined[attempt.worker, attempt.incarnation] = now + _QUARANTINE_SECONDS
        self._touched.add(attempt.worker)
        self._rebuild(attempt.worker)
        self.own_pools.pop(job.pool, None)
        if after.status in WAITING:
            self._admit(connection, connection.execute(JOB_BY_ID, {"key": job.id}).one(), now)
            self._review_due = True
        else:
            self._finished(connection, job.id, job.pool, now)

    def _add(self, attempt: Live) -> None:
        self._attempts[attempt.id] = self._by_job[attempt.job] = self._by_worker[attempt.worker][attempt.id] = attempt
        self._touched.add(attempt.worker)

    def _rebuild(self, worker: str) -> None:
        if berth := self._berths.get(worker):
            host = Host.empty(worker, berth.capacity)
            for attempt in self.on(worker).values():
                host = host.less(attempt.booking, attempt.tenancy) if attempt.incarnation == berth.incarnation else host
            self._hosts[berth.pool][worker] = host
            self._unscheduled.add(berth.pool)

    def _review(self, connection: Connection, now: float) -> None:
        """Ends the waiting jobs that their pool can never run."""
        self._review_due = False
        rows = {row.name: row for row in connection.execute(select(pools))}
        self._pool_mounts = {name: mounts_of(row.mounts) for name, row in rows.items()}
        for name, queue in list(self._queues.items()):
            pool, own = rows.get(name), name in self.own_pools
            reasons: dict[placement.Need, str | None] = {}
            for need in {queued.need for queued in queue}:
                if own:
                    reasons[need] = pool.reason if pool and pool.halted else None
                else:
                    reasons[need] = why_never(need, name, pool.shapes) if pool else f'pool "{name}" was deleted'
            for queued in list(queue) if any(reasons.values()) else ():
                if reason := reasons[queued.need]:
                    self._give_up(connection, queued.job, JobStatus.FAILED_NO_RESOURCE, reason, now)
            if not queue:
                del self._queues[name]

    def _open_hosts(self, pool: str, closed: set[str], now: float) -> list[Host]:
        hosts: list[Host] = []
        mounts = self._pool_mounts.get(pool, Mounts())
        for name in sorted(self._hosts[pool].keys() - closed, key=lambda name: (len(name), name)):
            host, left = self._hosts[pool][name], self._berths[name].closes_at - now
            if left > 0 and (name, self._berths[name].incarnation) not in self._quarantined:
                hosts.append(
                    host if left == math.inf and not mounts else Host(name, host.capacity, host.rooms, left, mounts)
                )
        return hosts

    def _schedule(self, connection: Connection, now: float) -> None:
        for key in [key for key, until in self._quarantined.items() if until <= now]:
            del self._quarantined[key]
            self._unscheduled |= self._queues.keys()
        due = [pool for pool in self._unscheduled if self._queues.get(pool) and self._hosts.get(pool)]
        closed = set(connection.scalars(_CLOSED, {"now": now})) if due else set[str]()
        unfinished: set[str] = set()
        for pool in sorted(due):
            starts = placement.schedule(self._open_hosts(pool, closed, now), self._queues[pool])
            for start in starts[:_MOST_STARTS]:
                self._start(connection, start, now)
            if len(starts) > _MOST_STARTS:
                unfinished.add(pool)
        self._unscheduled = unfinished

    def _start(self, connection: Connection, start: Start, now: float) -> None:
        berth = self._berths[start.worker]
        job = whole_job(connection, start.job)
        need = need_of_row(job)
        # Every host of a TPU slice must run the program.
        is_slice = start.booking.whole_worker and (berth.capacity.accelerator or "").startswith("tpu-")
        ranks = berth.capacity.nodes if is_slice else need.nodes
        where = {"pool": job.pool, "worker": start.worker, "incarnation": berth.incarnation}
        attempt: dict[str, Any] = {"id": secrets.token_hex(6), "job": job.id, "number": job.attempts + 1, **where}
        attempt |= {"booking": start.booking, "ranks": ranks, "started_at": now, "running": False}
        count = self._next_count(connection, start.worker, berth.incarnation)
        attempt["worker_job_id"] = count
        share = placement.share_of_price(start.booking, berth.capacity)
        connection.execute(_ADD_ATTEMPT, attempt | {"task": job.task, "share": share, "private": is_private(job)})
        values = {"status": JobStatus.STARTING, "attempts": job.attempts + 1, "started_at": job.started_at or now}
        values |= {"worker": start.worker, "worker_job_id": count, "infra": berth.place, "reason": None}
        connection.execute(_SET_JOB, {"key": job.id} | values)
        self._events.append(event(job, job.task, JobStatus.STARTING, f"on {start.worker}", now))
        self._dequeue(job.id)
        self._add(Live(**attempt, tenancy=need.tenancy, row=job))
        self._hosts[job.pool][start.worker] = self._hosts[job.pool][start.worker].less(start.booking, need.tenancy)

    def _next_count(self, connection: Connection, worker: str, incarnation: int) -> int:
        if (key := (worker, incarnation)) not in self._counts:
            mine = (attempts.c.worker == worker) & (attempts.c.incarnation == incarnation)
            self._counts[key] = connection.scalar(select(func.max(attempts.c.worker_job_id)).where(mine)) or 0
        self._counts[key] += 1
        return self._counts[key]

    def job(self, id: int) -> AnyRow:
        with self._store.read() as connection:
            return whole_job(connection, id)

    def demand(self, pool: str, shape: dict[str, Any], closed: set[str], most: int, now: float) -> int:
        """How many workers the pool's running and waiting jobs need. A job that pauses keeps one, but adds none."""
        queue = self._queues.get(pool, [])
        needed = self._needed(pool, queue, shape, closed, most, now)
        if not (paused := [queued for _, where, queued in self._paused.values() if where == pool]):
            return needed
        with self._store.read() as connection:
            present = set(connection.scalars(select(workers.c.name).where(workers.c.pool == pool))) - closed
        return max(needed, min(len(present), self._needed(pool, sorted(queue + paused), shape, closed, most, now)))

    def _needed(
        self, pool: str, queue: list[Queued], shape: dict[str, Any], closed: set[str], most: int, now: float
    ) -> int:
        busy = {attempt.worker for attempt in self._attempts.values() if attempt.pool == pool}
        if not queue:
            return len(busy)
        mounts = self._pool_mounts.get(pool, Mounts())
        fresh = Host.empty("", capacity_of(shape), shape.get("seconds", math.inf), mounts)
        if not is_measured(fresh.capacity) and any(queued.need.wants[0].cpus for queued in queue):
            # How many jobs fit is not known until a first worker has been seen.
            return max(len(busy), 1)
        hosts = self._open_hosts(pool, closed, now)
        # An idle worker that has too little time left for the first job stands in no one's way.
        spent = [h for h in hosts if h.name not in busy and h.seconds_left < queue[0].need.seconds]
        shared = [host for host in hosts if host.name in busy]
        return len(busy) + len(spent) + placement.workers_needed(shared, fresh, queue, most - len(busy))
