"""Pools that exist for one task of one job."""

from collections.abc import Mapping

from ..model.spec import PoolSpec
from ..stacks.intent import Desire, Pool
from ..stacks.proposal import with_revision
from ..stacks.rollout import new_workers
from .sealing import unseal
from .tasks import StoredTask


def with_own_pools(desire: Desire, wanted: Mapping[str, int], new: Mapping[str, StoredTask]) -> Desire:
    """Adds the `new` pools, and marks the workers of those that are no longer `wanted` as leaving."""
    for name, task in new.items():
        spec = PoolSpec.model_validate(task["own_pool"])
        if not desire.intent.volumes.keys() >= set(spec.volumes.values()):
            # An apply has deleted one since the job was submitted. The job waits until another brings it back.
            continue
        secrets = {key: value for key, value in unseal(desire.keys, task["secrets"]).items() if key in spec.secrets}
        desire, revision = with_revision(desire, spec, {}, secrets)
        pools = desire.intent.pools | {name: Pool(revision=revision, scale=spec.workers, job=wanted[name])}
        intent = desire.intent.model_copy(
            update={"pools": pools, "settings": task["settings"] | desire.intent.settings}
        )
        desire = desire.with_intent(intent.with_workers(intent.workers | new_workers(intent, name, 1, intent.workers)))
    intent = desire.intent
    ended = {name for name, pool in intent.pools.items() if pool.job and name not in wanted}
    if not ended:
        return desire
    leaving = {key: w.model_copy(update={"leaving": True}) for key, w in intent.workers.items() if w.pool in ended}
    pools = {name: pool for name, pool in intent.pools.items() if name not in ended}
    return desire.with_intent(intent.model_copy(update={"pools": pools}).with_workers(intent.workers | leaving))
