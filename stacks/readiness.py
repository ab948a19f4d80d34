"""Makes a worker of machines: Ray, the runner and the pool's `setup`.

It holds no lock on the stack and can be repeated, or run by two callers at once, at any point.
"""

import asyncio
import contextlib
import json
import shlex
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from ..infras.base import Link, Node, Site, Unreachable
from ..model.blueprint import Shape, WorkerBlueprint
from ..model.errors import PoolformError
from ..model.project import Project, private_folder
from ..model.quantities import format_duration
from ..worker.agent import Request
from ..worker.gang import Report
from ..worker.layout import SETUP, Launch
from ..worker.wire import PROTOCOL
from . import setup_logs
from .bucket_orders import bucket_orders
from .connection import Connection
from .intent import Revision
from .uploads import uploads
from .variables import node_variables, worker_variables

T = TypeVar("T")

_RAY_PATIENCE = 300
_SHOWN_LINES = 20


class SetupFailed(PoolformError):
    pass


def device_ids(worker: WorkerBlueprint, node: int) -> list[str]:
    count = worker.offer.shape.devices
    return list(worker.offer.device_ids[node * count : (node + 1) * count] or map(str, range(count)))


async def _control(link: Link, site: Site, verb: str, request: object = None) -> bytes:
    command = shlex.join([site.python, "-P", "-m", "poolform.worker.control", verb, site.root])
    output = await link.run(command, json.dumps(request).encode())
    if output.code:
        cause = output.stderr.decode(errors="replace").strip().splitlines()[-1:]
        # Only status 1 is the node's own word. Anything else is a shell or a machine going away.
        kind = PoolformError if output.code == 1 and cause else Unreachable
        raise kind(cause[0] if cause else f"`{verb}` ended with status {output.code}")
    return output.stdout


async def halt(link: Link) -> None:
    """Ends all that runs on a node."""
    await _control(link, await link.install(), "halt")


async def _runner_port(link: Link, site: Site) -> int | None:
    if root := link.local_root():
        with contextlib.suppress(FileNotFoundError):
            return int((root / "runner.port").read_text())
        return None
    path = shlex.quote(f"{site.root}/runner.port")
    script = f"for i in 1 2 3 4 5 6 7 8 9 10; do [ -f {path} ] && exec cat {path}; sleep 0.3; done; exit 1"
    output = await link.run(script)
    return int(output.stdout.split()[-1]) if output.code == 0 else None


async def reach(head: Link, worker: WorkerBlueprint) -> Connection:
    """Connects to a worker's runner as it is, and changes nothing there."""
    if not (port := await _runner_port(head, await head.install())):
        raise Unreachable("its runner is not running")
    return await Connection.open(head, port, worker.token)


