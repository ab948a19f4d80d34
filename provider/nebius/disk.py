"""A data disk. It grows, but is never shrunk or replaced."""

from typing import Any

from nebius.api.nebius.compute import v1 as compute

from ...infras.nebius.client import DISK, Client
from ...infras.nebius.instances import disk_type
from ...model.faults import CloudError, Fault
from ...model.infras.nebius.names import MARK_LABEL, cloud_name
from ...model.quantities import GIB
from ..base import Difference, Existing, Properties, Resource
from .common import checked_region, find, in_project, labels


def _described(disk: Any, inputs: Properties) -> Existing:
    size = disk.status.size_bytes // GIB
    outputs = {"disk": disk.metadata.id, "gibibytes": size}
    if inputs.get("gibibytes", size) != size and ("existing" in inputs or size > inputs["gibibytes"]):
        outputs["warning"] = f"the disk has {size}Gi, not {inputs['gibibytes']}Gi, and stays as it is"
    return Existing(disk.metadata.id, outputs)


async def _adopt(client: Client, inputs: Properties) -> Existing:
    if (disk := await client.named(DISK, inputs["existing"])) is None:
        message = f'{client.project} has no disk "{inputs["existing"]}". Check the name, or remove use_existing.'
        raise CloudError(Fault.REFUSED, message)
    return _described(disk, inputs)


async def _provide(client: Client, inputs: Properties) -> Existing:
    name = cloud_name(inputs["mark"], inputs["key"])
    if (disk := await find(client, DISK, name, inputs)) is None:
        spec = compute.DiskSpec(type=disk_type(inputs["type"]), size_gibibytes=inputs["gibibytes"])
        id = await client.create(DISK, name, labels(inputs), spec)
        return Existing(id, {"disk": id, "gibibytes": inputs["gibibytes"]})
    size = max(inputs["gibibytes"], disk.status.size_bytes // GIB)
    if size * GIB > disk.status.size_bytes or dict(disk.metadata.labels) != labels(inputs):
        disk.spec.size_gibibytes = size
        disk.metadata.labels = labels(inputs)
        await client.update(DISK, disk)
    return Existing(disk.metadata.id, {"disk": disk.metadata.id, "gibibytes": size})


class Disk(Resource):
    updatable = frozenset({"gibibytes", "labels", "region"})

    def check(self, old: Properties, new: Properties) -> None:
        if old != new:
            in_project(new, checked_region)
            if "existing" in new:
                in_project(new, _adopt)

    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        difference = super().diff(existing, old, new)
        if difference.replace and "existing" not in old:
            raise CloudError(
                Fault.REFUSED,
                f"The disk {existing.id} cannot change its {' or '.join(sorted(difference.replace))} without losing "
                "its data. Undo the change, or add a new volume and copy the files.",
            )
        return difference

    def create(self, inputs: Properties) -> Existing:
        return in_project(inputs, _adopt if "existing" in inputs else _provide)

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        disk = in_project(inputs, lambda client, _: client.get(DISK, existing.id))
        return None if disk is None else _described(disk, inputs)

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        return self.create(new).outputs

    def delete(self, existing: Existing, inputs: Properties) -> None:
        async def remove(client: Client, inputs: Properties) -> None:
            disk = await client.get(DISK, existing.id)
            if disk is not None and disk.metadata.labels.get(MARK_LABEL) == inputs["mark"]:
                await client.delete(DISK, existing.id)

        if "existing" not in inputs:
            in_project(inputs, remove)
