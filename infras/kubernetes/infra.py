"""A stack's view of its namespaces."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...model.blueprint import Owner
from ...model.faults import CloudError
from ...model.infras.kubernetes import names
from ...model.infras.kubernetes.options import namespace_of
from ..base import BuiltVolume, BuiltWorker, Finding, Infra, Link, Marked, Node, Observation, Output, Site, Waiting
from ..remote import bootstrap
from . import streams
from .access import verify
from .claims import CLAIMS, delete_claim, pods_using
from .client import Client, Object
from .namespace import Namespace, set_metadata

# In an order in which they can be removed.
_KINDS = ("statefulsets", "pods", "services", "secrets", CLAIMS)


class PodLink(Link):
    def __init__(self, client: Client, pod: str, volumes: Mapping[str, str]) -> None:
        self._client, self._pod, self._volumes = client, pod, volumes

    async def install(self) -> Site:
        return replace(await bootstrap.install(self.run), volumes=self._volumes, prefer_image_python=True)

    async def run(self, script: str, stdin: bytes = b"") -> Output:
        return await streams.run(self._client, self._pod, script, stdin)

    async def connect(self, port: int) -> tuple[streams.Forwarded, streams.Forwarded]:
        connection = await streams.forward(self._client, self._pod, port)
        return connection, connection


def _whereabouts(worker: BuiltWorker) -> tuple[str, str]:
    metadata = set_metadata(worker)
    return metadata["annotations"].get(names.CONTEXT_ANNOTATION, ""), metadata["namespace"]


def _marked(client: Client, kind: str, metadata: Object) -> Marked:
    annotations, name = metadata.get("annotations", {}), metadata["name"]
    incarnation = annotations.get(names.INCARNATION_ANNOTATION)
    return Marked(
        kind="volume" if kind == CLAIMS else "worker",
        key=annotations.get(names.KEY_ANNOTATION, name),
        id=f"{client.context}/{client.namespace}/{kind}/{name}",
        description=f"{kind.removesuffix('s')} {name} in {client}",
        incarnation=int(incarnation) if incarnation else None,
    )


class KubernetesInfra(Infra):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._namespaces: dict[tuple[str, str], Namespace] = {}

    def _namespace(self, context: str, name: str) -> Namespace:
        if (context, name) not in self._namespaces:
            self._namespaces[context, name] = Namespace(Client(context, name), self.owner.mark, self.changed)
        return self._namespaces[context, name]

    def _in_use(self) -> list[tuple[str, str]]:
        uses = [(place, blocks) for place, blocks in self.owner.uses if place.infra == "kubernetes"]
        return sorted({(place.within, namespace_of(blocks, self.owner.settings)) for place, blocks in uses})

    async def observe(self, workers: Sequence[BuiltWorker]) -> dict[str, Observation]:
        async def observe_in(where: tuple[str, str]) -> Mapping[str, Observation]:
            there = [worker for worker in workers if _whereabouts(worker) == where]
            try:
                return await self._namespace(*where).observe(there)
            except CloudError as error:
                # One silent cluster must neither hide the others nor pass for an empty one.
                return {worker.blueprint.key: Waiting(str(error)) for worker in there}

        parts = await asyncio.gather(*map(observe_in, set(map(_whereabouts, workers))))
        return {key: observation for part in parts for key, observation in part.items()}

    def link(self, worker: BuiltWorker, node: Node) -> Link:
        claims = {path: volume.records[0].inputs["claim"] for path, volume in worker.volumes.items()}
        volumes = {path: names.mount_point(path, claim) for path, claim in claims.items()}
        return PodLink(self._namespace(*_whereabouts(worker)).client, node.via["pod"], volumes)

    async def marked(self) -> list[Marked]:
        namespaces = [self._namespace(*where) for where in {*self._in_use(), *self._namespaces}]
        found: list[Marked] = []
        for namespace in {str(namespace.client): namespace for namespace in namespaces}.values():
            for kind in _KINDS:
                for item in await namespace.client.items(kind, labelSelector=namespace.selector):
                    if not item["metadata"].get("ownerReferences"):
                        found.append(_marked(namespace.client, kind, item["metadata"]))
        return found

    async def remove(self, thing: Marked) -> None:
        context, namespace, kind, name = thing.id.rsplit("/", 3)
        client = self._namespace(context, namespace).client
        await (delete_claim(client, name) if kind == CLAIMS else client.delete(kind, name))

    async def doctor(self) -> list[Finding]:
        findings: list[Finding] = []
        for where in self._in_use():
            try:
                await verify(client := self._namespace(*where).client)
                findings.append(Finding(True, f"you have all the rights that poolform needs in {client}"))
            except CloudError as error:
                findings.append(Finding(False, str(error)))
        return findings

    async def foreign_users(self, volume: BuiltVolume) -> list[str]:
        outputs = volume.records[0].outputs
        pods = await pods_using(self._namespace(outputs["context"], outputs["namespace"]).client, outputs["claim"])
        others = [pod for pod in pods if pod["metadata"].get("labels", {}).get(names.MARK_LABEL) != self.owner.mark]
        return [f"pod {pod['metadata']['name']}" for pod in others]

    async def close(self) -> None:
        await asyncio.gather(*(namespace.close() for namespace in self._namespaces.values()))
