"""A stack's view of its Nebius projects."""

from collections.abc import Sequence
from typing import Any

from ...model import infiniband
from ...model.blueprint import Owner
from ...model.faults import CloudError
from ...model.infras.base import block
from ...model.infras.nebius import names
from ...model.infras.nebius.options import Options, project_of
from ..base import BuiltVolume, BuiltWorker, Finding, Infra, Link, Marked, Node, Observation, Waiting
from ..remote.container import Container
from ..remote.disks import mount_script
from ..remote.target import Target
from .client import DISK, GPU_CLUSTER, INSTANCE, SECURITY_GROUP, Client, Kind
from .instances import Order, host_key, observation

# In an order in which they can be removed.
_KINDS = {kind.name: kind for kind in (INSTANCE, GPU_CLUSTER, DISK, SECURITY_GROUP)}


def _order(worker: BuiltWorker) -> Order:
    return worker.records[0].inputs


def _marked(kind: Kind, metadata: Any) -> Marked:
    incarnation = metadata.labels.get(names.INCARNATION_LABEL)
    return Marked(
        kind="worker" if incarnation else "volume" if kind is DISK else "support",
        key=metadata.labels.get(names.KEY_LABEL, metadata.name),
        id=kind.locator(metadata.parent_id, metadata.id),
        description=f"Nebius {kind.noun} {metadata.name}",
        incarnation=int(incarnation) if incarnation else None,
        price=None if kind in (INSTANCE, DISK) else 0,
    )


class NebiusInfra(Infra):
    # Nebius gives no notice of a preemption but through its API.
    calm_interval = 10

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._clients: dict[str, Client] = {}

    def _client(self, project: str) -> Client:
        if project not in self._clients:
            self._clients[project] = Client(project)
        return self._clients[project]

    def _projects(self) -> list[str]:
        uses = [(place, blocks) for place, blocks in self.owner.uses if place.infra == "nebius"]
        return sorted({project for use in uses if (project := project_of(*use, self.owner.settings))})

    async def observe(self, workers: Sequence[BuiltWorker]) -> dict[str, Observation]:
        observations: dict[str, Observation] = {}
        for project in {_order(worker)["project"] for worker in workers}:
            there = [worker for worker in workers if _order(worker)["project"] == project]
            try:
                observations |= await self._observe_in(self._client(project), there)
            except CloudError as error:
                observations |= {worker.blueprint.key: Waiting(str(error)) for worker in there}
        return observations

    async def _observe_in(self, client: Client, workers: Sequence[BuiltWorker]) -> dict[str, Observation]:
        listed = {instance.metadata.id: instance for instance in await client.all(INSTANCE)}
        observations: dict[str, Observation] = {}
        for worker in workers:
            # A listing that changes between its pages can miss a VM, so only a look at it proves that it is gone.
            ids = worker.records[0].outputs["instances"]
            instances = [listed[id] if id in listed else await client.get(INSTANCE, id) if id else None for id in ids]
            observations[worker.blueprint.key] = observation(_order(worker), instances)
        return observations

    def link(self, worker: BuiltWorker, node: Node) -> Link:
        from ..remote.link import SshLink

        blueprint, order = worker.blueprint, _order(worker)
        options = block(Options, blueprint.template.options, "nebius")
        devices = {path: names.device_id(volume.records[0].outputs["disk"]) for path, volume in worker.volumes.items()}
        folders = {path: path if path.startswith("/") else f"/mnt/poolform/{id}" for path, id in devices.items()}
        fast = order["infiniband"]
        target = Target(
            node.via["host"],
            host_key(order, node.via["rank"]).public,
            user=names.USER,
            private_key=self.owner.keys.ssh_private_key,
            late_host_key=True,
        )
        image = blueprint.offer.machine["resources"].get("image_id")
        if fast and not image and (known_good := infiniband.IMAGES.get(blueprint.offer.shape.accelerator or "")):
            image = f"docker:{known_good}"
        run_options = (*infiniband.DOCKER_OPTIONS * fast, *options.docker_options)
        return SshLink(
            target,
            prepare="".join(
                mount_script(f"/dev/disk/by-id/virtio-{id}", folders[path]) for path, id in devices.items()
            ),
            container=Container.of(blueprint, image, run_options, sudo=True),
            volumes=folders,
            envs=infiniband.VARIABLES if fast else {},
        )

    async def marked(self) -> list[Marked]:
        return [
            _marked(kind, thing.metadata)
            for project in self._projects()
            for kind in _KINDS.values()
            for thing in await self._client(project).all(kind)
            # A boot disk goes with its VM.
            if thing.metadata.labels.get(names.MARK_LABEL) == self.owner.mark
            and not (kind is DISK and thing.status.managed_by)
        ]

    async def remove(self, thing: Marked) -> None:
        project, kind, id = thing.id.split("/")
        await self._client(project).delete(_KINDS[kind], id)

    async def doctor(self) -> list[Finding]:
        findings: list[Finding] = []
        for project in self._projects():
            try:
                region = await self._client(project).region()
                await self._client(project).all(INSTANCE)
                findings.append(Finding(True, f"the credentials open the project {project}, in {region}"))
            except CloudError as error:
                findings.append(Finding(False, str(error)))
        return findings

    async def foreign_users(self, volume: BuiltVolume) -> list[str]:
        record = volume.records[0]
        client = self._client(record.inputs["project"])
        if (disk := await client.get(DISK, record.outputs["disk"])) is None:
            return []
        ids = filter(None, (disk.status.read_write_attachment, *disk.status.read_only_attachments))
        users = [vm.metadata for id in ids if (vm := await client.get(INSTANCE, id)) is not None]
        return [f"VM {user.name}" for user in users if user.labels.get(names.MARK_LABEL) != self.owner.mark]

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()
