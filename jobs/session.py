"""The scheduler's side of one connection to a runner: it sends the errands, and copies logs and artifacts."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..infras.base import Unreachable
from ..model.blueprint import Shape
from ..model.errors import PoolformError
from ..model.project import Project, private_folder
from ..stacks.bucket import BucketError, shared_files
from ..stacks.connection import Connection
from ..stacks.uploads import uploads
from ..worker import gang
from ..worker.artifacts import Totals
from ..worker.layout import NodeFolder
from . import collection, logs, requests, uncollected
from .attendant import Attendant
from .collection import Collector
from .dialogue import Dialogue, ended
from .dispatcher import Berth, Dispatcher, Ended, Live, Running
from .store import Store, StoreError
from .tasks import capacity_of
from .uncollected import Life

log = logging.getLogger(__name__)

_SHARE_SECONDS = 1

# Takes news for the dispatcher's next tick, or None just to ask for one.
Post = Callable[[Running | Ended | None], None]


class Session:
    def __init__(
        self,
        project: Project,
        dispatcher: Dispatcher,
        attendant: Attendant,
        connection: Connection,
        post: Post,
        store: Store,
    ) -> None:
        self._project, self._dispatcher, self._attendant = project, dispatcher, attendant
        self._connection, self._post, self._store = connection, post, store
        self.name = attendant.worker.blueprint.key
        self.unfit = asyncio.Event()
        self.closed = False
        self._shape: Shape | None = None
        self._dialogue = Dialogue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._launches: dict[str, asyncio.Task[None]] = {}
        self._copying: set[str] = set()
        self._copied: dict[str, list[int]] = {}
        # Attempts whose logs could not be copied in full. Their workers keep them until they can.
        self._owed: dict[str, Live] = {}
        self._life = Life(self.name, attendant.worker.blueprint.incarnation)
        # By attempt: whether the collection of its artifacts, which has begun, is over.
        self._collected: dict[str, bool] = {}
        # What each node last said that it keeps, and whether the store has been brought into line with that.
        self._kept: list[dict[str, Totals]] | None = None
        self._kept_is_noted = False
        # Why an attempt that we cancelled could not be started.
        self._unstartable: dict[str, str] = {}
        connection.on_news = self._hear
        self._spawn(connection.call("lead", dispatcher.epoch))

    def open(self, shape: Shape) -> None:
        self._shape = shape
        self._offer()

    def is_idle(self) -> bool:
        return not self._dispatcher.on(self.name)

    def _offer(self) -> None:
        if self._shape and self._dialogue.fit and not self._attendant.complaint:
            worker, expires_at = self._attendant.worker.blueprint, self._attendant.up.expires_at
            closes_at = expires_at - requests.notice(worker.offer.run_duration) if expires_at else math.inf
            capacity = capacity_of(self._shape.canonical())
            self._dispatcher.open(
                self.name, Berth(worker.pool, worker.incarnation, capacity, str(worker.offer.place), closes_at)
            )
            self._post(None)

    def close(self) -> None:
        self.closed = True
        self._dispatcher.close(self.name)
        self._post(None)
        for task in self._tasks:
            task.cancel()

    def _hear(self, news: dict[str, Any]) -> None:
        was_fit = self._dialogue.fit
        self._dialogue.hear(news["reports"], news["fit"])
        if news.get("trouble") != self._attendant.complaint:
            self._attendant.tell(news.get("trouble"))
            self._dispatcher.close(self.name)
            self._offer()
        if news["fit"] and not was_fit:
            self._offer()
        elif was_fit and not news["fit"] and self._shape:
            self._dispatcher.close(self.name)
            self.unfit.set()
        if (kept := news.get("uncollected") if news["fit"] else None) != self._kept:
            self._kept, self._kept_is_noted = kept, False
        self.sync()

    def _note_what_is_kept(self) -> None:
        if self._kept is not None and not self._kept_is_noted:
            with contextlib.suppress(StoreError):
                uncollected.follow(self._store, self._life, self._kept, self._dialogue.reports or {})
                self._kept_is_noted = True

    def sync(self) -> None:
        if self.closed or not self._dispatcher.loaded:
            return
        incarnation = self._attendant.worker.blueprint.incarnation
        live = {
            id: attempt for id, attempt in self._dispatcher.on(self.name).items() if attempt.incarnation == incarnation
        }
        reports = self._dialogue.reports or {}
        for verb, id in self._dialogue.errands(live):
            if verb == "start":
                self._launches[id] = self._spawn(self._start(live[id]))
                continue
            # An upload that is under way must not go on to start what has been called off.
            if launch := self._launches.pop(id, None):
                launch.cancel()
            if verb == "cancel":
                self._spawn(
                    self._connection.call(
                        "cancel", id, live[id].nodes if id in live else reports[id]["nodes"], patience=3600
                    )
                )
            else:
                self._spawn(self._forget(id, reports[id]["log_sizes"]))
        behind = {id for id in live.keys() & reports.keys() if self._lags(id, reports[id])}
        for id in behind - self._copying:
            self._copying.add(id)
            self._spawn(self._copy_logs(live[id], reports[id]["log_sizes"]))
        for id in live.keys() & reports.keys():
            if reports[id].get("artifacts") and not self._collected.get(id):
                behind.add(id)
                if id not in self._collected:
                    self._collected[id] = False
                    self._spawn(self._collect(id))
        self._note_what_is_kept()
        for item in self._dialogue.news(live):
            if isinstance(item, Ended) and item.outcome == "cancelled" and item.attempt in self._unstartable:
                self._post(replace(item, outcome="failed_setup", detail=self._unstartable[item.attempt]))
            elif isinstance(item, Running) or item.attempt not in behind:
                # An end is recorded only once the whole log and the artifacts are here.
                self._post(item)

    def _lags(self, id: str, report: gang.Report) -> bool:
        return any(report["log_sizes"]) and self._copied.get(id) != report["log_sizes"]

    async def _start(self, attempt: Live) -> None:
        job, attempt.row = attempt.row or self._dispatcher.job(attempt.job), None
        up = self._attendant.up
        addresses = [node.address for node in up.nodes]
        request = requests.request(
            job, attempt, self._attendant.worker.blueprint, addresses, up.expires_at, self._store.now()
        )
        sources: list[Callable[[str], bytes | None]] = [uploads(self._project).fetch]
        try:
            if job.task:
                given = self._project, self._store, job.id, attempt.ranks
                manifests, fetch = await asyncio.to_thread(collection.inheritance, *given)
                sources.insert(0, fetch)
                for rank, manifest in zip(request["ranks"], manifests, strict=True):
                    rank["inherited"] = manifest
            await self._connection.launch("start", request, sources)
        except (Unreachable, BucketError, StoreError):
            raise
        except PoolformError as error:
            self._unstartable[attempt.id] = str(error)
            await self._connection.call("cancel", attempt.id, attempt.nodes)

    async def _collect(self, id: str) -> None:
        try:
            await Collector(self._project, self._store, self._connection.call_about_files, self._life).at_the_end(id)
        except Unreachable as error:
            # If the worker still answers, it was the node's own error. The files stay there, and the job must end.
            await self._connection.call("ping")
            log.error("the artifacts of attempt %s could not be collected from %s: %s", id, self.name, error)
        self._collected[id] = True
        self.sync()

    async def _forget(self, id: str, sizes: list[int]) -> None:
        while id in self._owed:
            try:
                await self._fetch_logs(self._owed[id], sizes)
                await asyncio.to_thread(_share, self._project, self._owed[id], None, None)
                del self._owed[id]
            except (OSError, BucketError):
                await asyncio.sleep(1)
        self._copied.pop(id, None)
        self._unstartable.pop(id, None)
        await self._connection.call("forget", id, patience=3600)
        if self._collected.pop(id, None):
            self._kept_is_noted = False

    async def _fetch_logs(self, attempt: Live, sizes: list[int]) -> None:
        private_folder(logs.folder(self._project, attempt.job))
        for rank, (node, size) in enumerate(zip(attempt.nodes, sizes, strict=True)):
            copy = logs.path(self._project, attempt.job, attempt.number, rank)
            await self._connection.copy_log(attempt.id, node, size, copy)

    async def _copy_logs(self, attempt: Live, sizes: list[int]) -> None:
        try:
            await self._fetch_logs(attempt, sizes)
        except OSError as error:
            # A full disk must not keep a job's result from being recorded.
            if attempt.id not in self._owed:
                log.error("the log of job %s stays on its worker for now: %s", attempt.job, error)
            self._owed[attempt.id] = attempt
        await self._share_logs(attempt, sizes)
        self._copied[attempt.id] = sizes
        self._copying.remove(attempt.id)
        self.sync()

    async def _share_logs(self, attempt: Live, sizes: list[int]) -> None:
        """Until the bucket has the whole log, the attempt's end is not recorded and its worker keeps the log."""
        if not shared_files(self._project):
            return
        while attempt.id in self._dispatcher.on(self.name):
            # A job that prints all the time would cost a request for each line.
            report = (self._dialogue.reports or {}).get(attempt.id)
            if attempt.id in self._copied and report and not report["outcome"]:
                await asyncio.sleep(_SHARE_SECONDS)
            # Refused if this scheduler was frozen meanwhile, when it would cut short what its successor has shared.
            await self._connection.call("lead", self._dispatcher.epoch)
            try:
                await asyncio.to_thread(_share, self._project, attempt, self._copied.get(attempt.id), sizes)
                return
            except BucketError as error:
                log.error("the log of job %s is not shared yet: %s", attempt.job, error)
                await asyncio.sleep(5)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    def _done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("%s: %s", self.name, error, exc_info=None if isinstance(error, PoolformError) else error)
            # A new connection starts the dialogue over, which repeats whatever did not get through.
            self._connection.close()


