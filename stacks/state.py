"""The stack's state, as read from the backend: the intent, and what the engine has built of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..infras.base import BuiltVolume, BuiltWorker, Record
from ..model.blueprint import Keys
from ..model.errors import PoolformError
from ..model.fields import digest
from .checkpoint import SECRET_SIGNATURE
from .differences import hardware
from .intent import FORMAT, Desire, Intent, volume_key

INTENT = "intent"
RECEIPT_TYPE = "poolform:index:Receipt"


def key_of(name: str) -> str:
    """The worker, volume or support that a resource's name or URN belongs to."""
    return name.rpartition("::")[2].partition("/")[0]


def receipts(intent: Intent) -> dict[str, dict[str, Any]]:
    """What the engine writes last for each worker and volume. Until it has, that thing is not as intended."""
    result: dict[str, dict[str, Any]] = {
        volume_key(name): {"build": digest(volume.spec.canonical())} for name, volume in intent.volumes.items()
    }
    known: dict[tuple[str, str], str] = {}
    for name, worker in intent.workers.items():
        if worker.offer:
            kind = worker.revision, worker.offer.place.infra
            known[kind] = known.get(kind) or hardware(intent.revisions[kind[0]], kind[1])
            build = digest([known[kind], worker.restarts, worker.stopped])
            result[name] = {"incarnation": worker.incarnation, "build": build}
    return result


@dataclass(frozen=True)
class State:
    desire: Desire
    # Whether the backend has the stack, and the version of its intent, if it has one.
    exists: bool = False
    version: str | None = None
    records: Mapping[str, Sequence[Record]] = field(default_factory=dict[str, Sequence[Record]])
    built: Mapping[str, Mapping[str, Any]] = field(default_factory=dict[str, Mapping[str, Any]])
    # Whether an engine was killed in the middle of a step.
    interrupted: bool = False
    secrets_provider: Mapping[str, Any] = field(default_factory=dict[str, Any])
    # The infras on which such a step was a create.
    cut_short: frozenset[str] = frozenset()
    # The workers and volumes that depend on a volume or a support.
    dependents: frozenset[str] = frozenset()

    @property
    def intent(self) -> Intent:
        return self.desire.intent

    def unsettled(self, intent: Intent | None = None) -> set[str]:
        """The workers and volumes that the engine has yet to build, change or delete."""
        wanted = receipts(intent or self.intent)
        present = {key for key in {*self.records, *self.built} if key != INTENT and not key.startswith("support.")}
        return {key for key in wanted.keys() | present if key not in wanted or wanted[key] != self.built.get(key)}

    def unfinished_infras(self) -> set[str]:
        """Where a create may have had its effect, though the engine recorded none."""
        workers = (
            w for name, w in self.intent.workers.items() if self.built.get(name, {}).get("incarnation") != w.incarnation
        )
        volumes = (volume for name, volume in self.intent.volumes.items() if volume_key(name) not in self.records)
        return {
            *self.cut_short,
            *(w.offer.place.infra for w in workers if w.offer),
            *(v.spec.infra.infra for v in volumes),
        }

    def volume(self, name: str) -> BuiltVolume:
        return BuiltVolume(self.desire.volume(name), self.records.get(volume_key(name), ()))

    def worker(self, name: str) -> BuiltWorker | None:
        """None until the engine has finished this incarnation."""
        blueprint = self.desire.worker(name)
        if not blueprint or self.built.get(name, {}).get("incarnation") != blueprint.incarnation:
            return None
        if name not in self.records:
            return None
        volumes = {path: self.volume(volume.name) for path, volume in blueprint.volumes.items()}
        return BuiltWorker(blueprint, self.records[name], volumes)


def blank() -> Desire:
    keys = Keys.generate()
    return Desire(Intent(mark=keys.mark(), store=""), keys, {})


def _revealed(value: Any) -> Any:
    if isinstance(value, dict):
        if SECRET_SIGNATURE in value and "plaintext" in value:
            return _revealed(json.loads(value["plaintext"]))
        return {key: _revealed(item) for key, item in value.items()}
    return [_revealed(item) for item in value] if isinstance(value, list) else value


def dependents(resources: Sequence[Mapping[str, Any]]) -> frozenset[str]:
    found: set[str] = set()
    for resource in resources:
        key, provider = key_of(resource["urn"]), resource.get("provider", "").rpartition("::")[0]
        others = {key_of(urn) for urn in (provider, *resource.get("dependencies", ()))} - {key}
        if not key.startswith("support.") and any(other.startswith(("support.", "volume.")) for other in others):
            found.add(key)
    return frozenset(found)


def parse_state(deployment: Mapping[str, Any] | None) -> State:
    if deployment is None:
        return State(blank())
    records: dict[str, list[Record]] = {}
    built: dict[str, Mapping[str, Any]] = {}
    resources: list[Any] = deployment.get("resources") or []
    for resource in resources:
        name, inputs = resource["urn"].rpartition("::")[2], _revealed(resource.get("inputs", {}))
        if resource["type"] == RECEIPT_TYPE:
            built[key_of(name)] = inputs
        elif resource.get("custom") and not resource["type"].startswith("pulumi:providers:"):
            record = Record(
                resource["type"], name, resource.get("id", ""), inputs, _revealed(resource.get("outputs", {}))
            )
            records.setdefault(key_of(name), []).append(record)
    desire, version = None, None
    if INTENT in records:
        inputs = records[INTENT][0].inputs
        document, version = json.loads(inputs["document"]), inputs["version"]
        if document["format"] > FORMAT:
            raise PoolformError("This stack was last changed by a newer poolform. Upgrade yours.")
        desire = Desire.parse(document, inputs["secrets"])
    elif records:
        raise PoolformError("A Pulumi stack of this name exists, but is not poolform's. Choose another name or stack.")
    steps: list[Any] = deployment.get("pending_operations") or []
    cut_short = frozenset(_infra_of(step["resource"]["type"]) for step in steps if step["type"] == "creating")
    secrets_provider: Mapping[str, Any] = deployment.get("secrets_providers") or {}
    return State(
        desire or blank(),
        True,
        version,
        records,
        built,
        bool(steps),
        secrets_provider,
        cut_short - {"index", "pulumi"},
        dependents(resources),
    )


def _infra_of(type: str) -> str:
    """Of "poolform:gcp:Vms", and of another plugin's "gcp:compute/network:Network"."""
    return type.removeprefix("poolform:").partition(":")[0]
