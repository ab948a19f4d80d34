"""From a spec and the last intent to the next intent. Everything here is pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..model.errors import PoolformError, suggest
from ..model.infras import rules
from ..model.place import Place
from ..model.quantities import format_size
from ..model.spec import Blocks, PoolSpec, Spec, Template, VolumeSpec
from . import renames
from .differences import move
from .intent import Desire, Intent, Pool, Revision, Use, Volume, Worker, number
from .rollout import first_offer, new_workers


@dataclass(frozen=True)
class Wish:
    """A spec, with everything outside it that decides the next intent."""

    spec: Spec
    # For each pool: the name of a manifest by the path it is unpacked at, and the values of its secrets.
    files: Mapping[str, dict[str, str]] = field(default_factory=dict[str, dict[str, str]])
    secrets: Mapping[str, dict[str, str]] = field(default_factory=dict[str, dict[str, str]], repr=False)
    # A smaller pool keeps busy workers before idle ones, and those before broken ones.
    busy: Collection[str] = ()
    broken: Collection[str] = ()
    # Workers to replace, each only if it is still this incarnation.
    replace: Mapping[str, int] = field(default_factory=dict[str, int])
    # If given, other pools stay as they are.
    only: str | None = None


def propose(current: Desire, wish: Wish) -> Desire:
    """New workers are added. Those that must change or go are only marked: `rollout` deals with them when idle."""
    before, spec = renames.follow(current.intent, wish.spec, wish.only)
    if wish.only is not None and wish.only not in {*spec.pools, *before.pools}:
        raise PoolformError(f'There is no pool "{wish.only}".{suggest(wish.only, spec.pools)}')
    wanted = {name: pool for name, pool in spec.pools.items() if wish.only in (None, name)}
    pools = {name: pool for name, pool in before.pools.items() if pool.job or wish.only not in (None, name)}
    refuse_protected(before, before.pools.keys() - pools.keys() - wanted.keys())
    desire = current
    for name, pool in wanted.items():
        desire, revision = with_revision(desire, pool, wish.files.get(name, {}), wish.secrets.get(name, {}))
        pools[name] = Pool(revision=revision, scale=pool.workers, stopped=pool.stopped, price=pool.price)
        former = before.pools[name].former_names if name in before.pools else ()
        former = tuple(old for old in former if old not in spec.pools)
        pools[name] = pools[name].model_copy(update={"protect": pool.protect, "former_names": former})
    volumes = _volumes(before, spec, wanted if wish.only else None)
    update: dict[str, object] = {"pools": pools, "volumes": volumes, "drain_by": None}
    update |= {"budget": spec.budget and spec.budget.hourly, "scheduler": spec.scheduler and spec.scheduler.pool}
    intent = desire.intent.model_copy(update=update | {"settings": _settings(before, spec)})
    for volume in volumes.values():
        intent = _using(intent, [volume.spec.infra], volume.spec.options)

    workers = {
        name: worker if worker.pool in pools else worker.model_copy(update={"leaving": True})
        for name, worker in before.workers.items()
    }
    for name in wanted:
        workers |= _resized(intent, name, wish, workers)
    return desire.with_intent(intent.with_workers(workers))


def with_revision(desire: Desire, pool: PoolSpec, files: dict[str, str], secrets: dict[str, str]) -> tuple[Desire, str]:
    names = {variable: desire.keys.derive(f"secret/{value}").hex()[:24] for variable, value in secrets.items()}
    # Where the files came from does not matter, only what they hold.
    template: Template = pool.template().model_copy(update={"workdir": None, "file_mounts": {}})
    revision = Revision(template=template, files=files, secrets=names)
    intent = desire.intent.model_copy(update={"revisions": desire.intent.revisions | {revision.name: revision}})
    values = desire.secrets | {names[variable]: value for variable, value in secrets.items()}
    return Desire(_using(intent, pool.places, pool.options), desire.keys, values), revision.name


def _using(intent: Intent, places: list[Place], options: Blocks) -> Intent:
    uses = [Use(place=p, options={k: v for k, v in options.items() if k == p.infra}) for p in dict.fromkeys(places)]
    return intent.model_copy(update={"uses": (*intent.uses, *(use for use in uses if use not in intent.uses))})


def _settings(before: Intent, spec: Spec) -> Blocks:
    """An infra's settings say where its machines are, so they hold for as long as any are there."""
    occupied = {worker.offer.place.infra for worker in before.workers.values() if worker.offer}
    occupied |= {volume.spec.infra.infra for volume in before.volumes.values()}
    used = {infra for pool in spec.pools.values() for infra in pool.infras}
    used |= {volume.infra.infra for volume in spec.volumes.values()}
    for infra in occupied & (used | spec.options.keys()):
        old, new = before.settings.get(infra, {}), spec.options.get(infra, {})
        changed = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
        if fixed := sorted(changed - rules(infra).changeable_settings):
            raise PoolformError(
                f"{infra}.{fixed[0]} cannot change while the stack has workers or volumes on {infra}. "
                "Remove those first, or use another stack."
            )
    return {infra: block for infra, block in before.settings.items() if infra not in used} | spec.options


