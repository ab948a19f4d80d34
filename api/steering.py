"""Changing jobs that were submitted: cancel, priority and retry."""

from collections.abc import Callable

from ..jobs import listing, queue, service
from ..jobs.lifecycle import UNFINISHED
from ..jobs.queue import Selection
from ..model.errors import PoolformError
from .context import Context
from .reading import store_with_jobs


def cancel(
    context: Context,
    ids: list[int],
    name: str | None,
    pool: str | None,
    everything: bool,
    all_users: bool,
    approve: Callable[[list[int]], bool] | None,
) -> list[int]:
    if not (ids or name or pool or everything or all_users):
        raise PoolformError("Which jobs? Give their ids, or --name, --pool or --all.")
    store, selection = store_with_jobs(context), Selection(ids, name, pool, None if ids or all_users else context.user)
    found = listing.statuses(store, selection)
    if name and not found:
        raise PoolformError(f'You have no job named "{name}". "poolform jobs --all" lists the jobs of this stack.')
    chosen = [id for id, status in found.items() if status in UNFINISHED]
    if not chosen:
        return []
    if approve and not approve(chosen):
        raise PoolformError("Not approved. Nothing was cancelled.")
    cancelled = queue.cancel(store, Selection(chosen), context.user)
    service.wake(context.project)
    return cancelled


def set_priority(context: Context, id: int, priority: int) -> None:
    from ..model.job import check_priority

    try:
        check_priority(priority)
    except ValueError as error:
        raise PoolformError(str(error)) from None
    queue.set_priority(store_with_jobs(context), id, priority)
    service.wake(context.project)


def retry(context: Context, ids: list[int], name: str | None, only_failed: bool) -> dict[int, int]:
    if not (ids or name or only_failed):
        raise PoolformError("Which jobs? Give their ids, or --name or --failed.")
    store, selection = store_with_jobs(context), Selection(ids, name, None, None if ids else context.user)
    if name and not listing.statuses(store, selection):
        raise PoolformError(f'You have no job named "{name}". "poolform jobs --all" lists the jobs of this stack.')
    found = queue.retryable(store, selection, only_failed)
    manifests = {name: job.id for job in found for task in job.tasks for name in task["files"].values()}
    for manifest, id in manifests.items():
        from ..stacks.uploads import uploads

        if not uploads(context.project).is_whole(manifest):
            raise PoolformError(f"The files of job {id} have been pruned. Submit it anew with poolform run.")
    if new := queue.retry(store, [job.id for job in found], context.user):
        service.wake(context.project)
    return new
