"""The next step from the workers that exist to those that are wanted: changes, healing, failover and scaling.

Everything here is pure. A worker that has jobs is never touched.
"""

import enum
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..model.blueprint import Offer
from ..model.faults import CloudError, Fault
from ..model.infras import rules
from .differences import move
from .intent import Intent, Pool, Try, Worker, number


class Status(enum.StrEnum):
    PROVISIONING = "PROVISIONING"
    SETTING_UP = "SETTING_UP"
    READY = "READY"
    DRAINING = "DRAINING"
    STOPPED = "STOPPED"
    LOST = "LOST"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Facts:
    """What is known of a worker beyond the intent."""

    status: Status
    busy: bool = False
    # Whether someone is using it through `ssh` or `cp`. That keeps it from being given back, but not from changing.
    visited: bool = False
    idle_for: float = 0
    # Of a lost worker: whether the same machines can start again.
    restartable: bool = False
    # Why its offer did not come through.
    denied: CloudError | None = None
    # Of a worker with no offer left: whether it is time to try them all again.
    retry_due: bool = False
    # Whether its machines should be given back, because its set-up keeps failing.
    release: bool = False


def _ruled_out(offer: Offer, tried: Try) -> bool:
    same_quota = offer.place.infra == tried.offer.place.infra and offer.provisioning == tried.offer.provisioning
    match tried.fault:
        case Fault.REFUSED:
            return True
        case Fault.GLOBAL_QUOTA:
            return offer.place.infra == tried.offer.place.infra
        case Fault.REGION_QUOTA:
            return same_quota and offer.place.region == tried.offer.place.region
        case _:
            return offer.same_machine(tried.offer)


def first_offer(offers: Sequence[Offer], others: Iterable[Worker], tried: Sequence[Try] = ()) -> Offer | None:
    """The best offer that no failure has ruled out, and that none of the `others` has to itself."""
    taken = [other.offer for other in others if other.offer and other.offer.exclusive] if offers[0].exclusive else []
    usable = (o for o in offers if not any(_ruled_out(o, t) for t in tried) and not any(map(o.same_machine, taken)))
    return next(usable, None)


def new_workers(intent: Intent, pool: str, count: int, workers: Mapping[str, Worker]) -> dict[str, Worker]:
    """`count` more workers, with the lowest free numbers."""
    added: dict[str, Worker] = {}
    offers = intent.offers(pool) if count > 0 else []
    names = (name for n in itertools.count() if (name := f"{pool}-{n}") not in workers)
    for name in itertools.islice(names, max(count, 0)):
        offer = first_offer(offers, itertools.chain(workers.values(), added.values()))
        added[name] = Worker(
            pool=pool,
            revision=intent.pools[pool].revision,
            offer=offer,
            incarnation=intent.generation + 1,
            shutdown_after=intent.pools[pool].shutdown_after(name),
        )
    return added


def awaits_change(intent: Intent, worker: Worker) -> bool:
    """Whether something is to be done to it as soon as it is idle."""
    if worker.leaving or worker.replace:
        return True
    pool = intent.pools[worker.pool]
    return worker.revision != pool.revision or worker.stopped != pool.stopped


def changed(intent: Intent, name: str, offers: Sequence[Offer], workers: Mapping[str, Worker]) -> Worker:
    """The worker as its pool wants it."""
    worker = workers[name]
    pool = intent.pools[worker.pool]
    needed = move(intent, worker, offers)
    offer = needed.offer or first_offer(offers, (other for key, other in workers.items() if key != name))
    result = worker.model_copy(update={"revision": pool.revision, "stopped": pool.stopped, "offer": offer})
    if needed.replaces or worker.replace:
        return _anew(intent, result.model_copy(update={"shutdown_after": pool.shutdown_after(name)}), offer)
    return result


def _anew(intent: Intent, worker: Worker, offer: Offer | None, tried: tuple[Try, ...] = ()) -> Worker:
    update = {"offer": offer, "incarnation": intent.generation + 1, "restarts": 0, "replace": False, "tried": tried}
    return worker.model_copy(update=update | {"proven": False})


def finished(intent: Intent) -> Intent:
    """The intent as it will be when every change has been rolled out."""
    workers = {name: worker for name, worker in intent.workers.items() if not worker.leaving}
    offers = {pool: intent.offers(pool) for pool in {w.pool for w in workers.values() if awaits_change(intent, w)}}
    for name, worker in workers.items():
        if awaits_change(intent, worker):
            workers[name] = changed(intent, name, offers[worker.pool], workers)
    return intent.with_workers(workers)