def _volumes(before: Intent, spec: Spec, only_for: Mapping[str, PoolSpec] | None) -> dict[str, Volume]:
    if only_for is None:
        names = set(spec.volumes)
        volumes = {name: volume.model_copy(update={"leaving": True}) for name, volume in before.volumes.items()}
    else:
        names = {name for pool in only_for.values() for name in pool.volumes.values()}
        volumes = dict(before.volumes)
    for name in sorted(names):
        if name in before.volumes:
            _check_volume_change(name, before.volumes[name].spec, spec.volumes[name])
        volumes[name] = Volume(
            spec=spec.volumes[name], alias=before.volumes[name].alias if name in before.volumes else None
        )
    return volumes


def _check_volume_change(name: str, old: VolumeSpec, new: VolumeSpec) -> None:
    instead = "Add a volume under another name, copy the data, and then remove this one."
    if old.infra != new.infra:
        raise PoolformError(f'Volume "{name}" cannot move from {old.infra} to {new.infra}. {instead}')
    if old.size and new.size and new.size < old.size and not new.use_existing:
        sizes = f"from {format_size(old.size)} to {format_size(new.size)}"
        raise PoolformError(f'Volume "{name}" cannot shrink {sizes}. {instead}')


def _resized(intent: Intent, name: str, wish: Wish, workers: Mapping[str, Worker]) -> dict[str, Worker]:
    pool, offers = intent.pools[name], intent.offers(name)
    if pool.stopped:
        check_can_stop(intent, name)
    members = {key: worker for key, worker in workers.items() if worker.pool == name}
    moves = {key: move(intent, worker, offers) for key, worker in members.items()}

    def dispensable(key: str) -> tuple[bool, ...]:
        worker = members[key]
        return worker.leaving, moves[key].offer is None, key in wish.broken, key not in wish.busy

    count = min(max(sum(not worker.leaving for worker in members.values()), pool.scale.min), pool.scale.max)
    kept = set(sorted(members, key=lambda key: (dispensable(key), number(key)))[:count])
    for key, worker in members.items():
        update: dict[str, object] = {"leaving": key not in kept}
        if key in kept and worker.offer is None:
            offer = first_offer(offers, {**workers, **members}.values())
            update |= {"offer": offer, "tried": (), "revision": pool.revision, "incarnation": intent.generation + 1}
        elif key in kept and not moves[key].disturbs:
            update |= {"revision": pool.revision, "offer": moves[key].offer}
        if key in kept and wish.replace.get(key) == worker.incarnation:
            update["replace"] = True
        members[key] = worker.model_copy(update=update)
    added = new_workers(intent, name, 0 if pool.stopped else count - len(kept), {**workers, **members})
    if any(worker.offer is None for worker in added.values()):
        raise PoolformError(f'Pool "{name}" has too few free machines for {count} workers. Lower workers, or add some.')
    return members | added


def check_can_stop(intent: Intent, pool: str) -> None:
    for worker in intent.members(pool).values():
        if worker.offer and not rules(worker.offer.place.infra).can_stop(worker.offer):
            raise PoolformError(f'Pool "{pool}" cannot be stopped on {worker.offer}. Set its workers to 0 instead.')


def refuse_protected(intent: Intent, deleted: Collection[str]) -> None:
    for name in sorted(deleted):
        if intent.pools[name].protect:
            raise PoolformError(f'Pool "{name}" is protected. To delete it, first apply it with "protect: false".')


def emptied(intent: Intent, delete_volumes: bool) -> Intent:
    """What `destroy` asks for."""
    refuse_protected(intent, intent.pools)
    volumes = {
        name: volume.model_copy(update={"leaving": False})
        for name, volume in intent.volumes.items()
        if not delete_volumes and not volume.spec.use_existing
    }
    return intent.model_copy(
        update={"pools": {}, "volumes": volumes, "drain_by": None, "scheduler": None}
    ).with_workers({})
