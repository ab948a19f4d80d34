"""A persistent disk that outlives workers.

pulumi-gcp's Disk cannot adopt one that was kept, replaces one that shrinks, and takes one from its users to delete it.
"""

from collections.abc import Iterable

from ...infras.gcp.client import compute, ignoring
from ...infras.gcp.errors import Json
from ...infras.gcp.sweep import delete_disk
from ...infras.gcp.vms import has_labels, set_labels, zone_path
from ...model.faults import CloudError, Fault
from ..base import Existing, Properties
from .common import Repairing, drifted

_FIXED = {"project": "project", "zone": "zone", "name": "name", "type": "type", "useExisting": "use_existing"}


def _path(inputs: Properties) -> str:
    return f"{zone_path(inputs)}/disks/{inputs['name']}"


def _outputs(disk: Json, inputs: Properties) -> Properties:
    size, wanted = int(disk["sizeGb"]), inputs.get("sizeGb")
    if wanted is not None and (size > wanted or (inputs["useExisting"] and size != wanted)):
        return {"warning": f"the disk {disk['name']} has {size}GB, not {wanted}GB, and stays as it is"}
    return {}


def _adjust(inputs: Properties, former_labels: Iterable[str]) -> Properties:
    path, name = _path(inputs), inputs["name"]
    if (disk := compute().find(path)) is None:
        advice = "Check its name and zone, or remove use_existing to have one made."
        raise CloudError(Fault.REFUSED, f"There is no disk {name} in {inputs['zone']}. {advice}")
    if not inputs["useExisting"]:
        if disk.get("description") != inputs["description"]:
            raise CloudError(Fault.REFUSED, f"The disk {name} is not this stack's. Adopt it with use_existing.")
        set_labels(disk, inputs["labels"], former_labels)
        if int(disk["sizeGb"]) < inputs["sizeGb"]:
            compute().do("POST", f"{path}/resize", {"sizeGb": str(inputs["sizeGb"])})
    return _outputs(disk, inputs)


class Disk(Repairing):
    updatable = frozenset({"sizeGb", "labels"})

    def check(self, old: Properties, new: Properties) -> None:
        # Letting go of someone else's disk deletes nothing.
        if not old or old["useExisting"]:
            return
        for key, word in _FIXED.items():
            if new.get(key, old[key]) != old[key]:
                advice = "Undo that, or add a volume of another name and copy the data."
                raise CloudError(Fault.REFUSED, f"A change of {word} would delete the disk {old['name']}. {advice}")
        if new.get("sizeGb", old["sizeGb"]) < old["sizeGb"]:
            message = f"A disk cannot shrink from {old['sizeGb']}GB to {new['sizeGb']}GB. Keep its size."
            raise CloudError(Fault.REFUSED, message)

    def create(self, inputs: Properties) -> Existing:
        zone = zone_path(inputs)
        if not inputs["useExisting"]:
            body = {key: inputs[key] for key in ("name", "description", "labels")}
            body |= {"sizeGb": str(inputs["sizeGb"]), "type": f"{zone}/diskTypes/{inputs['type']}"}
            with ignoring(409):
                compute().do("POST", f"{zone}/disks", body)
        return Existing(_path(inputs), _adjust(inputs, ()))

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        if (disk := compute().find(existing.id)) is None:
            return None
        if inputs["useExisting"] or has_labels(disk, inputs["labels"]):
            return Existing(existing.id, _outputs(disk, inputs))
        return drifted(existing.id, "its labels were changed")

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        return _adjust(new, old["labels"])

    def delete(self, existing: Existing, inputs: Properties) -> None:
        if not inputs["useExisting"]:
            delete_disk(existing.id)
