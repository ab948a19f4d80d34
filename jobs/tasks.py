"""A task as the store keeps it, and the words for what it needs."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from ..model.project import OWN_POOL_PATTERN
from ..model.quantities import GIB, approximate_size, format_duration, format_number
from .lifecycle import CRASHES_IN_COMPANY
from .placement import WHOLE, Booking, Capacity, Mounts, Need, Tenancy, Want, ask

if TYPE_CHECKING:
    from ..worker.artifacts import Rules

ARTIFACT_LIMIT = 5 * GIB
# Stands for CPUs or memory that are not known until a worker of the pool has been seen.
_UNKNOWN = 2**60


class StoredTask(TypedDict):
    name: str | None
    pool: str
    need: str
    setup: str
    run: str
    envs: dict[str, str]
    # Sealed with the stack's public key.
    secrets: str | None
    # The name of a manifest, by the path it is unpacked at.
    files: dict[str, str]
    # The JSON of a `Bucket`, by its path.
    buckets: NotRequired[dict[str, dict[str, Any]]]
    # The keys of `artifacts` that the job file gives, with the limit in bytes; or False.
    artifacts: NotRequired[dict[str, Any] | bool]
    max_restarts: int
    recover_on: list[int]
    on_event: str
    # Where it was submitted from, which is where `on_event` runs.
    cwd: str
    # For a worker of its own: that pool, and the spec's infra blocks.
    own_pool: dict[str, Any] | None
    settings: dict[str, Any]


def is_private(job: Any) -> bool:
    """Whether a job's current task gets a folder of its own. `job` is its whole row."""
    task: StoredTask = job.tasks[job.task]
    brings_some = task["files"] or task["setup"] or task.get("buckets")
    return bool(brings_some or task["own_pool"] or len(job.tasks) > 1 or task.get("artifacts", False) is not False)


def artifact_rules(job: Any) -> "Rules | None":
    given = job.tasks[job.task].get("artifacts", {})
    if given is False or not is_private(job):
        return None
    limit = given.get("limit", ARTIFACT_LIMIT)
    return {"include": given.get("include", []), "exclude": given.get("exclude", []), "limit": limit}


def own_pool_name(job: int, task: int) -> str:
    return f"job-{job}" + f"t{task}" * bool(task)


def is_own_pool(name: str) -> bool:
    return bool(re.fullmatch(OWN_POOL_PATTERN, name))


def pool_label(name: str) -> str:
    """For totals by pool, in which the pools of single jobs count as one."""
    return "(own workers)" if is_own_pool(name) else name


def encode_need(need: Need) -> str:
    """Without its tenancy, which `need_of_row` adds."""
    return json.dumps((need.wants, need.nodes, need.seconds), separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def decode_need(text: str) -> Need:
    wants, nodes, seconds = json.loads(text)
    return Need(tuple(Want(*want) for want in wants), nodes, seconds)


def outside_the_home(files: Mapping[str, str], buckets: Mapping[str, Any]) -> dict[str, Any]:
    """The name of a manifest or the JSON of a bucket, by its absolute path."""
    return {path: source for path, source in {**files, **buckets}.items() if path.startswith("/")}


def encode_mounts(tasks: Sequence[StoredTask]) -> str | None:
    mounts = [outside_the_home(task["files"], task.get("buckets", {})) for task in tasks]
    return json.dumps(mounts) if any(mounts) else None


def mounts_of(sources: Mapping[str, Any] | None) -> Mounts:
    return frozenset((path, json.dumps(source, sort_keys=True)) for path, source in (sources or {}).items())


def need_of_row(job: Any) -> Need:
    """`job` has the columns `need`, `mounts`, `task` and `crashes`."""
    return _need(job.need, job.mounts, job.task, (job.crashes or 0) >= CRASHES_IN_COMPANY)


@functools.lru_cache(maxsize=4096)
def _need(need: str, mounts: str | None, task: int, alone: bool) -> Need:
    return decode_need(need)._replace(tenancy=Tenancy(mounts_of(json.loads(mounts)[task] if mounts else None), alone))


def decode_booking(value: Sequence[Any]) -> Booking:
    nodes, cpus, memory, devices, share, whole = value
    return Booking(tuple(nodes), cpus, memory, tuple(map(tuple, devices)), share, whole)


def rank_nodes(attempt: Any) -> tuple[int, ...]:
    """The node of each rank, from an attempt's row. Its booking may hold more nodes than it has ranks."""
    return decode_booking(attempt.booking).nodes[: attempt.ranks]


def capacity_of(shape: Mapping[str, Any]) -> Capacity:
    """From the JSON of a `Shape`."""
    cpus = round(shape["cpus"] * WHOLE) if shape.get("cpus") else _UNKNOWN
    memory = int(shape.get("memory") or _UNKNOWN)
    return Capacity(shape.get("nodes", 1), cpus, memory, shape.get("accelerator"), shape.get("devices", 0))


def is_measured(capacity: Capacity) -> bool:
    return capacity.cpus != _UNKNOWN


def _sizes(cpus: int, memory: int, accelerator: str | None, devices: int) -> str:
    parts = [
        f"{accelerator or 'GPU'}:{format_number(devices / WHOLE)}" if devices else "",
        f"{format_number(cpus / WHOLE)} CPU{'s' * (cpus != WHOLE)}" if 0 < cpus < _UNKNOWN else "",
        approximate_size(memory) if 0 < memory < _UNKNOWN else "",
    ]
    return ", ".join(filter(None, parts))


@functools.lru_cache(maxsize=4096)
def describe_need(need: Need) -> str:
    each = " or ".join(dict.fromkeys(_sizes(*want) or "a whole worker" for want in need.wants))
    return each if need.nodes == 1 else f"{need.nodes} nodes" + f" of {each}" * (need.wants != (Want(),))


def describe_capacity(capacity: Capacity) -> str:
    each = _sizes(capacity.cpus, capacity.memory, capacity.accelerator, capacity.devices * WHOLE)
    each = ", ".join(filter(None, (each, "no GPU" * (not capacity.devices))))
    return f"{capacity.nodes} node{'s' * (capacity.nodes > 1)} of {each}"


def why_never(need: Need, pool: str, shapes: Sequence[Mapping[str, Any]]) -> str | None:
    """Why no worker of a pool could ever run it, if that is so."""
    fitting = [shape for shape in shapes if ask(need, capacity_of(shape))]
    if not fitting:
        offered = " or ".join(dict.fromkeys(describe_capacity(capacity_of(shape)) for shape in shapes))
        return f'it needs {describe_need(need)}, but a worker of pool "{pool}" has {offered}'
    if all(need.seconds > shape.get("seconds", need.seconds) for shape in fitting):
        longest = format_duration(max(shape["seconds"] for shape in fitting))
        return f'its timeout is {format_duration(need.seconds)}, but a worker of pool "{pool}" runs a job for {longest}'
    return None
