"""Finds what bears a stack's mark, in the whole project, and removes it."""

from ...model.faults import CloudError, Fault
from ...model.infras.gcp import catalog
from ...model.infras.gcp.names import Stamp, prefix, region_of
from ..base import Marked
from .client import compute, last_part, named, path_of, tpu
from .errors import GoogleError, Json
from .vms import at_once

# Users come before what they use.
_COMPUTE = {
    "aggregated/instanceGroupManagers": "instance group",
    "aggregated/instances": "VM",
    "aggregated/instanceTemplates": "instance template",
    "aggregated/disks": "disk",
    "global/firewalls": "firewall rule",
    "global/networks": "network",
}
_TPU = {"queuedResources": "TPU request", "nodes": "TPU slice"}

# pulumi-gcp cannot adopt these, so one that the state lacks is a leak even if its worker is current.
_NOT_ADOPTED = ("instance group", "instance template", "firewall rule", "network")


def _listing(project: str, mark: str, collection: str) -> list[Json]:
    if collection in _COMPUTE:
        return named(f"projects/{project}/{collection}", prefix(mark))
    try:
        pages = list(tpu().pages(f"projects/{project}/locations/-/{collection}"))
    except GoogleError as error:
        if error.api_disabled:
            return []
        raise
    return [item for page in pages for item in page.get(collection, ())]


def _stamp(item: Json) -> Stamp | None:
    described = next(iter(item.get("tpu", {}).get("nodeSpec", ())), {}).get("node", item)
    return Stamp.read(described.get("description", ""))


def _hourly_price(vm: Json) -> float | None:
    machine = catalog.machine_types().get(last_part(vm["machineType"]))
    if machine is None or vm["status"] != "RUNNING" or (vm.get("guestAccelerators") and not machine.gpu):
        return None
    spot = vm["scheduling"].get("provisioningModel") == "SPOT"
    return machine.price(region_of(last_part(vm["zone"])), "spot" if spot else "on-demand")


def marked(project: str, mark: str) -> list[Marked]:
    nouns = _TPU | _COMPUTE
    found: list[Marked] = []
    for noun, items in zip(nouns.values(), at_once(lambda c: _listing(project, mark, c), nouns), strict=True):
        for item in items:
            stamp, path = _stamp(item), path_of(item.get("selfLink") or item["name"])
            if stamp is None or stamp.mark != mark or not last_part(path).startswith(prefix(mark)):
                continue
            kind = "volume" if noun == "disk" else "support" if noun in _NOT_ADOPTED else "worker"
            where = "" if "/global/" in path else f" in {path.split('/')[3]}"
            price = _hourly_price(item) if noun == "VM" else None
            found.append(Marked(kind, stamp.key, path, f"{noun} {last_part(path)}{where}", stamp.incarnation, price))
    return found


def delete_disk(path: str) -> None:
    disk = compute().find(path)
    if disk and (users := ", ".join(map(last_part, disk.get("users", ())))):
        raise CloudError(Fault.REFUSED, f"The disk {disk['name']} is in use by {users}. Detach it there first.")
    compute().delete(path)


def remove(path: str) -> None:
    collection = path.split("/")[-2]
    if collection == "queuedResources":
        tpu().delete(path, force="true")
    elif collection == "disks":
        delete_disk(path)
    else:
        (tpu() if collection == "nodes" else compute()).delete(path)
