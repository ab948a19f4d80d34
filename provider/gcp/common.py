"""Drift that an update repairs, and creates whose end was not seen."""

import contextlib
import time
from collections.abc import Callable, Generator
from typing import TypeVar

from ...infras.gcp.client import Api, Interrupted, finished, operation_path
from ...infras.gcp.errors import GoogleError, Json
from ...model.faults import CloudError, Fault
from ..base import Difference, Existing, Properties, Resource, Unfinished, cancelled

T = TypeVar("T")

_LONGEST_CHANGE = 20 * 60


def drifted(id: str, drift: str | None, *, replace: bool = False) -> Existing:
    return Existing(id, {"drift": drift, "repair": "replace" if replace else "update"} if drift else {})


class Repairing(Resource):
    """Plans the repair of what `read` reported through `drifted`."""

    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        inputs, repair = super().diff(existing, old, new), existing.outputs.get("repair")
        return Difference(
            update=inputs.update | ({"drift"} if repair == "update" else set()),
            replace=inputs.replace | ({"drift"} if repair == "replace" else set()),
        )


@contextlib.contextmanager
def all_or_nothing(id: str, api: Api, undo: Callable[[], None]) -> Generator[Callable[[Json], None]]:
    """Around a create, with a function that waits for its operation.

    What Google refuses is undone. What may exist stays in the state as unfinished, with the operation to look at.
    """
    outputs: Properties = {}

    def wait(operation: Json) -> None:
        outputs["operation"] = operation_path(operation)
        api.wait(operation, cancelled)

    try:
        yield wait
    except CloudError as error:
        if error.fault is Fault.UNAVAILABLE:
            raise Unfinished(Existing(id, outputs), error) from error
        try:
            # Without an operation nothing was made, and a second refusal would only hide the first.
            if outputs:
                undo()
        except CloudError:
            raise Unfinished(Existing(id, outputs), error) from error
        raise


def poll(look: Callable[[], T], done: Callable[[T], bool], what: str) -> T:
    """For changes that have no operation to wait on."""
    deadline = time.monotonic() + _LONGEST_CHANGE
    while not done(seen := look()):
        if cancelled.wait(1):
            raise Interrupted
        if time.monotonic() > deadline:
            raise CloudError(Fault.UNAVAILABLE, f"Google is still busy with {what}. Try again later.")
    return seen


def running_operation(api: Api, existing: Existing) -> Json | None:
    operation = api.find(existing.outputs["operation"]) if "operation" in existing.outputs else None
    return operation if operation and not finished(operation) else None


def settle(api: Api, existing: Existing) -> None:
    """Waits out an unfinished create, whose machines could otherwise appear after they were looked for."""
    if operation := running_operation(api, existing):
        with contextlib.suppress(GoogleError):
            api.wait(operation, cancelled)
