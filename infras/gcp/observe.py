"""Looks at workers: one listing for each zone, and further calls only for those that are not in good order."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...model.infras.gcp.names import node_names, prefix
from ..base import BuiltWorker, Down, Node, Observation, Record, Up, Waiting
from . import states
from .client import compute, named, tpu
from .errors import Json
from .vms import at_once, confirmed, group_members, zone_path

Inputs = Mapping[str, Any]

_HOLDERS = ("poolform:gcp:Vms", "poolform:gcp:ResizeRequest", "poolform:gcp:Tpu")


def location_path(inputs: Inputs) -> str:
    return f"projects/{inputs['project']}/locations/{inputs['zone']}"


def group_path(inputs: Inputs) -> str:
    return f"{zone_path(inputs)}/instanceGroupManagers/{inputs['group']}"


def request_path(inputs: Inputs) -> str:
    return f"{group_path(inputs)}/resizeRequests/capacity"


def observe_group(inputs: Inputs, vms: Mapping[str, Json]) -> Observation:
    """`vms` are those of the group, by name."""
    if len(vms) >= inputs["count"]:
        return states.group_state((), vms, inputs["count"])
    request = compute().find(request_path(inputs))
    if request and (state := states.request_state(request, inputs.get("provisionTimeout"), time.time())):
        return state
    return states.group_state(group_members(group_path(inputs)), vms, inputs["count"])


def observe_tpu(inputs: Inputs, node: Json | None) -> Observation:
    """`node` is what a listing showed. The request is read before it, so that a grant in between is no loss."""
    if node and node["state"] == "READY":
        return states.tpu_state(node, None)
    location = location_path(inputs)
    request = tpu().find(f"{location}/queuedResources/{inputs['name']}") if inputs.get("queue") else None
    return states.tpu_state(tpu().find(f"{location}/nodes/{inputs['name']}"), request)


def _published_host_key(via: Inputs) -> str | None:
    """Google's guest environment publishes a machine's host keys as it first boots."""
    if "tpu_host" in via:
        query = {"queryPath": "hostkeys/", "workerIds": [str(via["tpu_host"])]}
        replies = (tpu().find(f"{via['path']}:getGuestAttributes", query) or {}).get("guestAttributes", [])
    else:
        replies = [compute().find(f"{via['path']}/getGuestAttributes", queryPath="hostkeys/") or {}]
    items = (item for reply in replies for item in reply.get("queryValue", {}).get("items", ()))
    return next((f"{item['key']} {item['value']}" for item in items if item["key"] == "ssh-ed25519"), None)


class Observer:
    def __init__(self, mark: str) -> None:
        self._prefix = prefix(mark)
        self._host_keys: dict[str, str] = {}

    def observe(self, workers: Sequence[BuiltWorker]) -> dict[str, Observation]:
        @functools.cache
        def vms(zone: str) -> dict[str, Json]:
            return {vm["name"]: vm for vm in named(f"{zone}/instances", self._prefix)}

        @functools.cache
        def slices(location: str) -> dict[str, Json]:
            pages = tpu().pages(f"{location}/nodes")
            return {node["name"].rpartition("/")[2]: node for page in pages for node in page.get("nodes", ())}

        def look(record: Record | None) -> Observation:
            if record is None:
                return Down("its machines are gone")
            inputs, zone = record.inputs, zone_path(record.inputs)
            if record.type.endswith(":Tpu"):
                return observe_tpu(inputs, slices(location_path(inputs)).get(inputs["name"]))
            if record.type.endswith(":Vms"):
                return states.cluster_state(confirmed(zone, node_names(inputs["name"], inputs["count"]), vms(zone)))
            members = {name: vm for name, vm in vms(zone).items() if name.startswith(f"{inputs['group']}-")}
            return observe_group(inputs, members)

        return {
            worker.blueprint.key: self._pinned(look(next((r for r in worker.records if r.type in _HOLDERS), None)))
            for worker in workers
        }

    def _pinned(self, state: Observation) -> Observation:
        if isinstance(state, Down):
            # One that has published no key was never reached, so it runs nothing of ours.
            return replace(state, survivors=self._with_host_keys(state.survivors))
        if not isinstance(state, Up):
            return state
        nodes = self._with_host_keys(state.nodes)
        if len(nodes) < len(state.nodes):
            return Waiting("booting: not every node has published its SSH host key in its guest attributes yet")
        return replace(state, nodes=nodes)

    def _with_host_keys(self, nodes: Sequence[Node]) -> list[Node]:
        unknown = [node.via for node in nodes if node.via["boot"] not in self._host_keys]
        for via, key in zip(unknown, at_once(_published_host_key, unknown), strict=True):
            if key:
                self._host_keys[via["boot"]] = key
        keyed = ((node, self._host_keys.get(node.via["boot"])) for node in nodes)
        return [replace(node, via={**node.via, "host_key": key}) for node, key in keyed if key]
