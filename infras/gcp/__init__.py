"""Google Cloud: VM clusters, queued instance groups and TPU slices, all reached over SSH."""

import asyncio
from collections.abc import Mapping, Sequence

from ...model.blueprint import Owner
from ...model.infras.base import block
from ...model.infras.gcp.names import prefix
from ...model.infras.gcp.options import Settings
from ..base import BuiltVolume, BuiltWorker, Finding, Infra, Link, Marked, Node, Observation
from . import checkup, sweep
from .client import compute, last_part
from .observe import Observer


class Gcp(Infra):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._project = block(Settings, owner.settings, "gcp").project
        self._observer = Observer(owner.mark)

    async def observe(self, workers: Sequence[BuiltWorker]) -> Mapping[str, Observation]:
        return await asyncio.to_thread(self._observer.observe, workers)

    def link(self, worker: BuiltWorker, node: Node) -> Link:
        from .access import link

        return link(worker.blueprint, node)

    async def marked(self) -> Sequence[Marked]:
        return await asyncio.to_thread(sweep.marked, self._project, self.owner.mark) if self._project else ()

    async def remove(self, thing: Marked) -> None:
        await asyncio.to_thread(sweep.remove, thing.id)

    async def doctor(self) -> list[Finding]:
        return await asyncio.to_thread(list, checkup.findings(self._project))

    async def foreign_users(self, volume: BuiltVolume) -> Sequence[str]:
        disks = [await asyncio.to_thread(compute().find, record.id) for record in volume.records]
        users = (last_part(user) for disk in disks if disk for user in disk.get("users", ()))
        return [f"VM {name}" for name in users if not name.startswith(prefix(self.owner.mark))]


INFRA = Gcp
