"""Watches a stack's machines: observes them through their infras, attends those that are up, and fences the rest."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..infras.base import BuiltWorker, Down, Observation, Up
from ..model.errors import PoolformError
from ..model.project import Project
from ..stacks import readiness
from ..stacks.connection import Connection
from ..stacks.intent import Revision
from ..stacks.survey import Infras, by_infra
from .attendant import Attendant, Tenant

log = logging.getLogger(__name__)

_HALT_PATIENCE = 60


@dataclass
class Watched:
    worker: BuiltWorker
    revision: Revision
    # The receipts of the worker and its volumes.
    builds: object
    seen: Observation | None = None
    attendant: Attendant | None = None
    # Of a worker that is down: set once nothing can be running on it, with its nodes' folders where they can be read.
    remains: list[Path | None] | None = None
    fencing: bool = False

    @property
    def identity(self) -> object:
        """What it takes for all that is known of a worker to be out of date."""
        return self.builds, self.worker.blueprint.pool, self.worker.blueprint.offer.shape, self.revision.software


class Watch:
    def __init__(
        self,
        project: Project,
        infras: Infras,
        lease: Callable[[Attendant, Connection], Tenant] | None,
        on_change: Callable[[], None],
    ) -> None:
        self._project, self.infras, self._lease, self._on_change = project, infras, lease, on_change
        self.workers: dict[str, Watched] = {}
        self._observers: dict[str, asyncio.Task[None]] = {}
        self._chores: set[asyncio.Task[None]] = set()

    def follow(self, wanted: dict[str, Watched]) -> None:
        """Watches just these workers from now on."""
        for name, old in list(self.workers.items()):
            if name not in wanted or wanted[name].identity != old.identity:
                self._dismiss(self.workers.pop(name))
            else:
                old.worker = wanted[name].worker
        new = {name: watched for name, watched in wanted.items() if name not in self.workers}
        self.workers |= new
        for infra in by_infra(watched.worker for watched in new.values()):
            self.infras[infra].changed.set()
            if infra not in self._observers:
                self._observers[infra] = asyncio.create_task(self._observe(infra))

    def distrust(self) -> None:
        """Has every infra looked at again, and every failed worker tried again, before anything is said of them."""
        for name, watched in self.workers.items():
            if watched.attendant and watched.attendant.failure:
                self._dismiss(watched)
            if not isinstance(watched.seen, Down):
                self.workers[name] = Watched(watched.worker, watched.revision, watched.builds, None, watched.attendant)
        for infra in self._observers:
            self.infras[infra].changed.set()

    async def _observe(self, name: str) -> None:
        infra = self.infras[name]
        while True:
            infra.changed.clear()
            mine = [w for w in self.workers.values() if w.worker.blueprint.offer.place.infra == name]
            try:
                found = await self.infras.observe(name, [watched.worker for watched in mine]) if mine else {}
            except Exception:
                log.exception("%s could not be observed", name)
                found = {}
            for watched in mine:
                key = watched.worker.blueprint.key
                if key in found and self.workers.get(key) is watched:
                    self._learn(watched, found[key])
            calm = all(isinstance(w.seen, Up) and w.attendant and not w.attendant.trouble for w in mine)
            await asyncio.sleep(infra.busy_interval / 4)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(infra.changed.wait(), infra.calm_interval if calm else infra.busy_interval)

    def _learn(self, watched: Watched, seen: Observation) -> None:
        if watched.remains is not None and not isinstance(seen, Down):
            if not (isinstance(watched.seen, Down) and watched.seen.restartable):
                # Its jobs have been given to others. It stays lost until it is replaced.
                return
            watched.remains = None
        changed, watched.seen = seen != watched.seen, seen
        attendant = watched.attendant
        if isinstance(seen, Up) and attendant and attendant.up.nodes == seen.nodes:
            attendant.up = seen
        elif isinstance(seen, Up) and not watched.fencing:
            self._dismiss(watched)
            infra = self.infras[watched.worker.blueprint.offer.place.infra]

            def on_change(suspicious: bool) -> None:
                if suspicious:
                    infra.changed.set()
                self._on_change()

            links = [infra.link(watched.worker, node) for node in seen.nodes]
            watched.attendant = Attendant(
                self._project, watched.worker, watched.revision, seen, links, self._lease, on_change
            )
        elif isinstance(seen, Down):
            self._dismiss(watched)
            if watched.remains is None and not watched.fencing:
                watched.fencing = True
                self._chore(self._fence(watched, seen))
        if changed:
            self._on_change()

    async def _fence(self, watched: Watched, down: Down) -> None:
        """Ranks on the surviving nodes must be over before their job runs anywhere else."""
        infra = self.infras[watched.worker.blueprint.offer.place.infra]
        links = [infra.link(watched.worker, node) for node in down.survivors]
        try:
            await asyncio.wait_for(asyncio.gather(*map(readiness.halt, links)), _HALT_PATIENCE)
            watched.remains = [link.local_root() for link in links]
        except (PoolformError, OSError, TimeoutError) as error:
            log.warning("%s is down, but its other nodes could not be stopped: %s", watched.worker.blueprint.key, error)
        finally:
            watched.fencing = False
            self._on_change()
            await asyncio.gather(*(link.close() for link in links), return_exceptions=True)

    def _dismiss(self, watched: Watched) -> None:
        if attendant := watched.attendant:
            watched.attendant = None
            attendant.stop()
            self._chore(attendant.close_links())

    def _chore(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def close(self) -> None:
        for task in (*self._observers.values(), *self._chores):
            task.cancel()
        self.follow({})
        await asyncio.gather(*self._observers.values(), *self._chores, return_exceptions=True)
        await self.infras.close()
