"""From a pool's alternatives to the ordered list of offers that failover walks through."""

import math
from collections.abc import Iterator, Mapping

from .blueprint import Offer
from .infras import rules
from .infras.base import Choice, Flaw
from .spec import Blocks, Provisioning, Template, VolumeSpec

# Keys of `resources` that are dealt with here, whatever the infra.
_COMMON_KEYS = {"infra", "use_spot", "max_hourly_cost"}


def _ranked_choices(template: Template, settings: Blocks, volumes: Mapping[str, VolumeSpec]) -> list[list[Choice]]:
    """Groups of choices, in the order the user gave. Within a group the user has no preference."""
    mounted = {path: volumes[name] for path, name in template.volumes.items()}
    groups: dict[tuple[int, int, int], list[Choice]] = {}
    for position, resources in enumerate(template.resources.alternatives()):
        ways: tuple[Provisioning, ...] = template.provisioning
        if resources.use_spot is not None:
            ways = ("spot",) if resources.use_spot else ("on-demand",)
        for place_rank, place in enumerate((resources.infra,) if resources.infra else template.infra):
            for way_rank, way in enumerate(ways):
                rank = (position if template.resources.ordered else 0, place_rank, way_rank)
                groups.setdefault(rank, []).append(Choice(template, place, way, resources, settings, mounted))
    return [groups[rank] for rank in sorted(groups)]


def offers(template: Template, settings: Blocks, volumes: Mapping[str, VolumeSpec]) -> list[Offer]:
    result: list[Offer] = []
    for group in _ranked_choices(template, settings, volumes):
        found = [
            offer
            for choice in group
            for offer in rules(choice.place.infra).offers(choice)
            if choice.resources.max_hourly_cost is None
            or (offer.price is not None and offer.price <= choice.resources.max_hourly_cost)
        ]
        result += sorted(found, key=lambda offer: math.inf if offer.price is None else offer.price)
    return result


def flaws(template: Template, settings: Blocks, volumes: Mapping[str, VolumeSpec]) -> list[Flaw]:
    choices = [choice for group in _ranked_choices(template, settings, volumes) for choice in group]
    found = [
        flaw for choice in choices for flaw in list(_common_flaws(choice)) or rules(choice.place.infra).check(choice)
    ]
    if not found and not offers(template, settings, volumes):
        limit = " or raise max_hourly_cost, which needs a known price" * bool(template.resources.max_hourly_cost)
        found = [Flaw(("resources",), f"no machine fits these resources there. Ask for less or elsewhere{limit}.")]
    return found


def _common_flaws(choice: Choice) -> Iterator[Flaw]:
    infra, template = choice.place.infra, choice.template
    infra_rules = rules(infra)
    if choice.provisioning not in infra_rules.provisioning:
        allowed = " or ".join(sorted(infra_rules.provisioning))
        yield Flaw(("provisioning",), f"{infra} has no {choice.provisioning} machines. Use {allowed}.")
    for key in choice.resources.canonical().keys() - infra_rules.resource_keys - _COMMON_KEYS:
        yield Flaw(("resources", key), f"{infra} cannot honour this key. Remove it, or use another infra.")
    accelerator = choice.resources.accelerators
    if accelerator and not accelerator.name:
        yield Flaw(("resources", "accelerators"), f"a pool must name the type, as in H100:{accelerator}.")
    elif accelerator and accelerator.count % 1:
        yield Flaw(
            ("resources", "accelerators"),
            f"a worker has whole devices. Write {accelerator.name}:1 here, and let jobs share it with {accelerator}.",
        )
    for path, volume in choice.volumes.items():
        if volume.infra.infra != infra:
            yield Flaw(("volumes", path), f"the volume is on {volume.infra}, but the pool on {infra}. Move one.")
    for key, paths in (("volumes", choice.volumes), ("file_mounts", [*template.file_mounts, *template.buckets])):
        for path in paths:
            if path.startswith("/") and not infra_rules.absolute_mounts:
                yield Flaw((key, path), f'on {infra}, mounts lie in the worker\'s home. Write "~{path}".')
