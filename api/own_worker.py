"""For a job that names an infra and no pool: the pool of one worker that is made for it."""

import asyncio
import math
from typing import Any

from ..jobs.placement import Need
from ..jobs.tasks import why_never
from ..model.document import Document
from ..model.errors import PoolformError
from ..model.job import Task
from ..model.offers import offers
from ..model.resources import ResourceChoices
from ..model.spec import Blocks
from ..model.spec_file import read_pool
from ..stacks import budget
from . import planning, writing
from .context import Context


def _whole_devices(resources: dict[str, Any]) -> dict[str, Any]:
    name, _, count = resources.get("accelerators", "").rpartition(":")
    return resources | {"accelerators": f"{name}:{math.ceil(float(count))}"} if name else resources


def own_pool(context: Context, task: Task) -> tuple[dict[str, Any], Blocks, str]:
    """The pool, the spec's infra blocks, and where its worker would be asked for first."""
    spec = planning.read_spec(context)
    settings = spec.options
    resources = _whole_devices(
        {k: v for k, v in task.resources.canonical().items() if k in ResourceChoices.model_fields}
    )
    for key in resources.keys() & {"any_of", "ordered"}:
        resources[key] = list(map(_whole_devices, resources[key]))
    first = next(str(entry.infra) for entry in task.resources.alternatives() if entry.infra)
    login = [name for name in (*task.envs, *task.secrets) if name.startswith("SKYPILOT_DOCKER_")]
    raw = {
        "infra": resources.pop("infra", first),
        "nodes": task.num_nodes,
        "resources": resources,
        "envs": {name: task.envs[name] for name in login if name in task.envs},
        "secrets": [name for name in login if name in task.secrets],
        # Only for the check of where they may lie: they are uploaded with the job.
        "file_mounts": task.file_mounts,
    }
    document = Document("the job's own worker", None)
    pool = read_pool(document, raw, (), settings, {}, {})
    document.raise_problems()
    assert pool
    choices = offers(pool, settings, {})
    shapes = [
        offer.shape.canonical() | ({"seconds": offer.run_duration} if offer.run_duration else {}) for offer in choices
    ]
    if reason := why_never(Need(nodes=task.num_nodes, seconds=task.timeout or 0), "its own", shapes):
        raise PoolformError(f"The job could never run: {reason}.")
    budget.check_own_worker(choices, spec.budget and spec.budget.hourly)
    price = "a price that is unknown" if choices[0].price is None else f"${choices[0].price:,.2f} an hour"
    return pool.canonical(), settings, f"a worker of its own, {choices[0]}, at {price}"


def prepare_stack(context: Context) -> str:
    """Makes the stack if nothing was ever applied. Returns the key that seals secrets."""
    state = writing.own_state(context)
    if state.intent.store != context.store.stack().id or not context.store.stack().public_key:
        asyncio.run(writing.write(context, state, "run", lambda desire: desire))
    return context.store.stack().public_key
