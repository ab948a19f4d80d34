"""The Pulumi program: a pure function of the intent."""

import asyncio
from collections.abc import Collection

import pulumi

from ..components.base import OwnResource
from ..components.pool import Builder
from ..model.fields import digest
from .intent import Desire, volume_key
from .state import INTENT, receipts


async def declare(desire: Desire, based_on: str | None, omitted: Collection[str] = ()) -> None:
    """`based_on` is the version of the intent that this one follows from. If the state has another, nothing is done.

    `omitted` are workers that an update with targets can do without.
    """
    document = desire.intent.document()
    inputs = {
        "document": document,
        "secrets": pulumi.Output.secret(desire.secret_document()),
        "version": digest(document),
        "basedOn": based_on,
    }
    # Nothing is made until the state says that it is ours, so that a crash leaves nothing unaccounted for.
    await OwnResource("index:Intent", INTENT, inputs).id.future()

    builder = Builder(desire.owner)
    things = {volume_key(name): builder.volume(desire.volume(name)) for name in desire.intent.volumes}
    workers = (desire.worker(name) for name in desire.intent.workers if name not in omitted)
    things |= {worker.key: builder.worker(worker) for worker in workers if worker}
    last = [
        OwnResource("index:Receipt", f"{key}/receipt", receipt, pulumi.ResourceOptions(depends_on=[things[key]]))
        for key, receipt in receipts(desire.intent).items()
        if key in things
    ]
    # The SDK's own wait for them takes quadratic time.
    await asyncio.gather(*(resource.urn.future() for resource in last), return_exceptions=True)
