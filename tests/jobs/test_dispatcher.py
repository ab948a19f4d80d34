"""The dispatcher and the queue on a store in memory, with a clock that the test turns."""

import json

import pytest
from sqlalchemy import func, insert, select

from poolform.jobs import listing, queue, roster, schema, spend
from poolform.jobs.dialogue import ended
from poolform.jobs.dispatcher import Berth, Dispatcher, Ended
from poolform.jobs.placement import Need, Want
from poolform.jobs.queue import Selection
from poolform.jobs.spend_report import report
from poolform.jobs.tasks import capacity_of
from tests.jobs.simulation import SHAPE, memory_store, task

SMALL = Need((Want(cpus=500),))
ONE_NODE = SHAPE | {"nodes": 1}


class Office:
    """One pool, of one worker of one node."""

    def __init__(self):
        self.store, _ = memory_store()
        self.now = 1000.0
        self.store.now = lambda: self.now
        worker = {"name": "pool-0", "pool": "pool", "incarnation": 1, "status": "READY", "closed": False}
        with self.store.write() as connection:
            connection.execute(insert(schema.workers), worker | {"capacity": ONE_NODE, "billed": True, "price": 36})
            spend.follow(connection, self.now)
        self.restart()

    def restart(self):
        self.dispatcher = Dispatcher(self.store, self.now)
        self.dispatcher.open("pool-0", Berth("pool", 1, capacity_of(ONE_NODE), "local"))
        self.tick()

    def submit(self, need=SMALL, count=1, user="ada", **fields):
        ids = queue.submit(self.store, None, user, [task(need, **fields)], 0, count, ())
        self.tick()
        return ids[0]

    def tick(self, seconds=0, news=()):
        self.now += seconds
        self.dispatcher.tick(news, self.now)

    def running(self):
        return sorted(attempt.job for attempt in self.dispatcher.attempts())

    def end(self, jobs, *how, **more):
        self.tick(news=[Ended(a.id, *how, **more) for a in self.dispatcher.attempts() if a.job in jobs])

    def job(self, id):
        return listing.list_jobs(self.store, Selection([id]), True)[0]

    def demand(self):
        return self.dispatcher.demand("pool", ONE_NODE, set(), 10, self.now)


@pytest.fixture
def office():
    return Office()


def test_a_job_that_fails_at_once_pauses_and_its_slot_is_free_meanwhile(office):
    looping, following = office.submit(Need(), recover_on=[42]), office.submit(Need())
    office.end([looping], "failed", 42)
    assert office.running() == [following]
    office.end([following], "succeeded", 0)
    for pause in (1, 2, 4):
        job = office.job(looping)
        assert (job.status, job.paused_until.timestamp()) == ("RECOVERING", office.now + pause)
        assert job.reason.startswith("exited with 42; ") and f"pauses for {pause}s, and runs again at" in job.reason
        office.restart()
        assert office.dispatcher.next_due == office.now + pause
        office.tick(pause - 0.25)
        assert office.running() == []
        office.tick(0.25)
        assert office.running() == [looping] and office.job(looping).paused_until is None
        office.end([looping], "failed", 42)
    queue.set_priority(office.store, looping, 9)
    office.tick(1)
    assert office.running() == []
    queue.cancel(office.store, Selection([looping]), "ada")
    office.tick()
    office.tick(60)
    assert (office.running(), office.job(looping).status, office.demand()) == ([], "CANCELLED", 0)


def test_jobs_that_pause_keep_their_worker_and_ask_for_no_more(office):
    for id in range(office.submit(Need(), count=3, max_restarts=1), 4):
        office.end([id], "failed", 1)
    assert (office.running(), office.demand()) == ([], 1)
    office.tick(1)
    assert office.demand() == 3


def test_a_job_that_keeps_crashing_its_worker_fails_and_its_neighbour_does_not(office):
    innocent, culprit = office.submit(), office.submit()
    for _ in range(2):
        assert office.running() == [innocent, culprit]
        office.end([innocent, culprit], "lost", detail="out of memory", crashed=True)
        office.tick(10)
    office.restart()
    later = office.submit()
    assert office.running() == [innocent]
    assert "it runs alone since it has crashed" in office.job(culprit).reason
    office.end([innocent], "succeeded", 0)
    for _ in range(5):
        assert office.running() == [culprit]
        office.end([culprit], "lost", detail="preempted")
        office.tick(10)
    assert office.job(later).reason.startswith("a job that has crashed runs alone")
    office.end([culprit], "lost", detail="out of memory", crashed=True)
    failed = office.job(culprit)
    assert failed.status == "FAILED"
    assert failed.reason == "it crashed 3 times, the last with no other job on its worker: out of memory"


def test_a_job_that_is_being_drained_does_not_crash(office):
    id = office.submit()
    for _ in range(4):
        with office.store.write() as connection:
            queue.stop_attempts(connection, ["pool-0"], "drain")
        office.end([id], "lost", crashed=True)
        office.tick(10)
    assert office.running() == [id]


