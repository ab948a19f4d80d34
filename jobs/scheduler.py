"""The scheduler process. It sleeps until a command rings or a runner reports."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import signal
import sys
import time

from sqlalchemy import select

from ..model.errors import PoolformError
from ..model.project import Project
from ..stacks.connection import Connection
from ..stacks.uploads import uploads
from . import logs, roster, service
from .attendant import Attendant
from .dispatcher import Dispatcher, Ended, Running
from .fleet import Fleet
from .hooks import Hooks
from .lifecycle import UNFINISHED
from .schema import jobs
from .session import Session
from .store import Store, StoreError

log = logging.getLogger(__name__)

KEEP_UPLOADS_SECONDS = 7 * 86400
# In case a ring is missed, as when a command is killed between its commit and its ring.
_LONGEST_SLEEP = 5


class Scheduler:
    def __init__(self, project: Project, store: Store) -> None:
        self._project, self._store = project, store
        self.dispatcher = Dispatcher(store, time.time())
        self._fleet = Fleet(project, store, self)
        self._hooks = Hooks(project, store)
        self._sessions: dict[str, Session] = {}
        self._news: dict[tuple[str, type], Running | Ended] = {}
        self._woken = asyncio.Event()

    def lease(self, attendant: Attendant, connection: Connection) -> Session:
        session = Session(self._project, self.dispatcher, attendant, connection, self.post)
        self._sessions = {name: other for name, other in self._sessions.items() if not other.closed}
        self._sessions[session.name] = session
        return session

    def post(self, news: Running | Ended | None) -> None:
        if news:
            self._news.setdefault((news.attempt, type(news)), news)
        self._woken.set()

    async def run(self) -> None:
        doorbell = service.doorbell(self._project)
        doorbell.unlink(missing_ok=True)
        os.mkfifo(doorbell, 0o600)
        pipe = os.open(doorbell, os.O_RDWR | os.O_NONBLOCK)
        loop = asyncio.get_running_loop()
        loop.add_reader(pipe, lambda: os.read(pipe, 1 << 16) and self._woken.set())
        parts = [
            asyncio.create_task(part)
            for part in (self._dispatch(), self._fleet.run(), self._hooks.run(), self._prune())
        ]
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, parts[0].cancel)
        try:
            done, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        finally:
            loop.remove_reader(pipe)
            os.close(pipe)
            for part in parts:
                part.cancel()
            await asyncio.wait(parts, timeout=5)
        for part in done:
            if not part.cancelled():
                part.result()

    async def _dispatch(self) -> None:
        # It ends by itself if its files are deleted from under it.
        while service.doorbell(self._project).exists():
            self._woken.clear()
            was_loaded = self.dispatcher.loaded
            try:
                touched = self.dispatcher.tick(list(self._news.values()), time.time())
            except StoreError as error:
                log.error("%s", error)
                await asyncio.sleep(1)
                continue
            self._news.clear()
            for name in touched & self._sessions.keys() if was_loaded else list(self._sessions):
                self._sessions[name].sync()
            self._fleet.wake()
            self._hooks.woken.set()
            await asyncio.sleep(0)
            if not self.dispatcher.has_more:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_SLEEP):
                        await self._woken.wait()

    async def _prune(self) -> None:
        while True:
            await asyncio.sleep(30)
            try:
                await asyncio.to_thread(self._prune_now)
            except (PoolformError, OSError) as error:
                log.error("old logs and uploads could not be pruned: %s", error)
            await asyncio.sleep(3600)

    def _prune_now(self) -> None:
        logs.prune(self._project, set(roster.unfinished_jobs(self._store)))
        if (state := self._fleet.state).version and (blobs := uploads(self._project)).folder.exists():
            in_use = {name for revision in state.intent.revisions.values() for name in revision.files.values()}
            with self._store.read() as connection:
                for tasks in connection.scalars(select(jobs.c.tasks).where(jobs.c.status.in_(UNFINISHED))):
                    in_use.update(name for task in tasks for name in task["files"].values())
            blobs.prune(KEEP_UPLOADS_SECONDS, in_use)


def serve(project: Project) -> None:
    """The caller holds the scheduler's lock."""
    os.umask(0o077)
    # A connection for each worker.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(65536, most if most > 0 else 10240), most))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("poolform").setLevel(logging.INFO)
    logging.getLogger("poolform").info("scheduling %s (pid %s)", project, os.getpid())

    async def run() -> None:
        await Scheduler(project, Store.open(project)).run()

    asyncio.run(run())


if __name__ == "__main__":
    # Standard output is the lock file, which holds our pid.
    os.dup2(2, 1)
    os.set_inheritable(int(sys.argv[2]), False)
    try:
        serve(Project(**json.loads(os.environ.pop(service.PROJECT_VARIABLE))))
    except PoolformError as failure:
        sys.exit(str(failure))
