"""The kinds of thing in a RunPod account, and the names that make some of them ours."""

import re
from dataclasses import dataclass, field

from ...model.faults import CloudError, Fault
from .client import Json, Refusal, client

MARK_VARIABLE = "POOLFORM_MARK"


@dataclass(frozen=True)
class Kind:
    noun: str
    path: str
    list_key: str
    list_query: dict[str, str] = field(default_factory=dict[str, str], compare=False)

    def all(self) -> list[Json]:
        return [thing for thing in client().listing(self.path, self.list_key, self.list_query) if _exists(thing)]

    def find(self, id: str) -> Json | None:
        thing = client().find(f"{self.path}/{id}")
        return thing if thing and _exists(thing) else None

    def delete(self, id: str) -> None:
        try:
            client().call("DELETE", f"{self.path}/{id}")
        except Refusal as refusal:
            # A login that is gone gives 400, and a pod on its way out 409, so ask rather than read the status.
            if refusal.status == 404 or (refusal.status in (400, 409) and self.find(id) is None):
                return
            if self is VOLUMES and (users := pods_using(id)):
                names = ", ".join(map(describe, users))
                message = f"The network volume is in use by {names}, so it was not deleted. Terminate them first."
                raise CloudError(Fault.REFUSED, message) from None
            raise


PODS = Kind("pod", "/pods", "pods", {"includeClusterPods": "true"})
CLUSTERS = Kind("cluster", "/clusters", "clusters")
VOLUMES = Kind("network volume", "/network-volumes", "networkVolumes")
LOGINS = Kind("registry login", "/registries", "registries")


def _exists(thing: Json) -> bool:
    return thing.get("status") != "TERMINATED"


def describe(pod: Json) -> str:
    return f'pod "{pod["name"]}" ({pod["id"]}{", stopped" * is_halted(pod)})'


def is_halted(pod: Json) -> bool:
    return pod.get("status") in ("EXITED", "ERROR")


def cluster_of(pod: Json) -> str | None:
    return (pod.get("cluster") or {}).get("id")


def pods_using(volume_id: str) -> list[Json]:
    """Stopped ones too, which also keep a volume from being deleted."""
    return [
        pod
        for pod in PODS.all()
        if any(mount["volumeId"] == volume_id for mount in (pod.get("mounts") or {}).get("network") or [])
    ]


def data_centers_in(country: str) -> list[str]:
    """Those with GPUs on offer. The catalogue tells a data centre's country in no other way."""
    query = {"include": "AVAILABILITY", "product": "POD", "countryCodes": country}
    gpus = client().call("GET", "/catalog/gpus", query=query)["gpus"]
    return sorted({place["id"] for gpu in gpus for place in gpu.get("dataCenters") or []})


@dataclass(frozen=True)
class WorkerName:
    """The name of a pod, cluster or login. RunPod has no labels, and lets names repeat."""

    mark: str
    key: str
    incarnation: int
    # A digest, so that a pod left behind by a try with other settings is not adopted.
    settings: str

    def __str__(self) -> str:
        return f"pf-{self.mark}-{self.key}-{self.incarnation}-{self.settings}"

    def succeeds(self, other: "WorkerName | None") -> bool:
        """Whether `other` is the same worker, in this incarnation or one that is over."""
        return other is not None and other.key == self.key and other.incarnation <= self.incarnation


def worker_name(thing: Json, mark: str) -> WorkerName | None:
    """None unless the thing bears this mark. A pod must bear it in its variables as well as in its name."""
    match = re.fullmatch(rf"pf-{re.escape(mark)}-(.+)-(\d+)-([0-9a-f]{{6}})", thing["name"], re.ASCII)
    if not match or ("env" in thing and thing["env"].get(MARK_VARIABLE) != mark):
        return None
    return WorkerName(mark, match[1], int(match[2]), match[3])


def volume_name(mark: str, key: str) -> str:
    return f"pf-{mark}-{key}"


def volume_key(volume: Json, mark: str) -> str | None:
    """None unless the volume bears this mark."""
    prefix = volume_name(mark, "")
    return volume["name"].removeprefix(prefix) if volume["name"].startswith(prefix) else None