def is_stalled(intent: Intent, pool: str, facts: Mapping[str, Facts]) -> bool:
    """Whether the pool's latest revision has failed on some worker, so that no more should be given to it."""
    latest = (n for n, w in intent.members(pool).items() if w.offer and w.revision == intent.pools[pool].revision)
    return any(facts[name].status is Status.FAILED for name in latest)


def step(intent: Intent, facts: Mapping[str, Facts], demand: Mapping[str, int], halted: Collection[str]) -> Intent:
    """`demand` is how many workers each pool's jobs need. `halted` pools are neither healed nor grown."""
    workers = {
        name: worker
        for name, worker in intent.workers.items()
        if facts[name].busy or not (worker.leaving or (facts[name].release and not facts[name].visited))
    }
    for name, pool in intent.pools.items():
        wanted = max(pool.scale.min, min(demand.get(name, 0), pool.scale.max))
        members = [key for key, worker in workers.items() if worker.pool == name]
        staying = [key for key in members if not workers[key].leaving]
        for key in _surplus(pool, staying, wanted, facts):
            del workers[key]
            staying.remove(key)
        if name not in halted:
            _mend(intent, name, [key for key in staying if not facts[key].busy], facts, workers)
            if not pool.stopped and not any(facts[key].status is Status.FAILED for key in staying):
                workers |= new_workers(intent, name, min(wanted - len(staying), pool.scale.max - len(members)), workers)
    return intent.with_workers(workers)


def _surplus(pool: Pool, staying: list[str], wanted: int, facts: Mapping[str, Facts]) -> list[str]:
    def useless(name: str) -> bool:
        return facts[name].status in (Status.LOST, Status.FAILED)

    unused = (name for name in staying if not (facts[name].busy or facts[name].visited))
    idle = [name for name in unused if useless(name) or facts[name].idle_for >= pool.scale.idle]
    idle.sort(key=lambda name: (not useless(name), facts[name].status is Status.READY, -number(name)))
    return [] if pool.stopped else idle[: max(0, len(staying) - wanted)]


def _mend(intent: Intent, name: str, idle: list[str], facts: Mapping[str, Facts], workers: dict[str, Worker]) -> None:
    """Changes, heals or moves the idle workers of one pool, in `workers`."""
    pool, members = intent.pools[name], intent.members(name)
    in_trouble = {key for key in idle if facts[key].status is Status.LOST or facts[key].denied or facts[key].retry_due}
    if not in_trouble and not any(awaits_change(intent, workers[key]) for key in idle):
        return
    offers = intent.offers(name)
    batch = 0 if is_stalled(intent, name, facts) else math.ceil(len(members) / 4)
    latest = [(w, facts[key].status) for key, w in members.items() if w.revision == pool.revision]
    setting_up = sum(
        status is Status.SETTING_UP or (status is Status.PROVISIONING and w.proven) for w, status in latest
    )
    # While workers wait for machines, no more machines are given up, but changes in place go on.
    without_machines = sum(not w.offer or (status is Status.PROVISIONING and not w.proven) for w, status in latest)
    for key in sorted(idle, key=number):
        worker, known = workers[key], facts[key]
        if awaits_change(intent, worker):
            working = known.status in (Status.READY, Status.DRAINING)
            new = changed(intent, key, offers, workers)
            in_place = new.incarnation == worker.incarnation
            if worker.revision != pool.revision and working and not (worker.replace or pool.stopped):
                if setting_up + (0 if in_place else without_machines) >= batch:
                    continue
                setting_up += 1
            workers[key] = new.model_copy(update={"proven": True}) if working and in_place else new
        if key in in_trouble and workers[key].incarnation == worker.incarnation:
            others = [other for other_key, other in workers.items() if other_key != key]
            workers[key] = _recovered(intent, workers[key], known, offers, others)


def _recovered(intent: Intent, worker: Worker, facts: Facts, offers: Sequence[Offer], others: list[Worker]) -> Worker:
    if worker.offer is None:
        return _anew(intent, worker, first_offer(offers, others))
    if facts.denied:
        tried = (*worker.tried, Try(offer=worker.offer, fault=facts.denied.fault, message=str(facts.denied)))
        return _anew(intent, worker, first_offer(offers, others, tried), tried)
    if facts.restartable and rules(worker.offer.place.infra).can_stop(worker.offer):
        return worker.model_copy(update={"restarts": worker.restarts + 1})
    return _anew(intent, worker, worker.offer)


def why_no_offer(worker: Worker) -> str:
    """One report of all that was tried."""
    if not worker.tried:
        return "every machine that the pool can use is taken by its other workers. Lower workers, or add machines."
    places: dict[str, list[str]] = {}
    for tried in worker.tried:
        places.setdefault(tried.message, []).append(str(tried.offer))
    return "no machine could be had:" + "".join(f"\n  {', '.join(where)}: {why}" for why, where in places.items())
