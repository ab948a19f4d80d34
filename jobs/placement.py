"""The scheduling core: which waiting jobs start where, and why the others wait. No clock, store or network is here.

CPUs and devices are counted in thousandths, so that shares add up exactly.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..worker.files import is_within

WHOLE = 1000


class Want(NamedTuple):
    """The least that a job takes on each node. With nothing stated, it takes the whole worker."""

    cpus: int = 0
    memory: int = 0
    accelerator: str | None = None
    devices: int = 0


# Paths outside the home, each with a name for what is put there. All jobs of a node see them.
Mounts = frozenset[tuple[str, str]]


class Tenancy(NamedTuple):
    """What decides, apart from room, which jobs may run side by side."""

    mounts: Mounts = frozenset()
    # Whether it must be the only job of its worker.
    alone: bool = False


_EASY = Tenancy()


class Need(NamedTuple):
    # Alternatives: the first that a worker has is taken.
    wants: tuple[Want, ...] = (Want(),)
    nodes: int = 1
    # The attempt's time limit, which must fit in what is left of a worker's life.
    seconds: float = 0
    tenancy: Tenancy = _EASY


class Capacity(NamedTuple):
    """A worker: its number of nodes, and what each has. Here `devices` is a count."""

    nodes: int
    cpus: int
    memory: int
    accelerator: str | None = None
    devices: int = 0


class Room(NamedTuple):
    """What is free on one node, and the terms of the jobs that are there."""

    cpus: int
    memory: int
    devices: tuple[int, ...]
    tenants: frozenset[Tenancy] = frozenset()


class Booking(NamedTuple):
    """The nodes that an attempt holds, and what it holds on each. Its ranks run on the first of them."""

    nodes: tuple[int, ...]
    cpus: int
    memory: int
    devices: tuple[tuple[int, ...], ...]
    # Of each of those devices.
    share: int
    whole_worker: bool


@dataclass(frozen=True, slots=True)
class Host:
    """A worker that is open to new jobs."""

    name: str
    capacity: Capacity
    rooms: tuple[Room, ...]
    seconds_left: float = math.inf
    # Its pool's, which every job wants besides its own.
    mounts: Mounts = frozenset()

    @classmethod
    def empty(
        cls, name: str, capacity: Capacity, seconds_left: float = math.inf, mounts: Mounts = frozenset()
    ) -> "Host":
        room = Room(capacity.cpus, capacity.memory, (WHOLE,) * capacity.devices)
        return cls(name, capacity, (room,) * capacity.nodes, seconds_left, mounts)

    def less(self, booking: Booking, tenancy: Tenancy = _EASY) -> "Host":
        rooms = list(self.rooms)
        for node, taken in zip(booking.nodes, booking.devices, strict=True):
            room = rooms[node]
            devices = tuple(free - booking.share * (index in taken) for index, free in enumerate(room.devices))
            rooms[node] = Room(
                room.cpus - booking.cpus, room.memory - booking.memory, devices, room.tenants | {tenancy}
            )
        return Host(self.name, self.capacity, tuple(rooms), self.seconds_left, self.mounts)

    @property
    def has_room(self) -> bool:
        return self.rooms[0].cpus > 0 or any(room.cpus > 0 for room in self.rooms)


def share_of_price(booking: Booking, capacity: Capacity) -> float:
    """A worker with devices is paid for by them, and any other by its CPUs. So shares add up to 1 at most."""
    if capacity.devices:
        return booking.share * sum(map(len, booking.devices)) / (WHOLE * capacity.devices * capacity.nodes)
    return booking.cpus * len(booking.nodes) / (capacity.cpus * capacity.nodes)


class Queued(NamedTuple):
    """Sorts in the order of the queue."""

    negated_priority: int
    job: int
    need: Need


class Start(NamedTuple):
    job: int
    worker: str
    booking: Booking


class Wait(NamedTuple):
    job: int
    # The worker that takes no later job until this one has started, as it is now.
    held: Host | None
    # The nearest job ahead of it that holds a worker.
    behind: int | None


class Ask(NamedTuple):
    """A need, made exact for one kind of worker."""

    nodes: int
    cpus: int
    memory: int
    devices: int
    share: int


def _is_kind(wanted: str | None, offered: str | None) -> bool:
    """An H100-SXM is an H100."""
    return wanted is None or f"{offered}-".upper().startswith(f"{wanted}-".upper())


@functools.lru_cache(maxsize=4096)
def ask(need: Need, capacity: Capacity) -> Ask | None:
    """None if such a worker could not run it even when empty."""
    for want in need.wants if need.nodes <= capacity.nodes else ():
        is_slice = (want.accelerator or "").startswith("tpu-")
        if not _is_kind(want.accelerator, capacity.accelerator):
            continue
        if want.cpus > capacity.cpus or want.memory > capacity.memory or want.devices > capacity.devices * WHOLE:
            continue
        if want == Want() or is_slice:
            return Ask(capacity.nodes, capacity.cpus, capacity.memory, capacity.devices, WHOLE)
        part, of = (want.devices, capacity.devices * WHOLE) if want.devices else (want.memory, capacity.memory)
        cpus = want.cpus or max(1, capacity.cpus * part // of)
        return Ask(need.nodes, cpus, want.memory, math.ceil(want.devices / WHOLE), min(want.devices, WHOLE))
    return None


def _usable(need: Need, host: Host) -> Ask | None:
    return ask(need, host.capacity) if need.seconds <= host.seconds_left else None


@functools.lru_cache(maxsize=4096)
def _disputed(one: Mounts, other: Mounts, of_the_pool: Mounts) -> str | None:
    """A path at which one of two jobs would change what the other sees."""
    one, other = one | of_the_pool, other | of_the_pool
    paths = (
        path
        for mine, theirs in ((one, other), (other, one))
        for path, _ in mine - theirs
        if any(is_within(path, wanted) or is_within(wanted, path) for wanted, _ in theirs)
    )
    return min(paths, default=None)


def dispute(tenancy: Tenancy, room: Room, of_the_pool: Mounts) -> str | None:
    """A path at which a job of this node wants other files."""
    paths = (_disputed(tenancy.mounts, other.mounts, of_the_pool) for other in room.tenants if other != tenancy)
    return min(filter(None, paths), default=None)


def is_barred(tenancy: Tenancy, rooms: Sequence[Room]) -> bool:
    """Whether a worker has a job already, and that job or this one must be alone."""
    return any(tenancy.alone or other.alone for room in rooms for other in room.tenants)


def _book(need: Need, host: Host) -> Booking | None:
    if not (asked := _usable(need, host)) or is_barred(need.tenancy, host.rooms):
        return None
    nodes: list[int] = []
    devices: list[tuple[int, ...]] = []
    for node, room in enumerate(host.rooms):
        if room.cpus >= asked.cpus and room.memory >= asked.memory and not dispute(need.tenancy, room, host.mounts):
            # The fullest devices first, so that fractions leave whole ones free.
            open_devices = sorted((free, index) for index, free in enumerate(room.devices) if free >= asked.share)
            if len(open_devices) >= asked.devices:
                nodes.append(node)
                devices.append(tuple(sorted(index for _, index in open_devices[: asked.devices])))
            if len(nodes) == asked.nodes:
                capacity = host.capacity
                all_devices = 0 < capacity.devices * WHOLE == asked.devices * asked.share
                whole = asked.nodes == capacity.nodes and (
                    all_devices or (asked.cpus == capacity.cpus and not capacity.devices)
                )
                return Booking(tuple(nodes), asked.cpus, asked.memory, tuple(devices), asked.share, whole)
    return None


def lacking(asked: Ask, room: Room) -> tuple[float, float, float]:
    """The parts of the devices, CPUs and memory asked for that a node lacks."""
    devices = sum(free >= asked.share for free in room.devices)
    return (
        max(0, 1 - devices / asked.devices) if asked.devices else 0,
        max(0, 1 - room.cpus / asked.cpus),
        max(0, 1 - room.memory / asked.memory) if asked.memory else 0,
    )


@functools.lru_cache(maxsize=4096)
def _shortfall(asked: Ask, tenancy: Tenancy, rooms: tuple[Room, ...], of_the_pool: Mounts) -> float:
    each = (sum(lacking(asked, room)) + bool(dispute(tenancy, room, of_the_pool)) for room in rooms)
    return sum(sorted(each)[: asked.nodes]) + is_barred(tenancy, rooms)


def _pass(hosts: Sequence[Host], queue: Iterable[Queued], to_the_end: bool) -> Iterator[Start | Wait]:
    """In order, each job starts on the first worker that has room and is not held. If it cannot, it holds the worker
    that is nearest to having room. That worker only gets emptier, so the job cannot starve."""
    hosts = list(hosts)
    roomy = [index for index, host in enumerate(hosts) if host.has_room]
    open_with_room = set(roomy)
    held: set[int] = set()
    last_holder = None
    # Room only shrinks during a pass, so for each need the search goes on from where it stopped.
    searched: dict[Need, int] = {}
    nearest: dict[Need, Iterator[int]] = {}
    for _, job, need in queue:
        if not open_with_room and not to_the_end:
            return
        position, booking = searched.get(need, 0), None
        while position < len(roomy):
            index = roomy[position]
            if index in open_with_room and (booking := _book(need, hosts[index])):
                hosts[index] = hosts[index].less(booking, need.tenancy)
                if not hosts[index].has_room:
                    open_with_room.remove(index)
                yield Start(job, hosts[index].name, booking)
                break
            position += 1
        searched[need] = position
        if booking:
            continue
        if need not in nearest and len(held) < len(hosts):
            asks = ((_usable(need, host), index) for index, host in enumerate(hosts) if index not in held)
            ranked = sorted(
                (_shortfall(asked, need.tenancy, hosts[index].rooms, hosts[index].mounts), index)
                for asked, index in asks
                if asked
            )
            nearest[need] = (index for _, index in ranked if index not in held)
        choice = next(nearest[need], None) if need in nearest else None
        yield Wait(job, None if choice is None else hosts[choice], last_holder)
        if choice is not None:
            held.add(choice)
            open_with_room.discard(choice)
            last_holder = job


def schedule(hosts: Sequence[Host], queue: Iterable[Queued]) -> list[Start]:
    """The jobs of one pool that start now. It stops reading the queue once no worker can take another."""
    return [decision for decision in _pass(hosts, queue, False) if isinstance(decision, Start)]


def explain(hosts: Sequence[Host], queue: Iterable[Queued]) -> list[Start | Wait]:
    """The same decisions as `schedule`, with one for every job."""
    return list(_pass(hosts, queue, True))


def workers_needed(busy: Sequence[Host], fresh: Host, queue: Iterable[Queued], most: int) -> int:
    """How many workers like `fresh`, beyond the busy ones, would start every waiting job now. At most `most`."""
    hosts, searched = list(busy), dict[Need, int]()
    for _, _, need in queue:
        if len(hosts) - len(busy) >= most:
            break
        position = searched.get(need, 0)
        while position < len(hosts) and not _book(need, hosts[position]):
            position += 1
        searched[need] = position
        if position == len(hosts) and _usable(need, fresh):
            hosts.append(fresh)
        if position < len(hosts) and (booking := _book(need, hosts[position])):
            hosts[position] = hosts[position].less(booking, need.tenancy)
    return len(hosts) - len(busy)
