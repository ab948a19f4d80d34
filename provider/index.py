"""Resources that exist only in the state: the intent, and a receipt for each thing that the engine has built."""

from ..model.faults import CloudError, Fault
from .base import Difference, Existing, Properties, Resource

STALE = "the stack was changed by someone else meanwhile"


class Receipt(Resource):
    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        return Difference(update=super().diff(existing, old, new).replace)

    def create(self, inputs: Properties) -> Existing:
        return Existing("state", {})

    def read(self, existing: Existing, inputs: Properties) -> Existing:
        return existing

    def delete(self, existing: Existing, inputs: Properties) -> None:
        return None


class Intent(Receipt):
    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        return Difference(update=super().diff(existing, old, new).update - {"basedOn"})

    def check(self, old: Properties, new: Properties) -> None:
        # The engine holds the stack's lock while it asks, which makes this a compare-and-swap.
        if old.get("version") not in (new.get("basedOn"), new["version"]):
            raise CloudError(Fault.UNAVAILABLE, STALE)


RESOURCES = {"Intent": Intent(), "Receipt": Receipt()}
