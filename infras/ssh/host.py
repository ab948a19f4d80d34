"""One host of a worker: claiming it, looking at it, and leaving it as it was."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

from ...worker.processes import MARK
from ..remote import bootstrap
from ..remote.session import Session
from ..remote.shell import assignments, checked
from ..remote.target import Target, parse_target


def login_target(login: str, host_key: str | None, identity_file: str | None, config_file: str | None) -> Target:
    """Without a key to pin, the first one seen is trusted, unless known_hosts has another."""
    pinning = {"host_key": host_key, "trust_first_use": host_key is None}
    return replace(parse_target(login), identity_file=identity_file, config_file=config_file, **pinning)


@dataclass(frozen=True)
class Host:
    login: str
    target: Target
    folder: str
    # Unique to the node, since hosts may share their home.
    node: str
    # The name of the container that the node lives in, or "".
    container: str

    async def address(self, session: Session) -> str:
        return (await self._call(session, "use the host", "greet")).strip()

    async def claim(self, session: Session) -> None:
        await self._call(session, "write to the host", "make_claim")

    async def look(self, session: Session) -> Literal["held", "busy", "gone"]:
        return cast(Any, (await self._call(session, "look at the host", "look")).strip())

    async def admit(self, session: Session, folders: Iterable[str]) -> list[str]:
        """Checks that the host is still ours and has these folders. Returns their full paths."""
        return (await self._call(session, "use the host", "admit", *folders)).splitlines()

    async def release(self, session: Session) -> None:
        await self._call(session, "clear the host", "release")

    async def _call(self, session: Session, purpose: str, *call: str) -> str:
        variables = assignments(node=self.node, container=self.container, owner_variable=MARK)
        script = bootstrap.script(self.folder, *call, more=variables + Path(__file__).with_suffix(".sh").read_text())
        return checked(await session.run(script), f"{purpose} {self.login}")


def hosts_of(inputs: Mapping[str, Any], host_keys: Iterable[str | None]) -> list[Host]:
    """In rank order, from the inputs of the resource `ssh:Hosts`."""
    hosts: list[Host] = []
    for rank, (login, host_key) in enumerate(zip(inputs["hosts"], host_keys, strict=True)):
        node = f"{inputs['mark']}.{inputs['key']}.{inputs['incarnation']}.{rank}"
        target = login_target(login, host_key, inputs.get("identityFile"), inputs.get("configFile"))
        hosts.append(Host(login, target, inputs["folder"], node, f"poolform-{node}" if inputs["container"] else ""))
    return hosts
