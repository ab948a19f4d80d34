"""What a worker's VMs are asked to be, and what their state says. Pure."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from nebius.api.nebius.compute import v1 as compute

from ...model.blueprint import Keys
from ...model.infras.nebius.names import USER, cloud_name, device_id
from ..base import Down, Node, Observation, Up, Waiting
from ..remote.target import HostKey, derive_host_key

# The inputs of the resource `poolform:nebius:Machines`.
Order = Mapping[str, Any]
State = compute.InstanceStatus.InstanceState

_GPU_IMAGE = "ubuntu24.04-cuda13.0"
_CPU_IMAGE = "ubuntu24.04-driverless"


def cluster_name(order: Order) -> str:
    return f"{cloud_name(order['mark'], order['key'])}-{order['incarnation']}"


def instance_names(order: Order) -> list[str]:
    return [f"{cluster_name(order)}-{rank}" for rank in range(order["nodes"])]


def host_key(order: Order, rank: int) -> HostKey:
    return derive_host_key(Keys(root=order["hostKeySeed"], ssh_private_key="", ssh_public_key=""), str(rank))


def disk_type(name: str) -> Any:
    return compute.DiskSpec.DiskType[name.upper().replace("-", "_")]


def _cloud_config(order: Order, rank: int) -> str:
    key = host_key(order, rank)
    user = {"name": USER, "shell": "/bin/bash", "sudo": "ALL=(ALL) NOPASSWD:ALL"}
    config = {
        "users": [user | {"ssh_authorized_keys": [order["sshPublicKey"]]}],
        "ssh_keys": {"ed25519_private": key.private, "ed25519_public": key.public},
        # InfiniBand pins memory, far beyond the default limit of a login.
        "write_files": [{"path": "/etc/security/limits.d/poolform.conf", "content": f"{USER} - memlock unlimited\n"}],
    }
    return f"#cloud-config\n{json.dumps(config)}\n"


def instance_spec(order: Order, rank: int, gpu_cluster: str | None, labels: dict[str, str]) -> compute.InstanceSpec:
    name = instance_names(order)[rank]
    writable = compute.AttachedDiskSpec.AttachMode.READ_WRITE
    boot = compute.DiskSpec(type=disk_type(order["bootType"]), size_gibibytes=order["bootGibibytes"])
    image = order.get("image") or (_GPU_IMAGE if order["platform"].startswith("gpu-") else _CPU_IMAGE)
    if image.startswith("computeimage-"):
        boot.source_image_id = image
    else:
        boot.source_image_family = compute.SourceImageFamily(image_family=image)
    interface = compute.NetworkInterfaceSpec(
        name="eth0",
        subnet_id=order["subnet"],
        ip_address=compute.IPAddress(),
        public_ip_address=compute.PublicIPAddress() if order["publicIp"] else None,
        security_groups=[compute.SecurityGroup(id=order["group"])],
    )
    spec = compute.InstanceSpec(
        resources=compute.ResourcesSpec(platform=order["platform"], preset=order["preset"]),
        gpu_cluster=compute.InstanceGpuClusterSpec(id=gpu_cluster) if gpu_cluster else None,
        boot_disk=compute.AttachedDiskSpec(
            attach_mode=writable, managed_disk=compute.ManagedDisk(name=f"{name}-boot", labels=labels, spec=boot)
        ),
        secondary_disks=[
            compute.AttachedDiskSpec(
                attach_mode=writable, existing_disk=compute.ExistingDisk(id=disk), device_id=device_id(disk)
            )
            for disk in order["disks"]
        ],
        network_interfaces=[interface],
        hostname=name,
        service_account_id=order.get("serviceAccount"),
        cloud_init_user_data=_cloud_config(order, rank),
        # A VM that fails stays stopped until poolform has moved its jobs and starts it.
        recovery_policy=compute.InstanceRecoveryPolicy.FAIL,
        stopped=order["stopped"],
    )
    if order["spot"]:
        spec.preemptible = compute.PreemptibleSpec(on_preemption=compute.PreemptibleSpec.PreemptionPolicy.STOP)
        spec.follows_spot_price = compute.FollowsSpotPriceSpec()
    return spec


def is_running(instance: Any) -> bool:
    return instance.status.state == State.RUNNING


def is_stopped(instance: Any) -> bool:
    """A new VM is STOPPED too, while Nebius is still at work on it."""
    return instance.status.state == State.STOPPED and not instance.status.reconciling


def _node(instance: Any, rank: int) -> Node:
    interface = instance.status.network_interfaces[0]
    private, public = (end.address.partition("/")[0] for end in (interface.ip_address, interface.public_ip_address))
    return Node(private, {"host": public or private, "rank": rank})


def observation(order: Order, instances: Sequence[Any | None]) -> Observation:
    """`instances` are in rank order, with None for one that is certainly gone."""
    running = [_node(vm, rank) for rank, vm in enumerate(instances) if vm is not None and is_running(vm)]
    present = [vm for vm in instances if vm is not None]
    if len(present) < len(instances):
        return Down(f"node {next(rank for rank, vm in enumerate(instances) if vm is None)} was deleted", running)
    for rank, vm in enumerate(present):
        if is_stopped(vm):
            return Down(f"node {rank} was {'preempted' if order['spot'] else 'stopped'}", running, restartable=True)
    for rank, vm in enumerate(present):
        if not is_running(vm):
            return Waiting(f"node {rank} is {'STARTING' if vm.status.state == State.STOPPED else vm.status.state.name}")
    return Up(running)
