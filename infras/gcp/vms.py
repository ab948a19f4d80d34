"""Calls on VMs that clusters and instance groups share."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...model.faults import CloudError, Fault
from .client import compute, ignoring, named, path_of
from .errors import Json

T = TypeVar("T")
R = TypeVar("R")

# In these states a VM runs nothing, and does not run again unless it is told to.
HALTED = ("TERMINATED", "STOPPED", "SUSPENDED")
_LABEL_TRIES = 5


def zone_path(inputs: Mapping[str, object]) -> str:
    return f"projects/{inputs['project']}/zones/{inputs['zone']}"


def at_once(action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Every item is attempted before the first failure is raised."""
    with ThreadPoolExecutor(32) as pool:
        futures = [pool.submit(action, item) for item in items]
    return [future.result() for future in futures]


def list_vms(zone: str, name: str) -> dict[str, Json]:
    """By name, the VMs called `name-SOMETHING`."""
    return {vm["name"]: vm for vm in named(f"{zone}/instances", f"{name}-")}


def confirmed(zone: str, names: Iterable[str], listed: Mapping[str, Json]) -> list[Json | None]:
    """Each VM, or None if it is certainly gone. A listing may lag, so absence from it is checked."""
    return at_once(lambda name: listed.get(name) or compute().find(f"{zone}/instances/{name}"), names)


def merged_labels(current: Mapping[str, str], wanted: Mapping[str, str], former: Iterable[str]) -> dict[str, str]:
    """Labels that someone else has set stay."""
    dropped = set(former)
    return {key: value for key, value in current.items() if key not in dropped} | dict(wanted)


def has_labels(resource: Json, wanted: Mapping[str, str]) -> bool:
    return wanted.items() <= resource.get("labels", {}).items()


def set_labels(resource: Json, wanted: Mapping[str, str], former: Iterable[str] = ()) -> None:
    """Of a VM or a disk. If another writer came first, the fingerprint is stale and its labels are read again."""
    path = path_of(resource["selfLink"])
    for _ in range(_LABEL_TRIES):
        labels = merged_labels(resource.get("labels", {}), wanted, former)
        if labels == resource.get("labels", {}):
            return
        with ignoring(412):
            body = {"labels": labels, "labelFingerprint": resource["labelFingerprint"]}
            compute().do("POST", f"{path}/setLabels", body)
            return
        resource = compute().call("GET", path)
    raise CloudError(Fault.UNAVAILABLE, f"Something else keeps changing the labels of {resource['name']}. Try again.")


def group_members(group: str) -> list[Json]:
    """With placeholders for those that are queued. A group that is gone has none."""
    with ignoring(404):
        return compute().call("POST", f"{group}/listManagedInstances").get("managedInstances", [])
    return []
