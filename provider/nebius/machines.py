"""A worker's VMs and their GPU cluster, as one resource: part of a worker costs money and runs nothing."""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from typing import Any

from nebius.api.nebius.compute import v1 as compute

from ...infras.base import Down
from ...infras.nebius.client import GPU_CLUSTER, INSTANCE, Client
from ...infras.nebius.instances import (
    State,
    cluster_name,
    instance_names,
    instance_spec,
    is_running,
    is_stopped,
    observation,
)
from ...model.faults import CloudError, Fault
from ..base import Difference, Existing, Properties, Resource, Unfinished, cancelled
from .common import checked_region, find, in_project, labels

_SETTLE_SECONDS = 1800


async def _all(steps: Iterable[Awaitable[object]]) -> None:
    """Lets every step finish before it raises, so that no clean-up races a create. Doubt outranks a refusal."""
    errors = [end for end in await asyncio.gather(*steps, return_exceptions=True) if isinstance(end, BaseException)]
    if errors:
        raise max(errors, key=lambda error: getattr(error, "fault", None) == Fault.UNAVAILABLE)


async def _instances(client: Client, order: Properties) -> list[Any | None]:
    return await asyncio.gather(*(find(client, INSTANCE, name, order) for name in instance_names(order)))


def _existing(order: Properties, instances: list[Any | None]) -> Existing:
    ids = ["" if instance is None else instance.metadata.id for instance in instances]
    return Existing(f"{order['project']}/{cluster_name(order)}", {"instances": ids})


async def _fabrics(client: Client, order: Properties) -> list[str]:
    region = await checked_region(client, order)
    fabrics = order["fabrics"].get(region) or order["fabrics"].get("", [])
    if order["infiniband"] and not fabrics:
        raise CloudError(
            Fault.REFUSED,
            f"The project {client.project} is in {region}, but this InfiniBand for {order['platform']} is in "
            f"{', '.join(order['fabrics'])}. Use a project there, or name a fabric in nebius: {{fabric: NAME}}.",
        )
    return fabrics


async def _settled(client: Client, order: Properties, name: str) -> Any | None:
    """The VM, once Nebius has finished what an earlier run may have begun."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while (vm := await find(client, INSTANCE, name, order)) is not None and not (is_running(vm) or is_stopped(vm)):
        if vm.status.state == State.ERROR:
            raise CloudError(Fault.REFUSED, f"The VM {name} is in the state ERROR. Use apply --replace {order['key']}.")
        if time.monotonic() > deadline:
            raise CloudError(Fault.UNAVAILABLE, f"The VM {name} is still {vm.status.state.name}. Try again.")
        await asyncio.sleep(1)
    return vm


async def _provide(client: Client, order: Properties, rank: int, gpu_cluster: str | None) -> None:
    name, on = instance_names(order)[rank], not order["stopped"]
    if (vm := await _settled(client, order, name)) is None:
        await client.create(INSTANCE, name, labels(order), instance_spec(order, rank, gpu_cluster, labels(order)))
    elif is_running(vm) != on:
        await client.switch(vm, on)
    if on and ((vm := await _settled(client, order, name)) is None or is_stopped(vm)):
        raise CloudError(Fault.STOCK, f"Nebius did not start the VM {name}, which means that it has no room for it.")


async def _provide_all(client: Client, order: Properties, fabric: str | None) -> Existing:
    gpu_cluster = None
    if fabric:
        found = await find(client, GPU_CLUSTER, cluster_name(order), order)
        spec = compute.GpuClusterSpec(infiniband_fabric=fabric)
        gpu_cluster = (
            await client.create(GPU_CLUSTER, cluster_name(order), labels(order), spec)
            if found is None
            else found.metadata.id
        )
    await _all(_provide(client, order, rank, gpu_cluster) for rank in range(order["nodes"]))
    return _existing(order, await _instances(client, order))


async def _remove(client: Client, order: Properties) -> None:
    await _all(client.delete(INSTANCE, vm.metadata.id) for vm in await _instances(client, order) if vm is not None)
    if order["infiniband"] and (found := await find(client, GPU_CLUSTER, cluster_name(order), order)) is not None:
        await client.delete(GPU_CLUSTER, found.metadata.id)


async def _create(client: Client, order: Properties) -> Existing:
    """Nebius reports a lack of room or quota only after the VM and its disk exist, so each failure is cleared up."""
    reports: list[str] = []
    for fabric in await _fabrics(client, order) or [None]:
        try:
            return await _provide_all(client, order, fabric)
        except CloudError as error:
            if error.fault == Fault.UNAVAILABLE:
                raise
            await _remove(client, order)
            if error.fault != Fault.STOCK:
                raise
            reports.append(f"{fabric}: {error}" if fabric else str(error))
    raise CloudError(Fault.STOCK, " ".join(reports))


async def _update(client: Client, order: Properties) -> Existing:
    instances = await _instances(client, order)
    if all(vm is None for vm in instances):
        return await _create(client, order)
    try:
        return await _provide_all(client, order, next(iter(await _fabrics(client, order)), None))
    except CloudError as error:
        if error.fault in (Fault.STOCK, Fault.REGION_QUOTA):
            started = [vm for vm in await _instances(client, order) if vm is not None and is_running(vm)]
            await _all(client.switch(vm, on=False) for vm in started)
        raise


async def _create_unless_interrupted(client: Client, order: Properties) -> Existing:
    creating = asyncio.create_task(_create(client, order))
    while not (await asyncio.wait([creating], timeout=0.2))[0]:
        if cancelled.is_set():
            creating.cancel()
            raise CloudError(Fault.UNAVAILABLE, "interrupted")
    return creating.result()


class Machines(Resource):
    # The list of known fabrics may change without moving a worker that has one.
    updatable = frozenset({"stopped", "restarts", "fabrics"})

    def check(self, old: Properties, new: Properties) -> None:
        if old.get("incarnation") != new["incarnation"]:
            in_project(new, _fabrics)

    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        difference = super().diff(existing, old, new)
        if "drift" not in existing.outputs:
            return difference
        if all(existing.outputs["instances"]):
            return Difference(difference.update | {"stopped"}, difference.replace)
        return Difference(difference.update, difference.replace | {"nodes"})

    def create(self, inputs: Properties) -> Existing:
        try:
            return in_project(inputs, _create_unless_interrupted)
        except CloudError as error:
            if error.fault != Fault.UNAVAILABLE:
                raise
            # VMs may exist. With a record in the state, the next update finishes them, or a destroy deletes them.
            raise Unfinished(_existing(inputs, [None] * inputs["nodes"]), error) from None

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        async def look(client: Client, order: Properties) -> Existing | None:
            instances = await _instances(client, order)
            if all(vm is None for vm in instances) and await client.named(GPU_CLUSTER, cluster_name(order)) is None:
                return None
            found, state = _existing(order, instances), observation(order, instances)
            if isinstance(state, Down) and not (order["stopped"] and state.restartable):
                found.outputs["drift"] = state.reason
            elif order["stopped"] and any(map(is_running, instances)):
                found.outputs["drift"] = "it was started outside poolform"
            return found

        return in_project(inputs, look)

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        return in_project(new, _update).outputs

    def delete(self, existing: Existing, inputs: Properties) -> None:
        in_project(inputs, _remove)
