import pytest

from poolform.jobs.lifecycle import JobStatus, Policy, Progress, after_attempt

RUNNING = Progress(JobStatus.RUNNING)


@pytest.mark.parametrize(
    ("before", "policy", "outcome", "code", "expected"),
    [
        (RUNNING, Policy(), "succeeded", 0, ("SUCCEEDED", 0, 0, 0, 0)),
        (RUNNING, Policy(tasks=2), "succeeded", 0, ("PENDING", 1, 0, 0, None)),
        (RUNNING, Policy(), "failed", 7, ("FAILED", 0, 0, 0, 7)),
        (RUNNING, Policy(max_restarts=1), "failed", 7, ("RECOVERING", 0, 0, 1, None)),
        (Progress(JobStatus.RUNNING, restarts=1), Policy(max_restarts=1), "failed", 7, ("FAILED", 0, 0, 1, 7)),
        (RUNNING, Policy(recover_on=[7]), "failed", 7, ("RECOVERING", 0, 1, 0, None)),
        (RUNNING, Policy(max_restarts=3), "failed_setup", 4, ("FAILED_SETUP", 0, 0, 0, 4)),
        (RUNNING, Policy(max_restarts=3), "timeout", None, ("FAILED", 0, 0, 0, None)),
        (RUNNING, Policy(), "lost", None, ("RECOVERING", 0, 1, 0, None)),
        (RUNNING, Policy(), "expired", None, ("RECOVERING", 0, 1, 0, None)),
        (Progress(JobStatus.CANCELLING), Policy(), "lost", None, ("CANCELLED", 0, 0, 0, None)),
        (Progress(JobStatus.CANCELLING), Policy(tasks=2), "succeeded", 0, ("CANCELLED", 0, 0, 0, None)),
        (Progress(JobStatus.CANCELLING), Policy(), "succeeded", 0, ("SUCCEEDED", 0, 0, 0, 0)),
    ],
)
def test_the_end_of_an_attempt(before, policy, outcome, code, expected):
    after = after_attempt(before, policy, outcome, code, "")
    assert (after.status, after.task, after.recoveries, after.restarts, after.exit_code) == expected
