"""What can be decided about Nebius pools and volumes without the API."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ... import infiniband
from ...blueprint import Offer, Shape, WorkerBlueprint
from ...errors import suggest
from ...quantities import GIB
from ...resources import Resources
from ...spec import Blocks, VolumeSpec
from ..base import Choice, Flaw, Rules, block
from .catalog import PLATFORMS, preset_shape
from .options import Options, Settings, VolumeOptions, project_of

_NO_PROJECT = "Nebius needs a project. Add nebius: {project: project-…} at the top of the spec."
_LEAST_BOOT_DISK = 40 * GIB
_MOST_PORTS = 64


class _Machine(NamedTuple):
    platform: str
    preset: str
    shape: Shape


def _fits(resources: Resources, shape: Shape) -> bool:
    wanted = resources.accelerators
    if wanted and (wanted.name, wanted.count) != (shape.accelerator, shape.devices):
        return False
    amounts = ((resources.cpus, shape.cpus), (resources.memory, shape.memory))
    return all(amount is None or amount.accepts(offered or 0) for amount, offered in amounts)


def _machines(choice: Choice) -> list[_Machine]:
    """The smallest preset that fits, of each platform that can serve."""
    resources, region = choice.resources, choice.place.within
    if resources.instance_type:
        platform, _, preset = resources.instance_type.partition("_")
        shape = preset_shape(platform, preset)
        return [_Machine(platform, preset, shape)] if shape and _fits(resources, shape) else []
    gpu = resources.accelerators.name if resources.accelerators else None
    found: list[_Machine] = []
    for name, platform in PLATFORMS.items():
        if platform.gpu == gpu and (not region or not platform.regions or region in platform.regions):
            shapes = ((preset, preset_shape(name, preset)) for preset in platform.presets)
            found += [_Machine(name, preset, shape) for preset, shape in shapes if shape and _fits(resources, shape)][
                :1
            ]
    # In an unknown region a second platform may not exist, and its refusal would end the failover.
    return found if region else found[:1]


def _wants_infiniband(choice: Choice) -> bool:
    return choice.resources.network_tier == "best" or bool(block(Options, choice.template.options, "nebius").fabric)


class NebiusRules(Rules):
    Options = Options
    Settings = Settings
    VolumeOptions = VolumeOptions
    provisioning = frozenset({"on-demand", "spot"})
    resource_keys = frozenset(Resources.model_fields) - {"accelerator_args"}
    offer_fields = frozenset(
        {"resources.accelerators", "resources.cpus", "resources.memory", "resources.instance_type", "nebius.project"}
    )

    def canonical_place(self, within: str) -> str:
        if not re.fullmatch(r"[a-z]+-[a-z]+\d+", region := within.lower()):
            raise ValueError(f'"{within}" is not a region of Nebius, which has no zones. Write nebius/eu-north1.')
        return region

    def check(self, choice: Choice) -> Iterator[Flaw]:
        resources, template = choice.resources, choice.template
        if not (project := project_of(choice.place, template.options, choice.settings)):
            yield Flaw(("infra",), _NO_PROJECT)
        if not (machines := _machines(choice)):
            yield _no_machine(choice)
        elif _wants_infiniband(choice):
            yield from _infiniband_flaws(choice, machines[0])
        if resources.disk_size and resources.disk_size < _LEAST_BOOT_DISK:
            yield Flaw(("resources", "disk_size"), "Nebius's images need at least 40GB. Write that or more.")
        if len(port_numbers(resources.ports)) > _MOST_PORTS:
            yield Flaw(("resources", "ports"), f"Nebius opens ports one by one. List at most {_MOST_PORTS}.")
        for path, volume in choice.volumes.items():
            if project_of(volume.infra, volume.options, choice.settings) != project:
                yield Flaw(("volumes", path), "the disk and the pool are in different projects. Move one.")

    def offers(self, choice: Choice) -> Iterator[Offer]:
        resources = choice.resources
        for platform, preset, shape in _machines(choice):
            machine = {
                "project": project_of(choice.place, choice.template.options, choice.settings),
                "platform": platform,
                "preset": preset,
                "infiniband": _wants_infiniband(choice),
                # Each alternative may have its own.
                "resources": {
                    key: value
                    for key, value in resources.canonical().items()
                    if key in ("disk_size", "disk_tier", "image_id", "labels", "ports")
                },
            }
            yield Offer(
                place=choice.place,
                provisioning=choice.provisioning,
                machine=machine,
                label=f"{platform}_{preset}",
                shape=shape.model_copy(update={"nodes": choice.template.nodes}),
            )

    def can_stop(self, offer: Offer) -> bool:
        return True

    def warnings(self, before: WorkerBlueprint | None, after: WorkerBlueprint | None) -> Iterator[str]:
        if after and after.offer.machine["infiniband"] and "image_id" in after.offer.machine["resources"]:
            yield "unless image_id has the InfiniBand libraries (libibverbs and its mlx5 driver), NCCL will use TCP"

    def check_volume(self, volume: VolumeSpec, settings: Blocks) -> Iterator[Flaw]:
        if not project_of(volume.infra, volume.options, settings):
            yield Flaw(("infra",), _NO_PROJECT)
        if volume.size is None and not volume.use_existing:
            yield Flaw((), "a new disk needs a size. Add one, such as size: 100GB, or use_existing: true.")

    def single_node(self, volume: VolumeSpec) -> str:
        return "A Nebius disk attaches to one VM. Give it to a pool of one worker with one node."


def port_numbers(ports: tuple[str, ...]) -> list[int]:
    ranges = ([int(end) for end in port.split("-")] for port in ports)
    return sorted({number for ends in ranges for number in range(ends[0], ends[-1] + 1)})


def fabrics(platform: str, region: str, named: str | None) -> Mapping[str, list[str]]:
    """The fabrics to try, by the region that the project may turn out to be in. The region "" is any."""
    known = PLATFORMS[platform].fabrics if platform in PLATFORMS else {}
    if named:
        return {next((where for where, names in known.items() if named in names), region): [named]}
    return {where: names for where, names in known.items() if region in ("", where)}


def _no_machine(choice: Choice) -> Flaw:
    resources, region = choice.resources, choice.place.within
    if resources.instance_type:
        return Flaw(
            ("resources", "instance_type"),
            "write PLATFORM_PRESET, as in gpu-h100-sxm_8gpu-128vcpu-1600gb, and no other resource that contradicts it.",
        )
    gpu = resources.accelerators.name if resources.accelerators else None
    if not (platforms := [platform for platform in PLATFORMS.values() if platform.gpu == gpu]):
        hint = suggest(gpu or "", {platform.gpu for platform in PLATFORMS.values() if platform.gpu})
        return Flaw(("resources", "accelerators"), f'Nebius has no "{gpu}".{hint} For a newer one, use instance_type.')
    regions = sorted({where for platform in platforms for where in platform.regions})
    if gpu and region and region not in regions:
        return Flaw(("infra",), f"Nebius has {gpu} in {', '.join(regions)}. Use one of those, or an instance_type.")
    presets = dict.fromkeys(preset for platform in platforms for preset in platform.presets)
    return Flaw(("resources",), f'no preset fits. Write "8+" for at least 8, or match one of {", ".join(presets)}.')


def _infiniband_flaws(choice: Choice, machine: _Machine) -> Iterator[Flaw]:
    named, region = block(Options, choice.template.options, "nebius").fabric, choice.place.within
    path = ("nebius", "fabric") if named else ("resources", "network_tier")
    gpu = machine.shape.accelerator
    if machine.shape.devices != infiniband.GPUS_PER_NODE:
        whole = f"{gpu if gpu in infiniband.IMAGES else 'H100'}:{infiniband.GPUS_PER_NODE}"
        yield Flaw(path, f"{machine.preset} has no InfiniBand. Did you mean accelerators: {whole}? Or remove this key.")
    elif not fabrics(machine.platform, region, named):
        yield Flaw(path, f"no fabric is known for {machine.platform} there. Name one with nebius: {{fabric: NAME}}.")
    for name, platform in PLATFORMS.items():
        for where, names in platform.fabrics.items():
            if named in names and (name != machine.platform or region not in ("", where)):
                yield Flaw(path, f"{named} joins {name} machines in {where}. Remove this key to get one that fits.")
