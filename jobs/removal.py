"""Holds back the removal of a worker that poolform gives up by itself, until what jobs wrote there is collected."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection

from sqlalchemy import select

from ..infras.base import Down
from ..model.errors import PoolformError
from ..model.project import Project
from ..stacks import readiness
from .collection import Collector, through_folders
from .schema import attempts
from .store import Store
from .uncollected import Life
from .watch import Watched

log = logging.getLogger(__name__)

PATIENCE = 15 * 60
# For noting what was not collected, after the time for collecting has run out.
_LAST_SECONDS = 20


class Removals:
    def __init__(self, project: Project, store: Store, on_done: Callable[[], None]) -> None:
        self._project, self._store, self._on_done = project, store, on_done
        # By worker: its incarnation and its last attempt when the collection began.
        self._collections: dict[str, tuple[tuple[int, int], asyncio.Task[None]]] = {}

    def may_remove(self, name: str, incarnation: int, watched: Callable[[], Watched | None]) -> bool:
        """Starts the collection, unless one has been made since the worker's last job."""
        mine = (attempts.c.worker == name) & (attempts.c.incarnation == incarnation)
        newest = select(attempts.c.worker_job_id).where(mine).order_by(attempts.c.worker_job_id.desc()).limit(1)
        with self._store.read() as connection:
            if not (last := connection.scalar(newest)):
                return True
        after, task = self._collections.get(name, (None, None))
        if task and (after == (incarnation, last) or not task.done()):
            return task.done()
        task = asyncio.create_task(self._collect(name, incarnation, watched))
        task.add_done_callback(lambda _: self._on_done())
        self._collections[name] = (incarnation, last), task
        return False

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._collections.keys() - set(names):
            self._collections.pop(name)[1].cancel()

    async def _collect(self, name: str, incarnation: int, watched: Callable[[], Watched | None]) -> None:
        deadline, pause = time.monotonic() + PATIENCE - _LAST_SECONDS, 0.2
        try:
            async with asyncio.timeout(PATIENCE):
                while time.monotonic() < deadline and not await self._try(name, incarnation, watched(), deadline):
                    await asyncio.sleep(pause := min(2 * pause, 30))
        except TimeoutError:
            log.error("the time for collecting the files of %s ran out", name)

    async def _try(self, name: str, incarnation: int, watched: Watched | None, deadline: float) -> bool:
        if not watched:
            return True
        life, nodes = Life(name, incarnation), watched.worker.blueprint.offer.shape.nodes
        try:
            if isinstance(watched.seen, Down):
                if len(roots := [root for root in watched.remains or () if root]) == nodes:
                    await Collector(self._project, self._store, through_folders(roots), life).before_removal(
                        nodes, deadline
                    )
                return not watched.fencing
            if not (attendant := watched.attendant):
                return False
            with contextlib.closing(await readiness.reach(attendant.links[0], watched.worker.blueprint)) as connection:
                if not await connection.keeps_files():
                    return True
                collector = Collector(self._project, self._store, connection.call_about_files, life)
                await collector.before_removal(nodes, deadline)
        except (PoolformError, OSError) as error:
            log.warning("the files of %s have not been collected yet: %s", name, error)
            return False
        return True
