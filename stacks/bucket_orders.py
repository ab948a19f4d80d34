"""Buckets as a node is told of them, each with the credentials of whoever named it."""

from collections.abc import Mapping

from ..model.blueprint import WorkerBlueprint
from ..model.buckets import Bucket
from ..worker.rclone import BucketOrder, credentials


def bucket_orders(
    worker: WorkerBlueprint, buckets: Mapping[str, Bucket], own_variables: Mapping[str, str] | None = None
) -> list[BucketOrder]:
    """A job's `own_variables` beat the pool's."""
    project = worker.owner.settings.get("gcp", {}).get("project")
    variables = {"GOOGLE_CLOUD_PROJECT": project} if project else {}
    variables |= {**worker.template.envs, **worker.secrets, **(own_variables or {})}
    return [
        {
            "path": path,
            "source": bucket.source,
            "mode": bucket.mode,
            "read_only": bucket.read_only,
            "tuning": bucket.tuning,
            "create": bucket.create,
            "persistent": bucket.persistent,
            "upload": bucket.upload,
            "credentials": credentials(variables),
            "user": "",
            "last_use": False,
            "submitted_at": 0,
        }
        for path, bucket in sorted(buckets.items())
    ]
