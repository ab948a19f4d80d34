"""Tells from one listing, and as few other calls as can be, whether each worker is up."""

import contextlib
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ...model.faults import CloudError, Fault
from ...model.infras.runpod import options
from ...model.quantities import format_duration
from ..base import BuiltWorker, Denied, Down, Node, Observation, Up, Waiting
from .account import CLUSTERS, PODS, cluster_of, is_halted
from .client import Json, NoAnswer, client
from .doors import HOST_KEY_LINE, BootFailed, Door, Doors, find_door

# Left unspent by the look-ups for new pods, so that they never hold up a listing, a create or a delete.
_SPARE_CALLS = 20
_THREADS = 8
# The log of a pod that is starting is slow to read, and many of them must not hide that another pod is lost.
_LOOK_UP_SECONDS = 2
_PULL_FAILED = re.compile(r"(error|fail).*(pull|image)|pull access denied|unauthorized", re.IGNORECASE)


def _machine_id(worker: BuiltWorker) -> str:
    """Of its pod, or of its cluster."""
    record = next(record for record in worker.records if record.type.endswith((":Pod", ":Cluster")))
    return record.outputs.get("podId", record.id)


def _node(pod_id: str, door: Door) -> Node:
    via = {"pod": pod_id, "host": door.host, "port": door.port, "host_key": door.host_key}
    return Node(door.cluster_ip or door.host, via)


class Watch:
    def __init__(self, mark: str) -> None:
        self._doors = Doors(mark)
        self._doubted: set[str] = set()
        # Of machines that are not up: since when, and when they last had their turn to be looked up.
        self._waiting_since: dict[str, float] = {}
        self._looked_at: dict[str, float] = {}
        self._look_until = 0.0

    def doubt(self, pod_id: str) -> None:
        """Has the pod's address checked at the next look."""
        self._doubted.add(pod_id)

    def observe(self, workers: Sequence[BuiltWorker]) -> dict[str, Observation]:
        if not workers:
            return {}
        listed: dict[str, list[Json]] = {}
        for pod in PODS.all():
            listed.setdefault(cluster_of(pod) or pod["id"], []).append(pod)

        def look(worker: BuiltWorker) -> tuple[str, Observation]:
            try:
                return worker.blueprint.key, self._worker(worker, listed.get(_machine_id(worker), []))
            except CloudError as error:
                return worker.blueprint.key, Waiting(str(error))

        self._look_until = time.monotonic() + _LOOK_UP_SECONDS
        with ThreadPoolExecutor(_THREADS) as threads:
            seen = dict(threads.map(look, sorted(workers, key=lambda w: self._looked_at.get(_machine_id(w), 0))))
        # A stale file does no harm, while one that is dropped because the list lagged costs two calls.
        if all(isinstance(observation, Up) for observation in seen.values()):
            self._doors.forget_all_but({pod["id"] for pods in listed.values() for pod in pods})
        return seen

    def _worker(self, worker: BuiltWorker, listed: list[Json]) -> Observation:
        id, nodes = _machine_id(worker), worker.blueprint.offer.shape.nodes
        pods = listed
        # What is missing from a list, or halted in one, may be the list's lag.
        if len(listed) < nodes or (any(map(is_halted, listed)) and not worker.blueprint.stopped):
            pods = _members(id) if nodes > 1 else [pod] if (pod := PODS.find(id)) else None
        if pods is None:
            return Down(f"{'cluster' if nodes > 1 else 'pod'} {id} was terminated")

        known = {pod["id"]: door for pod in pods if (door := self._doors.get(pod["id"]))}
        survivors = [_node(pod["id"], known[pod["id"]]) for pod in pods if pod["id"] in known and not is_halted(pod)]
        if halted := next(filter(is_halted, pods), None):
            self._waiting_since.pop(id, None)
            if not known and not worker.blueprint.stopped and (denial := _why_it_never_started(halted)):
                return denial
            how = "was outbid or stopped" if worker.blueprint.offer.provisioning == "spot" else "stopped"
            return Down(f"pod {halted['id']} {how}", survivors)
        if len(pods) < nodes:
            if known:
                return Down(f"cluster {id} has lost {nodes - len(pods)} of its pods", survivors)
            return self._waiting(worker, f"cluster {id} has {len(pods)} of its {nodes} pods")
        return self._running(worker, pods, known)

    def _running(self, worker: BuiltWorker, pods: list[Json], known: dict[str, Door]) -> Observation:
        doors: dict[str, Door] = {}
        in_time = time.monotonic() < self._look_until
        for pod in pods:
            id, door = pod["id"], known.get(pod["id"])
            if pod["status"] != "RUNNING":
                return self._waiting(worker, f"pod {id} is {pod['status'].lower()}")
            current = door if door and door.started_at == pod["startedAt"] else None
            if (not current or id in self._doubted) and in_time and client().calls_left > _SPARE_CALLS:
                self._looked_at[_machine_id(worker)] = time.monotonic()
                self._doubted.discard(id)
                try:
                    found = find_door(id, door)
                except BootFailed as failure:
                    message = f"Pod {id} cannot be a worker: {failure}. Use an image with root and OpenSSH's server."
                    return Denied(CloudError(Fault.REFUSED, message))
                if found:
                    self._doors.keep(id, current := found)
                elif not current:
                    return self._waiting(worker, f"pod {id} is pulling its image or starting sshd")
            if not current:
                turn = "RunPod's rate limit" if in_time else "its turn to be looked up"
                return Waiting(f"the address of pod {id} waits for {turn}")
            doors[id] = current
        self._waiting_since.pop(_machine_id(worker), None)
        return Up([_node(id, door) for id, door in sorted(doors.items(), key=lambda item: item[1].rank)])

    def _waiting(self, worker: BuiltWorker, reason: str) -> Waiting | Denied:
        """A pod is billed while it fails to start, so there is a limit."""
        limit = options(worker.blueprint.template).start_timeout
        if time.monotonic() - self._waiting_since.setdefault(_machine_id(worker), time.monotonic()) <= limit:
            return Waiting(reason)
        message = f"After {format_duration(limit)}, {reason}. A large image may need a longer runpod.start_timeout."
        return Denied(CloudError(Fault.STOCK, message))


def _members(cluster_id: str) -> list[Json] | None:
    if CLUSTERS.find(cluster_id) is None:
        return None
    pods = client().listing(f"{CLUSTERS.path}/{cluster_id}/pods", "pods")
    return [pod for pod in pods if pod["status"] != "TERMINATED"]


def _why_it_never_started(pod: Json) -> Denied | None:
    """None if it did start. RunPod records no cause for a stop, so its system log has to tell."""
    said: list[str] = []
    with contextlib.suppress(NoAnswer):
        if any(map(HOST_KEY_LINE.search, client().log(pod["id"], "container"))):
            return None
        said = list(client().log(pod["id"], "system"))[-3:]
    message = f"Pod {pod['id']} stopped before it had started. Its system log ends: {' | '.join(said) or '(empty)'}"
    if any(map(_PULL_FAILED.search, said)):
        return Denied(CloudError(Fault.REFUSED, f"{message}. Check image_id and the registry login."))
    return Denied(CloudError(Fault.STOCK, message))
