"""How much of a stack an update of a few workers and volumes must involve. Everything here is pure.

The engine refuses to go on if something that depends on a target is missing from the program without being a target
itself. What workers share is always a target.
"""

from collections.abc import Collection

from .intent import Intent
from .state import State, receipts


def targets(state: State, intent: Intent, keys: Collection[str]) -> set[str]:
    return {*keys, *(state.dependents - receipts(intent).keys())}


def omitted(state: State, intent: Intent, keys: Collection[str]) -> set[str]:
    """The workers that the program leaves out to save time, and that the engine then leaves as they are.

    One of each kind stays in, so that what workers share, such as a firewall, is not taken for unwanted.
    """
    kinds = {
        (name.rpartition("-")[0], worker.revision, worker.offer.model_dump_json()): name
        for name, worker in intent.workers.items()
        if worker.offer
    }
    return intent.workers.keys() - {*keys, *kinds.values(), *state.dependents, *state.unsettled(intent)}
