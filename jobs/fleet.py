"""Tends a stack's workers in rounds: look, tell the store, decide the next step, and have the engine take it.

The scheduler does this for as long as it runs. Where none is running, `apply` does, until the pools are ready.
"""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import dataclass
from typing import Any, Protocol

from sqlalchemy import update as sql_update

from ..infras.base import Down
from ..model.blueprint import Offer
from ..model.errors import PoolformError
from ..model.faults import CloudError, Fault
from ..model.project import Project
from ..stacks import budget, rollout
from ..stacks.backend import Superseded
from ..stacks.connection import Connection
from ..stacks.cost import hourly_price
from ..stacks.intent import Desire, Intent
from ..stacks.rollout import Facts, Status
from ..stacks.state import State, blank, receipts
from ..stacks.survey import Infras
from ..stacks.updates import Writer, read_state, update
from . import assessment, queue, roster, schema, spend
from .assessment import Verdict
from .attendant import Attendant, Tenant
from .dispatcher import Dispatcher, Ended
from .own_pools import with_own_pools
from .session import salvage
from .store import Store, StoreError, stack_row
from .watch import Watch, Watched

log = logging.getLogger(__name__)

# Failures in a row of one worker's set-up, after which its pool is halted.
MOST_SETUP_FAILURES = 3
_SETUP_RETRY = 1
_LONGEST_BACKOFF = 300


class Office(Protocol):
    """The scheduler, as the fleet sees it."""

    dispatcher: Dispatcher

    def lease(self, attendant: Attendant, connection: Connection) -> Tenant: ...
    def post(self, news: Ended | None) -> None: ...


@dataclass(frozen=True)
class _Setback:
    error: CloudError | None
    # The receipt that the engine failed to write, or None for a deletion.
    receipt: object
    count: int
    at: float

    def is_over(self, first_pause: float) -> bool:
        return time.time() >= self.at + min(first_pause * 2 ** (self.count - 1), _LONGEST_BACKOFF)


