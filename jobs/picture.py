"""The fleet as one round sees it, and the rows by which commands and the dispatcher learn of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import update

from ..model.blueprint import Offer
from ..stacks import rollout
from ..stacks.cost import hourly_price
from ..stacks.intent import Intent
from ..stacks.rollout import Facts, Status
from ..stacks.state import State
from . import assessment, queue, roster, schema, spend
from .assessment import Verdict
from .attendant import Attendant
from .requests import notice
from .store import Store, stack_row
from .tasks import outside_the_home
from .watch import Watched


@dataclass(frozen=True)
class Picture:
    state: State
    # The state's intent, with what an update under way is adding to it.
    intent: Intent
    verdicts: Mapping[str, Verdict]
    watched: Mapping[str, Watched]
    # Workers that the update under way disturbs.
    changing: Collection[str]
    # By pool: its offers, why it is halted, and why the budget keeps it from growing.
    offers: Mapping[str, Sequence[Offer]]
    halted: Mapping[str, str]
    held_back: Mapping[str, str]

    @property
    def is_complete(self) -> bool:
        """Whether every running worker has been looked at."""
        return all(watched.seen for watched in self.watched.values())

    def attendant(self, name: str) -> Attendant | None:
        return self.watched[name].attendant if name in self.watched else None

    @cached_property
    def closed(self) -> set[str]:
        intent, plain = self.intent, {name: Facts(verdict.status) for name, verdict in self.verdicts.items()}
        stalled = {name for name in intent.pools if name in self.halted or rollout.is_stalled(intent, name, plain)}
        pending = {name for name, w in intent.workers.items() if assessment.is_closed(intent, w, w.pool in stalled)}
        return pending | set(self.changing)

    def shapes(self, pool: str) -> list[dict[str, Any]]:
        revision = self.intent.pools[pool].revision
        attendants = [self.attendant(name) for name, w in self.intent.members(pool).items() if w.revision == revision]
        measured = [attendant.shape for attendant in attendants if attendant and attendant.shape]
        # Exclusive machines may all differ, so one says nothing of the others.
        alike = not self.offers[pool][0].exclusive or len(measured) == len(attendants)
        return assessment.pool_shapes(self.offers[pool], measured if alike else [])

    def worker_row(self, name: str, old: Mapping[str, Any] | None) -> dict[str, Any]:
        worker, verdict, attendant = self.intent.workers[name], self.verdicts[name], self.attendant(name)
        closed = name in self.closed
        if name in self.watched and not self.watched[name].seen and old and old["incarnation"] == worker.incarnation:
            # Not looked at yet, so what was last known stands.
            return {"name": name, "pool": worker.pool, "closed": closed}
        built = self.state.built.get(name, {}).get("incarnation") == worker.incarnation
        margin = notice(worker.offer.run_duration if worker.offer else None)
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
            "price": hourly_price(self.intent, worker),
        }

    def pool_row(self, name: str) -> dict[str, Any]:
        pool = self.intent.pools[name]
        revision = self.intent.revisions[pool.revision]
        template = revision.template
        state, reason = assessment.pool_state(self.intent, name, self.verdicts, self.closed)
        return {
            "name": name,
            "infra": ", ".join(map(str, template.infra)),
            "state": "FAILED" if name in self.halted else state,
            "reason": self.halted.get(name, reason or self.held_back.get(name)),
            "halted": name in self.halted,
            "min_workers": pool.scale.min,
            "max_workers": pool.scale.max,
            "shapes": self.shapes(name),
            "template": template.canonical() | {"setup": "", "envs": sorted(template.envs)},
            "mounts": outside_the_home(revision.files, {at: b.canonical() for at, b in template.buckets.items()}),
        }

    def publish(self, store: Store, asked: int, summary: Mapping[str, object], release: Collection[str]) -> bool:
        """Writes what has changed, unless a command has asked for a newer picture. Returns whether it wrote."""
        now = store.now()
        with store.read() as connection:
            old_pools, old_workers = roster.rows(connection, schema.pools), roster.rows(connection, schema.workers)
            stack, drain_by = stack_row(connection), self.intent.drain_by
            overdue = self.closed & roster.running_jobs(connection).keys() if drain_by and now > drain_by else ()
        pools = {name: self.pool_row(name) for name in self.intent.pools}
        workers = {name: self.worker_row(name, old_workers.get(name)) for name in self.intent.workers}
        summary = {**summary, "answered": asked} if self.is_complete else summary
        stale = any(getattr(stack, key) != value for key, value in summary.items())
        if not (stale or overdue or release or roster.differ(old_pools, pools) or roster.differ(old_workers, workers)):
            return False
        with store.write() as connection:
            if stack_row(connection).asked != asked:
                return False
            for name, pool in self.intent.pools.items():
                # An earlier name may have gone to another pool since, which keeps its own jobs.
                former = [was for was in pool.former_names if was in old_pools]
                if former and name not in old_pools:
                    queue.follow_rename(connection, former[-1], name)
            roster.write(connection, schema.pools, pools)
            roster.write(connection, schema.workers, workers)
            spend.follow(connection, now)
            roster.release(connection, release)
            queue.stop_attempts(connection, overdue, "drain")
            connection.execute(update(schema.stack).values(summary))
        return True
