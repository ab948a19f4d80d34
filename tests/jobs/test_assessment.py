import pytest

from poolform.jobs.assessment import assess
from poolform.model.faults import CloudError, Fault
from poolform.stacks.intent import Worker


@pytest.mark.parametrize(
    ("unsettled", "error", "status"),
    [(True, None, "PROVISIONING"), (True, CloudError(Fault.UNAVAILABLE, "502"), "FAILED"), (False, None, "FAILED")],
)
def test_a_worker_with_no_offer_left_tells_of_what_it_has_not_given_back(unsettled, error, status):
    verdict = assess(Worker(pool="p", revision="r", offer=None, incarnation=2), unsettled, False, error, None)
    assert verdict.status == status and verdict.denied is None
    assert verdict.reason.endswith("not given back yet: 502") == bool(error)
