"""Asking the infras about a stack: how its workers are, and what they hold that the state does not."""

import asyncio
from collections.abc import Collection, Iterable
from typing import Self

from ..infras import infra_class
from ..infras.base import BuiltWorker, Infra, Marked, Observation, Waiting
from ..model.blueprint import Owner
from ..model.errors import PoolformError
from ..model.project import Project
from .intent import volume_key
from .state import State
from .updates import read_state


class Infras:
    """The clients of one stack, each made on first use."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self._open: dict[str, Infra] = {}

    def __getitem__(self, name: str) -> Infra:
        if name not in self._open:
            self._open[name] = infra_class(name)(self.owner)
        return self._open[name]

    async def observe(self, infra: str, workers: Collection[BuiltWorker]) -> dict[str, Observation]:
        """A cloud that does not answer says nothing about its machines."""
        try:
            return dict(await self[infra].observe(list(workers)))
        except PoolformError as error:
            return {worker.blueprint.key: Waiting(str(error)) for worker in workers}

    async def observe_all(self, workers: Iterable[BuiltWorker]) -> dict[str, Observation]:
        found = await asyncio.gather(*(self.observe(name, group) for name, group in by_infra(workers).items()))
        return {key: observation for group in found for key, observation in group.items()}

    def update(self, owner: Owner) -> bool:
        """Tells the clients of new places. False if they are for other settings, and must be made anew."""
        if (owner.mark, owner.settings) != (self.owner.mark, self.owner.settings):
            return False
        self.owner = owner
        for infra in self._open.values():
            infra.owner = owner
        return True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.gather(*(infra.close() for infra in self._open.values()))


def by_infra(workers: Iterable[BuiltWorker]) -> dict[str, list[BuiltWorker]]:
    groups: dict[str, list[BuiltWorker]] = {}
    for worker in workers:
        groups.setdefault(worker.blueprint.offer.place.infra, []).append(worker)
    return groups


def running_workers(state: State) -> list[BuiltWorker]:
    built = (state.worker(name) for name, worker in state.intent.workers.items() if not worker.stopped)
    return [worker for worker in built if worker]


def _is_recorded(thing: Marked, state: State) -> bool:
    return any(record.id == thing.id for records in state.records.values() for record in records)


def _is_twin(thing: Marked, state: State) -> bool:
    """Whether the engine has finished its worker or volume with another in its place."""
    records = state.records.get(thing.key, ())
    is_known = any(thing.id in (record.id, *record.outputs.values()) for record in records)
    is_finished = thing.key in state.built and state.built[thing.key].get("incarnation") == thing.incarnation
    return thing.may_have_twin and bool(records) and is_finished and not is_known and not _is_recorded(thing, state)


def is_orphan(thing: Marked, state: State) -> bool:
    intent = state.intent
    if _is_twin(thing, state):
        return True
    if thing.kind == "volume":
        # One that we made may since have been adopted under another name.
        return thing.key not in {volume_key(name) for name in intent.volumes} and not _is_recorded(thing, state)
    if thing.kind == "support":
        return not _is_recorded(thing, state)
    worker = intent.workers.get(thing.key)
    return not worker or not worker.offer or thing.incarnation not in (None, worker.incarnation)


async def orphans(project: Project, infras: Infras) -> list[tuple[str, Marked]]:
    """What bears the stack's mark but is not in its state, with its infra. Raises unless every listing is whole."""
    names = list(dict.fromkeys(place.infra for place, _ in infras.owner.uses))
    listings = await asyncio.gather(*(infras[name].marked() for name in names))
    if not any(listings):
        return []
    # Read after the listing: whatever was listed was made under an intent that is in the state by now.
    state = await read_state(project)
    return [(n, thing) for n, found in zip(names, listings, strict=True) for thing in found if is_orphan(thing, state)]


async def sweep(project: Project, owner: Owner, volumes: Collection[str] = ()) -> list[Marked]:
    """Removes orphans, but of volumes only those with these keys. No update may be running. Returns what it removed."""
    removed: list[Marked] = []
    async with Infras(owner) as infras:
        for infra, thing in await orphans(project, infras):
            if thing.kind != "volume" or thing.key in volumes:
                await infras[infra].remove(thing)
                removed.append(thing)
    return removed
