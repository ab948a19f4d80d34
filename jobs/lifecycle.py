"""The statuses of a job, and what the end of an attempt makes of it. Everything here is pure."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, replace

from ..model.quantities import format_duration
from ..worker.layout import Outcome


class JobStatus(enum.StrEnum):
    PENDING = "PENDING"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    RECOVERING = "RECOVERING"
    CANCELLING = "CANCELLING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    FAILED_SETUP = "FAILED_SETUP"
    FAILED_NO_RESOURCE = "FAILED_NO_RESOURCE"
    CANCELLED = "CANCELLED"


WAITING = (JobStatus.PENDING, JobStatus.RECOVERING)
ON_A_WORKER = (JobStatus.STARTING, JobStatus.RUNNING, JobStatus.CANCELLING)
UNFINISHED = WAITING + ON_A_WORKER
FAILURES = (JobStatus.FAILED, JobStatus.FAILED_SETUP, JobStatus.FAILED_NO_RESOURCE)


@dataclass(frozen=True)
class Progress:
    status: JobStatus
    task: int = 0
    # Runs that were cut short through no fault of the job, and restarts of this task after its own errors.
    recoveries: int = 0
    restarts: int = 0
    exit_code: int | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Policy:
    tasks: int = 1
    max_restarts: int = 0
    recover_on: Collection[int] = ()
    timeout: float = 0


def after_attempt(job: Progress, policy: Policy, outcome: Outcome, code: int | None, detail: str) -> Progress:
    def becomes(status: JobStatus, reason: str | None, **counts: int) -> Progress:
        return replace(job, status=status, reason=reason, exit_code=None if status in WAITING else code, **counts)

    where = f" on {detail}" if detail else ""
    if outcome == "succeeded" and job.task + 1 == policy.tasks:
        return becomes(JobStatus.SUCCEEDED, None)
    if job.status == JobStatus.CANCELLING:
        return replace(becomes(JobStatus.CANCELLED, job.reason), exit_code=None)
    if outcome == "succeeded":
        return becomes(JobStatus.PENDING, None, task=job.task + 1, restarts=0)
    if outcome == "timeout":
        return becomes(JobStatus.FAILED, f"it ran past its timeout of {format_duration(policy.timeout)}")
    if outcome == "failed_setup":
        return becomes(JobStatus.FAILED_SETUP, detail if code is None else f"setup exited with {code}{where}")
    if outcome == "failed":
        reason = detail if code is None else f"exited with {code}{where}"
        if code in policy.recover_on:
            return becomes(JobStatus.RECOVERING, reason, recoveries=job.recoveries + 1)
        if job.restarts < policy.max_restarts:
            return becomes(JobStatus.RECOVERING, reason, restarts=job.restarts + 1)
        return becomes(JobStatus.FAILED, reason + f", after {job.restarts} restart(s)" * bool(job.restarts))
    causes = {"expired": "its worker's time ran out", "cancelled": "it was moved off its worker"}
    reason = detail or causes.get(outcome, "its worker was lost")
    return becomes(JobStatus.RECOVERING, reason, recoveries=job.recoveries + 1)
