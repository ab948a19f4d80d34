"""A worker's VMs, made by one bulk insert."""

from collections.abc import Callable, Iterable

from ...infras.base import Down
from ...infras.gcp.client import compute, ignoring, last_part, path_of
from ...infras.gcp.errors import GoogleError, Json
from ...infras.gcp.states import cluster_state
from ...infras.gcp.vms import HALTED, at_once, confirmed, has_labels, list_vms, set_labels, zone_path
from ...model.faults import CloudError, Fault
from ...model.infras.gcp.names import RANK_LABEL, node_names
from ..base import Existing, Properties
from .common import Repairing, all_or_nothing, drifted, poll, running_operation, settle


def _vms(inputs: Properties) -> list[Json | None]:
    zone, name = zone_path(inputs), inputs["name"]
    found = confirmed(zone, node_names(name, inputs["count"]), list_vms(zone, name))
    return [vm if vm and vm.get("description") == inputs["properties"]["description"] else None for vm in found]


def _bulk_insert(inputs: Properties, names: list[str]) -> Json:
    labels, boot = inputs["labels"], inputs["bootDisk"] | {"diskSizeGb": str(inputs["diskGb"])}
    disk = {"boot": True, "autoDelete": True, "initializeParams": boot | {"labels": labels}}
    return {
        "count": str(len(names)),
        "minCount": str(len(names)),
        "perInstanceProperties": {name: {} for name in names},
        "instanceProperties": inputs["properties"] | {"labels": labels, "disks": [disk]},
    }


def _steady(vm: Json) -> Json:
    """Waits while it starts or stops, as Google takes no orders meanwhile."""
    steady = (*HALTED, "RUNNING")
    if vm["status"] in steady:
        return vm
    return poll(lambda: compute().call("GET", path_of(vm["selfLink"])), lambda now: now["status"] in steady, vm["name"])


def _stop(vm: Json) -> None:
    # Google refuses to stop a VM with Local SSD unless it is told what becomes of the data.
    local_ssd = any(disk.get("type") == "SCRATCH" for disk in vm["disks"])
    compute().do("POST", f"{path_of(vm['selfLink'])}/stop", discardLocalSsd="true" if local_ssd else None)


def _unattached(vm: Json, inputs: Properties) -> list[Json]:
    attached = {path_of(disk["source"]) for disk in vm["disks"] if "source" in disk}
    return [disk for disk in inputs["disks"] if disk["source"] not in attached]


def _labels(inputs: Properties, rank: int) -> dict[str, str]:
    return inputs["labels"] | {RANK_LABEL: str(rank)}


def _adjust(vm: Json, rank: int, inputs: Properties, former_labels: Iterable[str]) -> None:
    """A bulk insert can neither tell its VMs apart by label nor attach a writable disk, so that is done here too."""
    vm = _steady(vm)
    path, boot = path_of(vm["selfLink"]), next(disk for disk in vm["disks"] if disk.get("boot"))
    set_labels(vm, _labels(inputs, rank), former_labels)
    if int(boot["diskSizeGb"]) < inputs["diskGb"]:
        compute().do("POST", f"{path_of(boot['source'])}/resize", {"sizeGb": str(inputs["diskGb"])})
    for disk in _unattached(vm, inputs):
        compute().do("POST", f"{path}/attachDisk", disk)
    # A suspended VM is stopped first: resuming it would bring back jobs that have moved on.
    if vm["status"] == "SUSPENDED" or (inputs["stopped"] and vm["status"] == "RUNNING"):
        _stop(vm)
    if not inputs["stopped"] and vm["status"] != "RUNNING":
        compute().do("POST", f"{path}/start")


def _drift(vms: list[Json], inputs: Properties) -> str | None:
    state = cluster_state(vms)
    if isinstance(state, Down) and not inputs["stopped"]:
        return state.reason
    for rank, vm in enumerate(vms):
        if inputs["stopped"] and vm["status"] == "RUNNING":
            return f"node {rank} was started"
        if not has_labels(vm, _labels(inputs, rank)):
            return f"the labels of node {rank} were changed"
        if disks := _unattached(vm, inputs):
            return f"the disk {last_part(disks[0]['source'])} was detached from node {rank}"
    return None


class Vms(Repairing):
    updatable = frozenset({"labels", "diskGb", "stopped", "restarts"})

    def check(self, old: Properties, new: Properties) -> None:
        same = all(old.get(key) == new.get(key) for key in new.keys() - self.updatable)
        if same and "diskGb" in new and new["diskGb"] < old["diskGb"]:
            message = f"A disk cannot shrink from {old['diskGb']}GB to {new['diskGb']}GB."
            raise CloudError(Fault.REFUSED, f'{message} Keep its size, or give up its contents with "apply --replace".')

    def create(self, inputs: Properties) -> Existing:
        id = f"{zone_path(inputs)}/instances/{inputs['name']}"
        with all_or_nothing(id, compute(), lambda: self.delete(Existing(id, {}), inputs)) as wait:
            self._obtain(inputs, wait)
            self._adjust_all(inputs, ())
        return Existing(id, {})

    def _obtain(self, inputs: Properties, wait: Callable[[Json], None]) -> None:
        zone, names = zone_path(inputs), node_names(inputs["name"], inputs["count"])
        listed = list_vms(zone, inputs["name"])
        if missing := [name for name in names if name not in listed]:
            # The names are taken if an earlier try got through after all.
            with ignoring(409):
                wait(compute().begin("POST", f"{zone}/instances/bulkInsert", _bulk_insert(inputs, missing)))

    def _adjust_all(self, inputs: Properties, former_labels: Iterable[str]) -> None:
        vms = [vm for vm in _vms(inputs) if vm]
        if len(vms) < inputs["count"]:
            raise CloudError(Fault.STOCK, f"Not all the VMs {inputs['name']}-* stayed up in {inputs['zone']}.")
        try:
            at_once(lambda rank: _adjust(vms[rank], rank, inputs, former_labels), range(len(vms)))
        except GoogleError as error:
            if error.status == 404 and "/instances/" in str(error):
                raise CloudError(Fault.STOCK, f"A VM was taken back as it started: {error}") from error
            raise

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        if running_operation(compute(), existing):
            return existing
        vms = _vms(inputs)
        if not any(vms):
            return None
        if None in vms:
            return drifted(existing.id, f"node {vms.index(None)} was deleted", replace=True)
        return drifted(existing.id, _drift([vm for vm in vms if vm], inputs))

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        settle(compute(), existing)
        if not any(_vms(new)):
            return self.create(new).outputs
        try:
            self._adjust_all(new, old["labels"])
        except GoogleError as error:
            if error.fault in (Fault.REFUSED, Fault.UNAVAILABLE):
                raise
            # Failover would delete the disks that these VMs were stopped to keep.
            advice = 'The VM keeps its disks and is tried again. To give them up and move on, use "apply --replace".'
            raise CloudError(Fault.UNAVAILABLE, f"{error} {advice}") from error
        return {}

    def delete(self, existing: Existing, inputs: Properties) -> None:
        settle(compute(), existing)
        at_once(compute().delete, [path_of(vm["selfLink"]) for vm in _vms(inputs) if vm])
