"""From what is known of the machines to the status of each worker and pool. Everything here is pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..infras.base import Denied, Down, Waiting
from ..model.blueprint import Offer, Shape
from ..model.faults import CloudError, Fault
from ..stacks.intent import Intent, Worker
from ..stacks.rollout import Status, awaits_change, why_no_offer
from .requests import notice
from .watch import Watched


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str | None = None
    # Why its offer did not come through, so that the next should be tried.
    denied: CloudError | None = None


def assess(worker: Worker, unsettled: bool, exists: bool, error: CloudError | None, watched: Watched | None) -> Verdict:
    """`exists` says whether the engine ever finished this incarnation, and `error` why it last failed to."""
    if worker.offer is None:
        if unsettled and error:
            return Verdict(Status.FAILED, f"{why_no_offer(worker)}\nWhat it had is not given back yet: {error}")
        # It has not failed until what its last offer left has gone.
        return Verdict(Status.PROVISIONING if unsettled else Status.FAILED, why_no_offer(worker))
    if unsettled:
        if error and not exists and error.fault != Fault.UNAVAILABLE:
            return Verdict(Status.PROVISIONING, f"{worker.offer}: {error}", error)
        if error:
            return Verdict(Status.FAILED, str(error))
        return Verdict(
            Status.PROVISIONING, f"{worker.tried[-1].offer}: {worker.tried[-1].message}" if worker.tried else None
        )
    if worker.stopped:
        return Verdict(Status.STOPPED)
    seen, attendant = (watched.seen, watched.attendant) if watched else (None, None)
    if isinstance(seen, Down):
        proven = watched and (watched.remains is not None or watched.fencing)
        return Verdict(
            Status.LOST, seen.reason + "; its other nodes cannot be reached to end their jobs" * (not proven)
        )
    if isinstance(seen, Denied):
        return Verdict(Status.PROVISIONING, f"{worker.offer}: {seen.error}", seen.error)
    if not attendant:
        return Verdict(Status.PROVISIONING, seen.reason if isinstance(seen, Waiting) else None)
    if attendant.failure:
        return Verdict(Status.FAILED, attendant.failure)
    return Verdict(Status.READY if attendant.shape else Status.SETTING_UP, attendant.trouble or attendant.complaint)


def is_closed(intent: Intent, worker: Worker, stalled: bool) -> bool:
    """While a pool's new revision is failing, workers of the old one go on taking jobs."""
    if not awaits_change(intent, worker):
        return False
    return not stalled or worker.leaving or worker.replace or worker.stopped != intent.pools[worker.pool].stopped


def pool_state(intent: Intent, name: str, verdicts: Mapping[str, Verdict], closed: set[str]) -> tuple[str, str | None]:
    pool, members = intent.pools[name], intent.members(name)
    at_rest = (Status.READY, Status.STOPPED, Status.FAILED)
    # A worker that is closed is about to be changed, which may well mend it.
    failed = [key for key in members if verdicts[key].status is Status.FAILED and key not in closed]
    moving = any(verdicts[key].status not in at_rest for key in members)
    pending = any(key in closed for key in members)
    if failed and not moving and not pending:
        return "FAILED", f"{failed[0]}: {verdicts[failed[0]].reason}"
    short = len(members) < pool.scale.min and not pool.stopped
    return "CHANGING" if moving or pending or short else "STOPPED" if pool.stopped else "READY", None


def pool_shapes(offers: Sequence[Offer], measured: Sequence[Shape]) -> list[dict[str, Any]]:
    """Each kind of worker that a pool may have. What the offers leave open is filled in from the workers seen."""
    shapes: list[dict[str, Any]] = []
    for offer in offers:
        shape = offer.shape.canonical()
        for key in ("cpus", "memory"):
            if key not in shape and measured:
                shape[key] = max(getattr(seen, key) for seen in measured)
        if offer.run_duration:
            shape["seconds"] = offer.run_duration - notice(offer.run_duration)
        if shape not in shapes:
            shapes.append(shape)
    return shapes
