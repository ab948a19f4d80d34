"""Tends a stack's workers in rounds: look, tell the store, decide the next step, and have the engine take it.

The scheduler does this for as long as it runs. Where none is running, `apply` does, until the pools are ready.
"""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from sqlalchemy import update as sql_update

from ..infras.base import Down
from ..model.blueprint import Offer
from ..model.errors import PoolformError
from ..model.faults import CloudError, Fault
from ..model.project import Project
from ..stacks import budget, rollout
from ..stacks.backend import Superseded
from ..stacks.connection import Connection
from ..stacks.intent import Desire, Intent
from ..stacks.rollout import Facts, Status
from ..stacks.state import State, blank
from ..stacks.survey import Infras
from ..stacks.updates import Writer, read_state, update
from . import roster, schema
from .assessment import Verdict, assess
from .attendant import Attendant, Tenant
from .dispatcher import Dispatcher, Ended, Live
from .own_pools import with_own_pools
from .picture import Picture
from .removal import Removals
from .session import salvage
from .setbacks import WHOLE_UPDATE, Setbacks, is_time_to_retry
from .store import AnyRow, Store, StoreError, stack_row
from .tasks import is_own_pool
from .watch import Watch, Watched

log = logging.getLogger(__name__)

# Failures in a row of one worker's set-up, after which its pool is halted.
MOST_SETUP_FAILURES = 3


class Office(Protocol):
    """The scheduler, as the fleet sees it."""

    dispatcher: Dispatcher

    def lease(self, attendant: Attendant, connection: Connection) -> Tenant: ...
    def post(self, news: Ended | None) -> None: ...


