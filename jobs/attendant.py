"""Keeps one running worker ready: connects to it, sets it up, and does so again whenever the connection breaks."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Protocol

from ..infras.base import BuiltWorker, Link, Unreachable, Up
from ..model.blueprint import Shape
from ..model.errors import PoolformError
from ..model.project import Project
from ..stacks.connection import Connection
from ..stacks.intent import Revision
from ..stacks.readiness import Readiness

log = logging.getLogger(__name__)

_HEARTBEAT = 10


class Tenant(Protocol):
    """The scheduler's side of one connection."""

    # Set when a worker that was fit for jobs no longer is.
    unfit: asyncio.Event

    def open(self, shape: Shape) -> None: ...
    def is_idle(self) -> bool: ...
    def close(self) -> None: ...


class Attendant:
    def __init__(
        self,
        project: Project,
        worker: BuiltWorker,
        revision: Revision,
        up: Up,
        links: list[Link],
        lease: "Callable[[Attendant, Connection], Tenant] | None",
        on_change: Callable[[bool], None],
    ) -> None:
        """`on_change` is told whether the machines should be looked at."""
        self.worker, self.revision, self.up, self.links = worker, revision, up, links
        # As measured, from when it first became ready.
        self.shape: Shape | None = None
        # Both times are by the monotonic clock.
        self.ready_at = time.monotonic()
        self.trouble: str | None = None
        self.complaint: str | None = None
        # Why it cannot be made ready. Only `retry` or a new attendant tries again.
        self.failure: str | None = None
        self.failed_at = 0.0
        self.failures = 0
        self._readiness = Readiness(project, worker.blueprint, revision, up.nodes, links)
        self._lease, self._on_change = lease, on_change
        self._task = asyncio.create_task(self._attend())

    def tell(self, trouble: str | None) -> None:
        """Takes the runner's word on why it can take no jobs."""
        self.complaint = trouble
        self._on_change(False)

    def retry(self) -> None:
        self.failure = None
        self._task = asyncio.create_task(self._attend())

    async def _attend(self) -> None:
        pause = 0.1
        while True:
            began = time.monotonic()
            try:
                await self._serve()
            except (Unreachable, OSError, TimeoutError) as error:
                self.trouble = f"cannot be reached: {error}"
            except Exception as error:
                if not isinstance(error, PoolformError):
                    log.exception("%s could not be made ready", self.worker.blueprint.key)
                self.failure, self.failed_at = str(error) or type(error).__name__, time.monotonic()
                self.failures += 1
                return self._on_change(True)
            self._on_change(True)
            pause = 0.2 if time.monotonic() - began > 60 else min(pause * 2, 5)
            await asyncio.sleep(pause)

    async def _upgraded(self, connection: Connection) -> Connection:
        """A connection to the worker with this version's code, or the same one if it has jobs."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(connection.close)
            if not await self._readiness.upgrade():
                cleanup.pop_all()
                return connection
        return await self._readiness.connect()

    async def _serve(self) -> None:
        connection = await self._readiness.connect()
        if self._readiness.is_outdated:
            connection = await self._upgraded(connection)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(connection.close)
            # Before the set-up, so that what became of earlier attempts is heard even if that fails.
            tenant = self._lease(self, connection) if self._lease else None
            if tenant:
                cleanup.callback(tenant.close)
            if not self.shape:
                self.trouble = None
            shape = await self._readiness.set_up(connection)
            self.ready_at = self.ready_at if self.shape else time.monotonic()
            self.shape, self.trouble, self.failures = shape, None, 0
            if self._readiness.is_outdated:
                self.trouble = "it runs an older poolform, and takes no new job until those that it has are over"
            elif tenant:
                tenant.open(shape)
            self._on_change(False)
            alarms = [asyncio.create_task(e.wait()) for e in (connection.closed, *([tenant.unfit] if tenant else ()))]
            for alarm in alarms:
                cleanup.callback(alarm.cancel)
            beat = 1 if self._readiness.is_outdated else _HEARTBEAT
            while not (await asyncio.wait(alarms, timeout=beat, return_when=asyncio.FIRST_COMPLETED))[0]:
                await connection.call("ping", patience=2 * _HEARTBEAT)
                if self._readiness.is_outdated and tenant and tenant.is_idle() and await self._readiness.upgrade():
                    return
            raise Unreachable("the connection broke" if connection.closed.is_set() else "a node has dropped out")

    def stop(self) -> None:
        self._task.cancel()

    async def close_links(self) -> None:
        await asyncio.gather(self._task, return_exceptions=True)
        await asyncio.gather(*(link.close() for link in self.links), return_exceptions=True)
