"""Jobs for people to read."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from ..model.quantities import approximate_size
from .common import printable
from .tables import print_table

if TYPE_CHECKING:
    from ..api import Job
    from ..api.reading import History

_HEADER = (
    *("ID", "NAME", "RESOURCES", "SUBMITTED", "TOTAL", "RAN", "RECOVERIES"),
    *("STATUS", "POOL", "WORKER", "WORKER JOB", "INFRA", "REASON"),
)
_SPARE = ("WORKER JOB", "INFRA", "TOTAL", "RESOURCES", "POOL", "RECOVERIES", "SUBMITTED", "RAN")


def _span(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return (
        f"{days}d{hours}h"
        if days
        else f"{hours}h{minutes}m"
        if hours
        else f"{minutes}m" * bool(minutes) + f"{seconds}s"
    )


def _clock(moment: datetime | None) -> str | None:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else None


def outcome(job: "Job") -> str:
    return f"Job {job.id} {job.status}" + (f": {job.reason}" if job.reason else ".")


def artifacts(job: "Job") -> str:
    totals = job.artifacts
    kept = f"{totals.files:,} file{'s' * (totals.files != 1)} ({approximate_size(totals.bytes)})"
    return kept + f", and {approximate_size(totals.left_behind)} more that was not collected" * bool(totals.left_behind)


def _rows(job: "Job", now: datetime) -> Iterator[tuple[object, ...]]:
    yield (
        *(job.id, job.name, job.resources, f"{_span((now - job.submitted_at).total_seconds())} ago"),
        *(_span(((job.ended_at or now) - job.submitted_at).total_seconds()), _span(job.duration), job.recoveries),
        *(job.status, job.pool, job.worker, job.worker_job_id, job.infra, " ".join((job.reason or "").split())),
    )
    for task in job.tasks:
        yield (f" {job.id}.{task.index}", task.name, task.resources, *[None] * 4, task.status, task.pool, *[None] * 4)


def print_jobs(jobs: "list[Job]") -> None:
    now = datetime.now(UTC)
    print_table(_HEADER, (row for job in jobs for row in _rows(job, now)), spare=_SPARE, note="REASON")


def print_history(job: "Job", history: "History") -> None:
    print(f"\nJob {job.id}, submitted by {printable(job.user)}, priority {job.priority}, rank {job.rank}")
    if job.artifacts.files or job.artifacts.left_behind:
        print(f"Artifacts: {artifacts(job)}")
    if history.last_output_at:
        print(f"Last output: {_span((datetime.now(UTC) - history.last_output_at).total_seconds())} ago\n")
    else:
        print("Last output: none\n")
    if history.attempts:
        print_table(
            ("ATTEMPT", "TASK", "WORKER", "WORKER JOB", "STARTED", "ENDED", "OUTCOME", "EXIT CODE"),
            (
                (
                    a.number,
                    a.task,
                    a.worker,
                    a.worker_job_id,
                    _clock(a.started_at),
                    _clock(a.ended_at),
                    a.outcome,
                    a.exit_code,
                )
                for a in history.attempts
            ),
            spare=("WORKER JOB", "TASK", "ENDED"),
        )
        print()
    print_table(
        ("TIME", "TASK", "EVENT", "DETAIL"),
        ((_clock(e.at), e.task, e.status, e.detail) for e in history.events),
        note="DETAIL",
    )
