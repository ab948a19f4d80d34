"""The Pulumi program: a pure function of the intent."""

import asyncio
from collections.abc import Collection

import pulumi

from ..components.base import OwnResource
from ..components.pool import Builder
from ..model.fields import digest
from .intent import Desire, Intent, volume_key
from .state import INTENT, receipts


def needed_for(intent: Intent, keys: Collection[str]) -> set[str]:
    """The workers that an update of just `keys` must declare. The engine leaves the others as they are.

    One of each kind is among them, so that what workers share, such as a firewall, is not taken for unwanted.
    """
    kinds = {
        (name.rpartition("-")[0], worker.revision, worker.offer.model_dump_json()): name
        for name, worker in intent.workers.items()
        if worker.offer
    }
    return {*kinds.values(), *(intent.workers.keys() & keys)}


async def declare(desire: Desire, based_on: str | None, keys: Collection[str] | None = None) -> None:
    """`based_on` is the version of the intent that this one follows from. If the state has another, nothing is done.

    `keys` are the targets of the update, if it has any.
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
    needed = desire.intent.workers.keys() if keys is None else needed_for(desire.intent, keys)
    workers = (desire.worker(name) for name in desire.intent.workers if name in needed)
    things |= {worker.key: builder.worker(worker) for worker in workers if worker}
    last = [
        OwnResource("index:Receipt", f"{key}/receipt", receipt, pulumi.ResourceOptions(depends_on=[things[key]]))
        for key, receipt in receipts(desire.intent).items()
        if key in things
    ]
    # The SDK's own wait for them takes quadratic time.
    await asyncio.gather(*(resource.urn.future() for resource in last), return_exceptions=True)
