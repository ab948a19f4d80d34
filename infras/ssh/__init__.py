"""`infra: ssh`: each node is a host of the user's, reached with their own SSH settings."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace

from ...model.blueprint import Owner
from ...model.errors import PoolformError
from ...model.infras.base import block
from ...model.infras.ssh import Options, VolumeOptions
from ..base import BuiltWorker, Down, Finding, Infra, Link, Marked, Node, Observation, Site, Up, Waiting
from ..remote import bootstrap
from ..remote.container import Container
from ..remote.link import SshLink
from ..remote.session import Session
from .host import Host, hosts_of, login_target

# One silent host must not hold up the news of the others for long.
_LOOK_TIMEOUT = 20


class HostLink(SshLink):
    def __init__(
        self, host: Host, container: Container | None, volumes: Mapping[str, str], shared_address: str | None
    ) -> None:
        """`shared_address` is where the worker's other nodes will look for this one, if there are any."""
        super().__init__(
            host.target, container=container, folder=bootstrap.FOLDER if container else host.folder, name=host.node
        )
        self._claimed = host
        self._folders = volumes
        self._shared_address = shared_address

    async def install(self) -> Site:
        if self._shared_address is not None and not re.fullmatch(r"(?!127\.)[\d.]+", self._shared_address):
            raise PoolformError(
                f'The other nodes cannot reach {self._claimed.login} at "{self._shared_address}". '
                "Give its IPv4 address in ssh.addresses."
            )
        full_paths = await self._claimed.admit(self.host, self._folders.values())
        self._volumes = dict(zip(self._folders, full_paths, strict=True))
        return replace(await super().install(), check_gpus=True)


def _hosts(worker: BuiltWorker) -> list[Host]:
    record = worker.records[0]
    return hosts_of(record.inputs, record.outputs["hostKeys"])


def _nodes(worker: BuiltWorker) -> list[Node]:
    stated = block(Options, worker.blueprint.template.options, "ssh").addresses
    found = zip(_hosts(worker), worker.records[0].outputs["addresses"], strict=True)
    return [
        Node(stated.get(host.login) or address, {"rank": rank, **asdict(host.target)})
        for rank, (host, address) in enumerate(found)
    ]


class SshInfra(Infra):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._sessions: dict[Host, Session] = {}

    async def observe(self, workers: Sequence[BuiltWorker]) -> dict[str, Observation]:
        wanted = {host for worker in workers for host in _hosts(worker)}
        for host in self._sessions.keys() - wanted:
            await self._sessions.pop(host).close()
        seen = await asyncio.gather(*map(self._observe, workers))
        return {worker.blueprint.key: observation for worker, observation in zip(workers, seen, strict=True)}

    async def _observe(self, worker: BuiltWorker) -> Observation:
        """A reboot is no loss: the node is started again, and then says itself that its jobs are over."""
        hosts, nodes = _hosts(worker), _nodes(worker)
        states = await asyncio.gather(*map(self._look, hosts))
        if doubts := [state for state in states if isinstance(state, Waiting)]:
            return doubts[0]
        if all(states):
            return Up(nodes)
        survivors = [node for node, held in zip(nodes, states, strict=True) if held]
        return Down(f"its files have been removed from {hosts[states.index(False)].login}", survivors)

    async def _look(self, host: Host) -> bool | Waiting:
        """Whether the host is still the node, if that is certain."""
        session = self._sessions.setdefault(host, Session(host.target))
        try:
            state = await asyncio.wait_for(host.look(session), _LOOK_TIMEOUT)
        except TimeoutError:
            return Waiting(f"{host.login} does not answer")
        except PoolformError as error:
            return Waiting(str(error))
        if state == "busy":
            return Waiting(f"its files have been removed from {host.login}, where some of it still runs")
        return state == "held"

    def link(self, worker: BuiltWorker, node: Node) -> Link:
        host, blueprint = _hosts(worker)[node.via["rank"]], worker.blueprint
        run_options = block(Options, blueprint.template.options, "ssh").run_options
        container = Container.of(blueprint, blueprint.offer.machine["image"], run_options, name=host.container)
        folders = {
            path: block(VolumeOptions, volume.spec.options, "ssh").path or ""
            for path, volume in blueprint.volumes.items()
        }
        return HostLink(host, container, folders, node.address if blueprint.offer.shape.nodes > 1 else None)

    async def marked(self) -> Sequence[Marked]:
        """There is no account to list, and nothing is installed on a host before the state has it."""
        return ()

    async def remove(self, thing: Marked) -> None:
        raise PoolformError(f"{thing.description} is not on an SSH host.")

    async def doctor(self) -> Iterable[Finding]:
        pools = [block(Options, blocks, "ssh") for _, blocks in self.owner.uses if "hosts" in blocks.get("ssh", {})]
        hosts = {login: options for options in pools for login in options.hosts}
        return await asyncio.gather(*(_examine(login, options) for login, options in hosts.items()))

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()


async def _examine(login: str, options: Options) -> Finding:
    session = Session(login_target(login, None, options.identity_file, options.config_file))
    try:
        await bootstrap.examine(session.run, options.folder)
    except PoolformError as error:
        return Finding(False, f"{login}: {error}")
    finally:
        await session.close()
    return Finding(True, f"{login} lets us in, and can be a node")


INFRA = SshInfra
