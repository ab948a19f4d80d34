"""An attempt as its runner is told of it, with all of its variables."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from ..model.blueprint import WorkerBlueprint
from ..model.buckets import Bucket
from ..stacks.bucket_orders import bucket_orders
from ..stacks.readiness import device_ids
from ..stacks.variables import node_variables, under_both_names, worker_variables
from ..worker.agent import Request
from ..worker.rclone import BucketOrder
from .dispatcher import Live
from .sealing import unseal
from .tasks import StoredTask, artifact_rules, decode_need, is_private

_LONGEST_NOTICE = 120


def notice(run_duration: float | None) -> float:
    """How long before a worker's time runs out its jobs get SIGTERM."""
    return min(_LONGEST_NOTICE, run_duration / 10) if run_duration else _LONGEST_NOTICE


def task_ids(job: Any) -> list[str]:
    """SkyPilot's form. They stay the same through recoveries, so checkpoints can be named after them."""
    stamp = datetime.fromtimestamp(job.submitted_at, UTC).strftime("%Y-%m-%d-%H-%M-%S-%f")
    several = len(job.tasks) > 1
    names = [[job.name, task["name"] if several else None] for task in job.tasks]
    labels = ["".join(c if c.isalnum() or c in "._-" else "-" for c in "_".join(filter(None, n))) for n in names]
    return [f"sky-managed-{stamp}_{label or 'job'}_{job.id}-{index}" for index, label in enumerate(labels)]


def job_variables(job: Any, task: int) -> dict[str, str]:
    ids = task_ids(job)
    values = {"TASK_ID": ids[task], "TASK_IDS": "\n".join(ids), "JOB_RANK": job.rank, "NUM_JOBS": job.num_jobs}
    values |= {"MANAGED_JOB_ID": job.id, "USER": job.user}
    return job.tasks[task]["envs"] | under_both_names(values) | {"POOLFORM_JOB_ID": str(job.id)}


def _buckets(job: Any, worker: WorkerBlueprint, secrets: dict[str, str]) -> list[BucketOrder]:
    """The pool's mounts too: the attempt brings back any that has gone, and waits for its writes to them."""
    task: StoredTask = job.tasks[job.task]
    own = {path: Bucket.model_validate(bucket) for path, bucket in task.get("buckets", {}).items()}
    shared = {path: b for path, b in worker.template.buckets.items() if b.mode != "COPY" and path not in own}
    later = {bucket["source"] for task in job.tasks[job.task + 1 :] for bucket in task.get("buckets", {}).values()}
    orders = bucket_orders(worker, own, task["envs"] | secrets)
    for order in orders:
        order.update(user=task_ids(job)[job.task], last_use=order["source"] not in later, submitted_at=job.submitted_at)
    return bucket_orders(worker, shared) + orders


def request(
    job: Any, attempt: Live, worker: WorkerBlueprint, addresses: Sequence[str], expires_at: float | None, now: float
) -> Request:
    """`job` is its row, and `addresses` those of all the worker's nodes."""
    task: StoredTask = job.tasks[job.task]
    used = [addresses[node] for node in attempt.nodes]
    env = worker_variables(worker) | job_variables(job, job.task) | {"POOLFORM_ATTEMPT": str(attempt.number)}
    env |= under_both_names({"INTERNAL_JOB_ID": attempt.worker_job_id})
    expiry = None
    if expires_at:
        ahead = notice(worker.offer.run_duration)
        env["POOLFORM_DEADLINE"] = str(int(expires_at))
        expiry = (max(0, expires_at - ahead - now), ahead * 0.9)
    pool_secrets = {name: value for name, value in worker.secrets.items() if name not in task["envs"]}
    secrets = unseal(worker.owner.keys, task["secrets"])
    ranks = zip(attempt.nodes, attempt.booking.devices, strict=False)
    return {
        "id": attempt.id,
        "tag": f"{job.id}-{attempt.number}",
        "ranks": [
            {
                "node": node,
                "env": node_variables(used, rank, [device_ids(worker, node)[index] for index in devices]),
                "volumes": {},
            }
            for rank, (node, devices) in enumerate(ranks)
        ],
        "env": env,
        "secrets": pool_secrets | secrets,
        "setup": task["setup"],
        "run": task["run"],
        "files": task["files"],
        "buckets": _buckets(job, worker, secrets),
        "private": is_private(job),
        "artifacts": artifact_rules(job),
        "ray": attempt.booking.whole_worker,
        "timeout": decode_need(task["need"]).seconds or None,
        "expiry": expiry,
    }
