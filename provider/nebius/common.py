"""What Nebius's resources share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ...infras.nebius.client import Client, Kind
from ...model.faults import CloudError, Fault
from ...model.infras.nebius.names import INCARNATION_LABEL, KEY_LABEL, MARK_LABEL
from ..base import Properties

T = TypeVar("T")


def in_project(inputs: Properties, work: Callable[[Client, Properties], Awaitable[T]]) -> T:
    async def session() -> T:
        async with Client(inputs["project"]) as client:
            return await work(client, inputs)

    return asyncio.run(session())


def labels(inputs: Properties) -> dict[str, str]:
    ours = {MARK_LABEL: inputs["mark"], KEY_LABEL: inputs["key"]}
    incarnation = {INCARNATION_LABEL: str(inputs["incarnation"])} if "incarnation" in inputs else {}
    return inputs.get("labels", {}) | ours | incarnation


async def find(client: Client, kind: Kind, name: str, inputs: Properties) -> Any | None:
    """Never something of someone else's."""
    found = await client.named(kind, name)
    if found is not None and found.metadata.labels.get(MARK_LABEL) != inputs["mark"]:
        message = f"The {kind.noun} {name} lacks the label {MARK_LABEL}={inputs['mark']}. Restore it, or rename that."
        raise CloudError(Fault.REFUSED, message)
    return found


async def checked_region(client: Client, inputs: Properties) -> str:
    region = await client.region()
    if inputs["region"] not in ("", region):
        raise CloudError(
            Fault.REFUSED,
            f"The project {client.project} is in {region}, not {inputs['region']}. Write infra: nebius/{region}, "
            f"or add nebius: {{projects: {{{inputs['region']}: project-…}}}} to the spec.",
        )
    return region
