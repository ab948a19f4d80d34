"""The scheduler process. It sleeps until a command rings or a runner reports."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import signal
import sys
import threading
import time

from ..model.errors import PoolformError
from ..model.faults import CloudError, Fault
from ..model.project import Project
from ..stacks.bucket import shared_files
from ..stacks.connection import Connection
from ..stacks.survey import Infras
from ..stacks.updates import read_state
from ..stacks.uploads import uploads
from . import collection, logs, queue, roster, service
from .attendant import Attendant
from .dispatcher import Deposed, Dispatcher, Ended, Running
from .election import Member, Seat
from .fleet import Fleet
from .hooks import Hooks
from .session import Session
from .store import Store, StoreError

log = logging.getLogger("poolform.jobs.scheduler")

KEEP_UPLOADS_SECONDS = 7 * 86400
# In case a ring is missed, as when a command is killed between its commit and its ring.
_LONGEST_SLEEP = 5


class Scheduler:
    def __init__(self, project: Project, store: Store) -> None:
        self._project, self._store = project, store
        self.dispatcher = Dispatcher(store, store.now())
        self._fleet = Fleet(project, store, self)
        self._hooks = Hooks(project, store)
        self._sessions: dict[str, Session] = {}
        self._news: dict[tuple[str, type], Running | Ended] = {}
        self._woken = asyncio.Event()

    def lease(self, attendant: Attendant, connection: Connection) -> Session:
        session = Session(self._project, self.dispatcher, attendant, connection, self.post, self._store)
        self._sessions = {name: other for name, other in self._sessions.items() if not other.closed}
        self._sessions[session.name] = session
        return session

    def post(self, news: Running | Ended | None) -> None:
        if news:
            self._news.setdefault((news.attempt, type(news)), news)
        self._woken.set()

    async def run(self, seat: Seat | None) -> None:
        """With a shared store, for as long as the seat has the lead."""
        loop = asyncio.get_running_loop()
        bell = self._listen() if seat is None else self._hold(seat)
        parts = [
            asyncio.create_task(part)
            for part in (self._dispatch(), self._fleet.run(), self._hooks.run(), self._prune(), bell)
        ]
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, parts[0].cancel)
        try:
            done, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for part in parts:
                part.cancel()
            await asyncio.wait(parts, timeout=5)
        for part in done:
            if not part.cancelled():
                part.result()

    async def _listen(self) -> None:
        doorbell = service.doorbell(self._project)
        doorbell.unlink(missing_ok=True)
        os.mkfifo(doorbell, 0o600)
        pipe = os.open(doorbell, os.O_RDWR | os.O_NONBLOCK)
        loop = asyncio.get_running_loop()
        loop.add_reader(pipe, lambda: os.read(pipe, 1 << 16) and self._woken.set())
        # For whatever was written before the pipe was there.
        self._woken.set()
        try:
            # It ends by itself if its files are deleted from under it.
            while doorbell.exists():
                await asyncio.sleep(_LONGEST_SLEEP)
        finally:
            loop.remove_reader(pipe)
            os.close(pipe)

    async def _hold(self, seat: Seat) -> None:
        loop, over = asyncio.get_running_loop(), threading.Event()
        try:
            # In a thread, so that a busy moment does not cost the lead.
            await asyncio.to_thread(seat.hold, lambda: loop.call_soon_threadsafe(self._woken.set), over)
        finally:
            over.set()

    async def _dispatch(self) -> None:
        while True:
            self._woken.clear()
            was_loaded = self.dispatcher.loaded
            try:
                touched = self.dispatcher.tick(list(self._news.values()), self._store.now())
                now = self._store.now()
            except StoreError as error:
                log.error("%s", error)
                await asyncio.sleep(1)
                continue
            self._news.clear()
            for name in touched & self._sessions.keys() if was_loaded else list(self._sessions):
                self._sessions[name].sync()
            self._fleet.wake_soon()
            self._hooks.woken.set()
            await asyncio.sleep(0)
            if not self.dispatcher.has_more:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(_LONGEST_SLEEP, self.dispatcher.next_due - now)):
                        await self._woken.wait()

    async def _prune(self) -> None:
        while True:
            await asyncio.sleep(30)
            try:
                await asyncio.to_thread(self._prune_now)
            except (PoolformError, OSError) as error:
                log.error("old logs, artifacts and uploads could not be pruned: %s", error)
            await asyncio.sleep(3600)

    def _prune_now(self) -> None:
        logs.prune(self._project, unfinished := set(roster.unfinished_jobs(self._store)))
        collection.prune(self._project, self._store, unfinished)
        if (state := self._fleet.state).version and (blobs := uploads(self._project)).folder.exists():
            in_use = {name for revision in state.intent.revisions.values() for name in revision.files.values()}
            with self._store.read() as connection:
                in_use |= queue.manifests_in_use(connection)
            blobs.prune(KEEP_UPLOADS_SECONDS, in_use)


async def check_access(project: Project, store: Store) -> None:
    """Raises if this process could not do a leader's work, which it would keep from those that can."""
    state = await read_state(project)
    intent = state.intent
    if intent.store not in ("", store.stack().id) and (intent.pools or intent.workers):
        raise PoolformError(f'The jobs of {project} are in another job store. Check "store" in the spec.')
    if bucket := shared_files(project):
        await asyncio.to_thread(bucket.put, "writable", b"")
    async with Infras(state.desire.owner) as infras:
        for name in sorted({name for revision in intent.revisions.values() for name in revision.template.infras}):
            try:
                await infras[name].marked()
            except PoolformError as error:
                # A cloud that is down would be so for every other scheduler too.
                if isinstance(error, CloudError) and error.fault is Fault.REFUSED:
                    raise PoolformError(f"This scheduler cannot use {name}, so it will not lead: {error}") from None


async def _lead(project: Project, store: Store, seat: Seat | None) -> None:
    await Scheduler(project, store).run(seat)


def _stand(project: Project, me: Member, stand_in: bool) -> None:
    """Leads whenever it is elected, until it is stopped. It outlasts the database's outages."""
    store = Store.open(project)
    asyncio.run(check_access(project, store))
    while True:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            with contextlib.closing(Seat(project, me, stand_in)) as seat:
                if seat.win():
                    log.info("leading")
                    asyncio.run(_lead(project, store, seat))
                return
        except (StoreError, Deposed) as error:
            log.error("%s", error)
            time.sleep(1)


def serve(project: Project, me: Member | None = None) -> None:
    """The caller holds this machine's scheduler lock, unless it stands for election as `me`."""
    os.umask(0o077)
    # A connection for each worker.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(65536, most if most > 0 else 10240), most))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("poolform").setLevel(logging.INFO)
    logging.getLogger("poolform").info("scheduling %s (pid %s)", project, os.getpid())
    if project.store:
        _stand(project, me or Member.here(), stand_in=me is None)
    else:
        asyncio.run(_lead(project, Store.open(project), None))


if __name__ == "__main__":
    # Standard output is the lock file, which holds our pid.
    os.dup2(2, 1)
    os.set_inheritable(int(sys.argv[2]), False)
    try:
        serve(Project(**json.loads(os.environ.pop(service.PROJECT_VARIABLE))))
    except PoolformError as failure:
        sys.exit(str(failure))
