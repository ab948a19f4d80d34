"""Runs jobs' `on_event` scripts: for each job in order, a few at a time, and never in the queue's way."""

import asyncio
import contextlib
import logging
import os
import signal
from collections import deque
from typing import Any

from sqlalchemy import bindparam, select, update

from ..model.project import Project, private_folder
from . import logs
from .queue import whole_job
from .requests import job_variables
from .schema import events
from .store import Store, StoreError

log = logging.getLogger(__name__)

TIME_LIMIT = 60
_AT_ONCE = 16
_MOST_IN_HAND = 1000
# Adding 0 keeps the database on the index of what is due, and off that of all ids.
_DUE = (
    select(events)
    .where(events.c.hook_due.is_not(None), events.c.id + 0 > bindparam("after"))
    .order_by(events.c.id + 0)
    .limit(bindparam("most"))
)


class Hooks:
    def __init__(self, project: Project, store: Store) -> None:
        self._project, self._store = project, store
        self.woken = asyncio.Event()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._in_hand: dict[int, deque[Any]] = {}
        self._taken_up_to = 0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                self.woken.clear()
                for event in self._due():
                    self._taken_up_to = event.id
                    if event.job not in self._in_hand:
                        self._in_hand[event.job] = deque()
                        group.create_task(self._run_those_of(event.job))
                    self._in_hand[event.job].append(event)
                await asyncio.sleep(0.1)
                await self.woken.wait()

    def _due(self) -> list[Any]:
        with contextlib.suppress(StoreError), self._store.read() as connection:
            room = _MOST_IN_HAND - sum(map(len, self._in_hand.values()))
            return list(connection.execute(_DUE, {"after": self._taken_up_to, "most": max(room, 0)}))
        return []

    async def _run_those_of(self, id: int) -> None:
        while self._in_hand[id]:
            async with self._slots:
                try:
                    await self._run(self._in_hand[id].popleft())
                except (StoreError, OSError, ValueError) as error:
                    log.error("on_event of job %s could not run: %s", id, error)
        del self._in_hand[id]
        self.woken.set()

    async def _run(self, event: Any) -> None:
        with self._store.write() as connection:
            due = update(events).where(events.c.id == event.id, events.c.hook_due.is_not(None))
            if not connection.execute(due.values(hook_due=None)).rowcount:
                # Another scheduler ran it while this one was frozen.
                return
            job = whole_job(connection, event.job)
        task = job.tasks[event.task]
        if not task["on_event"]:
            return
        told = {"JOB_ID": job.id, "JOB_STATUS": event.status, "JOB_NAME": job.name, "JOB_REASON": event.detail}
        told |= {"TASK_ID": event.task, "TASK_NAME": task["name"], "CLUSTER_NAME": job.worker, "EVENT_TYPE": "Spot"}
        env = {key: os.environ[key] for key in ("PATH", "HOME", "LANG") if key in os.environ}
        env |= {prefix + k: "" if v is None else str(v) for k, v in told.items() for prefix in ("", "POOLFORM_")}
        env |= job_variables(job, event.task)
        with (private_folder(logs.folder(self._project, job.id)) / "on_event.txt").open("ab") as output:
            process = await asyncio.create_subprocess_exec(
                *("bash", "-c", task["on_event"]),
                cwd=task["cwd"] if os.path.isdir(task["cwd"]) else self._project.folder,
                env=env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), TIME_LIMIT)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
