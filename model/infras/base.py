"""What an infra decides without a network: its blocks in the spec, its checks and its offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from ..blueprint import Offer, VolumeBlueprint, WorkerBlueprint
from ..document import KeyPath
from ..fields import Model
from ..place import Place
from ..resources import Resources
from ..spec import Blocks, PoolSpec, Provisioning, Template, VolumeSpec

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Flaw:
    """Why a pool or volume is refused. `path` leads from it to the key at fault; the message says what to write."""

    path: KeyPath
    message: str


@dataclass(frozen=True)
class Choice:
    """One combination of a pool's places, ways of provisioning and alternative resources."""

    template: Template
    place: Place
    provisioning: Provisioning
    resources: Resources
    # The spec's top-level block for each infra.
    settings: Blocks
    # The pool's volumes, by the path they are mounted at.
    volumes: Mapping[str, VolumeSpec]


class NoOptions(Model):
    pass


def block(model: type[M], blocks: Blocks, infra: str) -> M:
    """An infra's block as its own type: `block(Options, template.options, "gcp")`."""
    return model.model_validate(blocks.get(infra, {}))


class Rules(ABC):
    """All methods are pure. Field paths are dotted, as the spec spells them: "resources.disk_size", "gcp.image"."""

    # The block named after the infra in a pool, at the top level, and in a volume. Blocks are stored in clear.
    Options: ClassVar[type[Model]] = NoOptions
    Settings: ClassVar[type[Model]] = NoOptions
    VolumeOptions: ClassVar[type[Model]] = NoOptions

    provisioning: ClassVar[frozenset[Provisioning]] = frozenset({"on-demand"})
    # The keys of `resources` that it honours. A pool that sets another is refused.
    resource_keys: ClassVar[frozenset[str]] = frozenset({"accelerators", "cpus", "memory"})
    # Fields that only say which offers there are. Changing one leaves alone a worker whose offer remains.
    offer_fields: ClassVar[frozenset[str]] = frozenset()
    # Fields that change on the same machine. Any other replaces it, bar setup, envs, secrets and files.
    in_place_fields: ClassVar[frozenset[str]] = frozenset()
    # Keys of the top-level block that may change while the stack has workers or volumes on the infra.
    changeable_settings: ClassVar[frozenset[str]] = frozenset()
    # Whether jobs can write outside the worker's home, so that mounts may have absolute paths.
    absolute_mounts: ClassVar[bool] = True

    def canonical_place(self, within: str) -> str:
        """The one spelling of what follows "INFRA/". Raises ValueError if it cannot be a place."""
        raise ValueError(f'this infra has no regions. Remove "/{within}".')

    def respell(self, pool: PoolSpec) -> PoolSpec:
        """Folds the infra's own spellings into the common ones, and fills in defaults that depend on other keys."""
        return pool

    def check_pool(self, pool: PoolSpec, others: Mapping[str, PoolSpec]) -> Iterable[Flaw]:
        """Flaws of the pool as a whole. `others` are the pools above it in the file."""
        return ()

    def check(self, choice: Choice) -> Iterable[Flaw]:
        return ()

    @abstractmethod
    def offers(self, choice: Choice) -> Iterable[Offer]:
        """The ways to serve a choice that has no flaws, best first. They are then sorted, stably, by price."""

    def can_stop(self, offer: Offer) -> bool:
        return False

    def can_shut_down(self, offer: Offer) -> bool:
        """Whether its machines get the dead man's switch, because they cost nothing more once they are off."""
        return False

    def warnings(self, before: WorkerBlueprint | None, after: WorkerBlueprint | None) -> Iterable[str]:
        """What a plan should say when it creates, changes or deletes this worker."""
        return ()

    def check_change(self, before: WorkerBlueprint, after: WorkerBlueprint) -> Iterable[str]:
        """Why a plan must refuse this change, such as a smaller disk."""
        return ()

    def check_volume(self, volume: VolumeSpec, settings: Blocks) -> Iterator[Flaw]:
        yield Flaw(("infra",), f"{volume.infra.infra} has no volumes. Use another infra.")

    def single_node(self, volume: VolumeSpec) -> str | None:
        """If only one node can mount the volume, what to use instead."""
        return None

    def volume_price(self, volume: VolumeBlueprint) -> float | None:
        """Dollars a month. None is unknown."""
        return None