class Readiness:
    def __init__(
        self,
        project: Project,
        worker: WorkerBlueprint,
        revision: Revision,
        nodes: Sequence[Node],
        links: Sequence[Link],
    ) -> None:
        self._project, self._worker, self._revision, self._links = project, worker, revision, links
        self._addresses = [node.address for node in nodes] if len(nodes) > 1 else ["127.0.0.1"]
        self._public_addresses = [node.address for node in nodes]
        self._sites: list[Site] = []
        # Whether it runs an older version's code, because it has jobs that an upgrade would end.
        self.is_outdated = False

    async def connect(self) -> Connection:
        """Has every node run Ray as the blueprint says, and connects to the runner on the head."""
        self._sites = await asyncio.gather(*(link.install() for link in self._links))
        ray_port, self.is_outdated = await self._configure(0, None)
        others = await asyncio.gather(*(self._configure(rank, ray_port) for rank in range(1, len(self._links))))
        self.is_outdated |= any(is_outdated for _, is_outdated in others)
        port = await self._await(lambda: _runner_port(self._links[0], self._sites[0]), "its runner did not start")
        connection = await Connection.open(self._links[0], port, self._worker.token)
        try:
            if (await connection.call("hello"))["protocol"] > PROTOCOL:
                # Not a failure of the worker, for which it might be given up.
                raise Unreachable("a newer poolform set it up. Upgrade yours")
        except BaseException:
            connection.close()
            raise
        return connection

    async def upgrade(self) -> bool:
        """Gives the nodes this version's code, and breaks the connection. Returns False instead if one has work."""
        nodes = list(zip(self._links, self._sites, strict=True))
        answers = await asyncio.gather(*(_control(link, site, "idle") for link, site in nodes))
        if not all(json.loads(answer.splitlines()[-1]) for answer in answers):
            return False
        # The head first, so that no node joins the Ray that is about to end.
        for link, site in nodes:
            await _control(link, site, "upgrade", {"inherit_environment": site.inherit_environment})
        return True

    async def _configure(self, rank: int, ray_port: int | None) -> tuple[int, bool]:
        """Returns Ray's port, and whether the node is outdated."""
        site, shape = self._sites[rank], self._worker.offer.shape
        is_tpu = (shape.accelerator or "").startswith("tpu-")
        launch: Launch = {
            "token": self._worker.token,
            "rank": rank,
            "addresses": self._addresses,
            "cpus": shape.cpus or site.cpus,
            "memory": shape.memory or site.memory,
            "gpus": [] if is_tpu else device_ids(self._worker, rank),
            "tpus": shape.devices if is_tpu else 0,
            "home": site.home,
            "envs": dict(site.envs),
            "prefer_image_python": site.prefer_image_python,
        }
        if ray_port:
            launch["ray_port"] = ray_port
        request = {
            "launch": launch,
            "start_daemon": site.start_daemon,
            "inherit_environment": site.inherit_environment,
            "check_gpus": site.check_gpus and bool(launch["gpus"]),
        }
        answer = json.loads((await _control(self._links[rank], site, "configure", request)).splitlines()[-1])
        return answer["ray_port"], answer["outdated"]

    async def _await(self, probe: Callable[[], Awaitable[T | None]], failure: str) -> T:
        deadline = time.monotonic() + _RAY_PATIENCE
        while (found := await probe()) is None:
            if time.monotonic() > deadline:
                log = await self._links[-1].run(f"tail -n {_SHOWN_LINES} {shlex.quote(self._sites[-1].root)}/node.log")
                raise PoolformError(f"{failure}. The node's log ends:\n{_indented(log.stdout)}")
            await asyncio.sleep(0.1)
        return found

    async def set_up(self, connection: Connection) -> Shape:
        """Runs `setup` unless this revision's has succeeded. Returns what the nodes offer, as measured there."""

        async def measured() -> dict[str, float] | None:
            return (await connection.call("hello"))["shape"]

        shape = await self._await(measured, "not all of its nodes joined Ray")
        last: Report | None = (await connection.call("hello"))["setup"]
        if not last or (last["tag"], last["outcome"]) != (self._revision.software, "succeeded"):
            await connection.launch("set_up", self._request(), [uploads(self._project).fetch])
            await self._follow_setup(connection)
        else:
            if not self.is_outdated:
                # It runs nothing, but a worker that has just been upgraded learns which files are the pool's.
                await connection.launch("set_up", self._request(), [uploads(self._project).fetch])
            if self._project.store:
                # Whoever started it may have handed over before the team had its log.
                await self._follow_setup(connection)
        return self._worker.offer.shape.model_copy(update=shape)

    def _request(self) -> Request:
        template = self._worker.template
        return {
            "id": SETUP,
            "tag": self._revision.software,
            "ranks": [
                {
                    "node": rank,
                    "env": node_variables(self._public_addresses, rank, device_ids(self._worker, rank)),
                    "volumes": dict(site.volumes),
                }
                for rank, site in enumerate(self._sites)
            ],
            "env": worker_variables(self._worker),
            "secrets": dict(self._worker.secrets),
            "setup": "",
            "run": template.setup,
            "files": self._revision.files,
            "buckets": bucket_orders(self._worker, template.buckets),
            "private": False,
            "ray": False,
            "timeout": template.setup_timeout,
            "expiry": None,
        }

    async def _follow_setup(self, connection: Connection) -> None:
        folder = private_folder(self._project.setup_logs / self._worker.key)
        for old in folder.iterdir():
            old.unlink(missing_ok=True)
        pause = 0.02
        while True:
            report: Report | None = (await connection.call("hello"))["setup"]
            if not report or report["tag"] != self._revision.software or report["outcome"] in ("lost", "cancelled"):
                raise Unreachable("its set-up was interrupted")
            for rank, size in enumerate(report["log_sizes"]):
                # A full disk here is no fault of the worker's.
                with contextlib.suppress(OSError):
                    await connection.copy_log(SETUP, rank, size, folder / str(rank))
            if report["outcome"]:
                break
            await asyncio.sleep(pause := min(pause * 1.5, 0.5))
        await asyncio.to_thread(setup_logs.share, self._project, self._worker.key)
        if report["outcome"] != "succeeded":
            raise SetupFailed(self._explain(report, folder))

    def _explain(self, report: Report, folder: Path) -> str:
        if report["outcome"] == "timeout":
            cause = f"setup took longer than setup_timeout ({format_duration(self._worker.template.setup_timeout)})"
        elif report["code"] is None:
            return f"setup could not start: {report['detail']}"
        else:
            cause = f"setup failed with exit code {report['code']}" + f" on {report['detail']}" * bool(report["detail"])
        log = folder / (report["detail"].removeprefix("rank ") or "0")
        if not log.exists():
            return f"{cause}, and printed nothing."
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 8192))
            end = _indented(file.read())
        return f'{cause}. "poolform logs {self._worker.key}" shows all its output, which ends:\n{end}'


def _indented(output: bytes) -> str:
    return "\n".join(f"  | {line}" for line in output.decode(errors="replace").splitlines()[-_SHOWN_LINES:])