def _share(project: Project, attempt: Live, before: list[int] | None, sizes: list[int] | None) -> None:
    for rank in range(attempt.ranks):
        which, shared = (project, attempt.job, attempt.number, rank), before[rank] if before else 0
        if (target := logs.shared(*which)) and (sizes is None or sizes[rank] > shared):
            with contextlib.suppress(FileNotFoundError):
                target.extend(logs.path(*which), shared)


async def salvage(project: Project, store: Store, attempt: Live, roots: list[Path | None], lost: Ended) -> Ended:
    """The end of an attempt whose worker is down. Where the nodes' folders can be read, it may have ended before."""
    readable = [root for root in roots if root]
    if len(readable) < len(roots) or max(attempt.nodes) >= len(roots):
        return lost
    folders = [NodeFolder(readable[node]).attempt(attempt.id) for node in attempt.nodes]
    for rank, folder in enumerate(folders):
        copy = logs.path(project, attempt.job, attempt.number, rank)
        with contextlib.suppress(OSError), folder.log.open("rb") as source:
            private_folder(copy.parent)
            with copy.open("ab") as file:
                source.seek(file.tell())
                shutil.copyfileobj(source, file)
    with contextlib.suppress(BucketError):
        _share(project, attempt, None, None)
    states = [folder.state() for folder in folders]
    if any(state and state.get("artifacts") for state in states):
        worker = Life(attempt.worker, attempt.incarnation)
        try:
            await Collector(project, store, collection.through_folders(readable), worker).at_the_end(attempt.id)
        except (PoolformError, OSError) as error:
            log.error("the artifacts of job %s could not be collected: %s", attempt.job, error)
            return lost
    report = gang.report(attempt.id, states, time.time())
    return ended(report) if report["outcome"] not in (None, "lost", "cancelled") else lost