def test_a_runner_may_tell_of_a_crash_and_add_a_note(office):
    id = office.submit()
    (attempt,) = office.dispatcher.attempts()
    told = {"id": attempt.id, "outcome": "succeeded", "code": 0, "detail": "", "ended_ago": 0}
    assert (ended(told).crashed, ended(told | {"crashed": True}).crashed) == (False, True)
    office.tick(news=[ended(told | {"note": "python was killed"})])
    assert (office.job(id).status, office.job(id).reason) == ("SUCCEEDED", "python was killed")


BUCKET = {"source": "s3://one"}


@pytest.mark.parametrize(
    ("first", "second", "disputed"),
    [
        ({"files": {"/data": "a"}}, {"files": {"/data": "b"}}, "/data"),
        ({"files": {"/data": "a"}}, {"files": {"/data/sub": "a"}}, "/data"),
        ({"files": {"/data": "a", "/data/sub": "b"}}, {"files": {"/data": "a"}}, "/data/sub"),
        ({"buckets": {"/data": BUCKET}}, {"buckets": {"/data": BUCKET | {"mode": "COPY"}}}, "/data"),
        ({"buckets": {"/data": BUCKET}}, {"files": {"/data": "a"}}, "/data"),
        ({}, {"files": {"/opt/tool": "a"}}, "/opt/tool"),
        ({"files": {"/opt": "a"}}, {}, "/opt"),
        ({"files": {"/data": "a"}}, {"files": {"/data": "a"}}, None),
        ({"files": {"/data": "a"}}, {"files": {"/database": "b"}}, None),
        ({"files": {"~/data": "a"}}, {"files": {"~/data": "b"}}, None),
        ({"buckets": {"/data": BUCKET}}, {"buckets": {"/data": BUCKET}}, None),
        ({"files": {"/opt/tool": "a"}}, {"files": {"/opt/tool": "a"}}, None),
        ({}, {"files": {"/opt/tool": "pool"}}, None),
        ({}, {"files": {"/data": "a"}}, None),
    ],
)
def test_jobs_that_want_other_files_outside_the_home_never_share_a_node(office, first, second, disputed):
    one = office.submit(**first)
    office.restart()
    other = office.submit(**second)
    assert (office.running(), office.demand()) == (([one], 2) if disputed else ([one, other], 1))
    if disputed:
        assert office.job(other).reason.startswith(f"another job wants other files at {disputed}, and pool-0 is held")
        office.end([one], "succeeded", 0)
        assert office.running() == [other]


def test_a_sweep_and_its_retry_keep_their_script_once(office):
    script = "echo " + "x" * 20_000
    office.submit(count=1000, run=script, files={"~/sky_workdir": "code"})
    assert {attempt.row.tasks[0]["run"] for attempt in office.dispatcher.attempts()} == {script}
    queue.cancel(office.store, Selection(), "ada")
    queue.retry(office.store, range(501, 1001), "ada")
    assert office.dispatcher.job(1500).tasks == [task(SMALL, run=script, files={"~/sky_workdir": "code"})]
    with office.store.read() as connection:
        assert connection.scalar(select(func.count()).select_from(schema.sweeps)) == 1
        assert sum(len(json.dumps(tasks)) for tasks in connection.scalars(select(schema.jobs.c.tasks))) < 300_000
        assert queue.manifests_in_use(connection) == {"code"}


def test_the_queue_refuses_to_copy_another_users_secrets(office):
    id = office.submit(secrets="sealed for ada")
    office.end([id], "failed", 1)
    with pytest.raises(KeyError):
        queue.retry(office.store, [id], "bob")
    new = queue.retry(office.store, [id], "bob", {"sealed for ada": "sealed for bob"})
    assert office.dispatcher.job(new[id]).tasks[0]["secrets"] == "sealed for bob"


def test_ended_jobs_and_spend_follow_a_rename(office):
    first = office.submit(count=2)
    office.tick(100)
    office.end([first, first + 1], "failed", 1)
    with office.store.write() as connection:
        queue.follow_rename(connection, "pool", "new")
        spent = report(connection, 0, office.now, "pool")
    assert ({line.name for line in spent.lines}, spent.total) == ({"new"}, pytest.approx(1))
    assert office.job(queue.retry(office.store, [first], "ada")[first]).pool == "new"


def test_a_job_is_outstanding_for_a_day_or_until_its_user_has_heard(office):
    old = office.submit()
    office.end([old], "failed", 1)
    office.tick(86_401)
    failed, given_up, stopped = office.submit(), office.submit(), office.submit()
    bobs = office.submit(user="bob")
    office.end([failed], "failed", 1)
    queue.cancel(office.store, Selection([given_up]), "ada")
    queue.cancel(office.store, Selection([stopped]), "bob")
    assert listing.outstanding(office.store, "ada", False) == {failed: True, given_up: False, stopped: True}
    office.end([given_up, stopped], "cancelled")
    with office.store.write() as connection:
        queue.mark_reported(connection, [failed], "bob")
        queue.mark_reported(connection, [stopped], "ada")
    assert listing.outstanding(office.store, "ada", True) == {failed: True, bobs: True}
    assert roster.unfinished_jobs(office.store) == [bobs]
