"""RunPod behind the interface that every infra has."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...model.blueprint import Owner
from ...model.faults import CloudError
from ..base import BuiltVolume, BuiltWorker, Finding, Infra, Link, Marked, Node, Observation
from .account import CLUSTERS, LOGINS, PODS, VOLUMES, cluster_of, describe, pods_using, volume_key, worker_name
from .client import Refusal
from .watch import Watch

_KINDS = {kind.noun: kind for kind in (CLUSTERS, PODS, LOGINS, VOLUMES)}


class RunPodInfra(Infra):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._watch = Watch(owner.mark)

    async def observe(self, workers: Sequence[BuiltWorker]) -> Mapping[str, Observation]:
        return await asyncio.to_thread(self._watch.observe, workers)

    def link(self, worker: BuiltWorker, node: Node) -> Link:
        from .link import PodLink

        return PodLink(worker, node, on_unreachable=lambda: self._watch.doubt(node.via["pod"]))

    async def marked(self) -> Sequence[Marked]:
        return await asyncio.to_thread(lambda: list(_marked(self.owner.mark)))

    async def remove(self, thing: Marked) -> None:
        kind = next(kind for noun, kind in _KINDS.items() if thing.description.startswith(f"RunPod {noun} "))
        await asyncio.to_thread(kind.delete, thing.id)

    async def doctor(self) -> Iterable[Finding]:
        return await asyncio.to_thread(lambda: list(_findings()))

    async def foreign_users(self, volume: BuiltVolume) -> Sequence[str]:
        return await asyncio.to_thread(_foreign_users, self.owner.mark, volume.records[0].id)


def _marked(mark: str) -> Iterator[Marked]:
    for kind in _KINDS.values():
        for thing in kind.all():
            description = f"RunPod {kind.noun} {thing['name']}"
            if kind is VOLUMES:
                if key := volume_key(thing, mark):
                    description += f" ({thing['size']} GB in {thing['dataCenter']})"
                    yield Marked("volume", f"volume.{key}", thing["id"], description, may_have_twin=True)
            elif (name := worker_name(thing, mark)) and not cluster_of(thing):
                price = 0 if kind is LOGINS else thing.get("cost")
                yield Marked("worker", name.key, thing["id"], description, name.incarnation, price, may_have_twin=True)


def _foreign_users(mark: str, volume_id: str) -> list[str]:
    pods = [pod for pod in pods_using(volume_id) if cluster_of(pod) or not worker_name(pod, mark)]
    ours = {each["id"] for each in CLUSTERS.all() if worker_name(each, mark)} if any(map(cluster_of, pods)) else ()
    return [describe(pod) for pod in pods if cluster_of(pod) not in ours]


def _findings() -> Iterator[Finding]:
    for kind in _KINDS.values():
        try:
            kind.all()
        except CloudError as error:
            restricted = isinstance(error, Refusal) and error.status == 403
            yield Finding(False, f"Cannot list {kind.noun}s. {error}" if restricted else str(error))
            if not restricted:
                return
        else:
            yield Finding(True, f"The RunPod API key can list {kind.noun}s.")