class Fleet:
    def __init__(self, project: Project, store: Store, office: Office | None = None) -> None:
        self._project, self._store, self._office = project, store, office
        self._woken = asyncio.Event()
        self._waking_at = -math.inf
        self.state = State(blank())
        self._watch = self._new_watch()
        self._read_at = -math.inf
        self._reading = asyncio.Lock()
        self._asked = -1
        self._any_held = False
        self._unsettled: set[str] = set()
        self._offers: dict[str, list[Offer]] = {}
        # Holds that a command took, to be lifted when the rows reflect its intent.
        self._to_release: set[str] = set()
        self._updating: asyncio.Task[None] | None = None
        self._updating_keys: set[str] = set()
        # The intent that our update is writing, and the workers that it disturbs.
        self._writing: Intent | None = None
        self._changing: set[str] = set()
        # Whether our update also looks for what an earlier one left behind. `apply` must hear how that ends.
        self._sweeping = False
        self._setbacks = Setbacks()
        self._halted: dict[str, str] = {}
        # Why the budget keeps a pool from growing.
        self._held_back: dict[str, str] = {}
        self._removals = Removals(project, store, self.wake)
        self._salvages: dict[str, asyncio.Task[None]] = {}
        self._first_seen: dict[tuple[str, int], float] = {}

    def _new_watch(self) -> Watch:
        lease = self._office.lease if self._office else None
        return Watch(self._project, Infras(self.state.desire.owner), lease, self.wake)

    def wake(self) -> None:
        self._woken.set()

    def wake_soon(self) -> None:
        """For a change of the queue: starting a job comes first, and a burst of them needs only one round."""
        loop = asyncio.get_running_loop()
        if self._waking_at < loop.time():
            self._waking_at = loop.call_later(0.25, self.wake).when()

    async def run(self) -> None:
        try:
            while True:
                self._woken.clear()
                began = time.monotonic()
                try:
                    await self._round()
                except (PoolformError, OSError) as error:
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
            self._removals.keep_only(())
            for salvaging in self._salvages.values():
                salvaging.cancel()
            await self._watch.close()

    async def _round(self) -> None:
        now = self._store.now()
        with self._store.read() as connection:
            stack, held = stack_row(connection), roster.is_any_held(connection, now)
        if self._any_held and not held:
            self._tell_dispatcher()
        self._any_held = held
        # Someone else's update is told of when it ends. If they died, a hold or an unfinished worker is the only sign.
        in_flux = held or self._updating or not all(map(self._setbacks.error, self._unsettled))
        if stack.asked > self._asked or time.monotonic() - self._read_at > (5 if in_flux else 300):
            await self._read(stack)
        if self._writing and self.state.intent.generation >= self._writing.generation:
            # Now, since `apply` may see these rows and leave before the update has ended.
            self._to_release |= self._changing
            self._writing, self._changing = None, set()
            self._follow()
        if self._office:
            self._retry_setups()
            self._report_losses(self._office)
        picture = self._picture()
        if picture.publish(self._store, self._asked, self._summary(picture.intent), self._to_release):
            self._to_release = set()
            self._tell_dispatcher()
        if not self._updating and picture.is_complete:
            self._decide(picture)

    def _tell_dispatcher(self) -> None:
        if self._office:
            self._office.dispatcher.pools_changed()
            self._office.post(None)

    async def _read(self, stack: AnyRow) -> None:
        # In turn, so that an older state never follows a newer.
        async with self._reading:
            state = await read_state(self._project)
            if state.intent.store not in ("", stack.id) and (state.intent.pools or state.intent.workers):
                raise PoolformError(f"{self._project} belongs to another job store, so its workers are left alone.")
            same_clients = self._watch.infras.update(state.desire.owner)
            if not same_clients:
                await self._watch.close()
        self.state, self._unsettled, self._read_at, self._offers = state, state.unsettled(), time.monotonic(), {}
        self._watch = self._watch if same_clients else self._new_watch()
        if stack.asked > self._asked:
            self._start_afresh(stack)
        self._setbacks.keep_current(state, self._unsettled)
        self._follow()

    def _start_afresh(self, stack: AnyRow) -> None:
        self._asked, self._setbacks = stack.asked, Setbacks()
        self._watch.distrust()
        with self._store.read() as connection:
            pools = roster.rows(connection, schema.pools)
        self._halted = {name: row["reason"] for name, row in pools.items() if row["halted"]}
        if stack.errors and stack.asked != stack.answered:
            self._to_release = set(stack.errors["held"])
            errors = {key: CloudError.untagged(text) for key, text in stack.errors["errors"].items()}
            if errors and stack.errors["generation"] == self.state.intent.generation:
                self._setbacks.note_update(self.state, errors, self._unsettled)

    def _follow(self) -> None:
        intent, wanted = self.state.intent, dict[str, Watched]()
        for name, worker in intent.workers.items():
            settled = name not in self._unsettled and name not in self._changing
            if settled and not worker.stopped and (built := self.state.worker(name)):
                keys = [name, *(volume.key for volume in built.blueprint.volumes.values())]
                wanted[name] = Watched(built, intent.revisions[worker.revision], list(map(self.state.built.get, keys)))
        self._watch.follow(wanted)

    def _verdict(self, intent: Intent, name: str) -> Verdict:
        if self._writing and name in self._changing:
            return Verdict(Status.PROVISIONING if name in self._writing.workers else Status.DRAINING)
        unsettled, watched = name in self._unsettled, self._watch.workers.get(name)
        exists = unsettled and self.state.worker(name) is not None
        # A network that only this worker used goes after it, at the end of the update.
        unsettled |= name in self._updating_keys and intent.workers[name].offer is None
        return assess(intent.workers[name], unsettled, exists, self._setbacks.error(name), watched)

    def _picture(self) -> Picture:
        intent = self.state.intent
        if self._writing:
            parts = ("workers", "pools", "revisions")
            intent = intent.model_copy(
                update={key: getattr(intent, key) | getattr(self._writing, key) for key in parts}
            )
        for name, pool in intent.pools.items():
            if pool.revision not in self._offers:
                self._offers[pool.revision] = intent.offers(name)
        return Picture(
            self.state,
            intent,
            {name: self._verdict(intent, name) for name in intent.workers},
            self._watch.workers,
            self._changing,
            {name: self._offers[pool.revision] for name, pool in intent.pools.items()},
            self._halted,
            self._held_back,
        )

    def _summary(self, intent: Intent) -> dict[str, object]:
        """What is unfinished or failing outside the pools."""
        elsewhere = sorted(self._unsettled - intent.workers.keys())
        failing = (key for key in (WHOLE_UPDATE, *elsewhere) if self._setbacks.error(key))
        problem = next((f"{key or 'the update'}: {self._setbacks.error(key)}" for key in failing), None)
        pending = elsewhere or self._sweeping or any(volume.leaving for volume in intent.volumes.values())
        return {"problem": problem, "settled": not pending}

    def _retry_setups(self) -> None:
        """Tries failed set-ups again, and halts the pools for which there is no hope."""
        intent = self.state.intent
        for name, worker in intent.workers.items():
            is_own = worker.pool in intent.pools and intent.pools[worker.pool].job
            if is_own and not worker.offer and any(tried.fault == Fault.REFUSED for tried in worker.tried):
                self._halted[worker.pool] = rollout.why_no_offer(worker)
            attendant = self._watch.workers[name].attendant if name in self._watch.workers else None
            if not attendant or not attendant.failure or (worker.pool in self._halted and not attendant.shape):
                continue
            if attendant.failures >= MOST_SETUP_FAILURES and not attendant.shape and not worker.proven:
                verdict = "its set-up keeps failing, so it is not healed or grown until the next apply"
                self._halted[worker.pool] = f"{verdict}. {name}: {attendant.failure}"
            elif is_time_to_retry(attendant.failed_at, attendant.failures, first_pause=1):
                attendant.retry()

    def _report_losses(self, office: Office) -> None:
        for attempt in office.dispatcher.attempts() if office.dispatcher.loaded else ():
            worker, watched = self.state.intent.workers.get(attempt.worker), self._watch.workers.get(attempt.worker)
            if not worker or worker.incarnation != attempt.incarnation or worker.stopped:
                if attempt.worker not in self._unsettled:
                    office.post(Ended(attempt.id, "lost", detail=f"{attempt.worker} is gone"))
            elif watched and watched.remains is not None and isinstance(down := watched.seen, Down):
                if attempt.id in self._salvages:
                    continue
                cause = f"{attempt.worker} was lost: {down.reason}"
                lost = Ended(attempt.id, "lost", detail=cause, crashed=down.crashed)
                self._salvages[attempt.id] = asyncio.create_task(self._salvage(office, attempt, watched.remains, lost))

    async def _salvage(self, office: Office, attempt: Live, roots: list[Path | None], lost: Ended) -> None:
        try:
            office.post(await salvage(self._project, self._store, attempt, roots, lost))
        finally:
            del self._salvages[attempt.id]

    def _still_collecting(self, before: Intent, after: Intent) -> set[str]:
        """Of the workers that poolform is giving up by itself, those that still have files of jobs."""
        self._removals.keep_only(before.workers)
        return {
            name
            for name, worker in before.workers.items()
            if name not in after.workers
            and (is_own_pool(worker.pool) or not worker.leaving)
            and not self._removals.may_remove(name, worker.incarnation, partial(self._watch.workers.get, name))
        }

    def _facts(self, picture: Picture, name: str, busy: bool, last_visit: float, now: float) -> Facts:
        worker, verdict, attendant = picture.intent.workers[name], picture.verdicts[name], picture.attendant(name)
        active = [self._first_seen[name, worker.incarnation], last_visit]
        active.append(now - (time.monotonic() - attendant.ready_at) if attendant else 0)
        active.append(self._office.dispatcher.last_busy.get(name, 0) if self._office else 0)
        seen = picture.watched[name].seen if name in picture.watched else None
        never_worked = bool(attendant and attendant.failure and not attendant.shape) and not worker.proven
        retry_due = self._setbacks.may_try_offers_again(name, worker, verdict.status is Status.READY)
        return Facts(
            verdict.status,
            busy=busy,
            visited=roster.is_visited(last_visit, now) and verdict.status is not Status.LOST,
            idle_for=now - max(active),
            restartable=isinstance(seen, Down) and seen.restartable,
            denied=verdict.denied,
            retry_due=retry_due and bool(self._office),
            release=never_worked and worker.pool in self._halted,
        )

    def _next(self, picture: Picture) -> Desire:
        intent, now = self.state.intent, self._store.now()
        with self._store.read() as connection:
            busy, visits = roster.running_jobs(connection), roster.last_visits(connection)
            wanted = roster.wanted_pools(connection, now)
        lives = [(name, worker.incarnation) for name, worker in intent.workers.items()]
        self._first_seen = {life: self._first_seen.get(life, now) for life in lives}
        facts = {name: self._facts(picture, name, name in busy, visits.get(name, 0), now) for name in intent.workers}
        dispatcher = self._office.dispatcher if self._office else None
        demand = {
            name: dispatcher.demand(name, picture.shapes(name)[0], picture.closed, pool.scale.max, now)
            for name, pool in intent.pools.items()
            if dispatcher and pool.scale.min < pool.scale.max
        }
        demand |= {name: max(demand.get(name, 0), 1) for name in wanted}
        stepped = rollout.step(intent, facts, demand, self._halted)
        if collecting := self._still_collecting(intent, stepped):
            # No other worker is given up in their place.
            facts |= {name: replace(facts[name], idle_for=-math.inf) for name in stepped.workers.keys() & facts.keys()}
            facts |= {name: replace(facts[name], busy=True) for name in collecting}
            stepped = rollout.step(intent, facts, demand, self._halted)
        desire = self.state.desire.with_intent(stepped)
        if dispatcher:
            new = {name: dispatcher.job(id) for name, id in dispatcher.own_pools.items() if name not in intent.pools}
            desire = with_own_pools(desire, dispatcher.own_pools, {n: job.tasks[job.task] for n, job in new.items()})
        affordable, self._held_back = budget.hold_back(intent, desire.intent)
        return desire.with_intent(affordable)

    def _decide(self, picture: Picture) -> None:
        # Only a scheduler tries again what has failed: `apply` reports it.
        may_retry = bool(self._office)
        if not self._setbacks.is_due(WHOLE_UPDATE, may_retry) or (self._office and not self._office.dispatcher.loaded):
            return
        desire = self._next(picture)
        before, after = self.state.intent, desire.intent
        keys = {key for key in self._unsettled if self._setbacks.is_due(key, may_retry)}
        if after == before and not keys:
            return
        changed = {n for n in {*before.workers, *after.workers} if before.workers.get(n) != after.workers.get(n)}
        # Marking a worker as leaving does nothing to it yet.
        changed -= {name for name, worker in after.workers.items() if worker.leaving}
        keys |= changed | (self.state.unsettled(after) - self._unsettled)
        given_back = (name for name in changed - after.workers.keys() if not before.workers[name].leaving)
        unvisited = [name for name in given_back if picture.verdicts[name].status is not Status.LOST]
        if roster.hold(self._store, changed, only_if_idle=True, unvisited=unvisited):
            if after != before:
                self._writing, self._changing = desire.following(before).intent, changed
                self._follow()
            self._sweeping, self._updating_keys = bool(self.state.unfinished_infras()), keys
            self._updating = asyncio.create_task(self._update(self.state, desire, keys, changed))
            self.wake()

    async def _update(self, state: State, desire: Desire, keys: set[str], held: set[str]) -> None:
        writer = Writer("the scheduler" if self._office else "a rollout", by_user=False, patience=math.inf)
        log.info("updating %s", ", ".join(sorted(keys)) or "the intent")
        try:
            errors = await update(self._project, state, desire, writer, keys)
        except Superseded:
            errors, keys = {}, set()
        except (PoolformError, OSError) as error:
            errors = {WHOLE_UPDATE: CloudError(Fault.UNAVAILABLE, str(error))}
        for key, error in errors.items():
            log.warning("%s: %s", key or "the update", error)
        while True:
            try:
                await self._read(self._store.stack())
                break
            except (PoolformError, OSError) as error:
                log.error("%s", error)
                await asyncio.sleep(3)
        # If someone has written since, what is unfinished is theirs.
        if self.state.intent.generation <= desire.following(state.intent).intent.generation:
            self._setbacks.note_update(self.state, errors, self._unsettled & keys)
        self._writing, self._changing, self._updating, self._sweeping = None, set(), None, False
        self._updating_keys = set()
        self._to_release |= held
        self._follow()
        self.wake()
