import pytest

from poolform.jobs import placement
from poolform.jobs.dialogue import Dialogue
from tests.jobs.simulation import simulate


@pytest.mark.slow
def test_no_fault_loses_a_job_or_runs_one_twice():
    taken = simulate(range(200))
    assert (
        min(taken[kind] for kind in ("preempt", "break_wire", "restart_scheduler", "fail_commit", "recoveries")) > 100
    )
    assert taken["shared mounts"] and taken["failed by crashes"]


def test_the_simulation_notices_jobs_that_see_each_others_files(monkeypatch):
    monkeypatch.setattr(placement, "dispute", lambda *_: None)
    with pytest.raises(AssertionError, match="another's files"):
        simulate(range(50))


def test_the_simulation_notices_a_queue_out_of_order(monkeypatch):
    in_order = placement.schedule
    monkeypatch.setattr(placement, "schedule", lambda hosts, queue: in_order(hosts, list(queue)[::-1]))
    with pytest.raises(AssertionError, match=r"order is broken|was held"):
        simulate(range(20))


def test_the_simulation_notices_an_attempt_given_up_without_proof(monkeypatch):
    monkeypatch.setattr(Dialogue, "_was_there", lambda *_: True)
    monkeypatch.setattr(Dialogue, "errands", lambda self, live: [("start", id) for id in live])
    with pytest.raises(AssertionError):
        simulate(range(20))
