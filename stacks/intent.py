"""The intent: what the last `apply` asked for, and how far each worker has come. It is stored in the stack's state."""

import functools
import json
from dataclasses import dataclass
from typing import Any

from ..model.blueprint import Keys, Offer, Owner, VolumeBlueprint, WorkerBlueprint
from ..model.faults import Fault
from ..model.fields import Model, digest
from ..model.offers import offers
from ..model.place import PlaceField
from ..model.spec import Blocks, Scale, Template, VolumeSpec

FORMAT = 1


class Revision(Model):
    """One version of a pool's template, with what its files and secrets held."""

    template: Template
    # The name of a manifest, by the path it is unpacked at.
    files: dict[str, str] = {}
    # A keyed digest of each secret's value.
    secrets: dict[str, str] = {}

    @functools.cached_property
    def name(self) -> str:
        return digest(self.canonical())

    @functools.cached_property
    def software(self) -> str:
        """Changes when `setup` must run again."""
        template = self.template
        buckets = template.canonical().get("buckets")
        return digest([template.setup, template.envs, template.volumes, self.files, self.secrets, buckets])


class Pool(Model):
    revision: str
    scale: Scale
    stopped: bool = False
    price: float | None = None
    # Set if this is no pool of the spec, but the worker of one job.
    job: int | None = None
    protect: bool = False
    # Jobs that were submitted under one of these are this pool's.
    former_names: tuple[str, ...] = ()

    def shutdown_after(self, worker: str) -> float | None:
        """The first `min` workers of a pool are meant to stay, with or without a scheduler."""
        scales = self.scale.min < self.scale.max
        return self.scale.unattended if self.job or (scales and number(worker) >= self.scale.min) else None


class Try(Model):
    offer: Offer
    fault: Fault
    message: str


class Worker(Model):
    pool: str
    # What it is built from now. It lags behind the pool's until the worker is idle.
    revision: str
    # None when every offer has been tried. It then has no machines.
    offer: Offer | None = None
    incarnation: int
    restarts: int = 0
    stopped: bool = False
    # The time of its dead man's switch. It is part of the machines, so it changes only with them.
    shutdown_after: float | None = None
    # What is to happen once it is idle.
    leaving: bool = False
    replace: bool = False
    tried: tuple[Try, ...] = ()
    # Whether its machines worked before a change in place. They are then kept even if the new set-up fails.
    proven: bool = False


class Volume(Model):
    spec: VolumeSpec
    # It goes when no worker mounts it any more.
    leaving: bool = False
    # What the spec calls it since it was renamed. The intent and the cloud keep the name it was made with.
    alias: str | None = None


class Use(Model):
    place: PlaceField
    options: Blocks = {}


class Intent(Model):
    mark: str
    # The id of the one job store that may be used with this stack.
    store: str
    # Counts every write, and those of them that a user asked for.
    generation: int = 0
    applied: int = 0
    applied_by: str = ""
    # When jobs that hold up a change are moved, in seconds since the epoch.
    drain_by: float | None = None
    settings: Blocks = {}
    # Dollars an hour.
    budget: float | None = None
    # The pool that hosts the scheduler.
    scheduler: str | None = None
    revisions: dict[str, Revision] = {}
    pools: dict[str, Pool] = {}
    workers: dict[str, Worker] = {}
    volumes: dict[str, Volume] = {}
    # Everywhere that something may have been left, for sweeps.
    uses: tuple[Use, ...] = ()

    def document(self) -> str:
        return json.dumps({"format": FORMAT} | self.canonical(), sort_keys=True, separators=(",", ":"))

    def members(self, pool: str) -> dict[str, Worker]:
        found = {name: worker for name, worker in self.workers.items() if worker.pool == pool}
        return dict(sorted(found.items(), key=lambda item: number(item[0])))

    def offers(self, pool: str) -> list[Offer]:
        volumes = {name: volume.spec for name, volume in self.volumes.items()}
        return offers(self.revisions[self.pools[pool].revision].template, self.settings, volumes)

    def with_workers(self, workers: dict[str, Worker]) -> "Intent":
        """Also lets go of the revisions and leaving volumes that nothing refers to any more."""
        used = {thing.revision for thing in (*workers.values(), *self.pools.values())}
        revisions = {name: revision for name, revision in self.revisions.items() if name in used}
        mounted = {name for revision in revisions.values() for name in revision.template.volumes.values()}
        volumes = {name: volume for name, volume in self.volumes.items() if name in mounted or not volume.leaving}
        return self.model_copy(update={"workers": workers, "revisions": revisions, "volumes": volumes})


def number(worker: str) -> int:
    return int(worker.rpartition("-")[2])


def volume_key(name: str) -> str:
    return f"volume.{name}"


@dataclass(frozen=True)
class Desire:
    """An intent with its secrets: all that the Pulumi program depends on."""

    intent: Intent
    keys: Keys
    # The values of secrets, by the digests that revisions hold.
    secrets: dict[str, str]

    def with_intent(self, intent: Intent) -> "Desire":
        needed = {name for revision in intent.revisions.values() for name in revision.secrets.values()}
        return Desire(intent, self.keys, {name: value for name, value in self.secrets.items() if name in needed})

    def following(self, last: Intent) -> "Desire":
        """With the next generation, if it differs from the last."""
        return self.with_intent(self.intent.model_copy(update={"generation": last.generation + (self.intent != last)}))

    def secret_document(self) -> str:
        return json.dumps({"keys": self.keys.canonical(), "secrets": self.secrets}, sort_keys=True)

    @classmethod
    def parse(cls, document: dict[str, Any], secret_document: str) -> "Desire":
        secret = json.loads(secret_document)
        intent = Intent.model_validate({key: value for key, value in document.items() if key != "format"})
        return cls(intent, Keys.model_validate(secret["keys"]), secret["secrets"])

    @functools.cached_property
    def owner(self) -> Owner:
        intent = self.intent
        return Owner(intent.mark, self.keys, intent.settings, [(use.place, use.options) for use in intent.uses])

    def volume(self, name: str) -> VolumeBlueprint:
        return VolumeBlueprint(self.owner, name, self.intent.volumes[name].spec)

    def worker(self, name: str) -> WorkerBlueprint | None:
        """None if there is no such worker, or it has no machines."""
        worker = self.intent.workers.get(name)
        if worker is None or worker.offer is None:
            return None
        revision = self.intent.revisions[worker.revision]
        return WorkerBlueprint(
            self.owner,
            key=name,
            pool=worker.pool,
            template=revision.template,
            offer=worker.offer,
            incarnation=worker.incarnation,
            restarts=worker.restarts,
            stopped=worker.stopped,
            shutdown_after=worker.shutdown_after,
            volumes={path: self.volume(volume) for path, volume in revision.template.volumes.items()},
            secrets={variable: self.secrets[name] for variable, name in revision.secrets.items()},
        )

    def __repr__(self) -> str:
        return f"Desire(generation={self.intent.generation})"
