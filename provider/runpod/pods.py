"""Pods and Instant Clusters. A create returns once RunPod has sold the machine, and does not wait for it to start."""

import re
from collections.abc import Callable
from dataclasses import replace

from ...infras.runpod import graphql
from ...infras.runpod.account import (
    CLUSTERS,
    PODS,
    Kind,
    WorkerName,
    cluster_of,
    data_centers_in,
    is_halted,
    worker_name,
)
from ...infras.runpod.client import Json, Refusal, client
from ...model.faults import CloudError, Fault
from ..base import Difference, Existing, Properties, Resource, Unfinished
from . import finding
from .requests import cluster_body, name_of, pod_body

_NO_STOCK = re.compile(r"instances? available|does not have the resources|no longer offered", re.IGNORECASE)


def _no_stock(detail: str) -> CloudError:
    """RunPod's refusals have no code, so one that we do not know also leads to the next offer, with its text."""
    return CloudError(Fault.STOCK, f"RunPod {'has no stock' if _NO_STOCK.search(detail) else 'refused'}: {detail}")


def _buy(kind: Kind, inputs: Properties, body: Json) -> str:
    if "country" in inputs and "dataCenter" not in inputs:
        # An empty list would mean anywhere.
        if not (places := data_centers_in(inputs["country"])):
            raise CloudError(Fault.STOCK, f"RunPod has no stock: it lists no data centre in {inputs['country']}.")
        body = body | {"dataCenterIds": places}
    try:
        return client().create(kind.path, body)["id"]
    except Refusal as refusal:
        if refusal.status == 400:
            raise _no_stock(refusal.detail) from None
        if refusal.status == 403:
            raise CloudError(Fault.STOCK, str(refusal)) from None
        raise


def _buy_pod(inputs: Properties) -> str:
    body = pod_body(inputs)
    if not graphql.needed(inputs):
        return _buy(PODS, inputs, body)
    try:
        return graphql.create_pod(client().key, graphql.mutation(inputs, body))
    except graphql.Declined as declined:
        detail = str(declined)
    if not _NO_STOCK.search(detail) and (found := finding.search(PODS, inputs["key"], _made_from(inputs))):
        return found
    raise _no_stock(detail)


def _our_name(thing: Json, inputs: Properties) -> WorkerName | None:
    return None if cluster_of(thing) else worker_name(thing, inputs["mark"])


def _made_from(inputs: Properties) -> Callable[[Json], bool]:
    name = name_of(inputs)
    return lambda thing: _our_name(thing, inputs) == name


def _obtain(kind: Kind, inputs: Properties, buy: Callable[[], str]) -> str:
    """Adopts what an earlier try bought with these inputs, and deletes whatever else such tries left."""
    name, ours = name_of(inputs), _made_from(inputs)
    adopted = None
    for thing in finding.left_behind(kind, name.key, lambda thing: name.succeeds(_our_name(thing, inputs))):
        if adopted is None and ours(thing) and not is_halted(thing):
            adopted = thing["id"]
        else:
            kind.delete(thing["id"])
    return adopted or finding.create_once(kind, name.key, ours, buy)


def _act(pod_id: str, action: str) -> None:
    client().call("POST", f"{PODS.path}/{pod_id}/action", {"action": action})


def _stop(pod_id: str) -> None:
    try:
        _act(pod_id, "stop")
    except Refusal:
        if (pod := PODS.find(pod_id)) and not is_halted(pod):
            raise


def _start(pod_id: str, inputs: Properties) -> str:
    """The id of a running pod: this one, or a new one if its host has no room for it any more."""
    pod = PODS.find(pod_id)
    if pod and not is_halted(pod):
        return pod_id
    # v2 cannot bid, so starting a spot pod through it might pay the on-demand price.
    if pod and "bidPerGpu" not in inputs:
        try:
            _act(pod_id, "start")
            return pod_id
        except Refusal as refusal:
            if refusal.status not in (400, 404, 409):
                raise
    PODS.delete(pod_id)
    return _obtain(PODS, inputs, lambda: _buy_pod(inputs))


class Pod(Resource):
    """Its id is its name, since starting it may take another pod."""

    updatable = frozenset({"stopped"})

    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        difference = super().diff(existing, old, new)
        if existing.outputs["image"] != new.get("image"):
            return replace(difference, replace=difference.replace | {"image"})
        # A pod that stopped by itself may never start again, and a new one can come from any offer.
        if existing.outputs["stopped"] and not old["stopped"] and not new.get("stopped"):
            return replace(difference, replace=difference.replace | {"stopped"})
        if existing.outputs["stopped"] != new.get("stopped"):
            return replace(difference, update=frozenset({"stopped"}))
        return difference

    def create(self, inputs: Properties) -> Existing:
        pod_id = _obtain(PODS, inputs, lambda: _buy_pod(inputs))
        existing = Existing(str(name_of(inputs)), {"podId": pod_id, "image": inputs["image"], "stopped": False})
        if not inputs["stopped"]:
            return existing
        try:
            return replace(existing, outputs=self.update(existing, inputs, inputs))
        except CloudError as error:
            raise Unfinished(existing, error) from None

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        if (pod := finding.refreshed(PODS, existing.outputs["podId"])) is None:
            return None
        outputs = {"podId": pod["id"], "image": pod["image"], "stopped": is_halted(pod)}
        if pod["image"] != inputs["image"]:
            outputs["drift"] = f"pod {pod['id']} was given the image {pod['image']}"
        elif is_halted(pod) != inputs["stopped"]:
            what = (
                "was started" if inputs["stopped"] else "was outbid or stopped" if "bidPerGpu" in inputs else "stopped"
            )
            outputs["drift"] = f"pod {pod['id']} {what} outside poolform"
        return Existing(existing.id, outputs)

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        pod_id = existing.outputs["podId"]
        if new["stopped"]:
            _stop(pod_id)
        else:
            pod_id = _start(pod_id, new)
        return {"podId": pod_id, "image": new["image"], "stopped": new["stopped"]}

    def delete(self, existing: Existing, inputs: Properties) -> None:
        PODS.delete(existing.outputs["podId"])


class Cluster(Resource):
    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        difference = super().diff(existing, old, new)
        # RunPod can neither add a pod to a cluster nor start one of its pods.
        return (
            replace(difference, replace=difference.replace | {"nodes"}) if "drift" in existing.outputs else difference
        )

    def create(self, inputs: Properties) -> Existing:
        return Existing(_obtain(CLUSTERS, inputs, lambda: _buy(CLUSTERS, inputs, cluster_body(inputs))), {})

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        if (cluster := finding.refreshed(CLUSTERS, existing.id)) is None:
            return None
        counts = cluster["pods"]["byStatus"]
        lost = inputs["nodes"] - sum(counts.get(status, 0) for status in ("PROVISIONING", "STARTING", "RUNNING"))
        drift = {"drift": f"{lost} of the cluster's {inputs['nodes']} pods stopped or went"} if lost > 0 else {}
        return Existing(existing.id, drift)

    def delete(self, existing: Existing, inputs: Properties) -> None:
        CLUSTERS.delete(existing.id)