class Fleet:
    def __init__(self, project: Project, store: Store, office: Office | None = None) -> None:
        self._project, self._store, self._office = project, store, office
        self._woken = asyncio.Event()
        self.state = State(blank())
        self._watch: Watch | None = None
        self._read_at = -math.inf
        self._reading = asyncio.Lock()
        self._asked = -1
        self._any_held = False
        self._unsettled: set[str] = set()
        self._offers: dict[str, list[Offer]] = {}
        # Holds that a command took, to be lifted when the rows reflect its intent.
        self._to_release: set[str] = set()
        self._updating: asyncio.Task[None] | None = None
        # The intent that our update is writing, and the workers that it disturbs.
        self._writing: Intent | None = None
        self._changing: set[str] = set()
        # Failures of the engine by key, and rounds of all offers without a machine by worker.
        self._setbacks: dict[str, _Setback] = {}
        self._droughts: dict[str, _Setback] = {}
        self._halted: dict[str, str] = {}
        # Why the budget keeps a pool from growing.
        self._held_back: dict[str, str] = {}
        self._first_seen: dict[tuple[str, int], float] = {}

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        try:
            while True:
                self._woken.clear()
                began = time.monotonic()
                try:
                    await self._round()
                except PoolformError as error:
                    if not self._office:
                        raise
                    log.error("%s", error)
                    with contextlib.suppress(StoreError), self._store.write() as connection:
                        connection.execute(sql_update(schema.stack).values(problem=f"The scheduler says: {error}"))
                    await asyncio.sleep(3)
                # However often it is woken, tending takes a small part of the time.
                await asyncio.sleep(min(1, max(0.05, 10 * (time.monotonic() - max(began, self._read_at)))))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), 2)
        finally:
            if self._updating:
                self._updating.cancel()
            if self._watch:
                await self._watch.close()

    async def _round(self) -> None:
        with self._store.read() as connection:
            stack, held = stack_row(connection), roster.is_any_held(connection)
        if self._any_held and not held and self._office:
            self._office.dispatcher.pools_changed()
            self._office.post(None)
        self._any_held = held
        # Someone else's update is told of when it ends. If they died, a hold or an unfinished worker is the only sign.
        in_flux = held or self._updating or self._unsettled - self._setbacks.keys()
        if stack.asked != self._asked or time.monotonic() - self._read_at > (5 if in_flux else 300):
            await self._read(stack)
        assert self._watch
        intent = self.state.intent
        if self._writing and intent.generation >= self._writing.generation:
            # Now, since `apply` may see these rows and leave before the update has ended.
            self._to_release |= self._changing
            self._writing, self._changing = None, set()
            self._follow()
        self._retry_setups(intent)
        self._report_losses()
        shown = intent
        if self._writing:
            shown = intent.model_copy(
                update={
                    key: getattr(intent, key) | getattr(self._writing, key) for key in ("workers", "pools", "revisions")
                }
            )
        verdicts = {name: self._verdict(shown, name) for name in shown.workers}
        busy, closed, shapes = self._publish(shown, verdicts)
        if not self._updating and all(watched.seen for watched in self._watch.workers.values()):
            self._decide(verdicts, busy, closed, shapes)

    async def _read(self, stack: Any) -> None:
        # In turn, so that an older state never follows a newer.
        async with self._reading:
            state = await read_state(self._project)
        if state.intent.store not in ("", stack.id) and (state.intent.pools or state.intent.workers):
            raise PoolformError(f"{self._project} belongs to another job store, so this one leaves its workers alone.")
        if self._watch and not self._watch.infras.update(state.desire.owner):
            await self._watch.close()
            self._watch = None
        lease = self._office.lease if self._office else None
        self._watch = self._watch or Watch(self._project, Infras(state.desire.owner), lease, self.wake)
        self.state, self._unsettled, self._read_at = state, state.unsettled(), time.monotonic()
        self._offers = {}
        if stack.asked != self._asked:
            self._start_afresh(stack)
        wanted = receipts(state.intent)
        self._setbacks = {
            key: setback
            for key, setback in self._setbacks.items()
            if key == "" or (key in self._unsettled and setback.receipt == wanted.get(key))
        }
        self._follow()

    def _start_afresh(self, stack: Any) -> None:
        assert self._watch
        self._asked = stack.asked
        self._setbacks, self._droughts = {}, {}
        self._watch.distrust()
        with self._store.read() as connection:
            pools = roster.rows(connection, schema.pools)
        self._halted = {name: row["reason"] for name, row in pools.items() if row["halted"]}
        if stack.errors and stack.asked != stack.answered:
            self._to_release = set(stack.errors["held"])
            if stack.errors["generation"] == self.state.intent.generation:
                errors = {key: CloudError.untagged(text) for key, text in stack.errors["errors"].items()}
                self._note(errors, self._unsettled)

    def _follow(self) -> None:
        assert self._watch
        intent, wanted = self.state.intent, dict[str, Watched]()
        for name, worker in intent.workers.items():
            settled = name not in self._unsettled and name not in self._changing
            if settled and not worker.stopped and (built := self.state.worker(name)):
                keys = [name, *(volume.key for volume in built.blueprint.volumes.values())]
                wanted[name] = Watched(built, intent.revisions[worker.revision], list(map(self.state.built.get, keys)))
        self._watch.follow(wanted)

    def _verdict(self, intent: Intent, name: str) -> Verdict:
        assert self._watch
        if self._writing and name in self._changing:
            return Verdict(Status.PROVISIONING if name in self._writing.workers else Status.DRAINING)
        unsettled, setback = name in self._unsettled, self._setbacks.get(name)
        exists = unsettled and self.state.worker(name) is not None
        error = setback.error if setback else None
        return assessment.assess(intent.workers[name], unsettled, exists, error, self._watch.workers.get(name))

    def _retry_setups(self, intent: Intent) -> None:
        """Only a scheduler tries a failed set-up again: `apply` reports it."""
        assert self._watch
        for name, watched in self._watch.workers.items() if self._office else ():
            attendant, pool = watched.attendant, intent.workers[name].pool
            if not attendant or not attendant.failure or (pool in self._halted and not attendant.shape):
                continue
            if attendant.failures >= MOST_SETUP_FAILURES and not attendant.shape and not intent.workers[name].proven:
                verdict = "its set-up keeps failing, so it is not healed or grown until the next apply"
                self._halted[pool] = f"{verdict}. {name}: {attendant.failure}"
            elif _Setback(None, None, attendant.failures, attendant.failed_at).is_over(_SETUP_RETRY):
                attendant.retry()

    def _report_losses(self) -> None:
        assert self._watch
        if not self._office or not self._office.dispatcher.loaded:
            return
        for attempt in self._office.dispatcher.attempts():
            worker, watched = self.state.intent.workers.get(attempt.worker), self._watch.workers.get(attempt.worker)
            if not worker or worker.incarnation != attempt.incarnation or worker.stopped:
                if attempt.worker not in self._unsettled:
                    self._office.post(Ended(attempt.id, "lost", detail=f"{attempt.worker} is gone"))
            elif watched and watched.remains is not None and isinstance(watched.seen, Down):
                cause = f"{attempt.worker} was lost: {watched.seen.reason}"
                self._office.post(salvage(self._project, attempt, watched.remains, cause))

    def _shapes(self, intent: Intent, name: str) -> list[dict[str, Any]]:
        assert self._watch
        revision = intent.pools[name].revision
        if revision not in self._offers:
            self._offers[revision] = intent.offers(name)
        watched = [self._watch.workers.get(key) for key, w in intent.members(name).items() if w.revision == revision]
        measured = [w.attendant.shape for w in watched if w and w.attendant and w.attendant.shape]
        # Exclusive machines may all differ, so one says nothing of the others.
        alike = not self._offers[revision][0].exclusive or len(measured) == len(watched)
        held = [w.offer for w in intent.members(name).values() if w.offer and w.revision == revision][:1]
        return assessment.pool_shapes(self._offers[revision] or held, measured if alike else [])

    def _publish(
        self, intent: Intent, verdicts: dict[str, Verdict]
    ) -> tuple[set[str], set[str], dict[str, list[dict[str, Any]]]]:
        """Writes what has changed to the store. Returns the busy and the closed workers, and each pool's shapes."""
        assert self._watch
        plain = {name: Facts(verdict.status) for name, verdict in verdicts.items()}
        stalled = {name for name in intent.pools if name in self._halted or rollout.is_stalled(intent, name, plain)}
        closed = {
            n for n, w in intent.workers.items() if assessment.is_closed(intent, w, w.pool in stalled)
        } | self._changing
        workers = {name: self._worker_row(intent, name, verdict, name in closed) for name, verdict in verdicts.items()}
        pools = {name: self._pool_row(intent, name, verdicts, closed) for name in intent.pools}
        elsewhere = [key for key in ("", *sorted(self._unsettled)) if key not in intent.workers]
        problem = next(
            (f"{key or 'the update'}: {self._setbacks[key].error}" for key in elsewhere if key in self._setbacks), None
        )
        leftovers = self._unsettled - intent.workers.keys() or any(v.leaving for v in intent.volumes.values())
        summary: dict[str, object] = {"problem": problem, "settled": not leftovers}
        if all(watched.seen for watched in self._watch.workers.values()):
            summary["answered"] = self._asked

        with self._store.read() as connection:
            old = roster.rows(connection, schema.pools), roster.rows(connection, schema.workers)
            busy, stack = set(roster.running_jobs(connection)), stack_row(connection)
        for name, row in workers.items():
            watched = self._watch.workers.get(name)
            if watched and not watched.seen and name in old[1] and old[1][name]["incarnation"] == row["incarnation"]:
                # Not looked at yet, so what was last known stands.
                workers[name] = {"name": name, "closed": row["closed"]}
        overdue = closed & busy if intent.drain_by and time.time() > intent.drain_by else set[str]()
        stale = any(getattr(stack, key) != value for key, value in summary.items())
        if stale or overdue or self._to_release or roster.differ(old[0], pools) or roster.differ(old[1], workers):
            with self._store.write() as connection:
                if stack_row(connection).asked != self._asked:
                    self.wake()
                    return busy, closed, {name: row["shapes"] for name, row in pools.items()}
                for name, pool in intent.pools.items():
                    queue.follow_rename(connection, old[0].keys() & set(pool.former_names), name)
                roster.write(connection, schema.pools, pools)
                roster.write(connection, schema.workers, workers)
                spend.follow(connection, time.time())
                roster.release(connection, self._to_release)
                queue.stop_attempts(connection, overdue, "drain")
                connection.execute(sql_update(schema.stack).values(summary))
            self._to_release = set()
            if self._office:
                self._office.dispatcher.pools_changed()
                self._office.post(None)
        return busy, closed, {name: row["shapes"] for name, row in pools.items()}

    def _worker_row(self, intent: Intent, name: str, verdict: Verdict, closed: bool) -> dict[str, Any]:
        assert self._watch
        worker, watched = intent.workers[name], self._watch.workers.get(name)
        attendant = watched.attendant if watched else None
        built = self.state.built.get(name, {}).get("incarnation") == worker.incarnation
        margin = assessment.notice(worker.offer.run_duration if worker.offer else None)
        return {
            "name": name,
            "pool": worker.pool,
            "incarnation": worker.incarnation,
            "status": str(Status.DRAINING if closed and verdict.status is Status.READY else verdict.status),
            "reason": verdict.reason,
            "closed": closed,
            "capacity": attendant.shape.canonical() if attendant and attendant.shape else None,
            "expires_at": attendant.up.expires_at - margin if attendant and attendant.up.expires_at else None,
            "billed": spend.is_billed(worker, verdict.status, built, attendant is not None),
            "price": hourly_price(intent, worker),
        }

    def _pool_row(self, intent: Intent, name: str, verdicts: dict[str, Verdict], closed: set[str]) -> dict[str, Any]:
        pool = intent.pools[name]
        template = intent.revisions[pool.revision].template
        state, reason = assessment.pool_state(intent, name, verdicts, closed)
        hopeless = any(t.fault == Fault.REFUSED for w in intent.members(name).values() if not w.offer for t in w.tried)
        if pool.job and hopeless and reason:
            self._halted[name] = reason
        return {
            "name": name,
            "infra": ", ".join(map(str, template.infra)),
            "state": "FAILED" if name in self._halted else state,
            "reason": self._halted.get(name, reason or self._held_back.get(name)),
            "halted": name in self._halted,
            "min_workers": pool.scale.min,
            "max_workers": pool.scale.max,
            "shapes": self._shapes(intent, name),
            "template": template.canonical() | {"setup": "", "envs": sorted(template.envs)},
        }

    def _facts(self, name: str, verdict: Verdict, busy: bool, now: float) -> Facts:
        assert self._watch
        worker, watched = self.state.intent.workers[name], self._watch.workers.get(name)
        attendant = watched.attendant if watched else None
        active = [self._first_seen.setdefault((name, worker.incarnation), now), attendant.ready_at if attendant else 0]
        active.append(self._office.dispatcher.last_busy.get(name, 0) if self._office else 0)
        if worker.offer is None:
            drought = self._droughts.get(name)
            if not drought or drought.receipt != worker.incarnation:
                drought = self._droughts[name] = _Setback(
                    None, worker.incarnation, drought.count + 1 if drought else 1, now
                )
        elif verdict.status is Status.READY:
            self._droughts.pop(name, None)
        seen = watched.seen if watched else None
        return Facts(
            verdict.status,
            busy=busy,
            idle_for=now - max(active),
            restartable=isinstance(seen, Down) and seen.restartable,
            denied=verdict.denied,
            retry_due=bool(self._office) and worker.offer is None and self._droughts[name].is_over(15),
            release=worker.pool in self._halted
            and not worker.proven
            and bool(attendant and attendant.failure and not attendant.shape),
        )

    def _decide(
        self, verdicts: dict[str, Verdict], busy: set[str], closed: set[str], shapes: dict[str, list[dict[str, Any]]]
    ) -> None:
        intent, now = self.state.intent, time.time()
        if "" in self._setbacks and not (self._office and self._setbacks[""].is_over(5)):
            return
        if self._office and not self._office.dispatcher.loaded:
            return
        facts = {name: self._facts(name, verdicts[name], name in busy, now) for name in intent.workers}
        self._first_seen = {(n, w.incarnation): self._first_seen[n, w.incarnation] for n, w in intent.workers.items()}
        demand = {
            name: self._office.dispatcher.demand(name, shapes[name][0], closed, pool.scale.max, now)
            for name, pool in intent.pools.items()
            if self._office and pool.scale.min < pool.scale.max
        }
        desire = self.state.desire.with_intent(rollout.step(intent, facts, demand, self._halted))
        if self._office:
            desire = self._with_own_pools(desire, self._office.dispatcher)
        after, self._held_back = budget.hold_back(intent, desire.intent)
        desire = desire.with_intent(after)
        changed = {
            name for name in {*intent.workers, *after.workers} if intent.workers.get(name) != after.workers.get(name)
        }
        # Marking a worker as leaving does nothing to it yet.
        changed -= {name for name, worker in after.workers.items() if worker.leaving}
        due = {
            key
            for key in self._unsettled
            if key not in self._setbacks or (self._office and self._setbacks[key].is_over(5))
        }
        keys = changed | due | (self.state.unsettled(after) - self._unsettled if after != intent else set())
        if (keys or after != intent) and roster.hold(self._store, changed, only_if_idle=True):
            if after != intent:
                self._writing, self._changing = after.model_copy(update={"generation": intent.generation + 1}), changed
                self._follow()
            self._updating = asyncio.create_task(self._update(desire, keys, changed))
            self.wake()

    def _with_own_pools(self, desire: Desire, dispatcher: Dispatcher) -> Desire:
        jobs = {
            name: dispatcher.job(id) for name, id in dispatcher.own_pools.items() if name not in desire.intent.pools
        }
        return with_own_pools(desire, dispatcher.own_pools, {name: job.tasks[job.task] for name, job in jobs.items()})

    async def _update(self, desire: Desire, keys: set[str], held: set[str]) -> None:
        writer = Writer("the scheduler" if self._office else "a rollout", by_user=False, patience=math.inf)
        log.info("updating %s", ", ".join(sorted(keys)) or "the intent")
        try:
            errors = await update(self._project, self.state, desire, writer, keys)
        except Superseded:
            errors = {}
        except (PoolformError, OSError) as error:
            errors = {"": CloudError(Fault.UNAVAILABLE, str(error))}
        for key, error in errors.items():
            log.warning("%s: %s", key or "the update", error)
        while True:
            try:
                await self._read(self._store.stack())
                break
            except PoolformError as error:
                log.error("%s", error)
                await asyncio.sleep(3)
        if (earlier := self._setbacks.pop("", None)) and errors and not self._unsettled & keys:
            self._setbacks[""] = earlier
        self._note(errors, self._unsettled & keys)
        self._writing, self._changing, self._updating = None, set(), None
        self._to_release |= held
        self._follow()
        self.wake()

    def _note(self, errors: dict[str, CloudError], unfinished: set[str]) -> None:
        """What was left unfinished without an error of its own was stopped by what it depends on."""
        if not errors:
            return
        wanted = receipts(self.state.intent)
        key, first = min(errors.items(), key=lambda item: item[0] in self.state.intent.workers)
        shared = CloudError(Fault.UNAVAILABLE, f"{key}: {first}" if key else str(first))
        for key in unfinished or {""}:
            count = self._setbacks[key].count + 1 if key in self._setbacks else 1
            self._setbacks[key] = _Setback(errors.get(key, shared), wanted.get(key), count, time.time())
