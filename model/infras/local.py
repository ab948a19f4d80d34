"""`infra: local`: workers that are processes on this machine."""

from collections.abc import Iterator, Mapping

from pydantic import Field

from ..blueprint import Offer, Shape, VolumeBlueprint
from ..fields import Model
from ..resources import Resources
from ..spec import Blocks, PoolSpec, Template, VolumeSpec
from .base import Choice, Flaw, Rules, block

_MOST_GPUS = 16


class Options(Model):
    simulate_accelerators: bool = Field(default=False, description="Offer accelerators that this machine lacks.")
    devices: tuple[int, ...] = Field(
        default=(), description="The GPUs that this pool may use, by index. The default is all."
    )


def stated_shape(resources: Resources, nodes: int) -> Shape:
    """The shape of machines that exist already, where `resources` says what each offers to jobs."""
    accelerator = resources.accelerators
    return Shape(
        cpus=resources.cpus.value if resources.cpus else None,
        memory=int(resources.memory.value) if resources.memory else None,
        accelerator=accelerator.name if accelerator else None,
        devices=int(accelerator.count) if accelerator else 0,
        nodes=nodes,
    )


def _real_devices(template: Template) -> tuple[int, ...]:
    options = block(Options, template.options, "local")
    wants_some = any(entry.accelerators for entry in template.resources.alternatives())
    if options.simulate_accelerators or not wants_some or "local" not in template.infras:
        return ()
    return options.devices or tuple(range(_MOST_GPUS))


class LocalRules(Rules):
    Options = Options
    offer_fields = frozenset({"local.devices"})
    in_place_fields = frozenset({"resources", "volumes", "labels", "local"})
    absolute_mounts = False

    def check_pool(self, pool: PoolSpec, others: Mapping[str, PoolSpec]) -> Iterator[Flaw]:
        for name, other in others.items():
            if set(_real_devices(pool)) & set(_real_devices(other)):
                yield Flaw(
                    ("resources",),
                    f'pool "{name}" uses the same GPUs. Give each its own with local: {{devices: [0, 1]}}, '
                    "or rehearse with local: {simulate_accelerators: true}.",
                )

    def offers(self, choice: Choice) -> Iterator[Offer]:
        shape = stated_shape(choice.resources, choice.template.nodes)
        devices, each = _real_devices(choice.template), shape.devices * shape.nodes
        if not devices or not each:
            yield Offer(place=choice.place, shape=shape, price=0)
            return
        for first in range(0, len(devices) - each + 1, each):
            ids = tuple(map(str, devices[first : first + each]))
            machine = {"gpus": ",".join(ids)}
            yield Offer(place=choice.place, machine=machine, shape=shape, price=0, exclusive=True, device_ids=ids)

    def can_stop(self, offer: Offer) -> bool:
        return True

    def check_volume(self, volume: VolumeSpec, settings: Blocks) -> Iterator[Flaw]:
        yield from ()

    def volume_price(self, volume: VolumeBlueprint) -> float:
        return 0


RULES = LocalRules()
