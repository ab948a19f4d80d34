"""Decides where each task of a job runs, checks that it can, uploads its files, and queues it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..jobs import queue, roster, schema, service
from ..jobs.placement import WHOLE, Need, Want
from ..jobs.store import stack_row
from ..jobs.tasks import StoredTask, describe_need, encode_need, is_own_pool, why_never
from ..model.errors import PoolformError, suggest
from ..model.job import Task
from ..model.job_file import Overrides, load_job
from ..model.project import default_pool
from . import scheduling
from .context import Context

# What a job may say of its machine that a pool has settled already: the first must agree, the others are noted.
_MUST_AGREE = ("image_id", "instance_type")
_TAKEN_BY_A_JOB = {"accelerators", "cpus", "memory", "infra"}


def submit(
    context: Context, file: Path | None, overrides: Overrides, count: int, after: list[int], dry_run: bool
) -> list[int]:
    if not 1 <= count <= queue.MAX_JOBS_AT_ONCE:
        raise PoolformError(f"--num-jobs must be from 1 to {queue.MAX_JOBS_AT_ONCE:,}, but is {count}.")
    if overrides.pool and overrides.infra:
        raise PoolformError("--pool runs the job on a pool, and --infra on a worker of its own. Give one of them.")
    if file is None and overrides.run is None:
        raise PoolformError('There is nothing to run. Give a job file, or a command after "--".')
    job = load_job(file, overrides)
    pools: dict[str, dict[str, Any]] = {}
    key = None
    if store := context.existing_store:
        with store.read() as connection:
            pools, key = roster.rows(connection, schema.pools), stack_row(connection).public_key
    stored = [_placed(context, task, pools, dry_run) for task in job.tasks]
    if dry_run:
        return []
    if any(task["own_pool"] for task in stored):
        from .own_worker import prepare_stack

        key = prepare_stack(context)
    for task, entry in zip(job.tasks, stored, strict=True):
        entry["files"] = _upload(context, task)
        if task.secrets:
            from ..jobs.sealing import seal

            assert key
            entry["secrets"] = seal(key, {name: value or "" for name, value in task.secrets.items()})
    priority = max(task.resources.priority for task in job.tasks)
    ids = queue.submit(context.store, job.name, context.user, stored, priority, count, after)
    service.wake(context.project)
    places = [
        task["own_pool"]["infra"] if task["own_pool"] else pools[task["pool"]]["template"]["infra"] for task in stored
    ]
    scheduling.warn_if_tied(context, (place for each in places for place in each))
    return ids


def need_of(task: Task) -> Need:
    wants = [
        Want(
            round(entry.cpus.value * WHOLE) if entry.cpus else 0,
            int(entry.memory.value) if entry.memory else 0,
            entry.accelerators.name if entry.accelerators else None,
            round(entry.accelerators.count * WHOLE) if entry.accelerators else 0,
        )
        for entry in task.resources.alternatives()
    ]
    return Need(tuple(dict.fromkeys(wants)), task.num_nodes, task.timeout or 0)


def _placed(context: Context, task: Task, pools: Mapping[str, dict[str, Any]], dry_run: bool) -> StoredTask:
    recovery = task.resources.job_recovery
    stored: StoredTask = {
        "name": task.name,
        "pool": "",
        "need": encode_need(Need(nodes=task.num_nodes, seconds=task.timeout or 0)),
        "setup": task.setup,
        "run": task.run,
        "envs": {name: value or "" for name, value in task.envs.items()},
        "secrets": None,
        "files": {},
        "max_restarts": recovery.max_restarts_on_errors,
        "recover_on": list(recovery.recover_on_exit_codes),
        "on_event": task.on_event,
        "cwd": os.getcwd(),
        "own_pool": None,
        "settings": {},
    }
    if not task.pool and any(entry.infra for entry in task.resources.alternatives()):
        from .own_worker import own_pool

        stored["own_pool"], stored["settings"], where = own_pool(context, task)
    else:
        pool, need = _pool_for(context, task, pools), need_of(task)
        _check_against(context, task, need, pool)
        stored["pool"], stored["need"] = pool["name"], encode_need(need)
        where = f'pool "{pool["name"]}" ({pool["infra"]}), taking {describe_need(need)}'
    if dry_run:
        context.say(f"{task.name or 'The job'} would run on {where}.")
    return stored


def _pool_for(context: Context, task: Task, pools: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    names = [name for name in pools if not is_own_pool(name)]
    if not names:
        raise PoolformError(f'{context.project} has no pools yet. Run "poolform apply" first.')
    name = task.pool or (names[0] if len(names) == 1 else default_pool(context.file, context.stack))
    if name is None:
        raise PoolformError(f"Which pool? Pass --pool with one of: {', '.join(sorted(names))}, or set default_pool.")
    if name not in names:
        raise PoolformError(f'There is no pool "{name}".{suggest(name, names)} A pool that is new needs an apply.')
    return pools[name]


def _check_against(context: Context, task: Task, need: Need, pool: Mapping[str, Any]) -> None:
    name, has = pool["name"], pool["template"].get("resources", {})
    if reason := why_never(need, name, pool["shapes"]):
        raise PoolformError(f"The job could never run: {reason}. Ask for less, or use another pool.")
    unused: set[str] = set()
    for entry in task.resources.alternatives():
        asked = {key: value for key, value in entry.canonical().items() if value != has.get(key)}
        if conflict := next((key for key in _MUST_AGREE if key in asked), None):
            raise PoolformError(
                f'The job asks for {conflict} "{asked[conflict]}", but pool "{name}" has {has.get(conflict, "none")}. '
                "Remove that key, or use another pool."
            )
        unused |= asked.keys() - _TAKEN_BY_A_JOB
    if unused:
        context.say(f'Pool "{name}" has its machines already, so these do not apply: {", ".join(sorted(unused))}.')
    if absolute := [target for target in task.file_mounts if target.startswith("/")]:
        from ..model.infras import rules

        if not all(rules(place.partition("/")[0]).absolute_mounts for place in pool["template"]["infra"]):
            raise PoolformError(f'On pool "{name}", mounts lie in the worker\'s home. Write "~{absolute[0]}".')


def _upload(context: Context, task: Task) -> dict[str, str]:
    sources = task.file_mounts | ({"~/sky_workdir": task.workdir} if task.workdir else {})
    if not sources:
        return {}
    from ..stacks.uploads import snapshot

    return {target: snapshot(context.project, Path(path).expanduser(), keep=True) for target, path in sources.items()}
