"""Proposals and rollout steps, which are pure."""

import json

import pytest

from poolform.model.blueprint import Offer
from poolform.model.errors import PoolformError
from poolform.model.faults import CloudError, Fault
from poolform.model.spec_file import load_spec
from poolform.stacks import rollout
from poolform.stacks.differences import move
from poolform.stacks.intent import Try
from poolform.stacks.proposal import Wish, emptied, propose
from poolform.stacks.rollout import Facts, Status
from poolform.stacks.state import blank

READY, BUSY = Facts(Status.READY), Facts(Status.READY, busy=True)


@pytest.fixture
def wish(tmp_path):
    def wish(current=None, volumes=None, name="p", busy=(), **pool):
        path = tmp_path / "poolform.yaml"
        path.write_text(json.dumps({"name": "t", "pools": {name: {"infra": "local"} | pool}, "volumes": volumes}))
        current = current or blank()
        return propose(current, Wish(load_spec(path, "dev"), busy=busy)).following(current.intent)

    return wish


def step(desire, demand=0, halted=(), **facts):
    intent = desire.intent
    known = {name: facts.get(name.replace("-", ""), READY) for name in intent.workers}
    return desire.with_intent(rollout.step(intent, known, {"p": demand}, halted)).following(intent)


def current(desire):
    return [
        name for name, worker in desire.intent.workers.items() if worker.revision == desire.intent.pools["p"].revision
    ]


def test_respelling_changes_nothing(wish):
    first = wish(resources={"cpus": "500m"}, envs={"A": "1", "B": "2"})
    assert wish(first, envs={"B": "2", "A": "1"}, resources={"cpus": 0.5}).intent == first.intent


def test_shrinking_takes_idle_workers_and_growing_the_lowest_numbers(wish):
    four = wish(workers=4)
    two = step(wish(four, workers=2, busy={"p-1", "p-3"}), p1=BUSY, p3=BUSY)
    assert two.intent.workers == {name: four.intent.workers[name] for name in ("p-1", "p-3")}
    assert sorted(wish(two, workers=3).intent.workers) == ["p-0", "p-1", "p-3"]


def test_a_busy_worker_leaves_only_when_idle_and_can_be_called_back(wish):
    leaving = wish(wish(), workers=0, busy={"p-0"})
    assert step(leaving, p0=BUSY).intent == leaving.intent
    assert step(leaving).intent.workers == {}
    assert not wish(leaving, workers=1).intent.workers["p-0"].leaving


@pytest.mark.parametrize(
    ("change", "replaced"),
    [({"setup": "x"}, False), ({"envs": {"A": "1"}}, False), ({"resources": {"cpus": 3}}, False), ({"nodes": 2}, True)],
)
def test_which_changes_keep_the_machine(wish, change, replaced):
    before = wish()
    after = wish(before, **change).intent
    (field,) = move(after, after.workers["p-0"], after.offers("p")).changes
    assert field.forces_replacement is replaced
    assert (rollout.finished(after).workers["p-0"].incarnation != before.intent.workers["p-0"].incarnation) is replaced


def test_a_change_rolls_a_quarter_at_a_time_and_halts_on_failure(wish):
    first = step(wish(wish(workers=8), workers=8, setup="new"), p0=BUSY)
    assert current(first) == ["p-1", "p-2"]
    assert current(step(first, p1=Facts(Status.SETTING_UP), p2=Facts(Status.SETTING_UP))) == ["p-1", "p-2"]
    assert current(step(first, p1=Facts(Status.FAILED))) == ["p-1", "p-2"]
    assert current(step(first)) == ["p-0", "p-1", "p-2", "p-3"]


def test_a_worker_that_waits_for_machines_holds_up_replacements_only(wish):
    waiting = Facts(Status.PROVISIONING)
    assert current(step(wish(wish(), workers=2, setup="new"), p1=waiting)) == ["p-0", "p-1"]
    assert current(step(wish(wish(), workers=2, nodes=2), p1=waiting)) == ["p-1"]


def test_scaling_goes_to_the_demand_in_one_step_and_back_when_idle(wish):
    scale = {"min": 1, "max": 5, "idle": "10m"}
    grown = step(wish(workers=scale), demand=99)
    assert len(grown.intent.workers) == 5
    assert wish(grown, workers=scale).intent == grown.intent
    assert step(grown).intent == grown.intent
    long_idle = Facts(Status.READY, idle_for=601)
    facts = {f"p{n}": long_idle for n in range(4)} | {"p4": Facts(Status.READY, busy=True, idle_for=601)}
    assert list(step(grown, demand=1, **facts).intent.workers) == ["p-4"]


def test_a_lost_worker_is_replaced_only_after_its_jobs_are_accounted_for(wish):
    desire = wish()
    assert step(desire, p0=Facts(Status.LOST, busy=True)).intent == desire.intent
    assert step(desire, halted={"p"}, p0=Facts(Status.LOST)).intent == desire.intent
    assert step(desire, p0=Facts(Status.LOST)).intent.workers["p-0"].incarnation == 2
    restarted = step(desire, p0=Facts(Status.LOST, restartable=True)).intent.workers["p-0"]
    assert (restarted.incarnation, restarted.restarts) == (1, 1)


def test_when_no_offer_is_left_the_report_names_all_that_was_tried(wish):
    denied = Facts(Status.PROVISIONING, denied=CloudError(Fault.STOCK, "sold out"))
    worker = step(wish(), p0=denied).intent.workers["p-0"]
    assert worker.offer is None and "local: sold out" in rollout.why_no_offer(worker)


@pytest.mark.parametrize(
    ("fault", "following"),
    [(Fault.STOCK, 1), (Fault.REGION_QUOTA, 2), (Fault.GLOBAL_QUOTA, 3), (Fault.REFUSED, None)],
)
def test_failover_goes_by_the_kind_of_error(fault, following):
    places = ["gcp/us-east1/us-east1-b", "gcp/us-east1/us-east1-c", "gcp/us-west1/us-west1-a", "local"]
    offers = [Offer.model_validate({"place": place}) for place in places]
    chosen = rollout.first_offer(offers, [], [Try(offer=offers[0], fault=fault, message="")])
    assert chosen == (following and offers[following])


def test_a_volume_never_shrinks_and_outlives_destroy(wish):
    desire = wish(volumes={"v": {"infra": "local", "size": 20}})
    with pytest.raises(PoolformError, match="cannot shrink from 20Gi to 10Gi"):
        wish(desire, volumes={"v": {"infra": "local", "size": 10}})
    assert list(emptied(desire.intent, delete_volumes=False).volumes) == ["v"]
    assert emptied(desire.intent, delete_volumes=True).volumes == {}


def test_a_protected_pool_survives_the_removal_of_its_block_and_destroy(wish):
    desire = wish(protect=True)
    with pytest.raises(PoolformError, match="protected"):
        wish(desire, name="other")
    with pytest.raises(PoolformError, match="protected"):
        emptied(desire.intent, False)
    assert "p" not in wish(wish(desire), name="other").intent.pools
